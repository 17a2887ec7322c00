"""The words that a search finds in a set of utterances, with their figures and their files."""

import math
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from asrloss import Hypothesis
from asrloss._distributed import of_all_ranks
from asrloss.data._batches import Batch
from asrloss.data.corpora._audio import Origin
from asrloss.decoding._error_rate import Errors, count_errors, interval, is_same, pair_up
from asrloss.evaluation import _formats as formats
from asrloss.evaluation._ensemble import Ensemble
from asrloss.evaluation._formats import Place, Timed, as_field, as_json, write_lines
from asrloss.evaluation._search import Search, reference_words
from asrloss.evaluation._system import own_frames
from asrloss.lm._ngram import perplexity
from asrloss.training import _run_folder as files
from asrloss.training._metrics import Tally, tally_tokens, total

NBEST_VERSION = 1
_KINDS = ("substitutions", "insertions", "deletions")
# For each unit, the name of its error rate, and the prefix of its kinds of error.
_UNITS = {"word": ("wer", ""), "token": ("ter", "token_")}
_SCORES = ("score", "acoustic_score", "lexicon_score", "lm_score", "hotword_score")
# The lists of ids in a summary.
_WARNINGS = {
    "no_path": "No path within the beam, so an empty hypothesis",
    "short_of_rank": "Fewer hypotheses than the rank, so the last one",
    "unspelled": "Words that the lexicon lacks, so not in the token error rate",
}


class Options(NamedTuple):
    """Those of `asrloss decode`. A list of fewer than `rank` hypotheses gives its last."""

    rank: int = 1
    nbest: int | None = None
    frames: bool = False
    posteriors: bool = False
    last: int | None = None
    average: bool = False


@dataclass
class _Utterance:
    """`found` counts its hypotheses, and `words` are the chosen one's. `errors` are by unit."""

    id: str
    origin: Origin
    found: int
    words: list[Timed]
    nbest: list[dict[str, Any]]
    frames: list[str] = field(default_factory=list)
    reference: list[str] = field(default_factory=list)
    errors: dict[str, Errors] = field(default_factory=dict)
    is_spelled: bool = True

    @property
    def hypothesis(self) -> list[str]:
        return [word.label for word in self.words]


