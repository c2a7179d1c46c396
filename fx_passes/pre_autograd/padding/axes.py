"""Where a tensor has the batch's rows, and how to lay them end to end and back.

A *packed* tensor keeps its rank. Its batch axis has size 1, and its position axis holds the live
rows: (batch, heads, length, width) becomes (1, heads, live rows, width).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from ....kernels.ir import Size
from ....kernels.ir.sizes import product

Places = tuple[int, ...]  # The batch axis if there is one, and the position axis.
Bound = int | Node | None
Window = tuple[tuple[Bound, Bound, Bound], ...]  # Slices of the positions, one after another.


class Grid(NamedTuple):
    """The batch's shape. Rows that come as a flat list are one sequence."""

    batch: Size
    length: Size
    is_flat: bool = False

    def axes_of(self, shape: tuple[Size, ...]) -> "Axes | None":
        """For a shape like that of a hidden state."""
        leading = (self.length,) if self.is_flat else (self.batch, self.length)
        if shape[:-1] != leading or shape[-1] == 1:
            return None
        return self.axes(-3, -2)

    def axes(self, batch: int, position: int) -> "Axes":
        return Axes(None if self.batch == 1 else batch, position, self.length)


class Axes(NamedTuple):
    """Counted from the end, so that they hold under broadcasting."""

    batch: int | None  # None if the position axis runs through all the sequences.
    position: int
    length: Size  # Of each sequence, inside the window.
    window: Window = ()

    @property
    def places(self) -> Places:
        return (self.position,) if self.batch is None else (self.batch, self.position)

    def sizes(self, grid: Grid) -> dict[int, Size]:
        if self.batch is None:
            return {self.position: product((grid.batch, self.length))}
        return {self.batch: grid.batch, self.position: self.length}

    def moved(self, to: Callable[[int], int]) -> "Axes":
        batch = None if self.batch is None else to(self.batch)
        return self._replace(batch=batch, position=to(self.position))


def size_at(shape: tuple[Size, ...], axis: int) -> Size:
    """With 1 for an axis that broadcasting would add."""
    return shape[axis] if -axis <= len(shape) else 1


# These run on real tensors, or are traced into the graph. `places` are those of an `Axes`.


def rows_first(x: Tensor, rank: int, places: Places, batch: Any, length: Any) -> Tensor:
    """As (rows, the other axes), with all that `x` only broadcasts over the rows written out."""
    while rank < -min(places):
        x = x.unsqueeze(0)
        rank += 1
    others = [-1] * (rank - len(places))
    if len(places) == 1:
        return x.movedim(places, (0,)).expand(batch * length, *others)
    return x.movedim(places, (0, 1)).expand(batch, length, *others).flatten(0, 1)


def rows_in_place(rows: Tensor, places: Places, batch: Any, length: Any) -> Tensor:
    """The inverse of `rows_first`."""
    if len(places) == 1:
        return rows.movedim((0,), places)
    return rows.unflatten(0, (batch, length)).movedim((0, 1), places)


def packed_rows_first(packed: Tensor, places: Places) -> Tensor:
    if len(places) == 1:
        return packed.movedim(places, (0,))
    return packed.movedim(places, (0, 1)).squeeze(0)


def packed_rows_in_place(rows: Tensor, places: Places) -> Tensor:
    if len(places) == 1:
        return rows.movedim((0,), places)
    return rows.unsqueeze(0).movedim((0, 1), places)
