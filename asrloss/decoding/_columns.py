"""What the columns of a criterion's scores stand for."""

from typing import Any

from asrloss.losses._duration import DurationCRFLoss
from asrloss.losses._minimum_risk import MinimumRiskLoss
from asrloss.losses._word_piece import WordPieceLoss
from asrloss.losses.base._topology import Topology

BLANK = "<blank>"


def shown(token: str) -> str:
    """A token as a field of a line."""
    return "<space>" if token == " " else token


def column_names(criterion: Any) -> list[str]:
    """A name for each column that is searched; a head that only regularises comes after them.

    The criterion must have a lexicon. A column that stands for nothing known is named as `<7>`.
    """
    tokens = {i: shown(token) for token, i in criterion.lexicon.tokens.items()}
    if isinstance(criterion, MinimumRiskLoss):
        return column_names(criterion.criterion)
    if isinstance(criterion, DurationCRFLoss):
        return [tokens[i] for i in criterion._tokens]
    if isinstance(criterion, WordPieceLoss):
        pieces = ["+".join(map(shown, piece)) for piece in criterion.pieces]
        return pieces + [BLANK] * (criterion.blank != "none")
    topology: Topology | None = getattr(criterion, "_topology", None)
    if topology is None or (topology.blank is not None and not topology.biphones):
        count = (topology or criterion).num_outputs
        named = {**tokens, **dict.fromkeys(criterion._gap_columns(criterion.num_outputs), BLANK)}
        return [named.get(column, f"<{column}>") for column in range(count)]
    names = [tokens[i] for i in topology.tokens]
    if topology.biphones:
        names = [f"{before}-{name}" for before in ("<s>", *names) for name in names]
    if topology.blank is not None:
        return [*names[: topology.blank], BLANK, *names[topology.blank :]]
    if topology.name == "chain":
        return [name + suffix for name in names for suffix in ("", "+")]
    replabels = [f"<repeat{r + 1}>" for r in range(topology.num_replabels)]
    return [*replabels, *names, *["<garbage>"] * topology.garbage]
