"""Figures add up over batches and ranks to those of one batch."""

import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import multiprocessing

from asrloss import CTCLoss
from asrloss.decoding._error_rate import Errors
from asrloss.training._metrics import Tally, tally_losses, total

SCORES = torch.randn(6, 1, 3, generator=torch.Generator().manual_seed(0)).double().log_softmax(-1)
CRITERION = CTCLoss(zero_infinity=True)


def of_batch(frames, scores=SCORES):
    """`frames` is by id. The transcript needs three, and each frame counts as a substitution."""
    size, lengths = len(frames), list(frames.values())
    stats = CRITERION(scores.expand(-1, size, -1), [[1, 1]] * size, lengths, return_stats=True)[1]
    return tally_losses(list(frames), stats) + Tally(errors=Errors(sum(lengths), length=2 * size))


def assert_same(tally, whole):
    expected = whole.figures()
    assert tally.figures() == {**expected, "objective": pytest.approx(expected["objective"])}


def test_the_figures_of_a_batch():
    loss = CTCLoss(reduction="sum")(SCORES, [[1, 1]]).item()
    assert of_batch({"long": 6, "short": 2}).figures() == {
        **{"ter": 200.0, "token_errors": 8, "tokens": 4},
        **{"objective": pytest.approx(loss / 6), "frames": 6, "utterances": 2},
        **{"dropped": 1, "dropped_ids": {"short": "too_short"}},
        **{"oov": 0, "clipped": 0, "fallbacks": 0},
    }


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.lists(st.integers(0, 6), max_size=4), max_size=4))
def test_adding_gives_what_one_batch_would(lengths):
    batches = [{f"{i}-{j}": n for j, n in enumerate(row)} for i, row in enumerate(lengths)]
    parts = [of_batch(batch) for batch in batches]
    before = repr(parts)
    assert_same(total(parts), of_batch({k: n for batch in batches for k, n in batch.items()}))
    assert repr(parts) == before


def test_a_nan_loss_names_its_utterance():
    with pytest.raises(FloatingPointError, match="utterance odd is NaN"):
        of_batch({"odd": 6}, SCORES * math.nan)


def total_on(rank, store, shares, whole):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    assert_same(total(shares[rank]), whole)
    dist.barrier()
    dist.destroy_process_group()


def test_every_rank_gets_what_one_batch_would_give(tmp_path):
    shares = [[of_batch({"a": 4})], [], [of_batch({"b": 6}), of_batch({"c": 1})]]
    arguments = tmp_path / "store", shares, of_batch({"a": 4, "b": 6, "c": 1})
    multiprocessing.start_processes(total_on, arguments, 3, start_method="fork")
