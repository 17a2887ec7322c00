"""What a run trains, and its checkpoint: all that decoding needs, without the corpus."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asrloss import Fsa, Lexicon, NGram, Segments
from asrloss._distributed import choose_device
from asrloss._importing import IMPORT_PATH
from asrloss.data._extractors import Extractor, FilterBanks
from asrloss.engine._devices import upload
from asrloss.models._build import build_model
from asrloss.models._config import HUGGING_FACE, MODELS
from asrloss.models._hugging_face import Published
from asrloss.models._pretrained import FrozenEncoder, Pretrained, read_pretrained
from asrloss.models._tdnn import TDNN
from asrloss.models._torchaudio import Conformer
from asrloss.training._config import Config
from asrloss.training._config_file import make_config
from asrloss.training._criteria import Objective
from asrloss.training._stored import (
    CHECKPOINT_VERSION,
    plain_state,
    read_checkpoint,
    restore,
    save_stored,
)
from asrloss.training.criteria._transducer import Transducer

# By how many frames padding may make a model's output longer than its subsampling says.
SPARE_FRAMES = 2


def _config_here(stored: dict[str, Any], overrides: Sequence[str]) -> Config:
    """A checkpoint's config, without what held only where and when it was trained."""
    cautions = ["data.allow_commands=false", "data.download=false", "device=auto"]
    if not os.path.isdir(stored.get("cache", "")):
        stored.pop("cache", None)
    # In an ensemble, the `model.type` that lets one member be imported is not meant for the rest.
    model = stored["model"].get("type", MODELS[0])
    is_allowed = model in MODELS or model.startswith(HUGGING_FACE)
    own = [f"model.type={model}"] if is_allowed or f"model.type={model}" in overrides else []
    # `criterion=module:Class` only allows an import: the class may be one part of a mix.
    overrides = [o for o in overrides if not IMPORT_PATH.fullmatch(o.removeprefix("criterion="))]
    # An unknown section is that of a criterion which is not installed here.
    known = {k: v for k, v in stored.items() if k in Config.model_fields or not isinstance(v, dict)}
    return make_config(known, [*cautions, *overrides, *own])


