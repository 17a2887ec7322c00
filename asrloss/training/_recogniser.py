"""What a run trains, and its checkpoint: all that decoding needs, without the corpus."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from asrloss import Fsa, Lexicon, Segments
from asrloss.training._config import Config
from asrloss.training._criteria import Objective
from asrloss.training._model import TDNN
from asrloss.training._run_folder import atomic_write

CHECKPOINT_VERSION = 1


class Recogniser(nn.Module):
    """An acoustic model with its criterion. `lm` is the estimated n-gram of an LF-MMI run."""

    def __init__(self, config: Config, lexicon: Lexicon, lm: Fsa | None) -> None:
        super().__init__()
        self.config, self.lexicon, self.lm = config, lexicon, lm
        self.objective = Objective(config, lexicon, lm)
        num_outputs = cast(int, self.objective.criterion.num_outputs)  # The lexicon settles it.
        self.model = TDNN(config.features.num_filters, num_outputs, config.model)

    def forward(self, batch: Mapping[str, Any]) -> tuple[torch.Tensor, Segments]:
        """Scores (N, T, C) for a lhotse batch, and where its supervisions lie in them."""
        supervisions = batch["supervisions"]
        scores = self.model(batch["inputs"], supervisions["num_frames"])
        return scores, Segments.from_lhotse(supervisions, subsampling=self.model.subsampling)

    def save(self, path: Path, epoch: int, step: int) -> None:
        """Write tensors and plain values only, so that loading never has to run code."""
        checkpoint = {
            "version": CHECKPOINT_VERSION,
            "config": self.config.model_dump(mode="json"),
            "epoch": epoch,
            "step": step,
            "lexicon": self.lexicon.__getstate__(),
            "lm": None if self.lm is None else self.lm.__getstate__(),
            "model": self.model.state_dict(),
            "criterion": self.objective.criterion.state_dict(),
        }
        with atomic_write(path) as file:
            torch.save(checkpoint, file)

    @classmethod
    def load(cls, path: Path) -> "Recogniser":
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint.get("version") != CHECKPOINT_VERSION:
            raise ValueError(
                f"{path} has checkpoint version {checkpoint.get('version')}; "
                f"this asrloss reads version {CHECKPOINT_VERSION}"
            )
        lexicon = _restore(Lexicon, checkpoint["lexicon"])
        lm = None if checkpoint["lm"] is None else _restore(Fsa, checkpoint["lm"])
        recogniser = cls(Config.model_validate(checkpoint["config"]), lexicon, lm)
        recogniser.model.load_state_dict(checkpoint["model"])
        recogniser.objective.criterion.load_state_dict(checkpoint["criterion"])
        return recogniser.eval()


def _restore(cls: Any, state: dict[str, Any]) -> Any:
    """What unpickling does, from a state that is itself versioned and plain."""
    value = cls.__new__(cls)
    value.__setstate__(state)
    return value
