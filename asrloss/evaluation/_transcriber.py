"""What `asrloss.load` gives, and `decode`, `align` and `export` work with."""

import copy
import dataclasses
import json
import os
import warnings
from collections.abc import Mapping, Sequence, Set
from functools import cached_property, partial
from typing import Any

import torch
from lhotse.utils import compute_num_frames
from numpy.typing import ArrayLike
from torch import nn

from asrloss import Criterion, Segments, Status
from asrloss._distributed import Report
from asrloss._text import StrPath
from asrloss.data._batches import Batch
from asrloss.data._extractors import FRAME_SHIFT
from asrloss.data._samples import mono_samples
from asrloss.data.corpora._audio import Origin
from asrloss.evaluation._ensemble import Ensemble, restore_ensemble
from asrloss.evaluation._formats import Place, Timed
from asrloss.evaluation._search import Search, restore_search
from asrloss.evaluation._system import Source, find_checkpoints, load_system
from asrloss.evaluation._written import Respelled, Respeller
from asrloss.losses.base._outputs import shown
from asrloss.losses.base._spans import TimedPath

Audio = StrPath | ArrayLike
_CAUSES = {
    Status.TOO_SHORT: "the audio is too short for its transcript",
    Status.NOT_ALLOWED: "the criterion allows no path for its transcript",
    Status.NAN: "the model's scores hold NaN",
}


@dataclasses.dataclass(frozen=True)
class Transcript:
    """Words and tokens, each with its `label`, `start` and `end` in seconds, and `confidence`."""

    words: list[Timed]
    tokens: list[Timed]

    @property
    def text(self) -> str:
        """The words, joined by spaces."""
        return " ".join(word.label for word in self.words)

    def __str__(self) -> str:
        return self.text


class Transcriber:
    """A trained recogniser.

    Audio is a path, or samples and their `rate`: an array or a tensor of floats with a full scale
    of 1, or of 16- or 32-bit integers. It is mixed down and resampled as needed.
    """

    def __init__(
        self,
        checkpoints: Sequence[Source],
        overrides: Sequence[str],
        report: Report,
        average: bool = False,
    ) -> None:
        self._checkpoints, self._overrides, self._report = checkpoints, overrides, report
        self._system = load_system(checkpoints, overrides, average)

    @property
    def model(self) -> nn.Module:
        """The acoustic model, whose call is `model(features, lengths)`. Of several, the first."""
        return self._system.first.model

    @property
    def decoder(self) -> Any:
        """The `BeamDecoder` or `TransducerDecoder`, whose settings may change between calls."""
        return self._search.decoder

    def features(self, audio: Audio, rate: int | None = None) -> torch.Tensor:
        """The model's (T, F) inputs."""
        return self._batch(audio, rate)[0]["inputs"][0]

    @torch.no_grad()
    def transcribe(self, audio: Audio, rate: int | None = None) -> Transcript:
        """The best hypothesis. It is empty if the search finds no path."""
        batch, place = self._batch(audio, rate)
        [found] = self._search.find(batch).lists
        return self._timed(found[0], place) if found else Transcript([], [])

    def align(self, audio: Audio, text: str, rate: int | None = None) -> Transcript:
        """The times of `text`, whose words stay as they are written.

        Case and punctuation that the model lacks do no harm. A word that it cannot spell, or audio
        that is too short for the text, is a ValueError.
        """
        if not isinstance(text, str):
            raise TypeError(f"the call is align(audio, text, rate), but text is {text!r}")
        self._system.check_mean("align")
        respelled = self._respell(text)
        batch, place = self._batch(audio, rate)
        [outcome] = self._align(*self._system(batch), [respelled], [place])
        if isinstance(outcome, str):
            raise ValueError(outcome)
        return outcome

    @cached_property
    def _search(self) -> Search | Ensemble:
        restore = restore_ensemble if self._system.members[1:] else restore_search
        return restore(self._system, self._checkpoints, self._overrides, self._report)

    @cached_property
    def _respell(self) -> Respeller:
        return Respeller(self._system.word_lexicon)

    @cached_property
    def _aligner(self) -> Any:
        """The criterion, with the lexicon of words."""
        system = self._system
        if system.word_lexicon is system.lexicon:
            return system.criterion
        criterion = copy.deepcopy(system.criterion)
        # One may be built on another. The outer one goes last, as it may set the inner one's.
        for module in reversed(list(criterion.modules())):
            if isinstance(module, Criterion) or module is criterion:
                module.lexicon = system.word_lexicon
        return criterion

    @torch.no_grad()
    def _align(
        self,
        scores: torch.Tensor,
        segments: Segments,
        texts: Sequence[Respelled],
        places: Sequence[Place],
    ) -> list[Transcript | str]:
        """Each segment's alignment, or why it has none."""
        alignments = self._aligner.align(scores, [each.text for each in texts], segments)
        outcomes: list[Transcript | str] = []
        for alignment, text, place in zip(alignments, texts, places, strict=True):
            if alignment.status is Status.OK:
                timed = self._timed(alignment, place)
                words = self._respell.sounded(timed.words, timed.tokens)
                outcomes.append(Transcript(text.as_written(words), timed.tokens))
            else:
                outcomes.append(_CAUSES[alignment.status])
        return outcomes

    def _timed(self, path: TimedPath, place: Place) -> Transcript:
        names = self._system.lexicon._names
        tokens = [span._replace(label=shown(names[span.label])) for span in path.token_spans]
        return Transcript(place.timed(path.word_spans), place.timed(tokens))

    def _batch(self, audio: Audio, rate: int | None) -> tuple[Batch, Place]:
        first = self._system.first
        extractor = first.extractor
        samples = mono_samples(audio, rate, extractor.sampling_rate, first.config.data.channel)
        inputs = extractor.finish(extractor.extract(samples[None]))
        seconds = len(samples) / extractor.sampling_rate
        frames = compute_num_frames(seconds, FRAME_SHIFT, extractor.sampling_rate)
        row = {"sequence_idx": 0, "start_frame": 0, "num_frames": frames}
        batch = {
            "inputs": inputs[None],
            "lengths": torch.tensor([len(inputs)]),
            "supervisions": {name: torch.tensor([value]) for name, value in row.items()},
        }
        origin = Origin("audio", 0, seconds, 0.0, 0.0, seconds)
        return batch, Place(origin, 0.0, self._system.frame_shift)

    def __repr__(self) -> str:
        return f"asrloss.load({', '.join(repr(str(each)) for each in self._checkpoints)})"


def _as_json(key: str, value: Any) -> Any:
    if isinstance(value, Set):
        return sorted(value)
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    kind = type(value).__name__
    raise TypeError(f"{key}= takes what a config can hold, such as a path or a list; not a {kind}")


def open_transcriber(
    run: StrPath | Sequence[StrPath],
    overrides: Sequence[str],
    device: Any,
    decode: Mapping[str, Any],
) -> Transcriber:
    """`asrloss.load`."""
    for override in overrides:
        if not isinstance(override, str):
            raise TypeError(f'an override is a string such as "KEY=VALUE", not {override!r}')
    settings = [*overrides, *([] if device is None else [f"device={device}"])]
    for key, value in decode.items():
        if not isinstance(value, str | os.PathLike):
            value = json.dumps(value, ensure_ascii=False, default=partial(_as_json, key))
        settings.append(f"decode.{key}={value}")
    runs = [run] if isinstance(run, str | os.PathLike) else run
    return Transcriber(find_checkpoints(runs), settings, warnings.warn)
