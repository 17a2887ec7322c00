"""`asrloss align`."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch

from asrloss._distributed import Report, is_main, of_all_ranks, shared
from asrloss._files import atomic_write, only_file
from asrloss._text import iter_lines
from asrloss.data._batches import Batch
from asrloss.data.corpora._audio import Origin
from asrloss.data.corpora._folders import TRANSCRIPT_SUFFIXES
from asrloss.evaluation import _formats as formats
from asrloss.evaluation._formats import Tiers, as_file_name, write_lines
from asrloss.evaluation._inputs import Inputs
from asrloss.evaluation._system import System, find_checkpoints, own_frames, some_of
from asrloss.evaluation._transcriber import Transcriber
from asrloss.training._config import Config
from asrloss.training._run_folder import SUMMARY, output_folder

SUMMARY_VERSION = 1

Aligned = tuple[Origin, Tiers]


def run_alignment(
    inputs: Inputs, text: str | None, plot: bool, out: Path | None, report: Report
) -> None:
    """Align the audio files, or else the test set, and write the results to a folder."""
    formats.check_empty(out)
    transcriber = Transcriber(find_checkpoints(inputs.models), inputs.overrides, report)
    system = transcriber._system
    system.check_mean("align")
    if text is not None and len(inputs.audio) != 1:
        raise ValueError(f"--text is the transcript of one audio file, not of {len(inputs.audio)}")
    cuts, unread = inputs.cuts(system, as_inputs=plot), {}
    for path, cut in zip(inputs.audio, cuts, strict=False):
        try:
            cut.supervisions[0].text = _transcript(path, system.config) if text is None else text
        except (ValueError, OSError) as error:
            if system.config.data.on_error == "stop":
                raise
            unread[cut.id] = str(error)
    cuts = [cut for cut in cuts if cut.id not in unread] if unread else cuts

    folder = shared(lambda: output_folder(out, "align"))
    plots = folder / "plots" if plot else None
    batches = system.batches(cuts, "aligning")
    ours = [outcome for batch in batches for outcome in _align(transcriber, batch, plots)]
    outcomes = sorted(chain(unread.items(), *of_all_ranks(ours)), key=lambda outcome: outcome[0])
    if not is_main():
        return
    failed = {key: cause for key, cause in outcomes if isinstance(cause, str)}
    aligned = [each for _, each in outcomes if not isinstance(each, str)]
    _write(folder, aligned)
    summary = {"aligned": len(aligned), "failed": failed}
    write_lines(folder / SUMMARY, [formats.as_json(SUMMARY_VERSION, summary, indent=2)])

    if failed:
        key, cause = next(iter(failed.items()))
        message = f"{len(failed)} of {len(outcomes)} utterances failed; {key}: {cause}"
        if not aligned:
            raise ValueError(message)
        report(message)
    report(f"Aligned {len(aligned)} utterance{'' if len(aligned) == 1 else 's'}; wrote {folder}")


def _transcript(audio: Path, config: Config) -> str:
    named = [audio.with_suffix(suffix) for suffix in TRANSCRIPT_SUFFIXES]
    found = only_file(named, f"the transcript of {audio}", "move one away, or give --text")
    if found is None:
        raise ValueError(f"{audio} has no transcript: write it in {named[0]}, or give --text")
    return " ".join(iter_lines(found, config.encoding))


@torch.no_grad()
def _align(
    transcriber: Transcriber, batch: Batch, plots: Path | None
) -> Iterator[tuple[str, Aligned | str]]:
    """Each utterance's id, and its alignment or why it has none."""
    system, rows, texts = transcriber._system, batch["supervisions"], {}
    for i, text in enumerate(rows["text"]):
        try:
            texts[i] = transcriber._respell(text)
        except ValueError as error:
            yield rows["id"][i], str(error)
    scores, segments = system(batch)
    places, own = system.places(batch, segments), own_frames(scores, segments)
    spelled = some_of(segments, list(texts)), list(texts.values()), [places[i] for i in texts]
    for i, outcome in zip(texts, transcriber._align(scores, *spelled), strict=True):
        key, place = rows["id"][i], places[i]
        if isinstance(outcome, str):
            yield key, outcome
            continue
        words, tokens = outcome.words, outcome.tokens
        yield key, (place.origin, {"words": words, "tokens": tokens})
        if plots is not None:
            from asrloss.evaluation._plot import plot_alignment  # matplotlib is slow to import.

            sequence = rows["sequence_idx"][i]
            inputs = batch["inputs"][sequence, : batch["lengths"][sequence]].numpy()
            features = system.first.extractor.spectrogram(inputs)[rows["start_frame"][i] :]
            features = features[: rows["num_frames"][i]]
            posteriors = transcriber._aligner.posteriors(own[i], texts[i].text).cpu().numpy()
            figures = plot_alignment(key, place, features, posteriors, _gaps(system), words, tokens)
            plots.mkdir(parents=True, exist_ok=True)
            for page, figure in enumerate(figures, 1):
                with atomic_write(plots / f"{as_file_name(key)}.{page}.png") as file:
                    figure.savefig(file, format="png", dpi=110)


def _gaps(system: System) -> set[int]:
    """The classes that stand for no speech: the blank or garbage, and silence."""
    silent = (c for c, name in enumerate(system.classes) if name == system.lexicon.silence)
    return {*system.criterion._outputs().topology.blanks, *silent}


def _write(folder: Path, aligned: list[Aligned]) -> None:
    for name in ("words", "tokens"):
        lines = formats.ctm_lines((origin, tiers[name]) for origin, tiers in aligned)
        write_lines(folder / f"{name}.ctm", lines)
    recordings = defaultdict(list)
    for origin, tiers in aligned:
        recordings[origin.recording].append((origin.recording_duration, tiers))
    (folder / "textgrids").mkdir()
    for recording, utterances in recordings.items():
        durations, all_tiers = zip(*utterances, strict=True)
        lines = formats.textgrid_lines(max(durations), all_tiers)
        write_lines(folder / "textgrids" / f"{as_file_name(recording)}.TextGrid", lines)
