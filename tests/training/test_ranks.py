"""Ranks and accumulated batches make the update of one joined batch."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.run
from click.testing import CliRunner
from training_runs import (  # noqa: F401
    SMALL,
    add_words,
    configure,
    finish,
    fresh_corpus,
    prepare,
    pristine,
    read_run,
    start,
    train,
    weights,
)

import asrloss
from asrloss import _distributed
from asrloss.data._batches import Batches, Job, plan_batches
from asrloss.training import _criteria
from asrloss.training._recogniser import Recogniser
from asrloss.training._tensorboard import Board
from asrloss.training._trainer import Trainer
from asrloss.training._update import Updater
from asrloss_cli._main import main

# An epoch of one step, with a batch for each utterance and nothing left to chance. The rate of
# that step, half way through training, is the peak.
ONE_STEP = [
    *("criterion=asg", "epochs=1", "data.max_duration=0.1", "augment.frequency_masks=0"),
    "optimizer={accumulate: 8, clip_norm: null, warmup: 0.5, weight_decay: 0}",
    "optimizer={lr: 5e-3, criterion_lr: 5e-3}",
]


def make_recogniser(*overrides):
    torch.manual_seed(0)
    lexicon = asrloss.Lexicon.from_file("corpus/lexicon.txt", silence="SIL")
    return Recogniser(configure(*ONE_STEP, *overrides), lexicon, None)


def outcome(recogniser):
    parameters = list(recogniser.parameters())
    gradient = torch.cat([parameter.grad.flatten() for parameter in parameters])
    return gradient, torch.cat([parameter.detach().flatten() for parameter in parameters])


def trainers_step(*overrides):
    recogniser = make_recogniser(*overrides)
    metrics = Trainer(recogniser, prepare().train, Board(None)).run_epoch(save=None)
    return *outcome(recogniser), metrics


def joined_step():
    """With none of the trainer: one batch, `reduction="frame"` and torch's Adam."""
    recogniser, cuts = make_recogniser(), prepare().train
    batch = Batches(cuts, recogniser.config)[Job(np.arange(len(cuts)))]
    scores, segments = recogniser(batch)
    loss = recogniser.objective.criterion(scores, batch["supervisions"]["text"], segments)
    loss.backward()
    torch.optim.Adam(recogniser.parameters(), recogniser.config.optimizer.lr).step()
    return *outcome(recogniser), loss.item()


def assert_same_update(step, joined):
    torch.testing.assert_close(step[0], joined[0], rtol=1e-4, atol=1e-6)
    clear = joined[0].abs() > 1e-5  # Adam's first step is the sign of the gradient.
    assert clear.float().mean() > 0.8
    torch.testing.assert_close(step[1][clear], joined[1][clear])
    assert step[2]["objective"] == pytest.approx(joined[2], rel=1e-5)
    assert step[2]["step"] == 1


def keep_utterances(count):
    shutil.rmtree("corpus/train/2")
    path = Path("corpus/train/1/1/1-1.trans.txt")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:count]))
    for line in lines[count:]:
        path.with_name(f"{line.split()[0]}.flac").unlink()
    return 0


def make_every_other_impossible():
    cuts = prepare().train
    for [number] in plan_batches(cuts, configure(*ONE_STEP), epoch=1)[1::2]:
        add_words(cuts[number].id, "MACHINE " * 40)
    return 4


# Each gives the number of utterances that will be dropped.
CASES = {
    "equal shares": lambda: 0,
    "one rank has only impossible utterances": make_every_other_impossible,
    "one rank has fewer batches": lambda: keep_utterances(3),
    "one rank has no batch": lambda: keep_utterances(1),
}


