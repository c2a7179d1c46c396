"""Keeps int64 out of vector arithmetic, which chips before the 950 do one element at a time.

This is a range analysis: each int64 value gets a bound on its magnitude, from those of its
operands. One that provably fits in 32 bits is *narrow*, and is computed as an int32. So
`2 * arange(n) + 1` is narrow for any likely `n`, but an int64 that is loaded from a tensor is not.
"""

import math
from collections.abc import Iterable

from ... import ir
from ...ir import Accumulate, Apply, Axis, Load, Reduce, Value
from ...ir.ops import OPS
from .launch_sizes import Sizes, index_bound, points

INT32_LIMIT = 2**31 - 1
# Rounding keeps order, and is exact up to here. So a number below this limit compares with any
# integer in float32 just as it does in int64.
_FLOAT32_LIMIT = 2**24
# The operators that every chip does on whole vectors of int64.
_VECTOR_INT64_OPS = ("cast", "where", "and", "or", "xor", "eq", "ne")
_BOUND_OF_TYPE = {"bool": 1, "int32": INT32_LIMIT}


class IntegerRanges:
    """Bounds on the magnitudes of a kernel's int64 values, at the given sizes."""

    def __init__(self, kernel: ir.Kernel, sizes: Sizes) -> None:
        self._sizes = sizes
        self._bounds: dict[Value, float] = {}
        self._partial_bounds: dict[ir.Buffer, float] = {}  # Of the sums in each buffer of partials.
        for nest in kernel.nests():
            for value in nest.all_values():
                if value.dtype == "int64":
                    self._bounds[value] = self._derive(value)
            for write in nest.accumulates():
                if write.op == "sum":
                    so_far = self._partial_bounds.get(write.buffer, 0)
                    bound = self._sum(write.value, nest.axes)
                    self._partial_bounds[write.buffer] = max(bound, so_far)

    def held_type(self, value: Value) -> str:
        """The type of the Triton variable that holds `value`."""
        is_narrow = value.dtype == "int64" and self._bound(value) <= INT32_LIMIT
        return "int32" if is_narrow else value.dtype

    def compared_type(self, comparison: Apply) -> str:
        """The cheapest type in which the comparison is exact."""
        types = {self.held_type(operand) for operand in comparison.operands}
        is_ordering = comparison.op not in ("eq", "ne")
        if types == {"bool"} and is_ordering:
            return "float32"  # Ordering bools crashes Huawei's compiler.
        has_small_operand = min(map(self._bound, comparison.operands)) < _FLOAT32_LIMIT
        suits_floats = has_small_operand and bool(comparison.axes)
        if "int64" in types:
            return "float32" if suits_floats else "int64"
        if types == {"int32"} and is_ordering and suits_floats:
            return "float32"  # The oldest compiler orders int32 one element at a time.
        return types.pop()

    def accumulated_type(self, write: Accumulate) -> str:
        """The type in which a worker keeps its partial result."""
        if write.value.dtype != "int64":
            return write.value.dtype
        if write.op != "sum":
            return "int64"  # An idle worker must leave the identity of that type.
        is_narrow = self._partial_bounds.get(write.buffer, math.inf) <= INT32_LIMIT
        return "int32" if is_narrow else "int64"

    def needs_int64_arithmetic(self, value: Value) -> bool:
        """Whether computing the value would be a scalar loop over lanes, below 950."""
        if isinstance(value, Apply):
            dtype = self.compared_type(value) if OPS[value.op].gives_bool else self.held_type(value)
            return dtype == "int64" and bool(value.axes) and value.op not in _VECTOR_INT64_OPS
        is_varying_index = isinstance(value, ir.Index) and bool(value.axes)
        if is_varying_index or isinstance(value, Reduce):
            return self.held_type(value) == "int64"
        return False

    def _bound(self, value: Value) -> float:
        if value.dtype == "int32" and isinstance(value, ir.Constant | ir.Index):
            return min(self._derive(value), INT32_LIMIT)
        if value in self._bounds:
            return self._bounds[value]
        return _BOUND_OF_TYPE.get(value.dtype, math.inf)

    def _sum(self, value: Value, axes: Iterable[Axis]) -> float:
        return self._bound(value) * max(1, points(axes, self._sizes))

    def _derive(self, value: Value) -> float:
        """A bound on the value, from those on its operands."""
        if isinstance(value, ir.Constant):
            return abs(value.number)
        if isinstance(value, ir.Index):
            return index_bound(value.at, self._sizes)
        if isinstance(value, Load):
            return self._partial_bounds.get(value.buffer, math.inf)
        if isinstance(value, Reduce):
            if value.op == "sum":
                return self._sum(value.operands[0], value.over)
            # Over no points, the result is int64's own identity.
            is_selection = value.op != "prod" and points(value.over, self._sizes) > 0
            return self._bound(value.operands[0]) if is_selection else math.inf
        if isinstance(value, Apply):
            return self._bound_of_result(value)
        return math.inf

    def _bound_of_result(self, value: Apply) -> float:
        # At least 1 each, so that no result is narrow unless its operands are.
        bounds = [max(1, self._bound(operand)) for operand in value.operands]
        if value.op in ("cast", "neg", "where", "maximum", "minimum"):
            return max(bounds)
        if value.op in ("and", "or", "xor"):
            return 2 * max(bounds)
        if value.op in ("add", "sub"):
            return sum(bounds)
        return math.prod(bounds) if value.op == "mul" else math.inf
