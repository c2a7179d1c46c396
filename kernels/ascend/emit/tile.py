"""The shape of a nest's tile, and how its positions, masks and addresses are spelled in Triton."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ... import ir
from ...ir import Apply, Axis, Load, Nest, Reduce, Size, Sweep, Value
from .forms import Peak, Step, operands_of

Dims = tuple[Axis, ...]
A = TypeVar("A", bound=ir.Access)

TYPES = {name: f"tl.{'int1' if name == 'bool' else name}" for name in ir.ITEM_BYTES}
# Huawei's compiler takes any constant last stride of 2 for half of an interleaved pair: it then
# reads past the end, or aborts. It cannot see that this is 2.
_OPAQUE_TWO = "tl.minimum(2 * tl.num_programs(0), 2)"
_KEEP_ZERO = ("add", "sub", "mul", "neg", "abs", "cast", "round_float16", "round_bfloat16")
LONGEST_AXIS = 2**28  # Along a longer one, positions are 64 bits wide.


@dataclass(frozen=True)
class Tiling:
    """An axis with a block above 1 is a dimension of the tile. Along the others it is a scalar."""

    blocks: dict[Axis, int]  # In the order of the tile's dimensions.
    extents: dict[Axis, int]  # Sizes; a symbolic one is rounded up, so that few variants exist.
    inner: frozenset[Axis] = frozenset()  # A loop of its own, outside which the rest is loaded.

    def dims(self, axes: Collection[Axis]) -> Dims:
        return tuple(axis for axis, block in self.blocks.items() if block > 1 and axis in axes)

    def memory_dims(self, at: ir.Affine) -> Dims:
        """The dimensions of an access, swapped if that makes it run along dense memory."""
        dims = self.dims(at.axes)
        is_transposed = len(dims) == 2 and at.stride(dims[0]) == 1 and at.stride(dims[1]) != 1
        return dims[::-1] if is_transposed else dims

    def cells(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.blocks[axis] for axis in axes)

    def points(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def count(self, axes: Iterable[Axis]) -> int:
        """How many tiles cover these axes."""
        return math.prod(-(-self.extents[axis] // self.blocks[axis]) for axis in axes)

    def spans(self, axis: Axis) -> bool:
        return self.blocks[axis] >= max(2, self.extents[axis])

    def holds(self, sweep: Sweep) -> bool:
        """Whether the sweep needs no loop, so that its values stay in the buffer for later ones."""
        return all(map(self.spans, sweep.axes))

    def is_early(self, value: Value, nest: Nest) -> bool:
        """Whether the value is the same in all the tiles of the innermost loop over tiles."""
        cut = {axis for axis in nest.axes if not self.spans(axis)}
        outer = cut - self.inner if self.inner else ()
        return bool(cut) and all(self.spans(axis) or axis in outer for axis in value.axes)

    def has_tail(self, axis: Axis) -> bool:
        block = self.blocks[axis]
        is_even = isinstance(axis.size, int) and axis.size and axis.size % block == 0
        return block > 1 and not is_even

    def strands(self, access: A, others: Iterable[ir.Access]) -> list[A]:
        """The two or four accesses, in order, that fill a dense run between them; or none."""
        dims = self.memory_dims(access.at)
        width, offset = access.at.stride(dims[-1]) if dims else 1, access.at.offset
        if width not in (2, 4) or not isinstance(offset, int) or access.buffer.dtype == "int64":
            return []
        alike = (x for x in others if isinstance(x, type(access)) and x.buffer is access.buffer)
        by_offset = {x.at.offset: x for x in alike if set(x.at.terms) == set(access.at.terms)}
        first = offset - (offset - min(n for n in by_offset if isinstance(n, int))) % width
        run = range(first, first + width)
        return [by_offset[n] for n in run] if all(n in by_offset for n in run) else []


def movable_values(nest: Nest) -> list[Value]:
    """Those that can be computed at any time: they need no reduction, and nothing updated."""
    written = {write.buffer for write in nest.all_writes()}
    found: dict[Value, None] = {}
    for value in nest.all_values():
        is_updated = isinstance(value, Load) and value.buffer in written
        is_bound = is_updated or isinstance(value, Reduce | Peak)
        if not is_bound and all(operand in found for operand in value.operands):
            found[value] = None
    return list(found)


def reads_zeros(total: Step, axis: Axis) -> bool:
    """Whether this is a sum that needs no mask, since loads give 0 past the end of `axis`."""
    return getattr(total, "op", None) == "sum" and _is_zero_outside(operands_of(total)[0], axis, 12)


@functools.lru_cache(maxsize=4096)
def _is_zero_outside(value: Value, axis: Axis, depth: int) -> bool:
    if isinstance(value, Load):
        return axis in value.at.axes
    if not isinstance(value, Apply) or value.op not in _KEEP_ZERO or not depth:
        return False
    scales = [x for x in value.operands if isinstance(x, ir.Constant) and math.isfinite(x.number)]
    rest = [x for x in value.operands if value.op != "mul" or x not in scales]
    return bool(rest) and all(_is_zero_outside(x, axis, depth - 1) for x in rest)


class Term(NamedTuple):
    """An expression that needs no brackets. It has only the dimensions along which it varies."""

    text: str
    dtype: str
    dims: Dims = ()

    def to(self, dtype: str) -> Term:
        return Term(self.text + f".to({TYPES[dtype]})" * (dtype != self.dtype), dtype, self.dims)

    def cast(self, dtype: str) -> Term:
        """As `to`, for a loop's counter too, which Triton's interpreter keeps as a plain int."""
        text = self.text if dtype == self.dtype else f"tl.cast({self.text}, {TYPES[dtype]})"
        return Term(text, dtype, self.dims)

    def within(self, dims: Dims) -> str:
        """The text, lined up to broadcast against a block of `dims`."""
        if not self.dims or self.dims == dims:
            return self.text
        if len(self.dims) == len(dims):
            return f"tl.trans({self.text})"
        return f"{self.text}[{', '.join(':' if dim in self.dims else 'None' for dim in dims)}]"


class Tile:
    """Axis number `n` has the position `i{n}`, the block `BLOCK{n}` and the mask `inside{n}`."""

    def __init__(self, tiling: Tiling, first_number: int, is_wide: bool = False) -> None:
        self.tiling = tiling
        self.offset_type = "int64" if is_wide else "int32"
        self.whole: set[Axis] = set()  # Axes whose block is known here to be all inside.
        self.numbers = {axis: first_number + n for n, axis in enumerate(tiling.blocks)}

    def constants(self) -> dict[str, int]:
        return {self.block(axis): size for axis, size in self.tiling.blocks.items() if size > 1}

    def block(self, axis: Axis) -> str:
        return f"BLOCK{self.numbers[axis]}"

    def position(self, axis: Axis) -> Term:
        dtype = "int64" if self.is_long(axis) else "int32"
        return Term(f"i{self.numbers[axis]}", dtype, self.tiling.dims([axis]))

    def is_long(self, axis: Axis) -> bool:
        return self.tiling.extents[axis] > LONGEST_AXIS

    def size(self, axis: Axis) -> str:
        return f"tl.cast({axis.size}, tl.int64)" if self.is_long(axis) else str(axis.size)

    def has_tail(self, axis: Axis) -> bool:
        return axis not in self.whole and self.tiling.has_tail(axis)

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
        count = f"tl.cdiv({self.size(axis)}, {self.block(axis)})"
        return f"{count}.to(tl.int32)" if self.is_long(axis) else count

    def lanes(self, axis: Axis) -> list[str]:
        """Statements that define a blocked axis's positions and mask, once its start is known."""
        position = self.position(axis).text
        lines = [f"{position} = " + _sum(self.start(axis), f"tl.arange(0, {self.block(axis)})")]
        if self.has_tail(axis):
            lines.append(f"inside{self.numbers[axis]} = {position} < {self.size(axis)}")
        return lines

    def mask(self, axes: Collection[Axis], dims: Dims) -> str:
        """Which lanes are within the sizes of `axes`. Empty if all are."""
        ragged = [axis for axis in dims if axis in axes and self.has_tail(axis)]
        masks = [Term(f"inside{self.numbers[axis]}", "bool", (axis,)) for axis in ragged]
        return " & ".join(mask.within(dims) for mask in masks)

    def choice(self, axes: Iterable[Axis], dims: Dims) -> str:
        """As `mask`, to choose values by. Older compilers compare integers one lane at a time."""
        masks = []
        for axis in axes:
            left = " - ".join(filter(None, [self.size(axis), self.start(axis)]))
            text = f"(tl.arange(0, {self.block(axis)}).to(tl.float32) < ({left}) * 1.0)"
            masks.append(Term(text, "bool", (axis,)).within(dims))
        return " & ".join(masks)

    def affine(self, at: ir.Affine, dims: Dims, dtype: str = "int32") -> str:
        """Scalar terms come first, so that they move the pointer and not each lane."""
        parts = [_integer(at.offset)] if at.offset != 0 else []
        scalars = [axis for axis, _ in at.terms if axis not in dims]
        for axis in (*scalars, *(axis for axis in dims if axis in at.axes)):
            position, step = self.position(axis).cast(dtype).within(dims), at.stride(axis)
            parts.append(position if step == 1 else f"{position} * {_integer(step)}")
        return " + ".join(parts)

    def place(self, base: str, at: ir.Affine, dims: Dims) -> tuple[str, str]:
        """The pointers of an access, and its mask if it needs one."""
        if dims and at.stride(dims[-1]) == 2:
            terms = [(axis, _OPAQUE_TWO if axis is dims[-1] else step) for axis, step in at.terms]
            at = ir.Affine(at.offset, tuple(terms))
        return _sum(base, self.affine(at, dims, self.offset_type)), self.mask(dims, dims)

    def run(self, axis: Axis, width: int) -> str:
        """The positions of the `width` interleaved strands of a block, as one dense run."""
        start = self.start(axis)
        return _sum(start and f"{start} * {width}", f"tl.arange(0, {self.block(axis)} * {width})")

    def place_run(self, base: str, at: ir.Affine, dims: Dims, run: Term) -> tuple[str, str]:
        """As `place`, for the dense run whose first strand is `at`."""
        lane = dims[-1]
        rest = ir.Affine(at.offset, tuple(term for term in at.terms if term[0] is not lane))
        masks = [self.mask(dims[:-1], dims)]
        if self.has_tail(lane):
            size = self.size(lane) if self.is_long(lane) else lane.size
            inside = f"({run.text} < {product([size, at.stride(lane)])})"
            masks.append(Term(inside, "bool", (lane,)).within(dims))
        pointers = _sum(base, self.affine(rest, dims, self.offset_type), run.within(dims))
        return pointers, " & ".join(filter(None, masks))


def _integer(size: Size) -> str:
    """Triton takes a bare number just above 2^31 as unsigned."""
    is_large = isinstance(size, int) and abs(size) >= 2**31
    return f"tl.full((), {size}, tl.int64)" if is_large else str(size)


def _sum(*parts: str | None) -> str:
    return " + ".join(filter(None, parts))


def product(factors: Sequence[Size]) -> str:
    constant = math.prod(factor for factor in factors if isinstance(factor, int))
    symbolic = [str(factor) for factor in factors if not isinstance(factor, int)]
    return " * ".join(symbolic if symbolic and constant == 1 else [*symbolic, str(constant)])
