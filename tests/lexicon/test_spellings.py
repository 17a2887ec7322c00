"""A model's symbols stay as they are. The exact spelling wins, and else an equivalent one."""

import itertools
import pickle
import unicodedata

import pytest
import torch
from pieces import train_pieces

from asrloss import BeamDecoder, CTCLoss, Fsa, Lexicon, LFMMILoss, NGram, WordPieceLoss
from asrloss.fsa import SymbolTable
from asrloss.lm._ngram import perplexity

# Equivalent pairs. NFC takes the first of each apart, or joins the second.
BENGALI = "\u09b9\u09df", "\u09b9\u09af\u09bc"
ZA = "\u095b", "\u091c\u093c"
ACUTE = "\u00e9", "e\u0301"
PAIRS = pytest.mark.parametrize(
    ("one", "other"),
    [pair[::step] for pair in (BENGALI, ZA, ACUTE) for step in (1, -1)],
    ids=range(6),
)


def said(columns, width):
    return (torch.nn.functional.one_hot(torch.tensor(columns), width) * 40.0).log_softmax(1)


def arpa(path, words):
    lines = [f"-{i}\t{word}" for i, word in enumerate(["</s>", *words], 1)]
    text = "\n".join(["\\data\\", f"ngram 1={len(lines)}", "\\1-grams:", *lines, "\\end\\"])
    path.write_text(text, encoding="utf-8")
    return NGram.from_arpa(path)


@PAIRS
def test_language_models(tmp_path, one, other):
    both = pickle.loads(pickle.dumps(arpa(tmp_path / "lm", [one, other])))
    assert set(both.vocabulary) == {one, other}
    assert both.score(other) / both.score([one]) == pytest.approx(4 / 3)
    graph = both.to_fsa(symbols={other: 1, one: 2})
    assert graph.labels[graph.scores.argsort()].tolist() == [1, 2, -1]
    for lm in (arpa(tmp_path / "lm", [one]), NGram.estimate([other], 1, vocabulary=[one])):
        assert lm.vocabulary == (one,)
        assert lm.score(other) == lm.score(one)
        assert perplexity(lm, [other]) == perplexity(lm, [one])
        assert set(lm.to_fsa(symbols={other: 7}).labels.tolist()) == {7, -1}


@PAIRS
def test_symbol_tables(tmp_path, one, other):
    (tmp_path / "table").write_text(f"{one} 1\n{other} 2\n", encoding="utf-8")
    both = pickle.loads(pickle.dumps(SymbolTable.from_file(tmp_path / "table")))
    assert [both[one], both[other], both[1], both[2]] == [1, 2, one, other]
    single = SymbolTable.from_str(f"{one} 1")
    assert (single[other], other in single, single.to_str()) == (1, True, f"<eps> 0\n{one} 1\n")
    text = f"0 1 {one}\n1 2 {other}\n2"
    assert Fsa.from_openfst(text, labels_sym=both).labels.tolist() == [1, 2, -1]
    assert Fsa.from_openfst(text, labels_sym=single).labels.tolist() == [1, 1, -1]
    assert (single.add(other), single[other]) == (2, 2)


@PAIRS
def test_dictionaries(tmp_path, one, other):
    path = tmp_path / "lexicon"
    path.write_text(f"{one} {one}\n{other} {other}\n", encoding="utf-8")
    for both in (Lexicon.from_file(path), Lexicon({one: [[one]], other: [[other]]})):
        assert [both.pronunciations(word) for word in (one, other)] == [[(one,)], [(other,)]]
    assert Lexicon.from_file(path, tokens=[other, one]).encode(f"{one} {other}") == [1, 0]
    assert Lexicon.from_file(path, tokens=["a", one]).encode(f"{one} {other}") == [1, 1]
    single = Lexicon({one: [["A"]], "b": [[one]]}, oov=other, silence=other)
    assert (single.encode(f"{other} b c"), single.num_tokens) == ([1, 2, 1], 2)
    assert (single.silence, single._spell(other)[1]) == (one, 0)