class Recogniser(nn.Module):
    """An acoustic model with its criterion, after `epoch` whole epochs and `step` updates.

    `lm` is what `estimate_lm` gave an LF-MMI run, and `published` the model of `hf:NAME`.

    Attributes:
        extractor: makes the model's inputs.
        subsampling: the length of an output frame, in units of 10 ms.
    """

    def __init__(
        self,
        config: Config,
        lexicon: Lexicon,
        lm: Fsa | NGram | None,
        published: Published | None = None,
    ) -> None:
        super().__init__()
        self.config, self.lexicon, self.lm = config, lexicon, lm
        self.epoch = self.step = 0
        self.objective = Objective(config, lexicon, lm)
        self.num_outputs = self.objective.num_outputs
        if published is None:
            self.model = build_model(config.features.num_filters, self.num_outputs, config.model)
            self.extractor: Extractor = FilterBanks(config.features)
        else:
            self.model = Pretrained(published, self.num_outputs, config.model)
            self.extractor = self.model.extractor
        self.subsampling: Any = getattr(self.model, "subsampling", config.model.subsampling)
        if not list(self.model.parameters()):
            raise ValueError(f"model.type={config.model.type} has no parameters to train")

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def transducer(self) -> Transducer | None:
        """The criterion, if it holds a predictor and a joiner. `model` is then their encoder."""
        criterion = self.objective.criterion
        return criterion if isinstance(criterion, Transducer) else None

    @property
    def pretrained(self) -> Pretrained | None:
        return self.model if isinstance(self.model, Pretrained) else None

    def extractor_to_store(self) -> Extractor:
        """That of the cache, which holds the outputs of a frozen encoder in place of its inputs."""
        if self.pretrained and self.pretrained.is_frozen and self.config.data.store_features:
            return FrozenEncoder(self.pretrained)
        return self.extractor

    def forward(
        self, batch: Mapping[str, Any], model: nn.Module | None = None, may_project: bool = False
    ) -> tuple[Any, Segments]:
        """Log-probabilities (N, T, C) in float32, and where the batch's supervisions lie in them.

        A transducer's scores are its encoder's output as it is. `model` is a wrapper to call in
        place of the model, such as DDP's. With `may_project`, they are a `Projected` where it pays.
        """
        inputs, supervisions = batch["inputs"], batch["supervisions"]
        lengths = batch.get("lengths", supervisions["num_frames"])
        model, inputs = self.model if model is None else model, upload(inputs, self.device)
        project = may_project and self.objective.prefers_projected
        project = project and type(self.model) in (TDNN, Conformer, Pretrained)
        options = {"project": True} if project else {}
        if self.pretrained:
            cuts = supervisions.get("cut", ())
            is_encoded = any(cut.features_type == FrozenEncoder.name for cut in cuts)
            scores, frames = model(inputs, lengths, is_encoded, **options)
            segments = self._segments_within(supervisions, frames[:: batch.get("copies", 1)])
        else:
            scores = model(inputs, lengths, **options)
            if isinstance(scores, tuple):  # Many models give their output's lengths too.
                scores = scores[0]
            self._check_shape(scores.shape, inputs.shape)
            segments = Segments.from_lhotse(supervisions, subsampling=self.subsampling)
        if project:
            return scores, segments
        return scores.float() if self.transducer else scores.float().log_softmax(dim=2), segments

    def _segments_within(self, supervisions: Mapping[str, Any], frames: torch.Tensor) -> Segments:
        """Every output frame that a supervision touches, given how many each cut has."""
        sequence, start = supervisions["sequence_idx"], supervisions["start_frame"].double()
        end = ((start + supervisions["num_frames"]) / self.subsampling).ceil().long()
        end = end.minimum(frames[sequence])
        first = (start / self.subsampling).long().minimum(end)
        return Segments(sequence, first, end - first)

    def _check_shape(self, scores: torch.Size, inputs: torch.Size) -> None:
        """With the wrong subsampling, training would go on with a part of each utterance."""
        frames = -(-inputs[1] // self.subsampling)
        if scores[::2] != (inputs[0], self.num_outputs) or scores[1] > frames + SPARE_FRAMES:
            raise ValueError(
                f"the model turns {tuple(inputs)} into {tuple(scores)}, but with "
                f"model.subsampling={self.subsampling} it should give about "
                f"{(inputs[0], frames, self.num_outputs)}"
            )

    def save(self, path: Path, training: dict[str, Any] | None = None) -> None:
        """`training` is the trainer's state, in a checkpoint to resume from."""
        checkpoint = {
            "config": self.config.model_dump(mode="json"),
            "epoch": self.epoch,
            "step": self.step,
            "lexicon": plain_state(self.lexicon),
            "lm": plain_state(self.lm) if isinstance(self.lm, Fsa) else None,
            "ngram": plain_state(self.lm) if isinstance(self.lm, NGram) else None,
            "pretrained": self.pretrained and self.pretrained.description._asdict(),
            "model": self.model.state_dict(),
            "criterion": self.objective.criterion.state_dict(),
            "added": self.objective.added.state_dict(),
            "training": training,
        }
        save_stored(path, CHECKPOINT_VERSION, checkpoint)

    def load_weights(self, checkpoint: Mapping[str, Any]) -> None:
        try:
            self.model.load_state_dict(checkpoint["model"])
            self.objective.criterion.load_state_dict(checkpoint["criterion"])
            self.objective.added.load_state_dict(checkpoint["added"])
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise ValueError(f"the checkpoint does not fit the settings: {cause}") from None
        self.epoch, self.step = checkpoint["epoch"], checkpoint["step"]

    def start_from(self, checkpoint: Mapping[str, Any]) -> None:
        """Take another run's model, and those parameters of its criterion that this one has too."""
        if checkpoint["lexicon"]["tokens"] != dict(self.lexicon.tokens):
            raise ValueError(f"init={self.config.init} has other tokens than this run")
        # A criterion that is built on another holds it as `criterion`.
        theirs = {key.removeprefix("criterion."): v for key, v in checkpoint["criterion"].items()}
        ours = self.objective.criterion.state_dict()
        common = {key: theirs.get(key.removeprefix("criterion."), v) for key, v in ours.items()}
        start = {"criterion": common, "added": self.objective.added.state_dict()}
        self.load_weights({**checkpoint, **start, "epoch": 0, "step": 0})

    @classmethod
    def load(cls, path: Path, overrides: Sequence[str] = ()) -> "Recogniser":
        """A checkpoint's recogniser, on its device. `overrides` are `key=value` for its config.

        The file may be a stranger's, so only an override can ask for an import, a command or a
        download.
        """
        checkpoint = read_checkpoint(path)
        config = _config_here(checkpoint["config"], overrides)
        model = [f"model.type={config.model.type}"] if config.model.is_imported else []
        for setting in (*model, *config.criterion_imports()):
            if setting not in overrides:
                raise ValueError(
                    f"{path} needs the class {setting.partition('=')[2]}, and importing it runs "
                    f"its code; to allow that, add {setting} to the command"
                )
        graph, ngram = checkpoint["lm"], checkpoint["ngram"]
        lm = restore(Fsa, graph) if graph else ngram and restore(NGram, ngram)
        published = read_pretrained(config.model, checkpoint) if checkpoint["pretrained"] else None
        recogniser = cls(config, restore(Lexicon, checkpoint["lexicon"]), lm, published)
        recogniser.load_weights(checkpoint)
        return recogniser.to(choose_device(config.device)).eval()
