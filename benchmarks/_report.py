"""Results as rows of a Markdown table."""

from benchmarks._measure import Result
from benchmarks._workloads import Bar, Workload

_COLUMNS = {
    "workload": 10,
    "scores": 6,
    "ms": 7,
    "Y ms": 6,
    "in Y": 6,
    "against peers": 36,
    "MB": 5,
    "grad error": 10,
    "fallbacks": 9,
    "first bar": 21,
    "target": 26,
}


def _line(cells: list[str]) -> str:
    padded = (cell.ljust(width) for cell, width in zip(cells, _COLUMNS.values(), strict=True))
    return f"| {' | '.join(padded)} |"


def header() -> str:
    return _line(list(_COLUMNS)) + "\n" + _line(["-" * width for width in _COLUMNS.values()])


def _optional(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _verdict(bar: Bar, result: Result) -> str:
    met = bar.met(result.seconds, result.megabytes)
    return f"{'time met' if met is None else 'met' if met else 'MISSED'}: {bar}"


def row(workload: Workload, kind: str, result: Result) -> str:
    ours, yardstick = result.seconds["asrloss"], result.seconds["Y"]
    peers = [
        f"{ours / seconds:.2f} {name}" if name == "zeros_like" else f"{seconds / ours:.1f}x {name}"
        for name, seconds in result.seconds.items()
        if name not in ("asrloss", "Y")
    ]
    return _line(
        [
            workload.name,
            kind,
            f"{1e3 * ours:.2f}",
            f"{1e3 * yardstick:.1f}",
            f"{ours / yardstick:.3f}",
            ", ".join(peers) or "-",
            _optional(result.megabytes, ".0f"),
            _optional(result.gradient_error, ".1e"),
            _optional(result.fallbacks, "d"),
            _verdict(workload.first_bar, result),
            _verdict(workload.target, result),
        ]
    )


def notes(chosen: list[Workload]) -> str:
    lines = [
        "Y is the time of torch's ctc_loss on random ctc-bpe, taken in turns with each row.",
        '"12x torch" is 12 times as fast as torch; "1.5 zeros_like" takes 1.5 times as long.',
    ]
    quoted = [f"- {each.name}: {each.baseline}" for each in chosen if each.baseline]
    if quoted:
        lines += ["", "Stated baselines, not run here (torch 2.13, two AVX2 cores):", *quoted]
    return "\n".join(lines)