def test_default_ids_do_not_depend_on_how_accents_are_saved():
    for acute in ACUTE:
        assert Lexicon({"w": [["z", acute, "f"]]}).encode("w") == [2, 3, 1]


def test_a_vocabulary_keeps_its_letters():
    za, (ja, nukta) = ZA
    vocabulary = ["<pad>", "|", za, ja, nukta]
    for characters in (vocabulary, za + ja + nukta):
        both = Lexicon.from_characters(characters, tokens=vocabulary, word_separator="|")
        assert both.encode(f"{za} {ja}{nukta}") == [2, 1, 3, 4]
    criterion = CTCLoss(lexicon=both)
    assert BeamDecoder(criterion)(said([2, 1, 3, 4], 5))[0].words == list(ZA)
    assert Lexicon.from_characters(za).pronunciations(ja + nukta) == [(za,)]
    assert Lexicon.from_characters(ja + nukta).pronunciations(za) == [(ja, nukta)]


@pytest.mark.parametrize(
    "letters",
    [
        ["\u1ec7"],
        ["e", "\u0323", "\u0302"],
        ["\u00ea", "\u0323"],
        ["\u1eb9", "\u0302"],
        ["e\u0302\u0323"],
        ["\u1112", "\u1161", "\u11ab"],
        ["\ud558", "\u11ab"],
        ["\u09c7", "\u09be"],
        ["\u09cb"],
    ],
    ids=range(9),
)
def test_an_alphabet_may_join_any_parts_of_a_letter(letters):
    lexicon, word = Lexicon.from_characters(["x", *letters]), "".join(letters)
    for form in ("NFC", "NFD"):
        text = unicodedata.normalize(form, f"x{word}x")
        assert lexicon.pronunciations(text) == [("x", *letters, "x")]


def test_a_letter_with_endless_accents_is_unknown():
    with pytest.raises(ValueError, match="not in the lexicon"):
        Lexicon.from_characters(["\u0301", "\u0323"]).encode("e" + "\u0301\u0323" * 2000)


@PAIRS
def test_word_pieces(one, other):
    both, single = WordPieceLoss([one, other, " "]), WordPieceLoss([one, " "])
    assert both.pieces == (one, other, " ")
    assert both.align(torch.zeros(3, 4), f"{other} {one}").tokens == [1, 2, 0]
    assert single.align(torch.zeros(3, 3), f"{other} {one}").tokens == [0, 1, 0]
    decoder = BeamDecoder(single, lm=NGram.estimate([other], 1))
    assert decoder(said([0], 3))[0].words == [other]
    assert WordPieceLoss([other], lexicon=Lexicon({"w": [[one]]})).pieces == ((one,),)


@PAIRS
def test_sentencepiece_that_does_not_normalise(one, other):
    options = {"normalization_rule_name": "identity", "model_type": "char"}
    both, single = train_pieces([f"{one} {other}"], **options), train_pieces([one], **options)
    for word in (one, other):
        assert Lexicon.from_sentencepiece(both).encode(word) == both.encode(word)
        assert Lexicon.from_sentencepiece(single).encode(word) == single.encode(one)


@PAIRS
def test_between_a_lexicon_and_a_language_model(tmp_path, one, other):
    criterion = CTCLoss(lexicon=Lexicon({one: [["A"]], other: [["B"]]}))
    for words, (token, word) in itertools.product(
        ([one, other], [one]), enumerate([one, other], 1)
    ):
        lm = arpa(tmp_path / "lm", [*words, "<unk>"])
        (found,) = BeamDecoder(criterion, lm=lm)(said([token], 3))
        expected = lm.score([word if word in words else one])
        assert (found.words, found.lm_score) == ([word], pytest.approx(expected))

    lexicon = Lexicon({"w": [[one]]})
    assert (
        BeamDecoder(CTCLoss(lexicon=lexicon), Lexicon({"v": [[other]]}))(said([1], 2))[0].text
        == "v"
    )
    losses = [LFMMILoss(NGram.estimate([[each]], 2), lexicon=lexicon) for each in (one, other)]
    assert len({loss(said([1, 0, 1], 2), "w").item() for loss in losses}) == 1
