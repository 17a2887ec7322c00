"""`align-hour`: one CTC alignment of an hour of frames."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

import asrloss
from benchmarks._accuracy import LOSS_TOLERANCE
from benchmarks._draws import PEAK
from benchmarks._measure import timed
from benchmarks._options import Options, WrongResult
from benchmarks._process import in_fresh_process, peak_megabytes
from benchmarks._table import Table, figure, verdict

FRAMES, TOKENS, COLUMNS, MEGABYTES = 180_000, 50_000, 32, 2000
_TABLE = Table({"Scores": 0, "CPU s": 0, "MB, the whole process": 0, "Target": 15})


def _row(kind: str, memory: bool) -> str:
    generator = torch.Generator().manual_seed(0)
    target = torch.randint(1, COLUMNS, (TOKENS,), generator=generator)
    # One valid path: each token takes a frame, and a blank comes after it.
    planted = torch.zeros(FRAMES, dtype=torch.int64)
    slots = torch.randperm(FRAMES - TOKENS, generator=generator)[:TOKENS].sort().values
    planted[slots + torch.arange(TOKENS)] = target
    scores = torch.randn(FRAMES, COLUMNS, generator=generator)
    scores[torch.arange(FRAMES), planted] += PEAK * (kind == "peaky")
    scores = scores.log_softmax(1)

    found, _, seconds = timed(lambda: asrloss.CTCLoss().align(scores, target.tolist()))
    read, floor = (scores.gather(1, p[:, None]).double().sum() for p in (found.labels, planted))
    said = [label for label, _ in itertools.groupby(found.labels.tolist()) if label]
    if said != target.tolist() or read < floor or abs(found.score / read - 1) > LOSS_TOLERANCE:
        raise WrongResult(f"the path scores {found.score}, its frames {read}, and another {floor}")
    peak = peak_megabytes() if memory else None
    bar = "-" if peak is None else f"{verdict(peak < MEGABYTES)}: {MEGABYTES} MB"
    return _TABLE.row(kind, f"{seconds:.1f}", figure(peak, ".0f"), bar)


def report(options: Options) -> Iterator[str]:
    yield _TABLE.header()
    for kind in options.kinds:
        align = partial(_row, kind, options.memory)
        yield in_fresh_process(align) if options.memory else align()
