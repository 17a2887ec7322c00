"""Criteria by name, with their config keys and examples, for the trainer and `asrloss check`."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

from asrloss._arguments import choice, describe
from asrloss._importing import IMPORT_PATH, import_folder, import_named

Factory = Callable[..., Any]

GROUP = "asrloss.criteria"  # Of entry points.
_OF_EVERY_CRITERION = ("lexicon", "reduction", "zero_infinity", "batch_first")
SET_BY_THE_TRAINER = (*_OF_EVERY_CRITERION, "num_tokens")
_KEY_PROPERTIES = ("default", "type", "choices", "ge", "gt", "le", "lt")


class Registration(NamedTuple):
    """What `register` was given. Each key has its default, and each example is a function."""

    name: str
    factory: Factory
    keys: dict[str, dict[str, Any]] | None  # None for a criterion that was never registered.
    examples: dict[str, Factory]
    skip: Mapping[str, list[str]] = {}
    trainable: bool = True


BUILT_IN: dict[str, Registration] = {}
ADDED: dict[str, Registration] = {}  # By the user's code.


def register(
    name: str,
    factory: Factory,
    *,
    keys: Mapping[str, Mapping[str, Any]] | None = None,
    examples: Mapping[str, Mapping[str, Any] | Factory] | None = None,
    skip: Mapping[str, list[str]] | None = None,
    trainable: bool = True,
) -> None:
    """Tells `asrloss train` a criterion's name and config keys, and `asrloss check` its examples.

    Call it at the end of the criterion's own file.

    Args:
        name: What `criterion=` calls it. A built-in name cannot be replaced.
        factory: The criterion's class, or a function that returns a criterion. It is called with
            its keys, and with those of `lexicon`, `num_tokens`, `reduction`, `zero_infinity` and
            `batch_first` that it accepts.
        keys: The arguments that a config may set; by default, all but those five. Each maps to
            what the signature does not say of it: a `default`, a `type`, its `choices`, or the
            bounds `ge`, `gt`, `le` and `lt`.
        examples: Small instances to check, by title. Each is a dict of arguments for `factory`,
            or a function to call in its place. They get those five too, for six tokens, unless
            they set them. By default there is one example, of the keys' defaults.
        skip: By title, the checks that cannot hold for an example, as `asrloss check` names them.
        trainable: False for a criterion that cannot be made from a config, and is only checked.

    Example:
        >>> class EarlyCTC(asrloss.CTCLoss):
        ...     def __init__(self, hurry: float = 0.01, **options):
        ...         super().__init__(delay_penalty=hurry, **options)
        >>> asrloss.register(
        ...     "early-ctc",
        ...     EarlyCTC,
        ...     keys={"hurry": {"ge": 0}},
        ...     examples={"Early CTC": {"hurry": 0.1}},
        ... )
        >>> asrloss.register("ctc", EarlyCTC)
        Traceback (most recent call last):
        ValueError: 'ctc' is the name of a built-in criterion
    """
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"name must be of letters, digits, - and _, not {name!r}")
    if name in BUILT_IN:
        raise ValueError(f"'{name}' is the name of a built-in criterion")
    defaults, takes_any = arguments_of(factory)
    if keys is None:
        keys = {key: {} for key in defaults if key not in SET_BY_THE_TRAINER}
    complete = {}
    for key, given in keys.items():
        if key in SET_BY_THE_TRAINER or not (key in defaults or takes_any):
            raise ValueError(f"keys: '{key}' is not an argument of {name} that a config can set")
        for each in given:
            choice(f"keys: a property of '{key}'", each, _KEY_PROPERTIES)
        complete[key] = {"default": defaults.get(key, inspect.Parameter.empty), **given}
        if complete[key]["default"] is inspect.Parameter.empty:
            raise ValueError(f"keys: '{key}' needs a default, here or in the signature of {name}")
    examples = examples or {name: {key: each["default"] for key, each in complete.items()}}
    makers = {k: v if callable(v) else partial(factory, **v) for k, v in examples.items()}
    ADDED[name] = Registration(name, factory, complete, makers, skip or {}, trainable)


def find_built_in() -> None:
    """Imports every file of asrloss/losses/. What they register is built in."""
    import_folder("asrloss.losses")
    BUILT_IN.update(sorted(ADDED.items()))
    ADDED.clear()


def check_name(name: str, built_in: Collection[str]) -> str:
    """Refuses what cannot name a criterion. It imports nothing."""
    if name in built_in or IMPORT_PATH.fullmatch(name):
        return name
    known = [*sorted(built_in), *sorted(metadata.entry_points(group=GROUP).names), *ADDED]
    if name not in known:
        choices = f"{', '.join(dict.fromkeys(known))}, or name a class as module:Class"
        raise ValueError(f"there is no criterion '{name}'; choose from {choices}")
    return name


def look_up(name: str) -> Registration:
    """The user's criterion of this entry point, registered name or module:Class, imported."""
    entries = metadata.entry_points(group=GROUP, name=check_name(name, BUILT_IN))
    targets, what = sorted({entry.value for entry in entries}), f"the criterion '{name}'"
    if len(targets) > 1:
        raise ValueError(f"{what} is claimed by several packages: {', '.join(targets)}")
    if not targets and name in ADDED:
        return ADDED[name]
    try:
        factory = entries[name].load() if targets else import_named(name, f"criterion={name}")
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{what} could not be loaded from {targets[0]}: {error}") from error
    if not callable(factory):
        raise ValueError(f"{what} is neither a class nor a function, but {describe(factory)}")
    registered = (each._replace(name=name) for each in ADDED.values() if each.factory is factory)
    return next(registered, Registration(name, factory, None, {name: factory}))


def arguments_of(factory: Factory) -> tuple[dict[str, Any], bool]:
    """The default of each argument that can be given by name, and whether it has **kwargs."""
    parameters = inspect.signature(factory).parameters.values()
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return {p.name: p.default for p in named}, any(p.kind is p.VAR_KEYWORD for p in parameters)


def accepted(
    factory: Factory, offered: Mapping[str, Any], implied: Collection[str] = _OF_EVERY_CRITERION
) -> dict[str, Any]:
    """The offered arguments that `factory` names, and the `implied` ones if it has **kwargs.

    What a `functools.partial` has fixed stays so.
    """
    named, takes_any = arguments_of(factory)
    wanted = {*named, *(implied if takes_any else ())}.difference(getattr(factory, "keywords", ()))
    return {key: value for key, value in offered.items() if key in wanted}
