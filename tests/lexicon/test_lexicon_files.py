"""Dictionaries as people edit them, and the directories that hold them."""

import gzip
import itertools
import math
import pickle
import random
import re
import warnings

import pytest
from shared_data import FORMATS, SHARED, needs_samples

from asrloss import Lexicon

pytestmark = pytest.mark.sanitized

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
        "# added last week\n" + CLEAN + "#\n# to do\n# 2024-01-05\n#------\n# ======\n## more\n",
        "word\tpronunciation\n" + "\n".join(TABBED),
        ";;; version 2\nWORD PHONES\n" + CLEAN,
        CLEAN.replace("cat K AE T", "cat K AE T # pet") + "# cart K AA R T\n",
        CLEAN.replace("tack T AE K", "\ttack T AE K\t"),
        CLEAN.replace(" ", "\t"),
        [f"{line}\t# checked by us" for line in TABBED],
        ["a\t1\t0.1\t1.0\t1.0\tAH", *TABBED[1:]],
        CLEAN + "# новые\n",
    ],
    ids=range(9),
)
def test_the_same_as_the_clean_file(read, text):
    assert content(read(text)) == content(read(CLEAN))
    assert read(text).tokens == read(CLEAN).tokens


def invented(phones, size):
    """A dictionary in which, as in a real one, the same few tokens come again and again."""
    rng = random.Random(0)
    return [f"w{i}\t{' '.join(rng.choices(phones.split(), k=2 + i % 4))}" for i in range(size)]


DICTIONARIES = {
    "two lines": ["cat K AE T", "dog D AO G"],
    "small": LINES,
    "tonal": ["ma1 m a1", "ma3 m a3", "ai4 ai4", "bi2 b i2", "wu3 u3"],
    "letters": ["cat c a t |", "dog d o g |", "act a c t |"],
    "ARPAbet": invented("AH0 AE1 K T D SH NG", 200),
    "X-SAMPA": invented("a @ 3 4 5 tS A: r\\ k", 200),
    "IPA": invented("ə æ t\u0283 k t d ŋ", 200),
}
TITLES = [
    "Version 2",
    "Version 1",
    "version 3",
    "Version v2",
    "Release 0.7b",
    "Part II",
    "Version 2.0",
    "Version 2\nRelease 2",
    "Created 2024-01-05",
    "Version 2 (en)",
    "n = 120",
    "English dictionary",
    "Русский словарь",
    "版本 20",
    "My word list",
    "Export report\nGenerated yesterday",
    "Total 7 words",
    "word\tphones\tnotes",
    "#added last week",
    "// checked again",
    "% to do",
    "Lexicon",
]


