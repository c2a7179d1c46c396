"""The shape of a nest's tile, and how its positions, masks and addresses are spelled in Triton."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ...ir import Accumulate, Affine, Axis, Load, Size, Store, Sweep

Dims = tuple[Axis, ...]
Access = Load | Store | Accumulate
A = TypeVar("A", bound=Access)

TYPES = {
    "bool": "tl.int1",
    "int32": "tl.int32",
    "int64": "tl.int64",
    "float16": "tl.float16",
    "bfloat16": "tl.bfloat16",
    "float32": "tl.float32",
}
# Huawei's compiler takes any constant last stride of 2 for half of an interleaved pair: it then
# reads past the end, or aborts. It cannot see that this is 2.
_OPAQUE_TWO = "tl.minimum(2 * tl.num_programs(0), 2)"


@dataclass(frozen=True)
class Tiling:
    """An axis with a block above 1 is a dimension of the tile. Along the others it is a scalar."""

    blocks: dict[Axis, int]  # Powers of two, in the order of the tile's dimensions.
    extents: dict[Axis, int]  # Sizes; a symbolic one is rounded up, so that few variants exist.

    def dims(self, axes: Collection[Axis]) -> Dims:
        return tuple(axis for axis, block in self.blocks.items() if block > 1 and axis in axes)

    def memory_dims(self, at: Affine) -> Dims:
        """The dimensions of an access, swapped if that makes it run along dense memory."""
        dims = self.dims(at.axes)
        is_transposed = len(dims) == 2 and at.stride(dims[0]) == 1 and at.stride(dims[1]) != 1
        return dims[::-1] if is_transposed else dims

    def cells(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.blocks[axis] for axis in axes)

    def count(self, axes: Iterable[Axis]) -> int:
        """How many tiles cover these axes."""
        return math.prod(-(-self.extents[axis] // self.blocks[axis]) for axis in axes)

    def spans(self, axis: Axis) -> bool:
        return self.blocks[axis] >= max(2, self.extents[axis])

    def holds(self, sweep: Sweep) -> bool:
        """Whether the sweep needs no loop, so that its values stay in the buffer for later ones."""
        return all(map(self.spans, sweep.axes))

    def has_tail(self, axis: Axis) -> bool:
        block = self.blocks[axis]
        return block > 1 and not (
            isinstance(axis.size, int) and axis.size and axis.size % block == 0
        )

    def strands(self, access: A, others: Iterable[Access]) -> list[A]:
        """The two or four accesses, in order, that fill a dense run between them; or none."""
        dims = self.memory_dims(access.at)
        width, offset = access.at.stride(dims[-1]) if dims else 1, access.at.offset
        if width not in (2, 4) or not isinstance(offset, int) or access.buffer.dtype == "int64":
            return []
        by_offset = {
            other.at.offset: other
            for other in others
            if isinstance(other, type(access))
            and other.buffer is access.buffer
            and set(other.at.terms) == set(access.at.terms)
        }
        first = offset - (offset - min(n for n in by_offset if isinstance(n, int))) % width
        run = range(first, first + width)
        return [by_offset[n] for n in run] if all(n in by_offset for n in run) else []


class Term(NamedTuple):
    """An expression that needs no brackets. It has only the dimensions along which it varies."""

    text: str
    dtype: str
    dims: Dims = ()

    def to(self, dtype: str) -> Term:
        if dtype == self.dtype:
            return self
        return Term(f"{self.text}.to({TYPES[dtype]})", dtype, self.dims)

    def within(self, dims: Dims) -> str:
        """The text, lined up to broadcast against a block of `dims`."""
        if not self.dims or self.dims == dims:
            return self.text
        if len(self.dims) == len(dims):
            return f"tl.trans({self.text})"
        return f"{self.text}[{', '.join(':' if dim in self.dims else 'None' for dim in dims)}]"


class Tile:
    """Axis number `n` has the position `i{n}`, the block `BLOCK{n}` and the mask `inside{n}`."""

    def __init__(self, tiling: Tiling, first_number: int) -> None:
        self.tiling = tiling
        self.numbers = {axis: first_number + n for n, axis in enumerate(tiling.blocks)}

    def constants(self) -> dict[str, int]:
        return {self.block(axis): size for axis, size in self.tiling.blocks.items() if size > 1}

    def block(self, axis: Axis) -> str:
        return f"BLOCK{self.numbers[axis]}"

    def position(self, axis: Axis) -> Term:
        return Term(f"i{self.numbers[axis]}", "int32", self.tiling.dims([axis]))

    def start(self, axis: Axis) -> str | None:
        """The position of the block's first lane, or None if that is always 0."""
        return None if self.tiling.spans(axis) else f"start{self.numbers[axis]}"

    def shape(self, dims: Dims) -> str:
        return f"({', '.join(map(self.block, dims))}{',' * (len(dims) == 1)})"

    def count(self, axis: Axis) -> Size:
        """How many blocks cover the axis."""
        if isinstance(axis.size, int):
            return self.tiling.count([axis])
        if self.tiling.blocks[axis] == 1:
            return axis.size
        return f"tl.cdiv({axis.size}, {self.block(axis)})"

    def lanes(self, axis: Axis) -> list[str]:
        """Statements that define a blocked axis's positions and mask, once its start is known."""
        position = self.position(axis).text
        lines = [f"{position} = " + _sum(self.start(axis), f"tl.arange(0, {self.block(axis)})")]
        if self.tiling.has_tail(axis):
            lines.append(f"inside{self.numbers[axis]} = {position} < {axis.size}")
        return lines

    def mask(self, axes: Collection[Axis], dims: Dims) -> str:
        """Which lanes are within the sizes of `axes`. Empty if all are."""
        ragged = [axis for axis in dims if axis in axes and self.tiling.has_tail(axis)]
        masks = [Term(f"inside{self.numbers[axis]}", "bool", (axis,)) for axis in ragged]
        return " & ".join(mask.within(dims) for mask in masks)

    def affine(self, at: Affine, dims: Dims, dtype: str = "int32") -> str:
        """Scalar terms come first, so that they move the pointer and not each lane."""
        parts = [str(at.offset)] if at.offset != 0 else []
        for axis in [
            *(i for i, _ in at.terms if i not in dims),
            *(i for i in dims if i in at.axes),
        ]:
            position, step = self.position(axis).to(dtype).within(dims), at.stride(axis)
            parts.append(position if step == 1 else f"{position} * {step}")
        return " + ".join(parts)

    def place(self, base: str, at: Affine, dims: Dims) -> tuple[str, str]:
        """The pointers of an access, and its mask argument with the comma before it."""
        if dims and at.stride(dims[-1]) == 2:
            terms = [(axis, _OPAQUE_TWO if axis is dims[-1] else step) for axis, step in at.terms]
            at = Affine(at.offset, tuple(terms))
        return _sum(base, self.affine(at, dims)), _mask_argument(self.mask(dims, dims))

    def run(self, axis: Axis, width: int) -> str:
        """The positions of the `width` interleaved strands of a block, as one dense run."""
        start = self.start(axis)
        return _sum(start and f"{start} * {width}", f"tl.arange(0, {self.block(axis)} * {width})")

    def place_run(self, base: str, at: Affine, dims: Dims, run: Term) -> tuple[str, str]:
        """As `place`, for the dense run whose first strand is `at`."""
        lane = dims[-1]
        rest = Affine(at.offset, tuple(term for term in at.terms if term[0] is not lane))
        masks = [self.mask(dims[:-1], dims)]
        if self.tiling.has_tail(lane):
            inside = f"({run.text} < {product([lane.size, at.stride(lane)])})"
            masks.append(Term(inside, "bool", (lane,)).within(dims))
        pointers = _sum(base, self.affine(rest, dims), run.within(dims))
        return pointers, _mask_argument(" & ".join(filter(None, masks)))


def _sum(*parts: str | None) -> str:
    return " + ".join(filter(None, parts))


def _mask_argument(mask: str) -> str:
    return f", mask={mask}" if mask else ""


def product(factors: Sequence[Size]) -> str:
    constant = math.prod(factor for factor in factors if isinstance(factor, int))
    symbolic = [str(factor) for factor in factors if not isinstance(factor, int)]
    return " * ".join(symbolic if symbolic and constant == 1 else [*symbolic, str(constant)])
