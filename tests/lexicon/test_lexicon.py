import copy
import math
import pickle

import pytest
from pieces import train_pieces

from asrloss.lexicon._lexicon import Lexicon

ENTRIES = {"a": [["AH"], ["EY"]], "cat": [["K", "AE", "T"]], "<UNK>": [["SPN"]]}


@pytest.fixture
def write(tmp_path):
    def write(text, name="lexicon.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def weighted(lexicon, word):
    """{pronunciation: probability}"""
    (slot,), _ = lexicon._spell(word, 0)
    names = {i: token for token, i in lexicon.tokens.items()}
    assert len(dict(slot)) == len(slot)
    return {" ".join(names[i] for i in ids): pytest.approx(math.exp(w)) for ids, w in slot}


def test_tokens_are_numbered_from_one_in_sorted_order():
    lexicon = Lexicon(ENTRIES, silence="SIL", silence_prob=0.2)
    assert lexicon.tokens == {"AE": 1, "AH": 2, "EY": 3, "K": 4, "SIL": 5, "SPN": 6, "T": 7}
    assert (lexicon.num_tokens, lexicon.silence, lexicon.silence_prob) == (7, "SIL", 0.2)
    assert lexicon._used_ids == frozenset(range(1, 8))
    assert lexicon.pronunciations("a") == [("AH",), ("EY",)]
    assert lexicon.encode(" a\tcat\n") == [2, 4, 1, 7]
    assert lexicon._spell("a cat", 0) == ([(((2,), 0), ((3,), 0)), (((4, 1, 7), 0),)], 0)
    assert lexicon._spell("", 0) == ([], 0)
    with pytest.raises(TypeError):
        lexicon.tokens["X"] = 8


def test_entries_with_probabilities_and_duplicates():
    lexicon = Lexicon({"a": {("AH",): 0.5, ("EY",): 0.25}, "b": [["B"], ("B",)]})
    assert weighted(lexicon, "a") == {"AH": 0.5, "EY": 0.25}
    assert weighted(lexicon, "b") == {"B": 1}


def test_words_are_split_and_normalised_alike_everywhere(write):
    text = "de\u0301ja\u0300\u00a0vu é v\n"
    entries = {"de\u0301ja\u0300\u00a0vu": [["é", "v"]]}
    for lexicon in (Lexicon.from_file(write(text)), Lexicon(entries)):
        for word in ("déjà\u00a0vu", "de\u0301ja\u0300\u00a0vu"):
            assert lexicon.pronunciations(word) == [("é", "v")]
    assert Lexicon(entries, tokens=["v", "e\u0301"]).encode("déjà\u00a0vu") == [1, 0]


def test_unknown_word():
    lexicon = Lexicon(ENTRIES)
    with pytest.raises(ValueError, match="'dog' in utterance 3 is not in the lexicon; pass oov="):
        lexicon._spell("a dog", 3)
    with pytest.raises(ValueError, match=r"'CAT'.*'cat', in another letter case"):
        lexicon.encode("CAT")
    with pytest.raises(ValueError, match="'dog'"):
        lexicon.pronunciations("dog")
    with pytest.raises(ValueError, match="one word"):
        lexicon.pronunciations("a cat")
    with pytest.raises(TypeError, match="utterance 2"):
        lexicon._spell(["a"], 2)


@pytest.mark.parametrize(
    ("oov", "spelled", "num_tokens"),
    [("<UNK>", ["SPN"], 6), ("a", ["AH", "EY"], 6), ("SPN", ["SPN"], 6), ("NEW", ["NEW"], 7)],
)
def test_oov_is_a_word_a_token_or_a_new_token(oov, spelled, num_tokens):
    lexicon = Lexicon(ENTRIES, oov=oov)
    assert lexicon.pronunciations("dog") == [(token,) for token in spelled]
    assert lexicon._spell("dog a <UNK> dog", 0)[1] == 2
    assert (lexicon.num_tokens, len(lexicon._used_ids)) == (num_tokens, num_tokens)


def test_oov_does_not_hide_a_change_of_case():
    with pytest.warns(UserWarning, match="letter case"):
        assert Lexicon(ENTRIES, oov="<UNK>")._spell("A CAT", 0)[1] == 2


@pytest.mark.parametrize(
    ("entries", "options", "error", "message"),
    [
        ("lexicon.txt", {}, TypeError, "from_file"),
        ({}, {}, ValueError, "empty"),
        ({"cat": ["K", "AE"]}, {}, TypeError, "'cat'.*list of pronunciations"),
        ({"cat": [[1, 2]]}, {}, TypeError, "'cat'.*token strings"),
        ({"cat": []}, {}, ValueError, "'cat'.*no pronunciation"),
        ({"cat": [[]]}, {}, ValueError, "'cat'.*real tokens"),
        ({"cat": [["<eps>"]]}, {}, ValueError, "'cat'.*real tokens"),
        ({"a b": [["A"]]}, {}, ValueError, "'a b'.*space"),
        ({"a": {("A",): 0}}, {}, ValueError, "probability 0"),
        (ENTRIES, {"oov": "<unk>"}, ValueError, "writes it '<UNK>'"),
        (ENTRIES, {"silence": "spn"}, ValueError, "writes it 'SPN'"),
        (ENTRIES, {"silence": "<blk>"}, ValueError, "silence"),
        (ENTRIES, {"silence": 3}, TypeError, "silence"),
        (ENTRIES, {"silence_prob": 1.5}, ValueError, "silence_prob"),
        (ENTRIES, {"silence_prob": math.nan}, ValueError, "silence_prob"),
        (ENTRIES, {"tokens": ["AH"]}, ValueError, "'EY' of 'a' is not in tokens"),
        ({"a": [["A"]]}, {"tokens": ["A"], "silence": "SIL"}, ValueError, "silence 'SIL'"),
        ({"a": [["A"]]}, {"tokens": ["A"], "oov": "?"}, ValueError, r"oov '\?'"),
        (ENTRIES, {"tokens": ["A", "A"]}, ValueError, "two ids, 0 and 1"),
        (ENTRIES, {"tokens": {"A": 1, "B": 1}}, ValueError, "both have id 1"),
        (ENTRIES, {"tokens": {"A": -1}}, ValueError, "-1"),
        (ENTRIES, {"tokens": {1: "A"}}, TypeError, "a string and its id"),
        (ENTRIES, {"tokens": {"A"}}, TypeError, "not set"),
    ],
)
def test_bad_arguments(entries, options, error, message):
    with pytest.raises(error, match=message):
        Lexicon(entries, **options)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"<blk>": 0, "B": 5, "A": 2, "#0": 6}, {"A": 2, "B": 5}),
        (["<pad>", "B", "A"], {"<pad>": 0, "B": 1, "A": 2}),
        (["A", "B", "<blank>"], {"A": 0, "B": 1}),
        ("<eps> 0\nB\t2\n\nA 1 \n#0 3\n#1 4", {"A": 1, "B": 2}),
        ("B\n'\nA\n\n", {"B": 0, "'": 1, "A": 2}),
        ("  0\nA 1\nB 2\n", {" ": 0, "A": 1, "B": 2}),
    ],
)
def test_fixed_ids(write, table, expected):
    tokens = write(table, "tokens.txt") if isinstance(table, str) else table
    lexicon = Lexicon({"ab": [["A", "B"]]}, tokens=tokens)
    assert list(lexicon.tokens.items()) == list(expected.items())
    assert lexicon.encode("ab") == [expected["A"], expected["B"]]
    assert lexicon._used_ids == {expected["A"], expected["B"]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("A 1\nB 2\nC\n", "line 3: expected a symbol and its id"),
        ("1 A\n2 B\n", "line 1: expected a symbol and its id"),
        ("A\t-2.5\n", "line 1: expected a symbol and its id"),
        ("A\n \nB\n", "line 2: in a table without ids"),
        ("A 1\nB 1\n", "line 2.*both have id 1"),
        ("A 94802\nB 51860\n", "line 1.*counts"),
        ("<eps> 0\n", "no tokens"),
    ],
)
def test_bad_symbol_tables(write, table, message):
    with pytest.raises(ValueError, match=rf"tokens\.txt.*{message}"):
        Lexicon({"a": [["A"]]}, tokens=str(write(table, "tokens.txt")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a AH\na(2) EY\n\na\tAH \na(1)  O", {"a": {"AH": 1, "EY": 1, "O": 1}}),
        ("(2) T UW\n(a A\n", {"(2)": {"T UW": 1}, "(a": {"A": 1}}),
        ("a 0.2 AH\na 1 EY\na 0.5 AH\na 1e-1 AH\n", {"a": {"AH": 0.5, "EY": 1}}),
        ("a 1 AH\nb 1 B\n", {"a": {"AH": 1}, "b": {"B": 1}}),
        (
            "a\t0.5\t0.1\t1.2\t1\tAH\nb B\nc 0.25 3 5\n",
            {"a": {"AH": 0.5}, "b": {"B": 1}, "c": {"3 5": 0.25}},
        ),
        ("a 3 T\nb 1 5\nc { r\\\n", {"a": {"3 T": 1}, "b": {"1 5": 1}, "c": {"{ r\\": 1}}),
        ("a 1 7\nb 12 4\n", {"a": {"1 7": 1}, "b": {"12 4": 1}}),
        ("one 1\ntwo 2\n", {"one": {"1": 1}, "two": {"2": 1}}),
        ('"QUOTE K\n,COMMA K\n', {'"QUOTE': {"K": 1}, ",COMMA": {"K": 1}}),
        ("ab\ta b |\n", {"ab": {"a b |": 1}}),
        ("a A #1\nb A #2\n", {"a": {"A": 1}, "b": {"A": 1}}),
        (
            ";;; a note\n## more\n# my words\n#\n;SEMI S\n#HASH H # a name\nb B # place, dutch\n",
            {";SEMI": {"S": 1}, "#HASH": {"H": 1}, "b": {"B": 1}},
        ),
        ("# H A\nha H A\n", {"#": {"H A": 1}, "ha": {"H A": 1}}),
        ("a\tA\nb B\tA\nc\tB\n", {"a": {"A": 1}, "b": {"B A": 1}, "c": {"B": 1}}),
    ],
)
def test_files(write, text, expected):
    lexicon = Lexicon.from_file(write(text))
    assert {word: weighted(lexicon, word) for word in lexicon._speller.words} == expected
    spellings = [spelling for variants in expected.values() for spelling in variants]
    assert set(lexicon.tokens) == set(" ".join(spellings).split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a A\n\nb\n", "line 3: 'b' has no pronunciation"),
        ("a 0.5 A\nb 0.5\n", "line 2: 'b' has no pronunciation"),
        ("a A\nb # to do\n", "line 2: 'b' has no pronunciation"),
        ("a 1.5 A\n", "line 1.*probability 1.5"),
        ("a 0.0 A\n", "line 1.*probability 0.0"),
        ("a -0.7 A\n", "line 1.*probability -0.7"),
        ("a 0,5 A\n", "line 1.*probability 0,5"),
        ("a 0.5 0.5 A\n", "line 1.*0, 1 or 4 numbers"),
        ("a A 0.5\n", "line 1.*0, 1 or 4 numbers"),
        ("a 0.5 0 1 1 A\n", "line 1.*silence columns"),
        ("a 0.5 A\nb B\nc 1 A\n", "line 3.*probabilities=True"),
        ("a A\nb 1 B\n", "line 2.*probabilities=True"),
        ("a 12 A\nb 7 B\n", "line 1.*probabilities=True"),
        ("a A\nb A # A\n", "line 2.*a token or the start of a comment"),
        ("a [a] A\n", "line 1.*HTK"),
        ("a <eps>\n", "line 1.*not a real token"),
        ("a\tA\nnew york\tN Y\n", "line 2.*'new' has a tab before 'N'"),
        ("at,AE T\nto,T UW\n", "line 1.*CSV"),
        ("at 1.0;AE T\nto 1.0;T UW\n", "line 1.*CSV"),
        ('"at"\t"AE T"\n"to"\t"T UW"\n', "line 1.*CSV"),
        ("a A\nat AE\u00a0T\n", "line 2.*plain spaces"),
        ("a 1.0 A\nat\u00a00.5 AE T\n", "line 2.*no-break"),
        ("a A\nat\u00a0AE\u00a0T\n", "line 2.*no-break"),
        (";;; nothing\n", "no words"),
    ],
)
def test_bad_files(write, text, message):
    with pytest.raises(ValueError, match=rf"lexicon\.txt.*{message}"):
        Lexicon.from_file(write(text))


