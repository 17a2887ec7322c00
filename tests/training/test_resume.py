"""Checkpoints: resuming a killed run, and starting from a finished one."""

import io
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import soundfile
import torch
from click.testing import CliRunner
from locations import SAMPLES
from training_runs import (  # noqa: F401
    add_words,
    finish,
    fresh_corpus,
    invoke,
    pristine,
    read_run,
    refusal,
    start,
    train,
    weights,
)

from asrloss import Fsa
from asrloss.data._cache import Cuts, Manifest
from asrloss.training import _run_folder
from asrloss.training._recogniser import Recogniser
from asrloss.training._run_folder import checkpoints_of
from asrloss.training._stored import read_checkpoint
from asrloss.training._tensorboard import Board
from asrloss.training._trainer import Trainer
from asrloss.training._update import FIRST_SCALE, Updater
from asrloss_cli._main import main

# All that a checkpoint must carry: masks, dropout, a schedule, a criterion's own parameters and a
# GradScaler. There are four steps in an epoch.
OPTIONS = [
    *("criterion=lfmmi", "lfmmi.lm=learned", "lfmmi.ctc_warm_start=0.9", "model.dropout=0.2"),
    *("augment.time_masks=3", "data.max_duration=0.1", "optimizer.accumulate=2", "epochs=3"),
    *("precision=float16", "checkpoint.every=3", "resume=true"),
]
PLACES = {
    "step": (Updater, "apply"),
    "write": (torch, "save"),
    "test": (_run_folder, "write_results"),
}


def train_until(place, calls, overrides):
    """Train, and die by SIGKILL in that call of that function."""
    owner, name = PLACES[place]
    original, left = getattr(owner, name), iter(range(calls - 1))

    def deadly(*arguments):
        if next(left, None) is not None:
            return original(*arguments)
        if place == "write":
            whole = io.BytesIO()
            original(arguments[0], whole)
            arguments[1].write(whole.getvalue()[: whole.tell() // 2])
            arguments[1].flush()
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, deadly)
    train(*overrides)


def kill(place, calls, *overrides):
    assert finish(start(train_until, place, calls, overrides)) == [-signal.SIGKILL]


def train_in(out, *overrides):
    train(*overrides, out=out)


def saved_step():
    return torch.load("run/last.pt", weights_only=True)["step"]


def timeless(lines):
    return [{**line, "seconds": 0, "loss_time_share": 0} for line in lines]


def test_a_run_with_muon_resumes_exactly():
    options = *OPTIONS, "optimizer.type=muon", "augment={frequency_warp: 1, frequency_gain: 3}"
    kill("step", 10, *options)
    state = torch.load("run/last.pt", weights_only=True)["training"]["optimizer"]["state"]
    assert any(each["momentum"].any() for each in state.values() if "momentum" in each)
    for out in ("run", "unbroken"):
        assert finish(start(train_in, out, *options)) == [0]
    assert torch.equal(weights("run"), weights("unbroken"))


def test_a_run_killed_again_and_again_ends_with_the_same_weights():
    unbroken = start(train_in, "unbroken", *OPTIONS)
    kill("write", 1, *OPTIONS)
    assert [path.name for path in Path("run").glob("last*")] == ["last.pt.asrloss-partial"]
    kill("step", 6, *OPTIONS)  # The first epoch is logged, and its end will be trained again.
    assert saved_step() == 3
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 1
    kill("write", 2, *OPTIONS, "data.workers=1")
    assert saved_step() == 6
    training = torch.load("run/last.pt", weights_only=True)["training"]
    assert training["scaler"]["scale"] < FIRST_SCALE  # Some steps overflowed,
    assert training["optimizer"]["state"][0]["step"] > 0  # and some did not.
    assert Recogniser.load(Path("run/last.pt")).epoch == 1
    kill("write", 3, *OPTIONS)  # That of the final weights.
    assert saved_step() == 12
    kill("test", 1, *OPTIONS)
    assert finish(unbroken, start(train_in, "run", *OPTIONS)) == [0, 0]

    assert torch.equal(weights("run"), weights("unbroken"))
    (results, lines), (expected, expected_lines) = read_run("run"), read_run("unbroken")
    assert timeless(lines) == timeless(expected_lines)
    assert (results["test"], results["dev"]) == (expected["test"], expected["dev"])
    assert sorted(os.listdir("run")) == sorted(os.listdir("unbroken"))


def test_what_may_be_resumed():
    kill("write", 2)  # By default the end of each epoch is saved.
    assert Recogniser.load(Path("run/last.pt")).epoch == 1
    assert "add resume=true" in refusal("out=run")
    assert "resume=true needs out=" in refusal("resume=true")
    assert "with seed=0, which cannot be resumed with seed=1" in refusal(
        "out=run", "resume=true", "seed=1"
    )
    Path("corpus/train/2").rename("aside")
    assert "the training transcripts and the training audio changed" in refusal(
        "out=run", "resume=true"
    )
    Path("aside").rename("corpus/train/2")

    shutil.move("run", "moved")
    results, lines = train("resume=true", "cache=elsewhere", out="moved")
    assert [line["epoch"] for line in lines] == [1, 2]
    assert "finished already" in invoke("out=moved", "resume=true").output
    assert read_run("moved") == (results, lines)


def change_line(path, start, change):
    lines = Path(path).read_text().splitlines()
    lines = [change(line) if line.startswith(start) else line for line in lines]
    Path(path).write_text("\n".join(lines))


def reverse_audio():
    path = "corpus/train/1/1/1-1-0000.flac"
    soundfile.write(path, soundfile.read(path)[0][::-1], 16000)


CHANGES = {
    "the training transcripts changed": lambda: add_words("1-1-0000", "PEN"),
    "the training audio changed": reverse_audio,
    "the lexicon changed": lambda: change_line("corpus/lexicon.txt", "SOUP", lambda s: f"{s} S"),
    "epochs=2, which cannot be resumed with epochs=3": lambda: change_line(
        "run/config.yaml", "epochs:", lambda _: "epochs: 3"
    ),
}


def interrupt(monkeypatch, owner, name, *overrides):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, mock.Mock(side_effect=KeyboardInterrupt))
        assert invoke("out=run", *overrides).exit_code == 1


