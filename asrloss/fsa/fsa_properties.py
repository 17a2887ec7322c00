"""The bits of `Fsa.properties`. A vector has a property if each of its graphs has it."""

VALID = 0x01
NONEMPTY = 0x02  # It has an arc.
TOPSORTED = 0x04  # No arc goes to a lower state.
TOPSORTED_AND_ACYCLIC = 0x08  # Every arc goes to a higher state.
ARC_SORTED = 0x10  # A state's arcs are in order of label, with -1 last, and then of destination.
ARC_SORTED_AND_DETERMINISTIC = 0x20  # And no two of them have the same label.
EPSILON_FREE = 0x40
ACCESSIBLE = 0x80  # Every state but the start is entered from another: necessary, not sufficient.
COACCESSIBLE = 0x100  # Every state but the final one is left for another; likewise.
ALL = 0x1FF

_NAMES = (
    "Valid",
    "Nonempty",
    "TopSorted",
    "TopSortedAndAcyclic",
    "ArcSorted",
    "ArcSortedAndDeterministic",
    "EpsilonFree",
    "MaybeAccessible",
    "MaybeCoaccessible",
)


def to_str(p: int) -> str:
    """The names of the bits that are set in `p`, in quotation marks as k2 gives them.

    >>> print(fsa.fsa_properties.to_str(fsa.fsa_properties.VALID | fsa.fsa_properties.TOPSORTED))
    "Valid|TopSorted"
    """
    return '"' + "|".join(name for bit, name in enumerate(_NAMES) if p >> bit & 1) + '"'
