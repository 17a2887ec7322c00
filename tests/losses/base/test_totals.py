"""Totals add across ranks."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist

from asrloss import Totals

# More frames than float32 counts exactly.
BY_RANK = [Totals(0.1, 2**24 + 1, 3, 1, 2, 0, 4), Totals(2.5, 2, 5, 0, 1, 6, 0)]


def _reduced(rank, store):
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    try:
        return BY_RANK[rank].all_reduce()
    finally:
        dist.destroy_process_group()


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_every_rank_gets_the_sum(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(_reduced, [0, 1], [(tmp_path / "store").as_uri()] * 2))
    assert results == [Totals(2.6, 2**24 + 3, 8, 1, 3, 6, 4)] * 2
