"""One trained model or several, loaded from runs and checkpoints."""

from collections.abc import Sequence
from pathlib import Path

import torch
from lhotse.cut import Cut

from asrloss import Lexicon, Segments
from asrloss.data._batches import Batch
from asrloss.data._features import FRAME_SHIFT
from asrloss.data.corpora._audio import Origin
from asrloss.data.corpora._manifests import utterance_ids
from asrloss.decoding._columns import column_names
from asrloss.decoding._ensemble import check_same_outputs, mean_posteriors, mean_weights
from asrloss.evaluation._timing import Place
from asrloss.losses.base._criterion import BaseCriterion
from asrloss.training._recogniser import Recogniser
from asrloss.training._run_folder import checkpoints_of, latest_checkpoint

NOT_SEARCHABLE = "words and times need a criterion that is built on one of asrloss, with a lexicon"


def is_searchable(recogniser: Recogniser) -> bool:
    """A plug-in need only have a loss and `decode`."""
    criterion = recogniser.objective.criterion
    return isinstance(criterion, BaseCriterion) and criterion.lexicon is not None


class System:
    """Models that score together. The first gives the config, the lexicon and the criterion."""

    def __init__(self, members: Sequence[Recogniser]) -> None:
        self.members = members
        self.first = first = members[0]
        self.config, self.lexicon = first.config, first.lexicon
        self.criterion = first.objective.criterion
        self.columns = column_names(self.criterion)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> tuple[torch.Tensor, Segments]:
        scores, segments = zip(*(member.eval()(batch) for member in self.members), strict=True)
        if len(scores) == 1:
            return scores[0], segments[0]
        mean = mean_posteriors([each[..., : len(self.columns)] for each in scores])
        # The criterion expects all its outputs, any head that is not searched among them.
        rest = scores[0][:, : mean.shape[1], len(self.columns) :]
        return torch.cat([mean, rest], dim=2), segments[0]

    def places(self, batch: Batch, segments: Segments) -> list[Place]:
        """Where each utterance of a batch lies in its recording."""
        shift, rows = FRAME_SHIFT * self.first.subsampling, batch["supervisions"]
        columns = zip(rows["id"], rows["cut"], segments.start.tolist(), strict=True)
        return [_place(key, cut, first, shift) for key, cut, first in columns]

    def spell_with(self, lexicon: Lexicon) -> None:
        """Give the criterion other words in the same tokens, and any criterion that it wraps."""
        for module in self.criterion.modules():
            if isinstance(module, BaseCriterion):
                module.lexicon = lexicon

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
        columns = (column[kept] for column in (segments.sequence, segments.start, segments.length))
        segments = Segments(*columns, allow_truncate=segments.allow_truncate)
        return {**batch, "supervisions": rows}, segments, causes


def own_frames(values: torch.Tensor, segments: Segments) -> list[torch.Tensor]:
    """Each utterance's (frames, C) part of (N, T, C) values."""
    rows, _ = segments._fit([values.shape[1]] * len(values))
    return [values[sequence, start : start + length] for sequence, start, length in rows]


def _place(key: str, cut: Cut, first_frame: int, shift: float) -> Place:
    origin = Origin.of(cut.supervisions[utterance_ids(cut).index(key)])
    return Place(
        recording=origin.recording,
        channel=origin.channel,
        recording_duration=origin.recording_duration,
        start=origin.start,
        end=origin.end,
        origin=origin.offset + shift * first_frame,
        shift=shift,
    )


def find_checkpoints(sources: Sequence[Path], last: int | None = None) -> list[Path]:
    """A file stands for itself; a run for its latest checkpoint, or those of its `last` epochs."""
    paths = []
    for source in sources:
        if not source.is_dir():
            paths.append(source)
        elif (latest := latest_checkpoint(source)) is None:
            raise ValueError(f"{source} holds no checkpoint, so it is not the folder of a run")
        elif last is None:
            paths.append(latest)
        elif len(kept := checkpoints_of(source)) >= last:
            paths += kept[-last:]
        else:
            raise ValueError(
                f"{source} kept the checkpoints of {len(kept)} epochs, not {last}; "
                f"train with checkpoint.keep={last}"
            )
    return paths


def load_system(paths: Sequence[Path], overrides: Sequence[str], average: bool = False) -> System:
    """An ensemble of the checkpoints, or with `average` one model with their mean weights."""
    members = [(str(path), Recogniser.load(path, overrides)) for path in paths]
    for name, member in members:
        if not is_searchable(member):
            raise ValueError(f"{name}: {NOT_SEARCHABLE}")
    check_same_outputs([(name, column_names(each.objective.criterion)) for name, each in members])
    (name, first), *others = members
    for other_name, other in others:
        for what, ours, theirs in (
            ("features", first.config.features, other.config.features),
            ("subsampling", first.subsampling, other.subsampling),
        ):
            if ours != theirs:
                raise ValueError(f"{name} and {other_name} differ in {what}: {ours} and {theirs}")
    if average:
        first.load_state_dict(mean_weights((name, each.state_dict()) for name, each in members))
        return System([first])
    criterion = first.objective.criterion
    if all(_shapes(each.objective.criterion) == _shapes(criterion) for _, each in others):
        # ASG's transitions are a part of each model, and one search can take only one set.
        states = ((name, each.objective.criterion.state_dict()) for name, each in members)
        criterion.load_state_dict(mean_weights(states))
    return System([member for _, member in members])


def _shapes(module: torch.nn.Module) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in module.state_dict().items()}
