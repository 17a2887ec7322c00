"""The trained models that decode or align."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lhotse.cut import Cut

from asrloss import Lexicon, Segments
from asrloss._text import StrPath
from asrloss.data._batches import Batch, progress
from asrloss.data._extractors import FRAME_SHIFT
from asrloss.data._splits import split_cuts
from asrloss.data.corpora._audio import Origin
from asrloss.data.corpora._manifests import utterance_ids
from asrloss.decoding._ensemble import check_same_outputs, mean_posteriors, mean_weights
from asrloss.evaluation._formats import Place
from asrloss.losses.base._criterion import Criterion
from asrloss.losses.base._outputs import output_names
from asrloss.models._config import HUGGING_FACE
from asrloss.training._characters import published_recogniser
from asrloss.training._recogniser import Recogniser
from asrloss.training._run_folder import checkpoints_of, latest_checkpoint
from asrloss.training.criteria._transducer import Transducer

Source = Path | str  # A checkpoint, or hf:NAME.
NOT_SEARCHABLE = "words and times need a criterion that is built on one of asrloss, with a lexicon"
# `units.remove_stress` applies to `decode.lexicon` too.
_FIXED_BY_CHECKPOINT = re.compile(r"(lexicon|features[.\w]*|units(?!\.remove_stress)[.\w]*)=")


def is_searchable(recogniser: Recogniser) -> bool:
    """A plug-in need only have a loss and `decode`."""
    criterion = recogniser.objective.criterion
    return isinstance(criterion, Criterion | Transducer) and criterion.lexicon is not None


class System:
    """Models that score together. The first gives the config, the lexicon and the criterion.

    A call gives the mean of their posteriors. `names` are for messages.

    Attributes:
        frame_shift: the seconds from one frame of scores to the next.
        classes: the name of each output that is searched.
        word_lexicon: the model's lexicon, or `decode.lexicon` in the model's tokens.
    """

    def __init__(self, members: Sequence[Recogniser], names: Sequence[str] = ()) -> None:
        self.members, self._names = members, names
        self.first = first = members[0]
        self.config = first.config
        self.frame_shift = FRAME_SHIFT * first.subsampling
        self.classes = output_names(first.objective.criterion)
        self.lexicon = self.word_lexicon = ours = first.lexicon
        if self.config.decode.lexicon is not None:
            self.word_lexicon = Lexicon.from_file(
                self.config.decode.lexicon,
                tokens=ours.tokens,
                silence=ours.silence,
                silence_prob=ours.silence_prob,
                oov=ours.oov if ours.oov in ours.tokens else None,
                remove_stress=self.config.units.remove_stress,
                encoding=self.config.encoding,
            )

    @cached_property
    def criterion(self) -> Any:
        """ASG's transitions are a part of each model, so an ensemble's has their mean."""
        first, *others = criteria = [member.objective.criterion for member in self.members]
        states = [each.state_dict() for each in criteria]
        shapes = [{key: value.shape for key, value in state.items()} for state in states]
        if others and all(each == shapes[0] for each in shapes):
            first = copy.deepcopy(first, {id(self.lexicon): self.lexicon})
            first.load_state_dict(mean_weights(zip(self._names, states, strict=True)))
        return first

    def check_mean(self, use: str) -> None:
        """Refuse a `use` of the mean posteriors, if the members have none."""
        if len(self.members) == 1:
            return
        members = list(zip(self._names, self.members, strict=True))
        problem = f"{use} takes the mean of an ensemble's posteriors for each frame, but"
        for name, member in members:
            if member.transducer:
                raise ValueError(f"{problem} {name} is a transducer, which has none")
        try:
            check_same_outputs([(n, output_names(each.objective.criterion)) for n, each in members])
        except ValueError as error:
            raise ValueError(f"{problem} {error}") from None

    def split(self, names: Sequence[str], as_inputs: bool = False) -> Sequence[Cut]:
        """The cuts of some splits. `as_inputs` keeps a frozen encoder's outputs out of them."""
        as_inputs = as_inputs or len(self.members) > 1
        extractor = self.first.extractor if as_inputs else self.first.extractor_to_store()
        return split_cuts(self.config, names, extractor)

    def batches(self, cuts: Sequence[Cut], title: str) -> Iterator[Batch]:
        return progress(cuts, self.config, self.first.extractor, title)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> tuple[torch.Tensor, Segments]:
        scores, segments = zip(*(member.eval()(batch) for member in self.members), strict=True)
        if len(scores) == 1:
            return scores[0], segments[0]
        mean = mean_posteriors([each[..., : len(self.classes)] for each in scores])
        # The criterion expects all its outputs, any head that is not searched among them.
        rest = scores[0][:, : mean.shape[1], len(self.classes) :]
        return torch.cat([mean, rest], dim=2), segments[0]

    def places(self, batch: Batch, segments: Segments) -> list[Place]:
        """Where each utterance of a batch lies in its recording."""
        shift, rows, places = self.frame_shift, batch["supervisions"], []
        for key, cut, first in zip(rows["id"], rows["cut"], segments.start.tolist(), strict=True):
            origin = Origin.of(cut.supervisions[utterance_ids(cut).index(key)])
            places.append(Place(origin, origin.offset + shift * first, shift))
        return places

    def spellable(self, batch: Batch, segments: Segments) -> tuple[Batch, Segments, dict[str, str]]:
        """The rows whose transcripts the lexicon can spell, and by id why the others cannot."""
        rows, kept, causes = batch["supervisions"], [], {}
        for i, (key, text) in enumerate(zip(rows["id"], rows["text"], strict=True)):
            try:
                self.criterion.lexicon.encode(text)
            except ValueError as error:
                causes[key] = str(error).split("; pass oov=")[0]
            else:
                kept.append(i)
        rows = {name: [values[i] for i in kept] for name, values in rows.items()}
        return {**batch, "supervisions": rows}, some_of(segments, kept), causes


