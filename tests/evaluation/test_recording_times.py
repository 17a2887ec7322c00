"""Times count from the start of the recording, whether or not features are stored."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
from locations import SAMPLES
from training_runs import command, files_in

CHECKPOINT = SAMPLES / "stored/checkpoint-1.pt"


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    soundfile.write("call.wav", rng.normal(0, 0.1, (8 * 8000, 2)), 8000)
    soundfile.write("talk.wav", rng.normal(0, 0.1, 3 * 8000), 8000)
    Path("corpus").mkdir()


def part(name, start, channel=0, seconds=1, said=((0, 1),)):
    supervisions = [
        SupervisionSegment(f"{name}-{start + at}", name, at, span, channel, "a bee")
        for at, span in said
    ]
    recording = Recording.from_file(f"{name}.wav")
    kind = MultiCut if isinstance(channel, list) else MonoCut
    return kind(f"cut-{start}", start, seconds, channel, supervisions, recording=recording)


def spanning(cut):
    [said] = cut.tracks[0].cut.supervisions
    said.duration = cut.duration
    return cut.with_id("both")


# A cut, and for each of its utterances the recording, the channel from 1, the start and the end.
CUTS = {
    "plain": (lambda: part("call", 4), [("call", 1, 4, 5)]),
    "padded after": (lambda: part("call", 4).pad(2), [("call", 1, 4, 5)]),
    "padded around": (lambda: part("call", 4).pad(12, direction="both"), [("call", 1, 4, 5)]),
    "second channel": (lambda: part("call", 4, [1]).pad(2), [("call", 2, 4, 5)]),
    "with noise": (
        lambda: part("talk", 0, seconds=3, said=()).mix(part("call", 4, 1), 1.5),
        [("call", 2, 4, 5)],
    ),
    "joined": (
        lambda: part("call", 4).append(part("talk", 1)).append(part("call", 6, 1)),
        [("call", 1, 4, 5), ("call", 2, 6, 7), ("talk", 1, 1, 2)],
    ),
    "truncated": (
        lambda: part("call", 1, seconds=6, said=[(3, 1)]).pad(7).truncate(offset=2.5),
        [("call", 1, 4, 5)],
    ),
    "slowed": (lambda: part("call", 4).perturb_speed(0.5).pad(3), [("call_sp0.5", 1, 8, 10)]),
    "several": (
        lambda: part("call", 2, seconds=4, said=[(0, 1), (2, 1)]),
        [("call", 1, 2, 3), ("call", 1, 4, 5)],
    ),
    "across two": (
        lambda: spanning(part("call", 4).append(part("talk", 1, said=()))),
        [("both", 1, 0, 2)],
    ),
}
DURATIONS = {"call": 8, "talk": 3, "call_sp0.5": 16, "both": 2}


def outputs(name):
    """The files of a command, which are the same with and without stored features."""
    found = []
    for store in ("true", "false"):
        settings = "corpus=corpus", "cache=cache", "data.dev=null", "data.test=test"
        options = ["--nbest=2", "decode.lm_order=0"] if name == "decode" else []
        out = f"{name}-{store}"
        arguments = *settings, *options, f"data.store_features={store}", f"--out={out}"
        result = command(name, CHECKPOINT, *arguments)
        assert result.exit_code == 0, result.output
        found.append(files_in(out))
    assert found[0] == found[1]
    return found[0]


def check_alignment(expected):
    files = outputs("align")
    rows = [line.split() for line in files["words.ctm"].decode().splitlines()]
    assert [row[4] for row in rows] == ["a", "bee"] * len(expected)
    for n, (recording, channel, start, end) in enumerate(expected):
        for name, number, at, span, *_ in rows[2 * n : 2 * n + 2]:
            assert (name, int(number)) == (recording, channel)
            assert start <= float(at) < round(float(at) + float(span), 3) <= end
        grid = files[f"textgrids/{recording}.TextGrid"].decode()
        assert float(re.search(r"xmax = (\S+)", grid)[1]) == DURATIONS[recording]


@pytest.mark.parametrize("kind", CUTS)
def test_lhotse_cuts(kind):
    make, expected = CUTS[kind]
    CutSet([make()]).to_file("corpus/cuts_test.jsonl")
    check_alignment(expected)
    assert "nbest.jsonl" in outputs("decode")


def test_kaldi_segments():
    Path("corpus/test").mkdir()
    for name, line in (
        ("wav.scp", "call call.wav"),
        ("text", "u a bee"),
        ("segments", "u call 4 5 1"),
    ):
        Path("corpus/test", name).write_text(line)
    check_alignment([("call", 2, 4, 5)])
