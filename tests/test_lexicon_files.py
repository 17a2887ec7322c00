"""Dictionaries as people edit them, and the directories that hold them."""

import gzip
import math
import re
import warnings

import pytest
from shared_data import FORMATS, SHARED, needs_samples

from asrloss import Lexicon

LINES = ["a AH", "at AE T", "cat K AE T", "tack T AE K", "act AE K T", "cut K AH T", "<UNK> spn"]
CLEAN = "\n".join(LINES) + "\n"
TABBED = [line.replace(" ", "\t", 1) for line in LINES]


def content(lexicon):
    """{word: {pronunciation: probability}}"""
    names = {i: token for token, i in lexicon.tokens.items()}
    return {
        word: {" ".join(names[i] for i in ids): round(math.exp(w), 9) for ids, w in slot}
        for word, slot in lexicon._speller.words.items()
    }


def as_written(lines):
    return {word: {" ".join(tokens): 1} for word, *tokens in map(str.split, lines)}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        text = text if isinstance(text, str) else "\n".join(text)
        (tmp_path / "lexicon.txt").write_text(text, encoding="utf-8")
        return Lexicon.from_file(tmp_path / "lexicon.txt", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "#added last week\n" + CLEAN,
        CLEAN + ";these came from the web\n// checked again\n% and again today\n#------\n",
        "word\tpronunciation\n" + "\n".join(TABBED),
        ";;; version 2\nWORD PHONES\n" + CLEAN,
        CLEAN.replace("cat K AE T", "cat K AE T #animal"),
        CLEAN.replace("cat K AE T", "cat\tK\tAE T").replace("tack T AE K", "\ttack T\tAE\tK"),
        [f"{line}\t# checked by us" for line in TABBED],
        [f"{line}\t#{i}" for i, line in enumerate(TABBED)],
        ["a\t1\t0.1\t1.0\t1.0\tAH", *TABBED[1:]],
        CLEAN + "; новые\n",
    ],
)
def test_the_same_as_the_clean_file(read, text):
    assert content(read(text)) == content(read(CLEAN))
    assert read(text).tokens == read(CLEAN).tokens


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("English dictionary\n\n" + CLEAN, "line 1: 'dictionary' is unlike the other tokens"),
        ("Русский словарь\n" + CLEAN, "line 1: 'словарь' is unlike"),
        ("My word list\n" + CLEAN, "line 1: 'word' is unlike"),
        ("Export report\nGenerated yesterday\n" + CLEAN * 2, "line 1: 'report' is unlike"),
        (CLEAN + "Total 7 words", "line 8: 'words' is unlike"),
        (CLEAN.replace("K AE T", "K AE T ; an animal"), "line 3: 'animal' is unlike"),
        ("#to do it\n" + CLEAN, "line 1: '#to' can be a word or start a comment"),
        (CLEAN.replace("K AE T", "K AE T#pet"), "line 3: 'T#pet' can be a token or start"),
        ([f"{line}\tchecked" for line in TABBED], "line 1: 'checked' seems to be in an extra"),
        ([f"{line}\t{i * 7}" for i, line in enumerate(TABBED)], "line 1: '0' seems"),
        ([line.replace("\t", "\tNOUN\t") for line in TABBED], "line 1: 'NOUN' seems"),
        (["\t".join(line.split("\t")[::-1]) for line in TABBED[1:6]], "line 1: 'at' seems"),
        ([f"{line} {i * 7}" for i, line in enumerate(LINES)], "line 1: '0' seems"),
        ([f"{i} {line}" for i, line in enumerate(LINES)], "line 1: '0' seems"),
        ([f"{line.split()[0]} {line}" for line in LINES], "line 1: 'a' seems"),
        ([f"{line}\t{tag}" for line in TABBED for tag in ("NN", "VB", "JJ")], "line 1: 'NN' seems"),
        ([*TABBED, "\tK AH"], "line 8: there is no word before the tab"),
    ],
)
def test_what_is_no_entry_is_refused(read, text, message):
    with pytest.raises(ValueError, match=rf"lexicon\.txt, {message}"):
        read(text)