def test_options_settle_an_ambiguous_file(write):
    path = write("a A\nb 1 B\n")
    assert weighted(Lexicon.from_file(path, probabilities=True), "b") == {"B": 1}
    assert weighted(Lexicon.from_file(path, probabilities=False), "b") == {"1 B": 1}
    assert weighted(Lexicon.from_file(write("a A .5\n"), probabilities=False), "a") == {"A .5": 1}
    assert Lexicon.from_file(write("b A # A\n"), tokens=["A", "#"]).encode("b") == [0, 1, 0]


def test_characters():
    lexicon = Lexicon.from_characters("ba'")
    assert lexicon.tokens == {" ": 1, "'": 2, "a": 3, "b": 4}
    assert lexicon._spell(" ab  a ", 0) == ([(((3, 4), 0),), (((1, 3), 0),)], 0)
    assert lexicon.pronunciations("b'a") == [("b", "'", "a")]
    assert Lexicon.from_characters(set("a b"), word_separator=None).encode("a b") == [1, 2]
    with pytest.raises(ValueError, match="'cab' in utterance 1 has the character 'c'"):
        lexicon._spell("a cab", 1)
    with pytest.raises(ValueError, match="single characters, not 'ab'"):
        Lexicon.from_characters(["ab"])


def test_characters_of_an_existing_model():
    vocabulary = {"<pad>": 0, "<s>": 1, "<unk>": 2, "|": 3, "B": 4, "A": 5}
    lexicon = Lexicon.from_characters(
        vocabulary, tokens=vocabulary, word_separator="|", oov="<unk>"
    )
    assert lexicon.tokens == vocabulary
    assert lexicon._used_ids == {2, 3, 4, 5}
    assert lexicon.encode("AB A??") == [5, 4, 3, 5, 2, 2]
    assert lexicon._spell("AB A??", 0)[1] == 1
    with pytest.raises(ValueError, match="word_separator ' ' is not in tokens"):
        Lexicon.from_characters("AB", tokens=vocabulary)


