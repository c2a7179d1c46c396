"""How a tile's positions, masks and addresses are spelled in Triton."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ... import ir
from ...ir import Axis, Size
from ...ir.printer import product_text
from ...schedule.affine import without
from .tile import Dims, Tiling

TYPES = {name: "tl.int1" if name == "bool" else f"tl.{name}" for name in ir.ITEM_BYTES}
# Huawei's compiler takes any constant last stride of 2 for half of an interleaved pair: it then
# reads past the end, or aborts. It cannot see that this is 2. This can go when the compiler checks
# that the pair's other half is there.
_OPAQUE_TWO = "tl.minimum(2 * tl.num_programs(0), 2)"
LONGEST_AXIS = 2**28  # Along a longer one, positions are 64 bits wide.


class Term(NamedTuple):
    """A Triton expression that needs no brackets, with the dimensions along which it varies."""

    text: str
    dtype: str
    dims: Dims = ()

    def to(self, dtype: str) -> Term:
        if dtype == self.dtype:
            return self
        return Term(f"{self.text}.to({TYPES[dtype]})", dtype, self.dims)

    def cast(self, dtype: str) -> Term:
        """As `to`, for a loop's counter too, which Triton's interpreter keeps as a plain int."""
        if dtype == self.dtype:
            return self
        return Term(f"tl.cast({self.text}, {TYPES[dtype]})", dtype, self.dims)

    def within(self, dims: Dims) -> str:
        """The text, lined up to broadcast against a block of `dims`."""
        if not self.dims or self.dims == dims:
            return self.text
        if len(self.dims) == len(dims):
            return f"tl.trans({self.text})"
        subscripts = [":" if dim in self.dims else "None" for dim in dims]
        return f"{self.text}[{', '.join(subscripts)}]"


class Place(NamedTuple):
    """Where a block is loaded from or stored."""

    pointers: str
    mask: str  # Empty if every lane is inside.

    def load(self) -> str:
        if self.mask:
            return f"tl.load({self.pointers}, mask={self.mask}, other=0)"
        return f"tl.load({self.pointers})"

    def store(self, value: str) -> str:
        if self.mask:
            return f"tl.store({self.pointers}, {value}, mask={self.mask})"
        return f"tl.store({self.pointers}, {value})"


class TileText:
    """Spells the parts of one nest's tile.

    Axis number `n` has the position `i{n}`, the block `BLOCK{n}` and the mask `inside{n}`. The
    nests of one launch share a function, so each numbers its axes from its own `first_number`.
    Offsets are 64 bits wide if `is_wide`, or if any axis is long.
    """

    def __init__(self, tiling: Tiling, first_number: int, is_wide: bool) -> None:
        self.tiling = tiling
        self.numbers = {axis: number for number, axis in enumerate(tiling.blocks, first_number)}
        is_wide = is_wide or any(map(self.is_long, tiling.blocks))
        self.offset_type = "int64" if is_wide else "int32"
        self.unmasked: set[Axis] = set()  # Axes whose block is known here to be all inside.

    def constants(self) -> dict[str, int]:
        """The `tl.constexpr` arguments."""
        return {self.block(axis): size for axis, size in self.tiling.blocks.items() if size > 1}

    # One axis

    def block(self, axis: Axis) -> str:
        return f"BLOCK{self.numbers[axis]}"

    def position(self, axis: Axis) -> Term:
        dtype = "int64" if self.is_long(axis) else "int32"
        return Term(f"i{self.numbers[axis]}", dtype, self.tiling.dims([axis]))

    def _inside(self, axis: Axis) -> Term:
        return Term(f"inside{self.numbers[axis]}", "bool", (axis,))

    def is_long(self, axis: Axis) -> bool:
        return self.tiling.extents[axis] > LONGEST_AXIS

    def size(self, axis: Axis) -> str:
        return f"tl.cast({axis.size}, tl.int64)" if self.is_long(axis) else str(axis.size)

    def has_tail(self, axis: Axis) -> bool:
        return axis not in self.unmasked and self.tiling.has_tail(axis)

    def start(self, axis: Axis) -> str | None:
        """The position of the block's first lane, or None if that is always 0."""
        return None if self.tiling.spans(axis) else f"start{self.numbers[axis]}"

    def count(self, axis: Axis) -> Size:
        """How many blocks cover the axis."""
        if isinstance(axis.size, int):
            return self.tiling.count([axis])
        if self.tiling.blocks[axis] == 1:
            return axis.size
        count = f"tl.cdiv({self.size(axis)}, {self.block(axis)})"
        return f"{count}.to(tl.int32)" if self.is_long(axis) else count

    def lanes(self, axis: Axis) -> list[str]:
        """Statements that define a blocked axis's positions and mask, once its start is known."""
        position = self.position(axis).text
        lanes = _sum(self.start(axis), f"tl.arange(0, {self.block(axis)})")
        lines = [f"{position} = {lanes}"]
        if self.has_tail(axis):
            lines.append(f"{self._inside(axis).text} = {position} < {self.size(axis)}")
        return lines

    # Blocks of several axes

    def shape(self, dims: Dims) -> str:
        blocks = ", ".join(map(self.block, dims))
        return f"({blocks},)" if len(dims) == 1 else f"({blocks})"

    def mask(self, axes: Collection[Axis], dims: Dims) -> str:
        """Which lanes are within the sizes of `axes`. Empty if all are."""
        with_tails = [axis for axis in dims if axis in axes and self.has_tail(axis)]
        return " & ".join(self._inside(axis).within(dims) for axis in with_tails)

    def select_mask(self, axes: Iterable[Axis], dims: Dims) -> str:
        """As `mask`, for `tl.where`.

        It compares floats, since the compiler of CANN 8.5 orders integers one lane at a time.
        """
        masks = []
        for axis in axes:
            start = self.start(axis)
            remaining = f"{self.size(axis)} - {start}" if start else self.size(axis)
            text = f"(tl.arange(0, {self.block(axis)}).to(tl.float32) < ({remaining}) * 1.0)"
            masks.append(Term(text, "bool", (axis,)).within(dims))
        return " & ".join(masks)

    def affine(self, at: ir.Affine, dims: Dims, dtype: str = "int32") -> str:
        """The text of an index. Scalar terms come first, to move the pointer and not each lane."""
        parts = [_integer(at.offset)] if at.offset != 0 else []
        scalar_axes = [axis for axis, _ in at.terms if axis not in dims]
        blocked_axes = [axis for axis in dims if axis in at.axes]
        for axis in scalar_axes + blocked_axes:
            position = self.position(axis).cast(dtype).within(dims)
            stride = at.stride(axis)
            parts.append(position if stride == 1 else f"{position} * {_integer(stride)}")
        return " + ".join(parts)

    def place(self, base: str, at: ir.Affine, dims: Dims) -> Place:
        if dims and at.stride(dims[-1]) == 2:
            terms = [(axis, _OPAQUE_TWO if axis is dims[-1] else step) for axis, step in at.terms]
            at = ir.Affine(at.offset, tuple(terms))
        pointers = _sum(base, self.affine(at, dims, self.offset_type))
        return Place(pointers, self.mask(dims, dims))

    # Interleaved strands

    def run(self, axis: Axis, width: int) -> str:
        """The positions of the `width` interleaved strands of a block, as one dense run."""
        lanes = f"tl.arange(0, {self.block(axis)} * {width})"
        start = self.start(axis)
        return f"{start} * {width} + {lanes}" if start else lanes

    def place_run(self, base: str, at: ir.Affine, dims: Dims, run: Term) -> Place:
        """As `place`, for the dense run whose first strand is `at`."""
        lane = dims[-1]
        masks = [self.mask(dims[:-1], dims)]
        if self.has_tail(lane):
            size = self.size(lane) if self.is_long(lane) else lane.size
            inside = f"({run.text} < {product_text([size, at.stride(lane)])})"
            masks.append(Term(inside, "bool", (lane,)).within(dims))
        row = self.affine(without(at, lane), dims, self.offset_type)
        return Place(_sum(base, row, run.within(dims)), " & ".join(filter(None, masks)))


def _integer(size: Size) -> str:
    """Triton takes a bare number just above 2^31 as unsigned."""
    is_large = isinstance(size, int) and abs(size) >= 2**31
    return f"tl.full((), {size}, tl.int64)" if is_large else str(size)


def _sum(*parts: str | None) -> str:
    return " + ".join(filter(None, parts))
