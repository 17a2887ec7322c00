"""The files with which fuzz.py once broke a reader."""

import random

import fuzz
import pytest

pytestmark = pytest.mark.sanitized

FINDS = [
    ("table", ("9" * 5000 + "\n") * 2, False),  # the message held the whole symbol
    ("table", "\r 0", True),  # a blank first line made it a table without ids
    ("stress", "a " + "9" * 5000 + " A", False),  # the message held the whole number
    ("stress", "a 0.5 0." + "9" * 5000 + " A", False),  # likewise
    ("openfst", "1 0 1 2 [ 1 ]", False),  # the message did not name the file
]


@pytest.mark.parametrize(("reader", "text", "is_read"), FINDS, ids=range(len(FINDS)))
def test_finds(tmp_path, reader, text, is_read):
    assert fuzz.judge(reader, text.encode(), tmp_path / "file") == is_read


@pytest.mark.parametrize("reader", fuzz.READERS)
def test_the_fuzzer_makes_both_sound_and_broken_files(tmp_path, reader):
    rng, seeds = random.Random(0), fuzz.READERS[reader][0]
    files = (fuzz.mutate(rng.choice(seeds), rng) for _ in range(60))
    assert {fuzz.judge(reader, data, tmp_path / "file") for data in files} == {True, False}
