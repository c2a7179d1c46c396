"""Operations on memory. Compiler 1.0.0 writes them as `hivm.hir` operations, later ones as calls.

Both forms become a `Step`. What a library function computes is taken from its name.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy

from .memory import STORED, Array, Number, View, is_float
from .scalars import COMPARISONS
from .syntax import NAME, FinalIrError, Statement

Value = View | Number


class Step(NamedTuple):
    program: int
    op: str  # A key of `_ELEMENTWISE` or `_OTHERS`, or "scalar_load".
    operands: tuple[Value, ...]
    result: View | None
    mode: str = ""  # Which reduction, comparison, rounding, channel or permutation.
    scratch: View | None = None


Decoder = Callable[[int, Sequence[Value]], Step]

_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **dict(add=numpy.add, sub=numpy.subtract, mul=numpy.multiply, div=numpy.divide),
    **dict(max=numpy.maximum, min=numpy.minimum, abs=numpy.abs, sqrt=numpy.sqrt),
    **dict(exp=numpy.exp, ln=numpy.log, rec=numpy.reciprocal, sel=numpy.where),
    **dict(shl=numpy.left_shift, shr=numpy.right_shift, xor=numpy.bitwise_xor),
    **{"or": numpy.bitwise_or, "and": numpy.bitwise_and, "not": numpy.invert},
    **dict.fromkeys(("load", "store", "copy", "brc", "scalar_store"), numpy.asarray),
    "relu": lambda x: numpy.maximum(x, 0),
}
_BITWISE = ("or", "and", "xor", "not")
_ARITY = {"sel": 3, "cmp": 2, "interleave": 2}
_REDUCTIONS = {"sum": numpy.add, "prod": numpy.multiply, "max": numpy.maximum, "min": numpy.minimum}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {  # In the order of their numbers.
    "rint": numpy.rint,
    "round": lambda x: numpy.copysign(numpy.floor(abs(x) + 0.5), x),
    "floor": numpy.floor,
    "ceil": numpy.ceil,
    "trunc": numpy.trunc,
}
_MODES = {**dict(enumerate(_ROUNDINGS)), 6: "truncwithoverflow"}
_LIBRARY = (
    r"(load)_gm_to_ubuf_|(store)_ubuf_to_gm_|(copy)_ubuf_to_ubuf_",
    r"(broadcast|arange|interleave)_|v(cast)_",
    r"(?:enablevc_)?(reduce)_(sum|prod|max|min)_[ar01]+_(?!with)",
    r"(deinterleave)_channel_([01])_from_|(transpose)_[23]d_",
    r"v(cmp)s?_(eq|ne|lt|le|gt|ge)_",
    rf"v({'|'.join(_ELEMENTWISE)})s?_(?:[sv]{{2}}_)?\dd_",
)


def library_call(statement: Statement) -> Decoder:
    """Operands come first, then the result, then scratch space and options."""
    name = statement.text[1:].partition("(")[0]
    if not (found := re.match("|".join(_LIBRARY), name)):
        raise statement.unknown()
    op, mode = [*filter(None, found.groups()), ""][:2]
    op = op.replace("broadcast", "brc")
    count = _ARITY.get(op) or getattr(_ELEMENTWISE.get(op), "nin", 1)
    if op == "transpose":
        mode = "1, 0" if "_2d_" in name else "0, 2, 1" if "with_last_axis" in name else "1, 0, 2"
    unsigned = [side for side, own in enumerate(name.split("_to_")) if "uint8_t" in own]

    def decode(program: int, values: Sequence[Value]) -> Step:
        if op == "arange":
            return Step(program, op, tuple(values[1:]), _view(values[0]))
        operands, result, rest = tuple(values[:count]), _view(values[count]), values[count + 1 :]
        if op == "store" and rest[0] != 0:
            raise statement.unknown()  # an atomic one
        if op == "cast" and unsigned:
            operands = (_unsigned(operands[0]),) if 0 in unsigned else operands
            result = _unsigned(result) if 1 in unsigned else result
        own = _MODES.get(rest[-1], "unknown") if op == "cast" else mode  # type: ignore[arg-type]
        scratch = rest[0] if rest and isinstance(rest[0], View) else None
        return Step(program, op, operands, result, own, scratch)

    return decode


def hivm_operation(statement: Statement) -> Decoder:
    op, text = statement.op.removeprefix("hivm.hir.").removeprefix("v"), statement.text
    before, _, after = text.partition("outs(")
    count, outputs = len(NAME.findall(before)), NAME.findall(after.partition(" : ")[0])
    is_known = op in _ELEMENTWISE or op in _OTHERS
    if not is_known or len(outputs) != 1 or re.search(r"atomic|transpose = (\[|true)", text):
        raise statement.unknown()
    modes = re.search(r"^<(\w+)>|(?<!pad)_mode = <(?:CHANNEL_)?(\w+)>|permutation = \[(.*?)]", text)
    usual = {"cmp": "eq", "cast": "rint"}.get(op, "")
    mode = next(filter(None, modes.groups())) if modes else usual
    has_scratch, is_unsigned = "temp_buffer(" in text, "cast_unsigned" in text

    def decode(program: int, values: Sequence[Value]) -> Step:
        operands, result = tuple(values[:count]), _view(values[count])
        if is_unsigned:
            operands, result = (_unsigned(operands[0]),), _unsigned(result)
        scratch = _view(values[count + 1]) if has_scratch else None
        return Step(program, op, operands, result, mode, scratch)

    return decode


def _view(value: Value) -> View:
    if not isinstance(value, View):
        raise FinalIrError(f"the last IR has the number {value} where memory was expected")
    return value


def _unsigned(value: Value) -> View:
    view = _view(value)
    return view._replace(dtype="u8") if view.dtype == "i8" else view


def perform(step: Step) -> Number | None:
    operands, result = step.operands, step.result
    if result is None:
        return _view(operands[0]).read().item()
    if step.op in _BITWISE and is_float(result.dtype):
        bits = "i32" if result.dtype == "f32" else "i16"
        operands = tuple(_view(own)._replace(dtype=bits) for own in operands)
        result = result._replace(dtype=bits)
    arrays = [own.read() if isinstance(own, View) else own for own in operands]
    if step.op == "cast" and _view(operands[0]).dtype == result.dtype == "f32":
        values = _ROUNDINGS[step.mode](numpy.asarray(arrays[0], "f8"))  # To a whole number.
    elif function := _ELEMENTWISE.get(step.op):
        values = function(*arrays)
    else:
        values = _OTHERS[step.op](step.mode, result, *arrays)
    if step.scratch is not None:
        values = numpy.array(values)
        step.scratch.poison()
    result.write(values)
    return None


def _cast(mode: str, result: View, x: Array) -> Array:
    target = numpy.dtype("f4" if result.dtype == "bf16" else STORED[result.dtype])
    if x.dtype.kind == "b" or mode == "truncwithoverflow":
        return x if x.dtype.kind != "f" else numpy.nan_to_num(x).astype("i8")
    if mode not in _ROUNDINGS:
        raise FinalIrError(f"the last IR has a cast with an unknown rounding: {mode}")
    if target.kind == "f":
        if mode != "rint" and not numpy.array_equal(x.astype(target), x, equal_nan=True):
            raise FinalIrError(f"the last IR narrows {x.dtype} to {result.dtype} by {mode}")
        return x
    if x.dtype.kind == "f":
        x = numpy.nan_to_num(_ROUNDINGS[mode](x.astype("f8")))
    limits = numpy.iinfo(target)  # A cast saturates.
    inside = numpy.where(x <= limits.min, limits.min, x.astype(target))
    return numpy.where(x >= limits.max, limits.max, inside)


def _reduce(mode: str, result: View, x: Array) -> Array:
    if mode not in _REDUCTIONS:
        raise FinalIrError(f"the last IR has an unknown reduction: {mode}")
    axes = tuple(axis for axis, extent in enumerate(result.shape) if extent == 1)
    return _REDUCTIONS[mode].reduce(x, axes, x.dtype, keepdims=True)


_OTHERS: dict[str, Callable[..., Array]] = {
    "cast": _cast,
    "reduce": _reduce,
    "arange": lambda _, out, start, *by: start + numpy.tensordot(by, numpy.indices(out.shape), 1),
    "deinterleave": lambda channel, out, x: x[..., int(channel) :: x.shape[-1] // out.shape[-1]],
    "cmp": lambda mode, _, a, b: COMPARISONS[mode](a, b),
    "interleave": lambda _, result, *xs: numpy.stack(xs, -1).reshape(result.shape),
    "transpose": lambda order, _, x: x.transpose(*map(int, order.split(","))),
}