def resume():
    return CliRunner().invoke(main, ["train", "run/config.yaml", "resume=true"])


@pytest.mark.parametrize("message", CHANGES)
@pytest.mark.parametrize("place", [(_run_folder, "append_metrics"), (_run_folder, "write_results")])
def test_a_run_is_not_resumed_on_anything_else(message, place, monkeypatch):
    interrupt(monkeypatch, *place, "checkpoint.every=1")
    before = {path: path.read_bytes() for path in Path("run").glob("*.pt")}
    CHANGES[message]()
    assert message in resume().output
    assert {path: path.read_bytes() for path in Path("run").glob("*.pt")} == before != {}


def test_a_run_is_not_resumed_with_another_denominator(monkeypatch):
    Path("den.txt").write_text("".join(f"0 0 {n} {n} 1\n" for n in range(1, 17)) + "0\n")
    options = "criterion=lfmmi", "lfmmi.denominator=den.txt", "checkpoint.every=1"
    interrupt(monkeypatch, _run_folder, "append_metrics", *options)
    arcs = Path("den.txt").read_text()
    Path("den.txt").write_text(arcs.replace("0 0 1 1 1", "0 0 1 1 2"))
    assert "den.txt changed" in resume().output
    Path("den.txt").write_text(arcs)
    assert resume().exit_code == 0


def test_a_run_with_a_binary_denominator(monkeypatch):
    kaldifst = pytest.importorskip("kaldifst")
    symbols = kaldifst.SymbolTable.from_str("".join(f"pdf{n} {n}\n" for n in range(17)))
    fst = kaldifst.compile(text := "".join(f"0 0 {n} {n} {n / 8}\n" for n in range(1, 17)) + "0\n")
    fst.input_symbols = symbols
    fst.write("den.fst")
    options = "criterion=lfmmi", "lfmmi.denominator=den.fst", "checkpoint.every=1"
    with mock.patch.dict(sys.modules, kaldifst=None):
        assert "asrloss[openfst]" in refusal(*options)
    interrupt(monkeypatch, _run_folder, "append_metrics", *options)
    assert resume().exit_code == 0
    assert str(Recogniser.load(Path("run/checkpoint.pt")).lm) == str(Fsa.from_openfst(text))


