"""Whether a stopped run would go on with what it was trained on."""

from collections.abc import Mapping
from typing import Any

import torch

from asrloss import Fsa, Lexicon
from asrloss._text import normalize
from asrloss.data._cache import Cuts
from asrloss.training._config_file import make_config
from asrloss.training._recogniser import Recogniser
from asrloss.training._run_folder import check_same
from asrloss.training._stored import plain_state, restore


def check_resumable(checkpoint: Mapping[str, Any], recogniser: Recogniser, cuts: Cuts) -> None:
    """The checkpoint is the witness, since the folder's config may have been edited."""
    config = recogniser.config
    check_same(make_config(checkpoint["config"], []), config)
    # A checkpoint without digests is held to the durations alone, by the trainer.
    digests = (checkpoint.get("training") or {}).get("digests", {})
    same = {f"the training {name}": each == cuts.digests[name] for name, each in digests.items()}
    lexicon = restore(Lexicon, checkpoint["lexicon"])
    same["the lexicon"] = _state(lexicon) == _state(recogniser.lexicon)
    if config.lfmmi.denominator is not None and isinstance(recogniser.lm, Fsa):
        saved = restore(Fsa, checkpoint["lm"])
        same[str(config.lfmmi.denominator)] = _state(saved) == _state(recogniser.lm)
    if changed := [name for name, is_same in same.items() if not is_same]:
        raise ValueError(
            f"{' and '.join(changed)} changed after the run in {config.out} was stopped, so it "
            "cannot be resumed; init= starts a new run from its weights"
        )


def _state(value: Fsa | Lexicon) -> Any:
    return _comparable(plain_state(value))


def _comparable(value: Any) -> Any:
    """Without tensors, and with one spelling for equivalent words."""
    if isinstance(value, dict):
        names = [_comparable(key) for key in value]
        keys = names if len(set(names)) == len(names) else value
        return dict(zip(keys, map(_comparable, value.values()), strict=True))
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return normalize(value) if isinstance(value, str) else value