def step_of_rank(rank, *overrides):
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), world_size=2, rank=rank)
    torch.save(trainers_step("optimizer.accumulate=4", *overrides), f"rank-{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize("case", CASES)
def test_ranks_and_accumulation_make_the_update_of_the_joined_batch(case):
    dropped = CASES[case]()
    joined = joined_step()
    assert_same_update(trainers_step(), joined)
    assert finish(*(start(step_of_rank, rank) for rank in (0, 1))) == [0, 0]
    first, second = (torch.load(f"rank-{rank}.pt", weights_only=True) for rank in (0, 1))
    assert_same_update(first, joined)
    assert torch.equal(first[1], second[1])
    assert first[2]["dropped"] == second[2]["dropped"] == dropped


@pytest.mark.parametrize("utterances", [1, 3])
def test_ranks_share_the_gradient_of_a_predictor_and_a_joiner(utterances):
    keep_utterances(utterances)
    options = "criterion=transducer", "transducer={channels: 8, dropout: 0, ctc_weight: 0.3}"
    alone = trainers_step(*options)[0]
    assert finish(*(start(step_of_rank, rank, *options) for rank in (0, 1))) == [0, 0]
    first, second = (torch.load(f"rank-{rank}.pt", weights_only=True) for rank in (0, 1))
    torch.testing.assert_close(first[0], alone, rtol=1e-4, atol=1e-6)
    assert torch.equal(first[1], second[1])


def projected_step(*overrides, rank=None):
    """Only `Projected` can take it: the criterion refuses tensors."""
    call = asrloss.CTCLoss.__call__

    def refuse_tensors(self, scores, *arguments, **options):
        assert isinstance(scores, asrloss.Projected)
        return call(self, scores, *arguments, **options)

    with (
        mock.patch.object(_criteria, "MANY_OUTPUTS", 2),
        mock.patch.object(asrloss.CTCLoss, "__call__", refuse_tensors),
    ):
        return trainers_step(*overrides) if rank is None else step_of_rank(rank, *overrides)


def projected_step_of_rank(rank):
    projected_step("criterion=ctc", rank=rank)


@pytest.mark.parametrize("utterances", [1, 3])
def test_ctc_with_many_outputs_takes_over_the_output_layer(utterances):
    keep_utterances(utterances)
    plain = trainers_step("criterion=ctc")
    plain = *plain[:2], plain[2]["objective"]
    assert_same_update(projected_step("criterion=ctc"), plain)
    half = projected_step("criterion=ctc", "precision=bfloat16")[0]
    assert 1e-5 < (half - plain[0]).norm() / plain[0].norm() < 0.1
    assert finish(*(start(projected_step_of_rank, rank) for rank in (0, 1))) == [0, 0]
    for rank in (0, 1):
        assert_same_update(torch.load(f"rank-{rank}.pt", weights_only=True), plain)


def epoch_of_rank(rank, criterion):
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), world_size=2, rank=rank)
    options = f"criterion={criterion}", "ctc.prior_scale=0.3", "optimizer.accumulate=2"
    recogniser = make_recogniser(*options, "optimizer={lr: 1e-30}", "ctc.prior_momentum=0.5")
    with mock.patch.object(Updater, "share_buffers"):  # It would hide a difference.
        Trainer(recogniser, prepare().train, Board(None)).run_epoch(save=None)
    torch.save(dict(recogniser.objective.named_buffers()), f"rank-{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("criterion", "utterances"), [("ctc", 1), ("ctc", 3), ("mix", 3), ("minimum-risk", 3)]
)
def test_a_rank_with_fewer_batches_has_the_same_prior(criterion, utterances):
    keep_utterances(utterances)
    prepare()
    assert finish(*(start(epoch_of_rank, rank, criterion) for rank in (0, 1))) == [0, 0]
    first, second = (torch.load(f"rank-{rank}.pt", weights_only=True) for rank in (0, 1))
    [prior] = (value for name, value in first.items() if "prior" in name)
    assert prior.std() > 0
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_clipping_by_value_and_by_norm():
    gradient = joined_step()[0]
    limit, norm = float(gradient.abs().max() / 4), float(gradient.norm() / 4)
    by_value = trainers_step(f"optimizer.clip_value={limit}")[0]
    torch.testing.assert_close(by_value, gradient.clamp(-limit, limit))
    torch.testing.assert_close(trainers_step(f"optimizer.clip_norm={norm}")[0], gradient / 4)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_gives_nearly_the_same_gradient(precision):
    exact = joined_step()[0]
    gradient = trainers_step(f"precision={precision}", "data.max_duration=6")[0]
    error = (gradient - exact).norm() / exact.norm()
    assert 1e-5 < error < 0.1


def torchrun(*arguments):
    # Port 0, since one that is free now may be another test's a moment later.
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    script = Path("script.py")
    # click ends with sys.exit, which a forked rank of torchrun must not.
    script.write_text("from asrloss_cli._main import main\nmain(standalone_mode=False)")
    torch.distributed.run.main([*launch, str(script), *arguments])


def test_a_run_under_torchrun_equals_one_that_accumulates():
    options = ["criterion=lfmmi", "lfmmi.lm=learned", "model.dropout=0.2", "data.max_duration=0.1"]
    options += ["data.train=[train, test]"]  # An odd number of batches.
    ranks = start(torchrun, "train", "demo", *SMALL, *options)
    alone, lines = train(*options, "optimizer.accumulate=2")
    assert finish(ranks) == [0]
    assert [path.name for path in Path("exp").glob("demo*")] == ["demo-lfmmi"]
    together, their_lines = read_run("exp/demo-lfmmi")
    torch.testing.assert_close(weights("exp/demo-lfmmi"), weights("run"), rtol=0, atol=1e-4)
    assert (alone["processes"], together["processes"]) == (1, 2)
    for ours, theirs in [*zip(lines, their_lines, strict=True), (alone["test"], together["test"])]:
        assert (ours["utterances"], ours["frames"]) == (theirs["utterances"], theirs["frames"])
        assert ours["objective"] == pytest.approx(theirs["objective"], rel=1e-4)
    assert together["decoding"] == alone["decoding"]


@pytest.mark.parametrize(("command", "file"), [("decode", "errors.txt"), ("align", "words.ctm")])
def test_ranks_decode_and_align_into_one_folder_what_one_process_does(command, file):
    train("epochs=1")
    arguments = [command, "run", "data.max_duration=0.1", "decode.word_penalties=[0, -3]"]
    ranks = start(torchrun, *arguments)
    assert CliRunner().invoke(main, [*arguments, "--out=alone"]).exit_code == 0
    assert finish(ranks) == [0]
    [together] = Path("exp").glob(f"{command}*")
    assert (together / file).read_text() == Path("alone", file).read_text() != ""


@pytest.mark.parametrize("command", ["decode corpus --posteriors", "demo"])
def test_what_needs_one_process_refuses_several(command, monkeypatch):
    monkeypatch.setattr(_distributed, "_joined", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code == 1
    assert "without torchrun" in result.output
