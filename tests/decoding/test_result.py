import dataclasses
import math

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import multiprocessing

from asrloss.decoding._result import Result

# An utterance's frames and its loss for each of them.
utterances = st.tuples(st.integers(0, 50), st.floats(0, 10))


def of_batch(batch):
    size = sum(frames for frames, _ in batch)
    loss = sum(frames * loss for frames, loss in batch) / size if size else math.nan
    empty = [loss for frames, loss in batch if not frames]
    return Result(size, {"loss": loss}, {"all": batch}, {"count": len(batch), "empty": empty})


@settings(deadline=None, derandomize=True)
@given(st.lists(st.lists(utterances, max_size=4), max_size=4))
def test_joining_gives_what_one_batch_would(batches):
    batches = [[(1, 2.0)], *batches]
    whole = of_batch([utterance for batch in batches for utterance in batch])
    parts = [of_batch(batch) for batch in batches]
    before = repr(parts)
    for joined in (Result.join(parts), sum(parts, Result())):
        assert joined.losses == pytest.approx(whole.losses)
        assert dataclasses.replace(joined, losses=whole.losses) == whole
    assert repr(parts) == before


def test_results_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"losses \['a'\] and \['b'\]"):
        Result(1, {"a": 1.0}) + Result(1, {"b": 1.0})
    with pytest.raises(ValueError, match=r"outputs \['a'\] and \['a', 'b'\]"):
        Result(outputs={"a": [1]}) + Result(outputs={"a": [1], "b": [2]})
    with pytest.raises(ValueError, match="one length"):
        Result(outputs={"a": [1]}).with_outputs(b=[])


def gather_on(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    # The middle rank has no batch.
    mine = [of_batch([(1, 4.0)]), Result(), of_batch([(3, 8.0), (0, 1.0)])][rank]
    assert mine.gather() == of_batch([(1, 4.0), (3, 8.0), (0, 1.0)])
    dist.barrier()
    dist.destroy_process_group()


def test_every_rank_gathers_what_one_batch_would_give(tmp_path):
    multiprocessing.start_processes(gather_on, (tmp_path / "store",), 3, start_method="fork")