def some_of(segments: Segments, rows: list[int]) -> Segments:
    fields = (field[rows] for field in (segments.sequence, segments.start, segments.length))
    return Segments(*fields, allow_truncate=segments.allow_truncate)


def own_frames(values: torch.Tensor, segments: Segments) -> list[torch.Tensor]:
    """Each utterance's (frames, C) part of (N, T, C) values."""
    rows, _ = segments._fit([values.shape[1]] * len(values))
    return [values[sequence, start : start + length] for sequence, start, length in rows]


def find_checkpoints(runs: Sequence[StrPath], last: int | None = None) -> list[Source]:
    """A file or `hf:NAME` is itself; a run is its latest checkpoint, or its `last` epochs'."""
    if not runs:
        raise ValueError("name a run's folder, a .pt checkpoint or hf:NAME")
    found: list[Source] = []
    for run in runs:
        path = Path(run)
        if isinstance(run, str) and run.startswith(HUGGING_FACE):
            if os.path.exists(path):
                raise ValueError(f"{run} could be a published model or a path; write ./{run}")
            found.append(run)
        elif not os.path.exists(path):
            raise ValueError(f"there is no run or checkpoint '{run}'")
        elif not path.is_dir():
            found.append(path)
        elif (latest := latest_checkpoint(path)) is None:
            advice = f"; for a Hugging Face model, write hf:{run}" * (path / "config.json").exists()
            raise ValueError(f"{run} holds no checkpoint, so it is not the folder of a run{advice}")
        elif last is None:
            found.append(latest)
        elif len(kept := checkpoints_of(path)) >= last:
            found += kept[-last:]
        else:
            raise ValueError(
                f"{run} kept the checkpoints of {len(kept)} epochs, not {last}; "
                f"train with checkpoint.keep={last}"
            )
    return found


def _open(source: Source, overrides: Sequence[str]) -> Recogniser:
    if isinstance(source, Path):
        return Recogniser.load(source, overrides)
    return published_recogniser(source, overrides)


def check_overrides(overrides: Sequence[str]) -> None:
    for override in filter(_FIXED_BY_CHECKPOINT.match, overrides):
        raise ValueError(
            f"{override}: a trained model's features, units and lexicon are fixed. "
            "Audio is resampled as needed, and decode.lexicon=FILE gives other words"
        )


def load_system(paths: Sequence[Source], overrides: Sequence[str], average: bool = False) -> System:
    """An ensemble of the checkpoints, or with `average` one model with their mean weights."""
    check_overrides(overrides)
    members = [(str(path), _open(path, overrides)) for path in paths]
    for name, member in members:
        if not is_searchable(member):
            raise ValueError(f"{name}: {NOT_SEARCHABLE}")
    if average:
        check_same_outputs([(n, output_names(each.objective.criterion)) for n, each in members])
    else:
        check_same_outputs([(name, list(each.lexicon.tokens)) for name, each in members])
    (name, first), *others = members
    for other_name, other in others:
        for what, ours, theirs in (
            ("features", first.extractor.settings, other.extractor.settings),
            ("subsampling", first.subsampling, other.subsampling),
        ):
            if ours != theirs:
                raise ValueError(f"{name} and {other_name} differ in {what}: {ours} and {theirs}")
    if average:
        first.load_state_dict(mean_weights((name, each.state_dict()) for name, each in members))
        return System([first])
    return System([member for _, member in members], [name for name, _ in members])
