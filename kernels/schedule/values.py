"""Makes the values of one kernel, each once and in its cheapest form."""

from collections.abc import Hashable, Iterable

from .. import ir
from ..ir import expr as ex
from ..ir.ops import identity
from .affine import Unfusable
from .algebra import cheaper, is_op

_MOST_VALUES = 1200
_NO_AXES: frozenset[ir.Axis] = frozenset()


class Values:
    """Asking twice for the same value gives the same object, so equal work is done once."""

    def __init__(self) -> None:
        self.buffers: dict[Hashable, ir.Buffer] = {}  # By the key of each source.
        self.scalars: dict[ir.Value, Hashable] = {}  # Each with the key of what is passed for it.
        self._made: dict[tuple[object, ...], ir.Value] = {}

    def all(self) -> Iterable[ir.Value]:
        return self._made.values()

    def buffer(self, x: ex.Source) -> ir.Buffer:
        """Its name is given later, when it is known which buffers are used."""
        return self.buffers.setdefault(x.key, ir.Buffer("", x.stored_as))

    def load(self, x: ex.Source, at: ir.Affine) -> ir.Value:
        return self._intern(ir.Load(x.dtype, at.axes, (), self.buffer(x), at), x.key, at)

    def scalar(self, x: ex.ScalarArgument) -> ir.Value:
        value = self._intern(ir.Scalar(x.dtype, _NO_AXES, (), ""), x.key)
        self.scalars[value] = x.key
        return value

    def index(self, at: ir.Affine, dtype: str) -> ir.Value:
        if not at.terms and isinstance(at.offset, int):
            return self.constant(at.offset, dtype)
        return self._intern(ir.Index(dtype, at.axes, (), at), at)

    def constant(self, number: ex.Number, dtype: str) -> ir.Value:
        # By its text, since -0.0 equals 0.0 and NaN does not equal itself.
        return self._intern(ir.Constant(dtype, _NO_AXES, (), number), repr(number))

    def reduce(self, op: str, x: ir.Value, over: frozenset[ir.Axis]) -> ir.Value:
        if is_neutral(op, x) or not over:
            return x
        return self._intern(ir.Reduce(x.dtype, x.axes - over, (x,), op, over), op, over)

    def apply(self, op: str, dtype: str, *operands: ir.Value) -> ir.Value:
        first = operands[0]
        if _is_rounded_already(first, op):
            return first
        narrows = op == "cast" and dtype == "int32"
        if narrows and isinstance(first, ir.Index) and _has_small_coefficients(first.at):
            return self.index(first.at, dtype)  # So that it is never computed in int64.
        if op in ("maximum", "minimum") and isinstance(first, ir.Constant):
            operands = operands[::-1]  # Triton's form tests the first for NaN, as a tensor.
        if dtype == "float32" and len(operands) == 2:
            respelled = cheaper(op, operands[0], operands[1], self._apply_to_floats)
            if respelled is not None:
                return respelled
        return self._intern(ir.Apply(dtype, ir.axes_of(operands), operands, op), op)

    def _apply_to_floats(self, op: str, a: ir.Value, b: ir.Value | float) -> ir.Value:
        if not isinstance(b, ir.Value):
            b = self.constant(b, "float32")
        return self.apply(op, "float32", a, b)

    def _intern(self, value: ir.Value, *details: Hashable) -> ir.Value:
        """`value`, or an earlier one of its class, type and operands that had these `details`."""
        if len(self._made) > _MOST_VALUES:
            raise Unfusable("the kernel would be too large")
        key = type(value), value.dtype, value.operands, details
        return self._made.setdefault(key, value)


def is_neutral(reduction: str, value: ir.Value) -> bool:
    """Whether the value is the reduction's identity, as the zeros of a pad are to a sum."""
    return isinstance(value, ir.Constant) and value.number == identity(reduction, value.dtype)


def _is_rounded_already(value: ir.Value, op: str) -> bool:
    """Whether `op` is a rounding to a half type that could not change `value`."""
    if isinstance(value, ir.Load):
        return op == f"round_{value.buffer.dtype}"
    return op.startswith("round_") and is_op(value, op)


def _has_small_coefficients(at: ir.Affine) -> bool:
    sizes = [at.offset, *(stride for _, stride in at.terms)]
    return all(isinstance(size, int) and abs(size) < 2**30 for size in sizes)
