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

Dims = tuple[int, ...]  # The batch axis if there is one, and the position axis.
Bound = int | Node | None
Window = tuple[tuple[Bound, Bound, Bound], ...]  # Slices of the positions, one after another.


class Grid(NamedTuple):
    """The batch's shape. Rows that come as a flat list are one sequence."""

    batch: Size
    length: Size
    is_flat: bool = False

    def axes_of(self, shape: tuple[Size, ...]) -> "Axes | None":
        """Where it has the rows, if it is a hidden state's: (batch, length, width)."""
        leading = (self.length,) if self.is_flat else (self.batch, self.length)
        if shape[:-1] != leading or shape[-1] == 1:
            return None
        return self.axes(-3, -2)

    def axes(self, batch: int, position: int) -> "Axes":
        return Axes(None if self.batch == 1 else batch, position, self.length)


class Axes(NamedTuple):
    """Where a tensor has the rows. Axes count from the end, so they hold under broadcasting."""

    batch: int | None  # None if the position axis runs through all the sequences.
    position: int
    length: Size  # Of each sequence, inside the window.
    window: Window = ()

    @property
    def dims(self) -> Dims:
        return (self.position,) if self.batch is None else (self.batch, self.position)

    def sizes(self, grid: Grid) -> dict[int, Size]:
        """The size that each of `dims` has before packing."""
        if self.batch is None:
            return {self.position: product((grid.batch, self.length))}
        return {self.batch: grid.batch, self.position: self.length}

    def moved(self, to: Callable[[int], int]) -> "Axes":
        """After an operator that takes each axis to `to(axis)`."""
        batch = None if self.batch is None else to(self.batch)
        return self._replace(batch=batch, position=to(self.position))


def size_at(shape: tuple[Size, ...], axis: int) -> Size:
    """`shape[axis]`, or 1 for an axis that broadcasting would add."""
    return shape[axis] if -axis <= len(shape) else 1


# These run on real tensors, or are traced into the graph. `dims` are those of an `Axes`.


def rows_first(x: Tensor, rank: int, dims: Dims, batch: Any, length: Any) -> Tensor:
    """As (rows, the other axes), with all that `x` only broadcasts over the rows written out."""
    while rank < -min(dims):
        x = x.unsqueeze(0)
        rank += 1
    others = [-1] * (rank - len(dims))
    if len(dims) == 1:
        return x.movedim(dims, (0,)).expand(batch * length, *others)
    return x.movedim(dims, (0, 1)).expand(batch, length, *others).flatten(0, 1)


def rows_in_place(rows: Tensor, dims: Dims, batch: Any, length: Any) -> Tensor:
    """The inverse of `rows_first`."""
    if len(dims) == 1:
        return rows.movedim((0,), dims)
    return rows.unflatten(0, (batch, length)).movedim((0, 1), dims)


def packed_rows_first(packed: Tensor, dims: Dims) -> Tensor:
    """`rows_first`, for a packed tensor."""
    if len(dims) == 1:
        return packed.movedim(dims, (0,))
    return packed.movedim(dims, (0, 1)).squeeze(0)


def packed_rows_in_place(rows: Tensor, dims: Dims) -> Tensor:
    """The inverse of `packed_rows_first`."""
    if len(dims) == 1:
        return rows.movedim((0,), dims)
    return rows.unsqueeze(0).movedim((0, 1), dims)