@pytest.mark.parametrize(
    "lines",
    [
        ["SIL silence", *LINES, "[cough] throat"],
        [*LINES, "#CAT K AE T", ";TACK T AE K", "%CUT K AH T", "#NOISE nsn", "sil h#"],
        ["yes yes", "no no", "maybe perhaps", "stop cease"],
        ["yes yes |", "no no |"],
        ["a a |", "b b |", "ab a b |"],
        ["cat\tc a t\t|", "at\ta t\t|", "act\ta c t\t|"],
        ["ABANDON \u2581ABANDON", "AB \u2581A B", "ABS \u2581A B S", "AS \u2581A S", "S \u2581 S"],
        ["ma m a 1", "mo m o 3", "pa p a 4"],
        ["0 Z IH R OW", "1 W AH N", "2 T UW", "3 TH R IY", "4 F AO R", "5 F AY V"],
        ["\u718a xiong", "\u4f60 ni", "\u4f60\u597d ni hao", "\u597d hao", "\u5417 ma"],
        ["cat\tK\tAE\tT", "dog\tD\tAO\tG", "hi\tHH\tAY", "no\tN OW"],
        ["a AH", "\ufeff S P N"],
        ["yes yes sp", "no no sp", "maybe maybe sp"],
        ["0 zero |", "1 one |", "2 two |", "3 three |", "4 four |"],
        [f"{c}a{tone} {c} a {tone}" for c in "bdgkmnp" for tone in (55, 35, 214)],
    ],
)
@pytest.mark.filterwarnings("error")
def test_unusual_entries_are_entries(read, lines):
    assert content(read(lines)) == as_written(lines)


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ([*LINES, "uh HESITATION"], 8),
        ([*LINES, "%uh hesitation"], 8),
        ([*LINES, "%HESITATION EH M"], 8),
        (["a a", "it's i t <apostrophe> s", "it i t", "sit s i t"], 2),
        (["a \u2581a", "at \u2581a t", "; \u2581semicolon", "it \u2581it"], 3),
        (["cat\tK AE\tT", "dog\tD AO\tG"], 1),
        ([f"{line}\tsp" for line in TABBED], 1),
        (["ma m a 55", "mo m o 214", "pa p a 51"], 1),
    ],
)
def test_doubtful_entries_are_kept_with_a_warning(read, lines, line):
    with pytest.warns(UserWarning, match=rf"lexicon\.txt, line {line}: .* read as a word"):
        lexicon = read(lines)
    assert content(lexicon) == as_written(lines)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert content(read(lines, tokens=lexicon.tokens)) == as_written(lines)


def test_a_table_settles_every_doubt_and_names_the_line(read):
    tokens = ["<blk>", "AH", "AE", "T", "K", "spn", "dictionary"]
    assert read("English dictionary\n" + CLEAN, tokens=tokens).encode("English") == [6]
    with pytest.raises(ValueError, match="line 1: 'My' has the token 'list', which is not in"):
        read("My list\n" + CLEAN, tokens=tokens)


def test_removing_stress(read):
    text = "a 0.5 AH0\na 0.9 AH1\na 0.1 EY1\nma m a1\nuh ah2_S\nit \u02c8i t\nto \u02cc t u"
    assert content(read(text, remove_stress=True)) == {
        "a": {"AH": 0.9, "EY": 0.1},
        "ma": {"m a1": 1},
        "uh": {"ah_S": 1},
        "it": {"i t": 1},
        "to": {"t u": 1},
    }
    assert read("a AH0", tokens=["<blk>", "AH"], remove_stress=True).encode("a") == [1]


def test_many_variants_of_one_word(read):
    lexicon = read(f"a {' '.join(f'{i:b}'.translate({48: 'A', 49: 'B'}))}" for i in range(20_000))
    assert len(lexicon.pronunciations("a")) == 20_000


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["der Hund cat"], "become '<UNK>'"),
        (["Hund"] * 10, "become '<UNK>'"),
        (["CAT"], "letter case"),
        (["a cat barks", "Hund", *["a cat"] * 5, "Hund"], None),
    ],
)
def test_a_warning_when_most_words_are_unknown(read, texts, message):
    lexicon = read(CLEAN, oov="<UNK>")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for text in texts:
            lexicon.encode(text)
    assert [message in str(each.message) for each in caught] == ([True] if message else [])


def folder(path, files):
    for name, text in files.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(text, encoding="utf-8")
    return path


PLACED = ["sil", *(f"{phone}_{place}" for phone in ("sil", "A", "B") for place in "BEIS")]
KALDI = {
    "phones.txt": "".join(f"{s} {i}\n" for i, s in enumerate(["<eps>", *PLACED, "#0", "#1"])),
    "oov.txt": "<UNK>\n",
    "phones/optional_silence.txt": "sil\n",
}


