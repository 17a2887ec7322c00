"""`asrloss align`."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from asrloss import Status
from asrloss._distributed import is_main
from asrloss._files import atomic_write, only_file
from asrloss._text import iter_lines
from asrloss.data._batches import Batch, progress
from asrloss.decoding._columns import shown
from asrloss.decoding._result import Result
from asrloss.evaluation._inputs import Inputs
from asrloss.evaluation._listing import as_file_name
from asrloss.evaluation._output import (
    check_empty,
    in_order,
    output_folder,
    write_lines,
    write_summary,
)
from asrloss.evaluation._plot import plot_alignment
from asrloss.evaluation._search import word_lexicon
from asrloss.evaluation._system import System, find_checkpoints, load_system, own_frames
from asrloss.evaluation._timing import ctm_lines, textgrid_lines
from asrloss.training._run_folder import DEFAULT_ROOT

TRANSCRIPT_SUFFIXES = (".txt", ".lab")
SUMMARY_VERSION = 1
TIERS = ("words", "tokens")
_CAUSES = {
    Status.TOO_SHORT: "the audio is too short for its transcript",
    Status.NOT_ALLOWED: "the criterion allows no path for its transcript",
    Status.NAN: "the model's scores hold NaN",
}


def align(
    inputs: Inputs, text: str | None, plot: bool, out: Path | None, report: Callable[[str], None]
) -> None:
    """Align the audio files, or else the test set, and write the results to a folder."""
    check_empty(out)
    system = load_system(find_checkpoints(inputs.models), inputs.overrides)
    texts = _transcripts(inputs.audio, text, system.config.encoding)
    system.spell_with(word_lexicon(system))
    cuts = inputs.cuts(system.config)
    for i, transcript in enumerate(texts):
        cuts[i].supervisions[0].text = transcript

    folder = output_folder(out, DEFAULT_ROOT / "align")
    plots = folder / "plots" if plot else None
    batches = progress(cuts, system.config, "aligning")
    result = Result.join(_align(system, batch, plots) for batch in batches).gather()
    if not is_main():
        return
    failed = dict(sorted(result.summaries["failed"]))
    rows = in_order(result)
    _write(folder, rows)
    write_summary(folder, {"aligned": len(rows), "failed": failed}, SUMMARY_VERSION)

    if failed:
        key, cause = next(iter(failed.items()))
        message = f"{len(failed)} of {len(failed) + len(rows)} utterances failed; {key}: {cause}"
        if not rows:
            raise ValueError(message)
        report(message)
    report(f"Aligned {len(rows)} utterance{'' if len(rows) == 1 else 's'}; wrote {folder}")


def _transcripts(audio: list[Path], text: str | None, encoding: str | None) -> list[str]:
    if text is not None:
        if len(audio) != 1:
            raise ValueError(f"--text is the transcript of one audio file, not of {len(audio)}")
        return [text]
    texts = []
    for path in audio:
        beside = [path.with_suffix(suffix) for suffix in TRANSCRIPT_SUFFIXES]
        found = only_file(beside, f"the transcript of {path}", "move one away, or give --text")
        if found is None:
            raise ValueError(f"{path} has no transcript: write it in {beside[0]}, or give --text")
        texts.append(" ".join(iter_lines(found, encoding)))
    return texts


@torch.no_grad()
def _align(system: System, batch: Batch, plots: Path | None) -> Result:
    scores, segments = system(batch)
    batch, segments, failed = system.spellable(batch, segments)
    rows = batch["supervisions"]
    names = {i: shown(token) for token, i in system.lexicon.tokens.items()}
    alignments = system.criterion.align(scores, rows["text"], segments)
    outputs: dict[str, list[Any]] = {name: [] for name in ("id", "place", *TIERS)}
    places, own = system.places(batch, segments), own_frames(scores, segments)
    for i, (key, place, alignment) in enumerate(zip(rows["id"], places, alignments, strict=True)):
        if alignment.status is not Status.OK:
            failed[key] = _CAUSES[alignment.status]
            continue
        words = place.timed(alignment.word_spans)
        tokens = place.timed([s._replace(label=names[s.label]) for s in alignment.token_spans])
        for values, value in zip(outputs.values(), (key, place, words, tokens), strict=True):
            values.append(value)
        if plots is not None:
            arrays = _features(batch, i), system.criterion.posteriors(own[i], rows["text"][i])
            features, posteriors = (each.cpu().numpy() for each in arrays)
            figures = plot_alignment(key, place, features, posteriors, _gaps(system), words, tokens)
            plots.mkdir(parents=True, exist_ok=True)
            for page, figure in enumerate(figures, 1):
                with atomic_write(plots / f"{as_file_name(key)}.{page}.png") as file:
                    figure.savefig(file, format="png", dpi=110)
    return Result(outputs=outputs, summaries={"failed": list(failed.items())})


def _features(batch: Batch, utterance: int) -> torch.Tensor:
    keys = "sequence_idx", "start_frame", "num_frames"
    sequence, first, count = (int(batch["supervisions"][key][utterance]) for key in keys)
    return batch["inputs"][sequence, first : first + count]


def _gaps(system: System) -> set[int]:
    """The columns that stand for no speech: the blank or garbage, and silence."""
    silent = (c for c, name in enumerate(system.columns) if name == system.lexicon.silence)
    return {*system.criterion._gap_columns(system.first.num_outputs), *silent}


def _write(folder: Path, rows: list[dict[str, Any]]) -> None:
    for tier in TIERS:
        write_lines(folder / f"{tier}.ctm", ctm_lines((row["place"], row[tier]) for row in rows))
    recordings = defaultdict(list)
    for row in rows:
        recordings[row["place"].recording].append(row)
    (folder / "textgrids").mkdir()
    for recording, its_rows in recordings.items():
        utterances = ({tier: row[tier] for tier in TIERS} for row in its_rows)
        duration = max(row["place"].recording_duration for row in its_rows)
        lines = textgrid_lines(duration, utterances)
        write_lines(folder / "textgrids" / f"{as_file_name(recording)}.TextGrid", lines)
