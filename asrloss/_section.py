"""What the sections of a config are made of."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue


class Section(pydantic.BaseModel):
    """The YAML reader leaves scalars as text, and the type declared for each key converts them."""

    model_config = pydantic.ConfigDict(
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


def absolute(path: Path) -> Path:
    """Unlike `Path`'s methods, these leave an unknown `~user` or a loop of links to fail in use."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def matching(pattern: str, advice: str) -> AfterValidator:
    """Like `Field(pattern=...)`, but its message is `advice` and not the regular expression."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


# `1e-3` and `True` are of this type; `no` and `007` are not.
_Number = Annotated[pydantic.Json[bool | int | float], BeforeValidator(lambda v: str(v).lower())]


class _Option(pydantic.RootModel[Any], strict=True):
    """A keyword argument for somebody else's class. It has the first of these types that fits."""

    root: "_Number | list[_Option] | dict[str, _Option] | Any" = Field(union_mode="left_to_right")


OneOrMany = BeforeValidator(_as_list)
Distinct = AfterValidator(_without_repeats)
Fraction = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[Path, AfterValidator(absolute)]
Options = Annotated[dict[str, JsonValue], BeforeValidator(lambda v: _Option(v or {}).model_dump())]