def test_accents_as_one_character_or_two():
    for word in ("é", "e\u0301"):
        assert Lexicon.from_characters("e\u0301").pronunciations(word) == [("é",)]
        assert Lexicon.from_characters(["e", "\u0301"]).pronunciations(word) == [("e", "\u0301")]


@pytest.mark.parametrize(
    "options",
    [{}, {"add_dummy_prefix": False}, {"user_defined_symbols": ["<blk>"], "unk_id": 3}],
)
def test_sentencepiece(tmp_path, options):
    processor = train_pieces(**options)
    (tmp_path / "bpe.model").write_bytes(processor.serialized_model_proto())
    for model in (processor, processor.serialized_model_proto(), tmp_path / "bpe.model"):
        lexicon = Lexicon.from_sentencepiece(model)
        assert lexicon.encode("the rat\tsat") == processor.encode("the rat sat")
        assert len(lexicon._spell("the rat sat", 0)[0]) == 3
        assert lexicon.pronunciations("hats") == [tuple(processor.encode("hats", out_type=str))]
        assert lexicon._used_ids.isdisjoint({0, 1, 2, processor.unk_id()})
        assert "<blk>" not in lexicon.tokens


def test_sentencepiece_unknowns_and_other_ids(write):
    processor = train_pieces()
    with pytest.raises(ValueError, match="'zoo' in utterance 4 cannot be spelled"):
        Lexicon.from_sentencepiece(processor)._spell("the zoo", 4)
    pieces = ["<blank>", *(processor.id_to_piece(i) for i in range(24))]
    lexicon = Lexicon.from_sentencepiece(processor, tokens=pieces, oov="<unk>")
    assert lexicon.encode("the zoo") == [i + 1 for i in processor.encode("the zoo")]
    assert lexicon._spell("zoo the the zoo", 0)[1] == 2
    with pytest.raises(ValueError, match="only 1 of"):
        Lexicon.from_sentencepiece(processor, tokens=["a"])
    for text in ("a 0\n", ""):
        with pytest.raises(ValueError, match=r"bpe\.vocab is not a SentencePiece model"):
            Lexicon.from_sentencepiece(write(text, "bpe.vocab"))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Lexicon(ENTRIES, silence="SIL", silence_prob=0.3, oov="<UNK>"),
        lambda: Lexicon.from_characters("act", word_separator="|", oov="?"),
        lambda: Lexicon.from_sentencepiece(train_pieces(), oov="<unk>"),
    ],
    ids=["dictionary", "characters", "pieces"],
)
def test_copies(make, clone):
    lexicon = make()
    spelled = lexicon._spell("a cat zoo", 0)
    other = clone(lexicon)
    assert other._spell("a cat zoo", 0) == spelled
    for name in ("tokens", "silence", "silence_prob", "oov", "_used_ids"):
        assert getattr(other, name) == getattr(lexicon, name)
    with pytest.raises(ValueError, match="format 2"):
        other.__setstate__({**lexicon.__getstate__(), "version": 2})
