"""Scalar operations: the dialects arith, math and affine."""

import operator
import re
from collections.abc import Callable

import numpy

from .memory import BITS, STORED, Number, decoded, encoded, is_float, number
from .syntax import Statement

Function = Callable[..., Number]
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_FUNCTIONS: dict[str, Function] = {
    **{f"{op}{kind}": getattr(operator, op) for op in ("add", "sub", "mul") for kind in "if"},
    **dict(andi=operator.and_, ori=operator.or_, xori=operator.xor, minsi=min, maxsi=max),
    **dict(shli=operator.lshift, shrsi=operator.rshift, floordivsi=operator.floordiv),
    **dict(divsi=_quotient, remsi=lambda a, b: a - b * _quotient(a, b), absi=abs),
    **dict(ceildivsi=lambda a, b: -(-a // b), negf=operator.neg, absf=abs, divf=numpy.divide),
    **dict(maximumf=numpy.maximum, minimumf=numpy.minimum, maxnumf=numpy.fmax, minnumf=numpy.fmin),
    **{name: getattr(numpy, name) for name in ("sqrt", "exp", "log", "floor", "ceil")},
    **dict.fromkeys(("index_cast", "trunci", "extsi", "sitofp", "truncf", "extf"), operator.pos),
    "fptosi": lambda x: int(numpy.nan_to_num(x)),
}
# The same functions, of operands read as unsigned.
_UNSIGNED = dict(extui="extsi", uitofp="sitofp", index_castui="index_cast", shrui="shrsi")
_UNSIGNED |= dict(divui="divsi", remui="remsi", minui="minsi", maxui="maxsi")


def function_of(statement: Statement) -> Function:
    """What the statement computes from its operands."""
    dialect, _, op = statement.op.partition(".")
    if dialect == "affine":
        return _affine(statement)
    front, _, types = re.sub(r" \{.*\}", "", statement.text).partition(" : ")
    source, *_, result = (types or "i1").split() * 2
    if op == "select":
        return lambda condition, a, b: a if condition else b
    if source not in STORED or result not in STORED:
        raise statement.unknown()
    if op == "constant":
        constant = _constant(front, result)
        return lambda: constant
    if op == "bitcast":
        return lambda x: decoded(encoded(x, source).view(STORED[result]), result).item()
    if op in ("cmpi", "cmpf"):
        return _comparison(front.partition(",")[0], source)
    if (function := _FUNCTIONS.get(_UNSIGNED.get(op, op))) is None:
        raise statement.unknown()
    if op in _UNSIGNED:
        return lambda *xs: number(function(*(x % (1 << BITS[source]) for x in xs)), result)
    if source == "i1" and op in ("extsi", "sitofp", "index_cast"):
        return lambda x: number(-x, result)  # As a signed number, a set bit is -1.
    return lambda *xs: number(function(*xs), result)


def _constant(text: str, dtype: str) -> Number:
    if not is_float(dtype):
        return int({"true": "1", "false": "0"}.get(text, text))
    if not text.startswith("0x"):
        return number(float(text), dtype)
    bits = numpy.array(int(text, 16), f"u{BITS[dtype] // 8}")
    return decoded(bits.view(STORED[dtype]), dtype).item()


def _comparison(predicate: str, dtype: str) -> Function:
    is_u = predicate.startswith("u")  # Unordered for floats, unsigned for integers.
    if is_float(dtype):
        ordered = {"ord": lambda *_: True, "uno": lambda *_: False}.get(predicate)
        compare = ordered or COMPARISONS[predicate[1:]]
        return lambda a, b: int(is_u if a != a or b != b else compare(a, b))
    compare, modulus = COMPARISONS[predicate[-2:]], 1 << BITS[dtype]
    if is_u:
        return lambda a, b: int(compare(a % modulus, b % modulus))
    return lambda a, b: int(compare(-a, -b) if dtype == "i1" else compare(a, b))


def _affine(statement: Statement) -> Function:
    found = re.match(r"affine_map<(.*?) -> \(([-+*(), \w]*)\)>", statement.text)
    pick = {"affine.apply": min, "affine.min": min, "affine.max": max}.get(statement.op)
    if not (found and pick):
        raise statement.unknown()
    results = found[2].replace("floordiv", "//").replace("mod", "%")
    if re.search(r"[^-+*/%(), \dsd]", results):
        raise statement.unknown()
    parameters = ", ".join(re.findall(r"\w+", found[1]))
    evaluate = eval(f"lambda {parameters}: [{results}]", {"__builtins__": {}})
    return lambda *xs: pick(evaluate(*xs))
