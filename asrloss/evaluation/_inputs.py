"""The arguments of `asrloss decode` and `asrloss align`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lhotse.cut import Cut

from asrloss.data._splits import audio_cuts, split_cuts
from asrloss.training._config import Config, all_keys

# `units.remove_stress` applies to `decode.lexicon` too.
_FIXED_BY_CHECKPOINT = re.compile(r"(lexicon|features[.\w]*|units(?!\.remove_stress)[.\w]*)=")


@dataclass
class Inputs:
    """Runs and checkpoints, audio files, and `key=value` overrides of the runs' configs."""

    models: list[Path] = field(default_factory=list)
    audio: list[Path] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)

    @classmethod
    def sort(cls, arguments: Sequence[str]) -> "Inputs":
        inputs = cls()
        for argument in arguments:
            path = Path(argument)
            # A run may well be named `lr=0.1`.
            if "=" in argument and argument.split("=")[0] in all_keys() and os.path.exists(path):
                raise ValueError(
                    f"{argument} could be a setting or a path; write ./{argument} for the path, "
                    "or give the setting from another folder"
                )
            if os.path.isdir(path) or (os.path.isfile(path) and path.suffix == ".pt"):
                inputs.models.append(path)
            elif os.path.exists(path):
                inputs.audio.append(path)
            elif argument.startswith("out="):
                raise ValueError("out= is the folder of a run; name that of the results with --out")
            elif _FIXED_BY_CHECKPOINT.match(argument):
                raise ValueError(
                    f"{argument}: a trained model's features, units and lexicon are fixed. "
                    "Audio is resampled as needed, and decode.lexicon=FILE gives other words"
                )
            elif "=" in argument:
                inputs.overrides.append(argument)
            else:
                raise ValueError(f"there is no run, checkpoint or audio file '{argument}'")
        if not inputs.models:
            raise ValueError("name a run's folder or a .pt checkpoint")
        inputs.audio = list(dict.fromkeys(inputs.audio))
        return inputs

    def cuts(self, config: Config) -> Sequence[Cut]:
        """Those of the audio files, in order, or else of the test set."""
        if self.audio:
            return audio_cuts(config, self.audio)
        return split_cuts(config, config.data.test)
