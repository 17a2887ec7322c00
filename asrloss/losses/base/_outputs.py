"""What a model's outputs stand for, under some criterion."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from asrloss.losses.base._topology import Topology

BLANK = "<blank>"


def shown(token: str) -> str:
    """A token as a field of a line."""
    return "<space>" if token == " " else token


class Outputs(NamedTuple):
    """A criterion's classes.

    Attributes:
        searched: how many of the first classes the graphs read; None for all.
        pieces: each token's text and the word separator, if any split of a text into tokens counts.
        spellings: the lexicon's tokens in each class, if a class may stand for several.
    """

    topology: Topology
    searched: int | None = None
    pieces: tuple[dict[int, str], str] | None = None
    spellings: Sequence[Sequence[str]] = ()


def output_names(criterion: Any) -> list[str]:
    """A name for each class that is searched. One that stands for nothing known is named as `<7>`.

    The criterion must have a lexicon.
    """
    outputs, tokens = criterion._outputs(), criterion.lexicon.tokens
    if outputs.spellings:
        names = [*("+".join(map(shown, each)) for each in outputs.spellings), BLANK]
    else:
        names = _names(outputs.topology, {i: shown(name) for name, i in tokens.items()})
    count = outputs.searched or criterion.num_outputs
    return names[:count] + [f"<{k}>" for k in range(len(names), count)]


def _names(topology: Topology, tokens: Mapping[int, str]) -> list[str]:
    blank = topology.blank
    if blank is not None and not topology.biphones:
        return [
            BLANK if k == blank else tokens.get(k, f"<{k}>") for k in range(topology.num_outputs)
        ]
    names = [tokens[i] for i in topology.tokens]
    if topology.biphones:
        names = [f"{before}-{name}" for before in ("<s>", *names) for name in names]
    if blank is not None:
        return [*names[:blank], BLANK, *names[blank:]]
    if topology.name == "chain":
        return [name + suffix for name in names for suffix in ("", "+")]
    replabels = [f"<repeat{r + 1}>" for r in range(topology.num_replabels)]
    return [*replabels, *names, *["<garbage>"] * topology.garbage]