class Transcription:
    """A pass of the search over all ranks' batches. Every rank must make it.

    `scored` says that the batches have transcripts to count errors against. Log-posteriors go
    straight to `dump`, as they may be large.
    """

    def __init__(
        self,
        search: Search | Ensemble,
        batches: Iterable[Batch],
        options: Options,
        scored: bool = True,
        dump: zipfile.ZipFile | None = None,
    ) -> None:
        self._search, self._options, self._scored = search, options, scored
        self._tally = Tally()
        ours = [each for batch in batches for each in self._transcribe(batch, dump)]
        # By id, since the order of batches depends on their size and on the number of ranks.
        self.utterances = sorted(chain(*of_all_ranks(ours)), key=lambda each: each.id)
        self.token_figures = total([self._tally]).figures()

    @torch.no_grad()
    def _transcribe(self, batch: Batch, dump: zipfile.ZipFile | None) -> Iterator[_Utterance]:
        system, options, rows = self._search.system, self._options, batch["supervisions"]
        scores, segments, lists = self._search.find(batch, max(options.rank, options.nbest or 1))
        lead, places = self._search.lead.system, system.places(batch, segments)
        shows_mean = lead is not system and (options.frames or dump is not None)
        shown = system(batch)[0] if shows_mean else scores
        searched = own_frames(shown[..., : len(system.classes)], segments)
        if self._scored:
            # A transcript that the lexicon cannot spell has no objective and no reference tokens.
            spelled, its_segments, unspelled = lead.spellable(batch, segments)
            tally, errors = tally_tokens(lead.first, spelled, scores, its_segments)
            self._tally += tally
            token_errors = iter(errors)
        for key, text, place, found, own in zip(
            rows["id"], rows["text"], places, lists, searched, strict=True
        ):
            words = place.timed(found[: options.rank][-1].word_spans if found else [])
            nbest = [_entry(each, place) for each in found[: options.nbest or 0]]
            each = _Utterance(key, place.origin, len(found), words, nbest)
            if options.frames:
                each.frames = [system.classes[best] for best in own.argmax(-1).tolist()]
            if dump is not None:
                with dump.open(f"{formats.as_file_name(key)}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, own.log_softmax(-1).cpu().numpy())
            if self._scored:
                each.reference, each.is_spelled = reference_words(text), key not in unspelled
                each.errors["word"] = count_errors(each.reference, each.hypothesis)
                each.errors["token"] = next(token_errors) if each.is_spelled else Errors()
            yield each

    def summary(self) -> dict[str, Any]:
        """The fields of `summary.json`."""
        search, utterances, rank = self._search.lead, self.utterances, self._options.rank
        unknown_penalty = search.decoder.unknown_penalty
        summary = {
            "utterances": len(utterances),
            "lm_order": 0 if search.lm is None else search.lm.order,
            "lm_weight": search.decoder.lm_weight,
            "word_penalty": search.decoder.word_penalty,
            "unknown_penalty": None if math.isinf(unknown_penalty) else unknown_penalty,
            "dev_wer": self._search.dev_wer,
            "no_path": [each.id for each in utterances if each.found == 0],
            "short_of_rank": [each.id for each in utterances if 0 < each.found < rank],
        }
        if isinstance(self._search, Ensemble):
            summary["shares"] = self._search.shares
        if not self._scored:
            return summary
        figures: dict[str, Any] = {}
        for unit, (rate, _) in _UNITS.items():
            errors = [each.errors[unit] for each in utterances]
            whole = sum(errors, Errors())
            bounds = interval([each.total for each in errors], [each.length for each in errors])
            figures |= {rate: whole.percent, f"{rate}_interval": [*bounds], **_counts(unit, whole)}
        value, unknown = math.inf, None
        if search.lm is not None:
            value, unknown = perplexity(search.lm, (" ".join(u.reference) for u in utterances))
        return {
            **figures,
            "perplexity": value if math.isfinite(value) else None,
            "words_not_in_lm": unknown,
            **summary,
            "unspelled": [each.id for each in utterances if not each.is_spelled],
        }

    def lines(self, name: str) -> Iterator[str]:
        """Each utterance's id, and its "hypothesis" or its "frames"."""
        return (" ".join([as_field(each.id), *getattr(each, name)]) for each in self.utterances)

    def write(self, folder: Path, summary: dict[str, Any]) -> None:
        utterances = self.utterances
        write_lines(folder / files.HYPOTHESES, self.lines("hypothesis"))
        if self._options.frames:
            write_lines(folder / "frames.txt", self.lines("frames"))
        times = formats.ctm_lines((each.origin, each.words) for each in utterances)
        write_lines(folder / files.TIMES, times)
        if self._options.nbest is not None:
            entries = (
                as_json(NBEST_VERSION, {"id": each.id, "rank": rank, **entry})
                for each in utterances
                for rank, entry in enumerate(each.nbest, 1)
            )
            write_lines(folder / "nbest.jsonl", entries)
        if self._scored:
            write_lines(folder / files.UTTERANCES, map(_record, utterances))
            write_lines(folder / files.ERRORS, _worst_first(utterances))
        write_lines(folder / files.SUMMARY, [as_json(files.FIGURES_VERSION, summary, indent=2)])


def _entry(hypothesis: Hypothesis, place: Place) -> dict[str, Any]:
    scores = {name: getattr(hypothesis, name) for name in _SCORES}
    words = [word._asdict() for word in place.timed(hypothesis.word_spans)]
    return {"text": hypothesis.text, **scores, "words": words}


def _counts(unit: str, errors: Errors) -> dict[str, int]:
    kinds = {_UNITS[unit][1] + kind: getattr(errors, kind) for kind in _KINDS}
    return {f"{unit}_errors": errors.total, f"{unit}s": errors.length, **kinds}


def _record(each: _Utterance) -> str:
    texts = {"reference": " ".join(each.reference), "hypothesis": " ".join(each.hypothesis)}
    counts = _counts("word", each.errors["word"]) | _counts("token", each.errors["token"])
    return as_json(files.FIGURES_VERSION, {"id": each.id, **texts, **counts})


def _worst_first(utterances: list[_Utterance]) -> Iterator[str]:
    for each in sorted(utterances, key=lambda each: -each.errors["word"].total):
        errors = each.errors["word"]
        yield f"{as_field(each.id)}  errors {errors.total}  words {errors.length}"
        yield from error_lines(each.reference, each.hypothesis)
        yield ""


def error_lines(reference: Sequence[str], hypothesis: Sequence[str]) -> Iterator[str]:
    """The two word sequences one above the other, with S, I or D under each error."""
    columns = [("ref:", "hyp:", "")]
    for said, heard in pair_up(reference, hypothesis):
        mark = "I" if said is None else "D" if heard is None else "S"
        columns.append((said or "*", heard or "*", "" if is_same(said, heard) else mark))
    widths = [max(map(_width, column)) for column in columns]
    for row in zip(*columns, strict=True):
        cells = (cell + " " * (n - _width(cell)) for cell, n in zip(row, widths, strict=True))
        if line := " ".join(cells).rstrip(" "):
            yield line


def _width(text: str) -> int:
    """The cells that a terminal gives to `text`."""
    shown = (character for character in text if not unicodedata.combining(character))
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in shown)


def describe(summary: dict[str, Any]) -> str:
    """A summary as lines to print."""
    lm = f"{summary['lm_order']}-gram at weight {summary['lm_weight']:g}"
    line = f"{lm if summary['lm_order'] else 'No LM'}, word penalty {summary['word_penalty']:g}"
    if summary.get("unknown_penalty") is not None:
        line += f", unknown words at {summary['unknown_penalty']:g}"
    if shares := summary.get("shares"):
        line += f"; the members' shares are {', '.join(f'{share:.2g}' for share in shares)}"
    if summary["dev_wer"] is not None:
        line += f" (dev WER {summary['dev_wer']:.2f}%)"
    if summary.get("perplexity") is not None:
        line += f"; perplexity {summary['perplexity']:.1f} on the references"
        if summary["words_not_in_lm"]:
            line += f", without {summary['words_not_in_lm']} words that the LM lacks"
    lines = [line]
    for unit, (rate, prefix) in _UNITS.items():
        if summary.get(f"{unit}s") or summary.get(f"{unit}_errors"):
            low, high = summary[f"{rate}_interval"]
            kinds = ", ".join(f"{summary[prefix + kind]} {kind}" for kind in _KINDS)
            lines.append(
                f"{unit.capitalize()} error rate {summary[rate]:.2f}% "
                f"(95% interval {low:.2f} to {high:.2f}): {kinds} in {summary[f'{unit}s']}"
            )
    for name, meaning in _WARNINGS.items():
        if ids := summary.get(name):
            count = f"{len(ids)} of {summary['utterances']}"
            lines.append(f"{meaning}: {count} utterances, such as {ids[0]}")
    return "\n".join(lines)