def test_a_copy_of_the_same_corpus_is_resumed_on(monkeypatch):
    train("checkpoint.every=1", out="unbroken")
    interrupt(monkeypatch, _run_folder, "append_metrics", "checkpoint.every=1")
    shutil.copytree(Path("corpus").rename("old"), "corpus", copy_function=shutil.copy)
    path = Path("corpus/train/1/1/1-1-0000.flac")
    soundfile.write(path.with_suffix(".wav"), soundfile.read(path, dtype="int16")[0], 16000)
    path.unlink()
    lexicon = Path("corpus/lexicon.txt")
    lexicon.write_bytes(lexicon.read_bytes().replace(b"\n", b"\r\n"))
    train("resume=true", "data.store_features=false")
    assert torch.equal(weights("run"), weights("unbroken"))


def resume_beside():
    assert "another process is training" in refusal("out=run", "resume=true", "epochs=1")


def test_a_live_run_is_not_resumed_by_another_process(monkeypatch):
    write_results, codes = _run_folder.write_results, []

    def visited(*arguments):
        codes.extend(finish(start(resume_beside)))
        write_results(*arguments)

    monkeypatch.setattr(_run_folder, "write_results", visited)
    train("epochs=1")
    assert codes == [0]


def test_the_last_epochs_are_kept():
    train("epochs=3", "checkpoint.keep=2")
    assert [path.name for path in checkpoints_of(Path("run"))] == ["epoch-2.pt", "epoch-3.pt"]
    assert torch.equal(weights("run", "epoch-3.pt"), weights("run"))
    assert not torch.equal(weights("run", "epoch-2.pt"), weights("run"))


def test_init_takes_the_weights_of_another_run():
    train("criterion=asg", out="first")
    frozen = "optimizer={lr: 1e-30, criterion_lr: 0}"
    _, lines = train("criterion=asg", "init=first", "seed=1", frozen)
    torch.testing.assert_close(weights("run"), weights("first"))
    assert [line["epoch"] for line in lines] == [1, 2]
    assert "has other tokens" in refusal("init=first", "units.silence=null")
    assert "does not fit" in refusal("init=first/checkpoint.pt", "model.layers=2")
    assert "holds no checkpoint" in refusal("init=corpus")


@pytest.mark.parametrize("name", ["last-1.pt", "last-3.pt"])
def test_a_stored_checkpoint_and_index_resume(name):
    stored = SAMPLES / "stored"
    recogniser = Recogniser.load(stored / name)
    for sample in ("cache-1", "index-1"):
        shutil.copytree(stored / sample, "entry", dirs_exist_ok=True)
    cuts = Cuts([Manifest(Path("entry"), {})])
    trainer = Trainer(recogniser, cuts, Board(None))
    trainer.load_state_dict(read_checkpoint(stored / name)["training"])
    objectives = [trainer.run_epoch(save=lambda: None)["objective"] for _ in range(3)]
    assert objectives == pytest.approx([0.872782, 0.749006, 0.708942], rel=1e-4)


def test_an_earlier_version_keeps_the_counts_of_its_unfinished_epoch():
    checkpoint = torch.load(SAMPLES / "stored/last-1.pt", weights_only=True)
    counts = {"utterances": 3, "dropped": 1, "oov": 4, "clipped": 5, "fallbacks": 6}
    summaries = {**counts, "dropped_ids": [("b", "too_short")]}
    checkpoint["training"]["epoch"]["result"] |= {"size": 20, "summaries": summaries}
    torch.save(checkpoint, "last.pt")
    assert read_checkpoint(Path("last.pt"))["training"]["epoch"]["tally"] == {
        "totals": {"loss": pytest.approx(20 * 0.8727822), "frames": 20, **counts},
        "dropped_ids": {"b": "too_short"},
    }


def test_a_run_resumed_within_an_epoch_still_names_what_it_dropped(monkeypatch):
    add_words("1-1-0000", "MACHINE " * 40)
    _, expected = train("epochs=1", out="unbroken")
    interrupt(monkeypatch, _run_folder, "append_metrics", "epochs=1", "checkpoint.every=1")
    _, lines = train("epochs=1", "resume=true")
    assert timeless(lines) == timeless(expected)
    assert lines[0]["dropped_ids"] == {"1-1-0000": "too_short"}


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("contents", [b"", b"text", [1], {"version": 1}, MakesAFolder()])
def test_what_is_no_checkpoint_is_refused_and_runs_no_code(contents):
    path = Path("other.pt")
    path.write_bytes(contents) if isinstance(contents, bytes) else torch.save(contents, path)
    with pytest.raises(ValueError, match=r"other\.pt is not a checkpoint of asrloss"):
        Recogniser.load(path)
    assert not Path("made").exists()
