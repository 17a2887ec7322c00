"""What the sections of a config are made of."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _without_repeats(values: list[Any]) -> list[Any]:
    if len(set(values)) < len(values):
        raise ValueError("a value is given twice")
    return values


def _guess_types(value: Any) -> Any:
    """The YAML reader leaves scalars as text, and here no declared type will convert them."""
    if isinstance(value, dict):
        return {key: _guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_guess_types(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    try:
        number = json.loads(value, parse_constant=str)
    except ValueError:
        return value
    return number if isinstance(number, int | float) else value


def absolute(path: Path) -> Path:
    """Unlike `Path`'s methods, these leave an unknown `~user` or a loop of links to fail in use."""
    return Path(os.path.realpath(os.path.expanduser(path)))


OneOrMany = BeforeValidator(_as_list)
Distinct = AfterValidator(_without_repeats)
Fraction = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[Path, AfterValidator(absolute)]
# Keyword arguments for somebody else's class.
Options = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: _guess_types(value or {}))]
