"""Scalar operations: the dialects arith, math and affine."""

import operator
import re
from collections.abc import Callable

import numpy

from ...kernels.ir.sizes import ceil_div
from .memory import BITS, STORED, Number, decoded, encoded, is_float, number
from .syntax import Statement

Function = Callable[..., Number]
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _quotient(a: int, b: int) -> int:
    """Rounded toward zero."""
    magnitude = abs(a) // abs(b)
    return -magnitude if (a < 0) != (b < 0) else magnitude


# Each result is then rounded or wrapped to its type.
_FUNCTIONS: dict[str, Function] = {
    # Integers. `si` is signed.
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _quotient,
    "remsi": lambda a, b: a - b * _quotient(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": ceil_div,
    "absi": abs,
    "minsi": min,
    "maxsi": max,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    # Floats.
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": numpy.divide,
    "negf": operator.neg,
    "absf": abs,
    "maximumf": numpy.maximum,
    "minimumf": numpy.minimum,
    "maxnumf": numpy.fmax,
    "minnumf": numpy.fmin,
    "sqrt": numpy.sqrt,
    "exp": numpy.exp,
    "log": numpy.log,
    "floor": numpy.floor,
    "ceil": numpy.ceil,
    # Casts, of which most need nothing but that rounding or wrapping.
    **dict.fromkeys(("index_cast", "trunci", "extsi", "sitofp", "truncf", "extf"), operator.pos),
    "fptosi": lambda x: int(numpy.nan_to_num(x)),
}
# The same functions, of operands read as unsigned.
_UNSIGNED = {
    "extui": "extsi",
    "uitofp": "sitofp",
    "index_castui": "index_cast",
    "shrui": "shrsi",
    "divui": "divsi",
    "remui": "remsi",
    "minui": "minsi",
    "maxui": "maxsi",
}


def function_of(statement: Statement) -> Function:
    """What the statement computes from its operands."""
    dialect, _, op = statement.op.partition(".")
    if dialect == "affine":
        return _affine(statement)
    if op == "select":
        return lambda condition, a, b: a if condition else b

    # The text ends in ` : i32`, or in ` : i32 to f32`. A constant bool has no type at all.
    without_attributes = re.sub(r" \{.*\}", "", statement.text)
    arguments, _, types = without_attributes.partition(" : ")
    words = types.split() or ["i1"]
    source = words[0]
    result = words[-1]
    if source not in STORED or result not in STORED:
        raise statement.unknown()

    if op == "constant":
        constant = _constant(arguments, result)
        return lambda: constant
    if op == "bitcast":
        return lambda x: decoded(encoded(x, source).view(STORED[result]), result).item()
    if op in ("cmpi", "cmpf"):
        predicate = arguments.partition(",")[0]
        return _float_comparison(predicate) if is_float(source) else _comparison(predicate, source)
    if op in _UNSIGNED:
        signed = _FUNCTIONS[_UNSIGNED[op]]
        modulus = 1 << BITS[source]
        return lambda *xs: number(signed(*(x % modulus for x in xs)), result)
    if op not in _FUNCTIONS:
        raise statement.unknown()
    if source == "i1" and op in ("extsi", "sitofp", "index_cast"):
        return lambda x: number(-x, result)  # As a signed number, a set bit is -1.
    function = _FUNCTIONS[op]
    return lambda *xs: number(function(*xs), result)


def _constant(text: str, dtype: str) -> Number:
    if not is_float(dtype):
        return int({"true": "1", "false": "0"}.get(text, text))
    if not text.startswith("0x"):
        return number(float(text), dtype)
    bits = numpy.array(int(text, 16), f"u{BITS[dtype] // 8}")
    return decoded(bits.view(STORED[dtype]), dtype).item()


def _float_comparison(predicate: str) -> Function:
    """`olt` is "ordered and less", so NaN gives 0; `ult` is "unordered or less", and gives 1."""
    at_nan = predicate.startswith("u")

    def compare(a: float, b: float) -> int:
        if a != a or b != b:
            return int(at_nan)
        if predicate in ("ord", "uno"):  # These ask only whether there is a NaN.
            return int(not at_nan)
        return int(COMPARISONS[predicate[1:]](a, b))

    return compare


def _comparison(predicate: str, dtype: str) -> Function:
    """Of integers: `slt` is signed, and `ult` unsigned."""
    compare = COMPARISONS[predicate[-2:]]
    if predicate.startswith("u"):
        modulus = 1 << BITS[dtype]
        return lambda a, b: int(compare(a % modulus, b % modulus))
    if dtype == "i1":
        return lambda a, b: int(compare(-a, -b))
    return lambda a, b: int(compare(a, b))


def _affine(statement: Statement) -> Function:
    """From a map such as `affine_map<(d0)[s0] -> (d0 * 4 + s0, 16)>`, which is nearly Python."""
    found = re.match(r"affine_map<(.*?) -> \(([-+*(), \w]*)\)>", statement.text)
    pick = {"affine.apply": min, "affine.min": min, "affine.max": max}.get(statement.op)
    if not (found and pick):
        raise statement.unknown()
    results = found[2].replace("floordiv", "//").replace("mod", "%")
    if re.search(r"[^-+*/%(), \dsd]", results):  # Only arithmetic on `d0`, `s0` and their like.
        raise statement.unknown()
    parameters = ", ".join(re.findall(r"\w+", found[1]))
    evaluate = eval(f"lambda {parameters}: [{results}]", {"__builtins__": {}})
    return lambda *xs: pick(evaluate(*xs))
