"""The figures and the files of a decoded set."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asrloss._distributed import shared
from asrloss._files import atomic_write
from asrloss.decoding._error_rate import Errors, interval
from asrloss.decoding._result import Result
from asrloss.evaluation._listing import as_field, error_lines
from asrloss.evaluation._search import Search
from asrloss.evaluation._timing import ctm_lines
from asrloss.lm._ngram import perplexity
from asrloss.training._run_folder import (
    ERRORS,
    FIGURES_VERSION,
    HYPOTHESES,
    SUMMARY,
    TIMES,
    UTTERANCES,
    fresh_folder,
)

NBEST_VERSION = 1


def check_empty(out: Path | None) -> None:
    if shared(lambda: out is not None and out.is_dir() and any(out.iterdir())):
        raise ValueError(f"{out} is not empty; choose another --out")


def output_folder(out: Path | None, default: Path) -> Path:
    """Create `out`, or a new folder like `default`, once for all ranks."""
    if out is None:
        return shared(lambda: fresh_folder(default))
    shared(lambda: out.mkdir(parents=True, exist_ok=True))
    return out


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_write(path) as file:
        file.writelines(f"{line}\n".encode(errors="surrogateescape") for line in lines)


def write_summary(folder: Path, summary: dict[str, Any], version: int = FIGURES_VERSION) -> None:
    write_lines(folder / SUMMARY, [_json(version, summary, indent=2)])


def _json(version: int, record: dict[str, Any], indent: int | None = None) -> str:
    return json.dumps({"version": version, **record}, indent=indent, ensure_ascii=False)


def in_order(result: Result) -> list[dict[str, Any]]:
    """By id, since the order of batches depends on their size and on the number of ranks."""
    return sorted(result.rows(), key=lambda row: row["id"])


def summarise(search: Search, result: Result) -> dict[str, Any]:
    rows = in_order(result)
    summary = {
        "utterances": len(rows),
        **search.summary(),
        **{name: sorted(result.summaries[name]) for name in ("no_path", "short_of_rank")},
    }
    if "reference" not in result.outputs:
        return summary
    words, tokens = ([row[name] for row in rows] for name in ("word_errors", "token_errors"))
    value, unknown = math.inf, None
    if search.lm is not None:
        value, unknown = perplexity(search.lm, (" ".join(row["reference"]) for row in rows))
    return {
        "wer": sum(words, Errors()).percent,
        "wer_interval": _interval(words),
        **_word_counts(sum(words, Errors())),
        "ter": sum(tokens, Errors()).percent,
        "ter_interval": _interval(tokens),
        **_token_counts(sum(tokens, Errors())),
        "perplexity": value if math.isfinite(value) else None,
        "words_not_in_lm": unknown,
        **summary,
        "unspelled": sorted(result.summaries["unspelled"]),
    }


def _interval(errors: list[Errors]) -> list[float]:
    return list(interval([each.total for each in errors], [each.length for each in errors]))


def _kinds(errors: Errors, prefix: str = "") -> dict[str, int]:
    kinds = "substitutions", "insertions", "deletions"
    return {prefix + kind: getattr(errors, kind) for kind in kinds}


def _word_counts(errors: Errors) -> dict[str, int]:
    return {"word_errors": errors.total, "words": errors.length, **_kinds(errors)}


def _token_counts(errors: Errors) -> dict[str, int]:
    return {"token_errors": errors.total, "tokens": errors.length, **_kinds(errors, "token_")}


def write_decoded(folder: Path, result: Result) -> None:
    rows = in_order(result)
    for name, output in ((HYPOTHESES, "hypothesis"), ("frames.txt", "frames")):
        if output in result.outputs:
            lines = (" ".join([as_field(row["id"]), *row[output]]) for row in rows)
            write_lines(folder / name, lines)
    write_lines(folder / TIMES, ctm_lines((row["place"], row["timed"]) for row in rows))
    if "nbest" in result.outputs:
        entries = (
            _json(NBEST_VERSION, {"id": row["id"], "rank": rank, **entry})
            for row in rows
            for rank, entry in enumerate(row["nbest"], 1)
        )
        write_lines(folder / "nbest.jsonl", entries)
    if "reference" in result.outputs:
        write_lines(folder / UTTERANCES, map(_utterance, rows))
        write_lines(folder / ERRORS, _error_listing(rows))


def _utterance(row: dict[str, Any]) -> str:
    texts = {name: " ".join(row[name]) for name in ("reference", "hypothesis")}
    counts = {**_word_counts(row["word_errors"]), **_token_counts(row["token_errors"])}
    return _json(FIGURES_VERSION, {"id": row["id"], **texts, **counts})


def _error_listing(rows: list[dict[str, Any]]) -> Iterator[str]:
    """The worst first."""
    for row in sorted(rows, key=lambda row: -row["word_errors"].total):
        errors = row["word_errors"]
        yield f"{as_field(row['id'])}  errors {errors.total}  words {errors.length}"
        yield from error_lines(row["reference"], row["hypothesis"])
        yield ""


def describe(summary: dict[str, Any]) -> Iterator[str]:
    """A summary as lines to print."""
    lm = f"{summary['lm_order']}-gram at weight {summary['lm_weight']:g}"
    line = f"{lm if summary['lm_order'] else 'No LM'}, word penalty {summary['word_penalty']:g}"
    if summary["dev_wer"] is not None:
        line += f" (dev WER {summary['dev_wer']:.2f}%)"
    if summary.get("perplexity") is not None:
        line += f"; perplexity {summary['perplexity']:.1f} on the references"
        if summary["words_not_in_lm"]:
            line += f", without {summary['words_not_in_lm']} words that the LM lacks"
    yield line
    for rate, unit, prefix in (("wer", "word", ""), ("ter", "token", "token_")):
        if summary.get(f"{unit}s") or summary.get(f"{unit}_errors"):
            low, high = summary[f"{rate}_interval"]
            kinds = _kinds(Errors())
            yield (
                f"{unit.capitalize()} error rate {summary[rate]:.2f}% "
                f"(95% interval {low:.2f} to {high:.2f}): "
                + ", ".join(f"{summary[prefix + kind]} {kind}" for kind in kinds)
                + f" in {summary[f'{unit}s']}"
            )
    for name, meaning in (
        ("no_path", "No path within the beam, so an empty hypothesis"),
        ("short_of_rank", "Fewer hypotheses than the rank, so the last one"),
        ("unspelled", "Words that the lexicon lacks, so not in the token error rate"),
    ):
        if ids := summary.get(name):
            yield f"{meaning}: {len(ids)} of {summary['utterances']} utterances, such as {ids[0]}"
