"""The config keys that choose an acoustic model and its size."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt, model_validator

from asrloss._section import Options, Section, matching

MODELS = ("tdnn", "tdnn-lstm", "conformer", "wav2letter")
WAV2LETTER_STRIDE = 2
_KNOWN = matching(
    "|".join([*MODELS, r"\w+(\.\w+)*[:.]\w+"]),
    f"choose from {', '.join(MODELS)}, or name a class as module:Class",
)


class ModelConfig(Section):
    type: Annotated[str, _KNOWN] = "tdnn"
    channels: PositiveInt = 160
    layers: PositiveInt = 6
    subsampling: PositiveInt = 3
    dropout: float = Field(default=0.1, ge=0, lt=1)
    lstm_layers: PositiveInt = 2
    options: Options = Field(default={})

    @property
    def is_imported(self) -> bool:
        """Whether `type` is the import path of the user's own class."""
        return self.type not in MODELS

    @model_validator(mode="before")
    @classmethod
    def _fixed_stride(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and settings.get("type") == "wav2letter":
            return {**settings, "subsampling": WAV2LETTER_STRIDE}
        return settings
