"""Keeps int64 out of vector arithmetic, which chips below 950 do one element at a time.

An int64 value that provably fits in 32 bits is *narrow*, and is computed as an int32.
"""

import math
from collections.abc import Iterable, Mapping

from ... import ir
from ...ir import Accumulate, Apply, Axis, Load, Nest, Reduce, Size, Value
from ...ir.ops import OPS

Sizes = Mapping[str, int]

INT32_LIMIT = 2**31 - 1
LARGEST_OFFSET = 2**31 - 2**24  # Positions run a block past the end, and must still fit.
# Rounding keeps order, and is exact up to here. So a number below this limit compares with any
# integer in float32 just as it does in int64.
_FLOAT32_LIMIT = 2**24
_VECTOR_INT64_OPS = ("cast", "where", "and", "or", "xor", "eq", "ne")


def number(size: Size, sizes: Sizes) -> int:
    return size if isinstance(size, int) else sizes[str(size)]


def points(axes: Iterable[Axis], sizes: Sizes) -> int:
    return math.prod(number(axis.size, sizes) for axis in axes)


def _furthest(at: ir.Affine, sizes: Sizes) -> int:
    steps = (abs(number(step, sizes)) * points([axis], sizes) for axis, step in at.terms)
    return abs(number(at.offset, sizes)) + sum(steps)


def reach(nest: Nest, sizes: Sizes) -> int:
    """The largest offset of any access."""
    return max((_furthest(access.at, sizes) for access in nest.accesses()), default=0)


class Integers:
    """Bounds on the magnitudes of a kernel's int64 values, at the given sizes."""

    def __init__(self, kernel: ir.Kernel, sizes: Sizes) -> None:
        self._sizes = sizes
        self._bounds: dict[Value, float] = {}
        self._partials: dict[ir.Buffer, float] = {}
        for nest in kernel.nests():
            for value in nest.all_values():
                if value.dtype == "int64":
                    self._bounds[value] = self._derive(value)
            for write in nest.accumulates():
                if write.op == "sum":
                    total = self._sum(write.value, nest.axes)
                    self._partials[write.buffer] = max(total, self._partials.get(write.buffer, 0))

    def held_type(self, value: Value) -> str:
        """The type of the Triton variable that holds `value`."""
        is_narrow = value.dtype == "int64" and self._bound(value) <= INT32_LIMIT
        return "int32" if is_narrow else value.dtype

    def compared_type(self, comparison: Apply) -> str:
        """The cheapest type in which the comparison is exact."""
        types = {self.held_type(operand) for operand in comparison.operands}
        if types == {"bool"} and comparison.op not in ("eq", "ne"):
            return "float32"  # Ordering bools crashes Huawei's compiler.
        is_small = min(map(self._bound, comparison.operands)) < _FLOAT32_LIMIT
        if "int64" not in types:
            # The oldest compiler orders int32 one element at a time.
            is_order = types == {"int32"} and comparison.op not in ("eq", "ne")
            return "float32" if is_order and is_small and comparison.axes else types.pop()
        return "float32" if is_small and comparison.axes else "int64"

    def accumulated_type(self, write: Accumulate) -> str:
        if write.value.dtype == "int64" and write.op != "sum":
            return "int64"  # An idle worker must leave the identity of that type.
        is_narrow = self._partials.get(write.buffer, math.inf) <= INT32_LIMIT
        return "int32" if write.value.dtype == "int64" and is_narrow else write.value.dtype

    def needs_int64_arithmetic(self, value: Value) -> bool:
        if isinstance(value, Apply):
            dtype = self.compared_type(value) if OPS[value.op].gives_bool else self.held_type(value)
            return dtype == "int64" and bool(value.axes) and value.op not in _VECTOR_INT64_OPS
        is_index = isinstance(value, ir.Index) and bool(value.axes)
        return (is_index or isinstance(value, Reduce)) and self.held_type(value) == "int64"

    def _bound(self, value: Value) -> float:
        if value.dtype == "int32" and isinstance(value, ir.Constant | ir.Index):
            return min(self._derive(value), INT32_LIMIT)
        return self._bounds.get(value, {"bool": 1, "int32": INT32_LIMIT}.get(value.dtype, math.inf))

    def _sum(self, value: Value, axes: Iterable[Axis]) -> float:
        return self._bound(value) * max(1, points(axes, self._sizes))

    def _derive(self, value: Value) -> float:
        if isinstance(value, ir.Constant):
            return abs(value.number)
        if isinstance(value, ir.Index):
            return _furthest(value.at, self._sizes)
        if isinstance(value, Load):
            return self._partials.get(value.buffer, math.inf)
        if isinstance(value, Reduce):
            if value.op == "sum":
                return self._sum(value.operands[0], value.over)
            # Over no points, the result is int64's own identity.
            is_selection = value.op != "prod" and points(value.over, self._sizes) > 0
            return self._bound(value.operands[0]) if is_selection else math.inf
        if not isinstance(value, Apply):
            return math.inf
        # At least 1 each, so that no result is narrow unless its operands are.
        bounds = [max(1, self._bound(operand)) for operand in value.operands]
        if value.op in ("cast", "neg", "where", "maximum", "minimum"):
            return max(bounds)
        if value.op in ("and", "or", "xor"):
            return 2 * max(bounds)
        if value.op in ("add", "sub"):
            return sum(bounds)
        return math.prod(bounds) if value.op == "mul" else math.inf
