"""Carries out the operations on memory: transfers, and the vector unit's instructions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy

from .memory import STORED, Array, Number, View, is_float
from .scalars import COMPARISONS
from .syntax import FinalIrError

Value = View | Number


class Instruction(NamedTuple):
    program: int
    op: str  # A key of `ELEMENTWISE` or `OTHERS`, or "scalar_load".
    operands: tuple[Value, ...]
    result: View | None
    mode: str = ""  # Which reduction, comparison, rounding, channel or permutation.
    scratch: View | None = None


ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": numpy.add,
    "sub": numpy.subtract,
    "mul": numpy.multiply,
    "div": numpy.divide,
    "max": numpy.maximum,
    "min": numpy.minimum,
    "abs": numpy.abs,
    "sqrt": numpy.sqrt,
    "exp": numpy.exp,
    "ln": numpy.log,
    "rec": numpy.reciprocal,
    "relu": lambda x: numpy.maximum(x, 0),
    "sel": numpy.where,
    "shl": numpy.left_shift,
    "shr": numpy.right_shift,
    "xor": numpy.bitwise_xor,
    "or": numpy.bitwise_or,
    "and": numpy.bitwise_and,
    "not": numpy.invert,
    # Writing the result does all of these. `brc` is a broadcast.
    **dict.fromkeys(("load", "store", "copy", "brc", "scalar_store"), numpy.asarray),
}
ROUNDINGS: dict[str, Callable[[Array], Array]] = {  # In the order of their numbers.
    "rint": numpy.rint,
    "round": lambda x: numpy.copysign(numpy.floor(abs(x) + 0.5), x),
    "floor": numpy.floor,
    "ceil": numpy.ceil,
    "trunc": numpy.trunc,
}
_BITWISE = ("or", "and", "xor", "not")
_REDUCTIONS = {"sum": numpy.add, "prod": numpy.multiply, "max": numpy.maximum, "min": numpy.minimum}


def as_view(value: Value) -> View:
    if not isinstance(value, View):
        raise FinalIrError(f"the final IR has the number {value} where memory was expected")
    return value


def perform(instruction: Instruction) -> Number | None:
    """Gives the number that a scalar load reads."""
    _, op, operands, result, mode, scratch = instruction
    if result is None:
        return as_view(operands[0]).read().item()
    if op in _BITWISE and is_float(result.dtype):
        as_bits = "i32" if result.dtype == "f32" else "i16"
        operands = tuple(as_view(operand)._replace(dtype=as_bits) for operand in operands)
        result = result._replace(dtype=as_bits)

    arrays = [operand.read() if isinstance(operand, View) else operand for operand in operands]
    if op == "cast" and as_view(operands[0]).dtype == result.dtype == "f32":
        values = ROUNDINGS[mode](numpy.asarray(arrays[0], "f8"))  # To a whole number.
    elif op in ELEMENTWISE:
        values = ELEMENTWISE[op](*arrays)
    else:
        values = OTHERS[op](mode, result, *arrays)
    if scratch is not None:  # Nothing may rely on what it held, so spoil it.
        values = numpy.array(values)
        scratch.poison()
    result.write(values)
    return None


# Each of the others takes the mode, the view of the result, and the operands' values.


def _cast(mode: str, result: View, x: Array) -> Array:
    """Writing the result does the conversion itself, by rounding to nearest or by wrapping."""
    if x.dtype.kind == "b":
        return x
    if mode == "truncwithoverflow":
        return numpy.nan_to_num(x).astype("i8") if x.dtype.kind == "f" else x
    if mode not in ROUNDINGS:
        raise FinalIrError(f"the final IR has a cast with an unknown rounding: {mode}")

    target = numpy.dtype("f4" if result.dtype == "bf16" else STORED[result.dtype])
    if target.kind == "f":
        if mode != "rint" and not numpy.array_equal(x.astype(target), x, equal_nan=True):
            raise FinalIrError(f"the final IR narrows {x.dtype} to {result.dtype} by {mode}")
        return x
    if x.dtype.kind == "f":
        x = numpy.nan_to_num(ROUNDINGS[mode](x.astype("f8")))
    limits = numpy.iinfo(target)  # A cast to an integer saturates.
    above_least = numpy.where(x <= limits.min, limits.min, x.astype(target))
    return numpy.where(x >= limits.max, limits.max, above_least)


def _reduce(mode: str, result: View, x: Array) -> Array:
    if mode not in _REDUCTIONS:
        raise FinalIrError(f"the final IR has an unknown reduction: {mode}")
    axes = tuple(axis for axis, extent in enumerate(result.shape) if extent == 1)
    return _REDUCTIONS[mode].reduce(x, axes, x.dtype, keepdims=True)


def _arange(mode: str, result: View, start: int, *steps: int) -> Array:
    return start + numpy.tensordot(steps, numpy.indices(result.shape), 1)


def _compare(mode: str, result: View, a: Array, b: Array) -> Array:
    return COMPARISONS[mode](a, b)


def _interleave(mode: str, result: View, *strands: Array) -> Array:
    return numpy.stack(strands, -1).reshape(result.shape)


def _deinterleave(channel: str, result: View, x: Array) -> Array:
    channels = x.shape[-1] // result.shape[-1]
    return x[..., int(channel) :: channels]


def _transpose(order: str, result: View, x: Array) -> Array:
    return x.transpose(*map(int, order.split(",")))


OTHERS: dict[str, Callable[..., Array]] = {
    "cast": _cast,
    "reduce": _reduce,
    "arange": _arange,
    "cmp": _compare,
    "interleave": _interleave,
    "deinterleave": _deinterleave,
    "transpose": _transpose,
}
