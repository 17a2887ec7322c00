"""A language model over other symbols is an error, and one over more or fewer of them is not."""

import pytest
import torch
from peaks import peaks
from pieces import train_pieces

from asrloss import BeamDecoder, CTCLoss, Lexicon, LFMMILoss, NGram, WordPieceLoss

TEXT = ["a cat sat on the mat", "the rat ate a hat"]
WORDS = sorted(set(" ".join(TEXT).split()))
LETTERS = Lexicon.from_characters("acehmnorst", word_separator="|")
PHONES = Lexicon({word: [list(word.upper())] for word in [*WORDS, "A", "T"]})


def model(sequences):
    """With `<unk>`, behind which any mistake could hide."""
    return NGram.estimate([*sequences, ["<unk>"]], 2)


def tokens_of(lexicon, text=TEXT):
    names = {i: name for name, i in lexicon.tokens.items()}
    return [[names[i] for i in lexicon.encode(line)] for line in text]


@pytest.fixture(params=["letters", "phones", "pieces"])
def lexicon(request):
    if request.param == "pieces":
        return Lexicon.from_sentencepiece(train_pieces())
    return LETTERS if request.param == "letters" else PHONES


def test_a_model_of_words_cannot_score_tokens(lexicon):
    with pytest.raises(ValueError, match=r'lm is over words, such as .*unit="word"'):
        BeamDecoder(CTCLoss(lexicon=lexicon), lm=model(TEXT), unit="token")
    with pytest.raises(ValueError, match="lm is over words, such as"):
        LFMMILoss(model(TEXT), lexicon=lexicon)


def test_a_model_of_tokens_cannot_score_words(lexicon):
    with pytest.raises(ValueError, match=r'lm is over tokens, such as .*unit="token"'):
        BeamDecoder(CTCLoss(lexicon=lexicon), lm=model(tokens_of(lexicon)))


def test_each_model_with_its_own_unit(lexicon):
    criterion, ids = CTCLoss(lexicon=lexicon), lexicon.encode(TEXT[1])
    scores = peaks([column for i in ids for column in (i, 0)], criterion.num_outputs, 30)
    assert BeamDecoder(criterion, lm=model(TEXT))(scores)[0].text == TEXT[1]
    by_tokens = BeamDecoder(criterion, lm=model(tokens_of(lexicon)), unit="token")
    assert by_tokens(scores)[0].tokens == ids


def test_words_that_are_letters_do_not_make_a_model_of_letters():
    spelled = model([*map(" ".join, WORDS), "enter", "erase", "no"])
    with pytest.raises(ValueError, match="lm is over words"):
        BeamDecoder(CTCLoss(lexicon=LETTERS), lm=spelled, unit="token")
    scores = peaks(LETTERS.encode("c a t"), 12, 30)
    for lm in (spelled, model(map(" ".join, WORDS))):
        assert BeamDecoder(CTCLoss(lexicon=LETTERS), lm=lm)(scores)[0].words == list("cat")


def test_where_only_the_decoder_has_the_lexicon_or_none_has():
    decoder = BeamDecoder(CTCLoss(), LETTERS, model(TEXT), unit="token")
    with pytest.raises(ValueError, match="lm is over words"):
        decoder(torch.zeros(3, 12))
    criterion = WordPieceLoss([*"acehmnorst_", "_th", "at"], word_prefix="_")
    with pytest.raises(ValueError, match="lm is over words"):
        BeamDecoder(criterion, lm=model(TEXT), unit="token")
    with pytest.raises(ValueError, match="lm is over tokens"):
        BeamDecoder(criterion, lm=model([["_th", "e", "_", "c", "at"]]))


@pytest.mark.parametrize(
    ("lexicon", "lm", "unit", "message"),
    [
        (LETTERS, tokens_of(PHONES), "token", "only in another letter case"),
        (
            LETTERS,
            [[*"uvwxyz|"]],
            "token",
            "lm is over other symbols: it lacks 10 of the 11 tokens",
        ),
        (PHONES, ["a chat est sur le tapis"], "word", "lm is over other symbols: it lacks"),
        (LETTERS, ["a THE CAT SAT ON MY MAT AND ATE HIS HAT"], "word", "spell 10 of its 11 words"),
        (LETTERS, [[*"acehmnorst", "<space>"]], "token", "lacks the token '|', which parts words"),
        (LETTERS, [[*"acehmnorst", "<space>"]], "word", "lm is over tokens, such as '<space>'"),
        (
            PHONES,
            [[*"ACEHM", *(f"w{n}" for n in range(9))]],
            "token",
            "it lacks 5 of the 10 tokens",
        ),
    ],
)
def test_symbols_of_another_model_or_language(lexicon, lm, unit, message):
    with pytest.raises(ValueError, match=message):
        BeamDecoder(CTCLoss(lexicon=lexicon), lm=model(lm), unit=unit)


@pytest.mark.parametrize("symbols", ["cat|", "acehmnorst|" + "bdfgijklpquvwxyz0123456789.,;:!?"])
def test_a_model_of_fewer_or_more_tokens_serves(symbols):
    decoder = BeamDecoder(CTCLoss(lexicon=LETTERS), lm=model([list(symbols)]), unit="token")
    assert decoder(peaks(LETTERS.encode("the cat"), 12, 30))[0].text == "the cat"


def test_ids_of_a_larger_vocabulary():
    with pytest.raises(ValueError, match="it has 12, which is past the last token"):
        BeamDecoder(CTCLoss(lexicon=LETTERS), lm=NGram.estimate([[1, 12]], 2))


@pytest.mark.filterwarnings("ignore:the tokens cannot spell")
@pytest.mark.parametrize("extra", ["<sil>", "SIL"])
def test_words_that_are_tokens_beside_a_symbol_that_is_no_word(extra):
    whole = Lexicon({"y": [["y"]], "n": [["n"]]}, silence="SIL")
    for lexicon in (whole, Lexicon.from_characters("yn")):
        criterion = CTCLoss(lexicon=lexicon)
        scores = peaks(lexicon.encode("y n"), criterion.num_outputs, 30)
        assert BeamDecoder(criterion, lm=model([["y", "n", extra]]))(scores)[0].text == "y n"