@pytest.mark.parametrize("name", DICTIONARIES)
def test_a_title_is_refused_wherever_it_is(read, name):
    lines = DICTIONARIES[name]
    assert content(read(lines)) == as_written(lines)
    for title, place in itertools.product(TITLES, (0, len(lines) // 2, len(lines))):
        with pytest.raises(ValueError, match=rf"lexicon\.txt, line {place + 1}: "):
            read([*lines[:place], title, *lines[place:]])


@pytest.mark.parametrize("title", ["lexicon v2", "PART II", "my lex", "EN US"])
def test_in_a_large_dictionary_every_line_shares_a_token(read, title):
    for name in ("ARPAbet", "X-SAMPA", "IPA"):
        with pytest.raises(ValueError, match=r"line 1: .* unlike the other tokens.*tokens="):
            read([title, *DICTIONARIES[name]])


@pytest.mark.parametrize("name", DICTIONARIES)
def test_titles_do_not_vouch_for_each_other(read, name):
    lines = ["English dictionary", *DICTIONARIES[name], "Extra dictionary entries"]
    with pytest.raises(ValueError, match="line 1: 'English' has 'dictionary'"):
        read(lines)


@pytest.mark.parametrize(
    ("name", "comment"),
    [
        ("two lines", "COW K AW"),
        ("ARPAbet", "COW K AW1"),
        ("ARPAbet", "COW 0.5 K AW1"),
        ("letters", "cow c o w |"),
        ("IPA", "a to z"),
    ],
)
def test_a_comment_that_may_be_an_entry_adds_no_word(read, name, comment):
    lines = DICTIONARIES[name]
    clean = read(lines)
    with pytest.raises(ValueError, match=r"line 1: '#' is a word, .* ';;;'.*tokens="):
        read([f"# {comment}", *lines])
    for lexicon in (
        read([f";;; {comment}", *lines]),
        read([f"# {comment}", *lines], tokens=clean.tokens),
    ):
        assert (content(lexicon), lexicon.tokens) == (content(clean), clean.tokens)


def test_the_word_hash_with_a_probability(read):
    for tokens in (None, ["A", "H"]):
        assert content(read("# 0.25 H A\nha 1.0 H A", tokens=tokens))["#"] == {"H A": 0.25}


@pytest.mark.parametrize("name", DICTIONARIES)
@pytest.mark.parametrize("end", [" noun", " (noun)", " (n)", " 14", " // pet", "\xa0", "\x1a"])
def test_a_remark_is_refused_on_one_line_or_several(read, name, end):
    lines = DICTIONARIES[name]
    for count in (1, min(len(lines) // 2, 2), min(len(lines) // 2, 9)):
        with pytest.raises(ValueError, match=r"lexicon\.txt, line 1: .*tokens="):
            read([*(line + end for line in lines[:count]), *lines[count:]])


@pytest.mark.parametrize("end", [" noun", " n", " // PET"])
def test_a_remark_on_every_line(read, end):
    with pytest.raises(ValueError, match=r"lexicon\.txt, line 1: .*tokens="):
        read([line + end for line in LINES])


def test_the_error_names_the_stray_line_and_not_a_comment(read):
    with pytest.raises(ValueError, match="line 8: 'English' has 'dictionary'"):
        read(["a AH # place, danish", *LINES[1:], "English dictionary", "Extra dictionary entries"])


@pytest.mark.parametrize("column", ["noun", "n", "s", "12", "0.5", "u s"])
def test_an_extra_column_is_refused_however_late(read, column):
    lines = invented("u s e a t", 6000)
    for spelling in ("u s e", "u"):
        with pytest.raises(ValueError, match=r"lexicon\.txt, line 6001: 'use' has"):
            read([*lines, f"use\t{spelling}\t{column}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("K AE T", "K AE T ; an animal"), "line 3: 'cat' has 'animal', which is"),
        ("Version 1.0 final\n" + CLEAN, "line 1: 'Version' has 'final', which is"),
        (CLEAN.replace("K AE T", "K AE T#pet"), "line 3: 'cat' has 'T#pet', which is"),
        ([f"{line}\tchecked" for line in TABBED], "line 1: 'a' has a tab before 'checked'"),
        ([f"{line}\t{i * 7}" for i, line in enumerate(TABBED)], "line 1: 'a' has a tab before '0'"),
        ([line.replace("\t", "\tNOUN\t") for line in TABBED], "line 1: 'a' has a tab before 'AH'"),
        ([*TABBED, "ta\t5\tT AH"], "line 8: 'ta' has a tab before 'T'"),
        (
            ["\t".join(line.split("\t")[::-1]) for line in TABBED[1:6]],
            "line 1: 'AE' has a tab before",
        ),
        ([f"{line} {i * 7}" for i, line in enumerate(LINES)], "line 1: .* end in another column"),
        ([f"{i} {line}" for i, line in enumerate(LINES)], "line 4: '3' has 'tack'"),
        ([f"{line.split()[0]} {line}" for line in LINES], "line 4: 'tack' has 'tack'"),
        ([*TABBED, "\tK AH"], "line 8: 'K' is a token, and there is no word before the tab"),
        (CLEAN.replace(" ", "\t") + "ta\tT AH\tn", "line 8: 'ta' has a tab before 'n'"),
        (CLEAN.replace(" ", "\t") + "ta\tT\tAE\tn", "line 8: 'ta' has a tab before 'n'"),
        (CLEAN.replace(" ", "\t").replace("\n", "\tNOUN\n"), "line 1: 'a' has a tab before 'NOUN'"),
        ("yes\tY\nno\tN\tX", "line 2: 'no' has a tab before 'X'"),
    ],
    ids=range(16),
)
def test_other_columns_are_refused(read, text, message):
    with pytest.raises(ValueError, match=rf"lexicon\.txt, {message}"):
        read(text)


@pytest.mark.parametrize(
    "lines",
    [
        ["SIL silence", *LINES, "[cough] throat"],
        [*LINES, "#CAT K AE T", ";TACK T AE K", "%CUT K AH T", "#NOISE nsn", "sil h#"],
        [*LINES, "# HH AE SH", "hush HH AH SH", "; K AH", "% P ER T", "// T AE K"],
        [*LINES, ";;; T AE", "#1 W AH N"],
        ["ni n i3", "nihao n i3 h ao3", "\u5e84 zh uang4", "Zhuang-zu zh uang4 z u2"],
        ["Yes Y", "No N"],
        ["a\u200cb a \u200c b", "ab a b"],
        [*invented("a t k", 50), "uh-oh a \u0294 a", "'ll \u026b"],
        [*LINES, "%HESITATION EH M", "<s> sil", "</s> sil", "<eps> sil", "#0 sil"],
        ["park p #1 k"],
        ["park p #1 k", "car k #1", "dog d Q g", "art #0 t"],
        ["yes yes", "no no"],
        ["stop cease", "maybe perhaps"],
        ["yes yes |", "no no |"],
        ["a a |", "b b |", "ab a b |"],
        ["earn 3 n", "earl 3 5", "cat k { t", "a @"],
        ["a 170", "b 300", "c 5 12"],
        ["ABANDON \u2581ABANDON", "AB \u2581A B", "ABS \u2581A B S", "AS \u2581A S", "S \u2581 S"],
        ["ma m a 1", "mo m o 3", "papa p a 4 p a 5"],
        ["0 Z IH R OW", "1 W AH N", "2 T UW", "3 TH R IY", "4 F AO R", "5 F AY V"],
        ["\u718a xiong", "\u4f60 ni", "\u4f60\u597d ni hao", "\u597d hao", "\u5417 ma"],
        ["cat\tK\tAE\tT", "dog\tD\tAO\tG", "hi\tHH\tAY", "no\tN OW"],
        ["a AH", "\ufeff S P N"],
        ["a AH0", "b B", "sil sil"],
        ["yes yes sp", "no no sp", "maybe maybe sp"],
        ["0 zero |", "1 one |", "2 two |", "3 three |", "4 four |"],
    ],
    ids=range(26),
)
@pytest.mark.filterwarnings("error")
def test_unusual_entries_are_entries(read, lines):
    assert content(read(lines)) == as_written(lines)


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ([*LINES, "uh HESITATION"], 8),
        ([*LINES, "%uh hesitation"], 8),
        ([*LINES, "ta T # AH"], 8),
        (["a a", "it's i t <apostrophe> s", "it i t", "sit s i t"], 2),
        (["a \u2581a", "at \u2581a t", "; \u2581semicolon", "it \u2581it"], 3),
        (["cat\tK AE\tT", "dog\tD AO\tG"], 1),
        (["cat\tc a t\t|", "at\ta t\t|"], 1),
        (["ma m a 55", "mo m o 214", "pa p a 51"], 1),
        (["cat k { t", "car k #1"], 2),
        (["# jing3 hao4", "\u4f60 ni3", "\u597d hao3"], 1),
        (["# \u2581hash", "cat \u2581c at"], 1),
        ([*LINES, "# HH AE SH"], 8),
        (["earn 3 n", "err 3", "cat k { t"], 2),
        (["a A", "b B \u200b"], 2),
    ],
    ids=range(14),
)
def test_doubtful_entries_are_read_once_their_tokens_are_listed(read, lines, line):
    with pytest.raises(ValueError, match=rf"lexicon\.txt, line {line}: .*tokens="):
        read(lines)
    tokens = sorted({token for line in lines for token in line.split()[1:]})
    lexicon = read(lines, tokens=tokens)
    assert (content(lexicon), list(lexicon.tokens)) == (as_written(lines), tokens)


def test_disambiguation_symbols(read, tmp_path):
    expected = as_written(["a A", "to T U", "two T U", "at A T"])
    assert content(read("a A #1\nto T U #1\ntwo T U #2\nat A T")) == expected
    lexicon = read("a A #1\nat A T", tokens=["<eps>", "A", "T", "#0", "#1"])
    assert (content(lexicon), lexicon.tokens) == (as_written(["a A", "at A T"]), {"A": 1, "T": 2})
    (tmp_path / "lexiconp_disambig.txt").write_text("a 0.5 A #1")
    assert content(Lexicon.from_file(tmp_path / "lexiconp_disambig.txt")) == {"a": {"A": 0.5}}


def test_a_token_that_looks_like_a_disambiguation_symbol(tmp_path):
    files = {"lexicon.txt": "park p #1 k", "tokens.txt": "<eps> 0\n#1 1\nk 2\np 3\n#0 4"}
    lexicon = Lexicon.from_lang(folder(tmp_path, files))
    for each in (
        lexicon,
        pickle.loads(pickle.dumps(lexicon)),
        Lexicon({"park": [["p", "#1", "k"]]}),
    ):
        assert (each.encode("park"), each.tokens) == ([3, 1, 2], {"#1": 1, "k": 2, "p": 3})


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


@pytest.mark.parametrize("name", ["lexicon.txt", "phones.txt", "oov.txt"])
def test_a_file_beside_its_gzipped_copy(tmp_path, name):
    files = KALDI | {"lexicon.txt": "<UNK> sil\na A\n"}
    (folder(tmp_path, files) / f"{name}.gz").write_bytes(gzip.compress(files[name].encode()))
    with pytest.raises(ValueError, match=rf"{name} and {name}\.gz both exist; remove one"):
        Lexicon.from_lang(tmp_path)
    (tmp_path / name).unlink()
    assert Lexicon.from_lang(tmp_path).pronunciations("a") == [("A_S",)]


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
