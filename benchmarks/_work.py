"""What an exact forward and backward pass has to do, counted from its inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Work:
    """An operation is a sum, a product or a multiply-add. Exponentials are left out."""

    operations: int = 0
    scores_read: int = 0

    def __add__(self, other: "Work") -> "Work":
        """Of two graphs on the same scores, of which one reads all that the other does."""
        return Work(self.operations + other.operations, max(self.scores_read, other.scores_read))


def transcripts(rows: Iterable[tuple[int, int, int, int]]) -> Work:
    """Each row has a graph's states, its distinct columns, its shortest path, and the frames.

    In each pass a state takes a sum and a product, in those frames alone in which a path can reach
    it and still end in time.
    """
    operations = scores_read = 0
    for states, columns, shortest, frames in rows:
        live = max(0, frames - shortest + 1)
        operations += 2 * 2 * states * live
        scores_read += columns * live
    return Work(operations, scores_read)


def ctc(targets: Sequence[Sequence[int]], lengths: Sequence[int]) -> Work:
    return transcripts(
        (
            2 * len(row) + 1,
            len({*row}) + 1,
            len(row) + sum(a == b for a, b in pairwise(row)),
            frames,
        )
        for row, frames in zip(targets, lengths, strict=True)
    )


def denominator(arcs: int, columns: int, lengths: Sequence[int], *, learned: bool = False) -> Work:
    """An arc takes a multiply-add in each frame and pass, and one more if it has a gradient."""
    return Work((2 + learned) * arcs * sum(lengths), columns * sum(lengths))
