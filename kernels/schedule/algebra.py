"""Cheaper spellings of float arithmetic, applied as each value is made.

Each gives the same number, short of overflow. Only a sum of two zeros may have another sign.
"""

import math
from collections.abc import Callable

from ..ir import Apply, Constant, Value

Make = Callable[[str, Value, Value | float], Value]


def cheaper(op: str, a: Value, b: Value, make: Make) -> Value | None:
    """`op` of two floats in fewer or quicker steps, if there are any."""
    if op == "div" and isinstance(b, Constant) and _is_power_of_two(b):
        return make("mul", a, 1 / b.number)
    # The gradient of a slice is padded with zeros.
    if op in ("add", "sub") and not isinstance(b, Constant) and (rest := _beside_zero(a)):
        return make(op, rest, b)
    for x, y in ((a, b), (b, a)) if op in ("add", "mul") else ():
        match op, y:
            case "mul", Constant(number=1):
                return x
            case "mul", Apply(op="mul", operands=(p, q)) if x.axes < y.axes:
                # Scale the factor that has fewer cells.
                for scale, rest in ((p, q), (q, p)):
                    if _is_power_of_two(scale):
                        return make("mul", rest, make("mul", x, scale))
            case "add", Apply(op="neg", operands=(p,)):
                return make("sub", x, p)
            case "add", Apply(op="mul", operands=(p, q)) if is_op(p, "neg") and q.axes <= p.axes:
                return make("sub", x, make("mul", p.operands[0], q))
            case "add", Apply(op="add") if not isinstance(x, Constant) and _beside_zero(y):
                return make("add", y, x)
            case "add", Apply(op="add" | "sub") if is_zero(x):
                return y
    return None


def _beside_zero(value: Value) -> Value | None:
    """`x`, if `value` is `x + 0`."""
    pairs = (value.operands, value.operands[::-1]) if is_op(value, "add") else ()
    return next((rest for zero, rest in pairs if is_zero(zero)), None)


def is_op(value: Value, op: str) -> bool:
    return isinstance(value, Apply) and value.op == op


def is_zero(value: Value) -> bool:
    return isinstance(value, Constant) and value.number == 0


def _is_power_of_two(value: Value) -> bool:
    size = abs(value.number) if isinstance(value, Constant) else 0
    return 2**-20 <= size <= 2**20 and math.frexp(size)[0] == 0.5
