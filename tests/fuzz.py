"""Feeds mutated files to the readers: `python tests/fuzz.py SECONDS [SEED]`.

A reader must return something that works, or raise a ValueError that names the file. Any other
outcome is printed, with the bytes that caused it, which then belong in test_fuzz_finds.py.
"""

import gzip
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

from asrloss import Lexicon, NGram
from asrloss.fsa import Fsa, SymbolTable

LEXICONS = [
    ";;; note\na AH0\na(2) EY1\n#HASH HH AE1 SH # sign\nat AE1 T\nhat HH AE1 T\n<UNK> spn\n",
    "a\t0.5\t0.1\t1.2\t1.0\tə\nat\t1.0\tæ t\nta\tt ə\nearn\t3 n #1\ncat\tk æ t\ntack\tt æ k\n",
]
TABLES = ["<eps> 0\na 1\n  2\nb\t3\n#0 4\n", "<blank>\n|\na\nb\n"]
MODELS = [
    "note\n\\data\\\nngram 1=4\nngram 2= 2\nngram 3=1\n\n\\1-grams:\n-99 <s> -0.5\n-1 </s>\n"
    "-0.5\ta\t0.25\n-0.75 b\n\\2-grams:\n-0.25 <s> a -1\n-1 a b\n\\3-grams:\n-2 b a </s>\n\\end\\\n"
]
OPENFST = ["1 0 1 2 0.5\n0 2 0 3\n2 2 3 0 Infinity\n2 1.5\n0\n", "0 1 a b\n1 1 <eps> a 2\n1\n"]
K2 = ["0 1 1 2 -0.5\n0 1 0 3 1\n1 2 -1 -1 0\n2\n", "0 1 1 [ 4 5 ] 0.5\n1 2 -1 [ ] 0\n2\n"]
PIECES = [
    *" \t\n\r#;,.[]()|\\-=01\0\u00a0\u0301\u02c8\u3000\ufeff\u0661\u00b2\x0c\x1f",
    *["1e308", "-1e308", "1e999", "1e-999", "inf", "-inf", "nan", "-1", "-0", "0.5", "1_0"],
    *["2147483647", "2147483648", "99999", "9" * 19, "9" * 5000, "<eps>", "<s>", "</s>", "#1"],
    *["\\data\\", "\\end\\", "\\1-grams:", "\\2-grams:", "ngram 4=0", "[ 1 ]", "[]", "remark"],
]


def read_lexicon(path, **options):
    lexicon = Lexicon.from_file(path, **options)
    for word in lexicon._speller.words:
        assert all(lexicon.pronunciations(word))


def read_model(path):
    lm = NGram.from_arpa(path)
    assert lm.score(lm.vocabulary * 2) < float("inf")
    symbols = {word: i for i, word in enumerate(lm.vocabulary, 1)}
    for backoff in ("exact", "epsilon"):
        assert not lm.to_fsa(backoff, symbols=symbols).scores.isnan().any()


def read_graph(path, **options):
    fsa = Fsa.from_str(path, **options)
    if not options:
        again = Fsa.from_str(fsa.to_str())
        assert again.to_str() == fsa.to_str()


SYMBOLS = {"a": 1, "b": 2}
READERS = {
    "lexicon": (LEXICONS, read_lexicon),
    "stress": (LEXICONS, lambda path: read_lexicon(path, remove_stress=True, probabilities=True)),
    "table": (TABLES, SymbolTable.from_file),
    "arpa": (MODELS, read_model),
    "k2": (K2, read_graph),
    "openfst": (OPENFST, lambda path: read_graph(path, openfst=True)),
    "symbols": (
        OPENFST,
        lambda path: read_graph(path, openfst=True, labels_sym=SYMBOLS, aux_labels_sym=SYMBOLS),
    ),
}


def mutate(text, rng):
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        separator = rng.choice(["", " ", " ", "\n"])
        parts = text.split(separator) if separator else [*text, ""]
        i, other = rng.randrange(len(parts)), rng.choice([rng.choice(parts), rng.choice(PIECES)])
        parts[i : i + rng.choice([0, 1, 1, 2, 99])] = rng.choice([[], [other], [other]])
        text = separator.join(parts)
    data = text.encode(rng.choice(["utf-8"] * 8 + ["utf-16", "cp1252"]), "replace")
    data = bytearray(gzip.compress(data, mtime=0) if rng.random() < 0.05 else data)
    if data and rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def judge(reader, data, path):
    """Whether the file was read; raises on any outcome but that and a clear refusal."""
    path.write_bytes(data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            READERS[reader][1](path)
        except ValueError as error:
            if not str(error).startswith(str(path)) or len(str(error)) > 1000:
                raise
            return False
    return True


def main(seconds, seed=0):
    rng, causes, cases, read = random.Random(seed), set(), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        while time.process_time() < seconds:
            reader = rng.choice(list(READERS))
            data, cases = mutate(rng.choice(READERS[reader][0]), rng), cases + 1
            try:
                read += judge(reader, data, Path(folder, "file"))
            except Exception as error:
                cause = reader, type(error), "".join(filter(str.isalpha, str(error)))[-20:]
                if cause not in causes:
                    causes.add(cause)
                    print(f"{reader}: {error!r:.200}\n    {data!r:.400}")
    print(f"{cases} files, {read} read, {len(causes)} finds")
    return bool(causes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