@pytest.mark.parametrize(
    "files",
    [
        {
            "phones/align_lexicon.txt": "<UNK> <UNK> sil_S\n<eps> <eps> sil\na a A_S\n"
            "abba abba A_B B_I B_I A_E\n"
        },
        {"lexicon.txt": "<UNK> sil\na A\nabba A B B A\n"},
        {"lexiconp.txt": "<UNK> 1 sil_S\na 1 A_S\nabba 1 A_B B_I B_I A_E", "lexicon.txt": "b B"},
    ],
)
def test_a_kaldi_lang_directory(tmp_path, files):
    lexicon = Lexicon.from_lang(folder(tmp_path, KALDI | files))
    assert content(lexicon) == {
        "<UNK>": {"sil_S": 1},
        "a": {"A_S": 1},
        "abba": {"A_B B_I B_I A_E": 1},
    }
    assert lexicon.tokens == {token: i for i, token in enumerate(PLACED, 1)}
    assert (lexicon.silence, lexicon.oov) == ("sil", "<UNK>")
    plain = Lexicon.from_lang(str(tmp_path), silence=None, oov=None)
    assert (plain.silence, plain.oov) == (None, None)


def test_a_kaldi_dict_directory(tmp_path):
    files = {"lexiconp.txt": "a 0.5 AH0\na 1 EY1\n", "optional_silence.txt": "SIL"}
    lexicon = Lexicon.from_lang(folder(tmp_path, files), silence_prob=0.2, remove_stress=True)
    assert content(lexicon) == {"a": {"AH": 0.5, "EY": 1}}
    assert (dict(lexicon.tokens), lexicon.silence_prob) == ({"AH": 1, "EY": 2, "SIL": 3}, 0.2)


def test_an_icefall_lang_directory(tmp_path):
    files = {
        "tokens.txt": "<blk> 0\n<sos/eos> 1\n<unk> 2\n\u2581 3\n1 4\n\u2581A 5\n#0 6\n#1 7\n",
        "lexicon.txt": "A \u2581A\n1 1 \u2581A\n<UNK> \u2581 <unk>\n",
    }
    lexicon = Lexicon.from_lang(folder(tmp_path, files), oov="<UNK>")
    assert lexicon.encode("A 1 B") == [5, 4, 5, 3, 2]
    assert (lexicon.num_tokens, lexicon.silence, lexicon._blank) == (5, None, 0)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has none of lexiconp.txt, lexicon.txt"),
        ({"phones/align_lexicon.txt": "a a A_S\nb B_S"}, "line 2: each line must start with its"),
        ({"lexicon.txt": "a A\nac A C"}, "line 2: 'ac' has the token 'C'"),
        ({"lexicon.txt": "a A", "oov.txt": "a b"}, r"oov\.txt: must hold one symbol"),
    ],
)
def test_bad_lang_directories(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        Lexicon.from_lang(folder(tmp_path, KALDI | files))
    with pytest.raises(ValueError, match="from_file"):
        Lexicon.from_lang(tmp_path / "phones.txt")


REAL = [*sorted(FORMATS.glob("lexicon/*")), *SHARED.glob("text/cmudict*")]


@needs_samples
@pytest.mark.parametrize("path", REAL, ids=lambda path: path.name)
@pytest.mark.filterwarnings("error")
def test_every_entry_of_the_real_lexicons(path):
    data = path.read_bytes()
    text = gzip.decompress(data).decode("latin-1") if path.suffix == ".gz" else data.decode()
    expected = {}
    for line in text.splitlines():
        if line.strip() and not line.startswith(";;;"):
            word, *fields = line.partition(" # ")[0].split()
            numbers = [float(field) for field in fields if "." in field]
            variants = expected.setdefault(re.sub(r"\(\d\)$", "", word), {})
            spelling = " ".join(fields[len(numbers) :])
            variants[spelling] = max([*numbers, 1][0], variants.get(spelling, 0))
    assert (
        content(Lexicon.from_file(path, encoding="latin-1" if path.suffix == ".gz" else None))
        == expected
    )


@needs_samples
def test_real_tables_of_tokens():
    for path in FORMATS.glob("symbols/*"):
        rows = [line.split() for line in path.read_text("utf-8").splitlines()]
        expected = {row[0]: int(row[1]) if row[1:] else i for i, row in enumerate(rows)}
        expected = {s: i for s, i in expected.items() if not re.fullmatch(r"<eps>|<blank>|#\d+", s)}
        assert Lexicon({"a": [[max(expected)]]}, tokens=path).tokens == expected
    lexicon = Lexicon.from_file(
        FORMATS / "lexicon/kaldi_small_lexiconp.txt",
        tokens=FORMATS / "symbols/kaldi_small_phones.txt",
        silence="sil",
    )
    assert lexicon.pronunciations("blue") == [("B_B", "L_I", "UW_E")]
