"""Cheaper spellings of float arithmetic, applied as each value is made.

Each gives the same number, short of overflow. Only a sum of two zeros may have another sign.
"""

import math
from collections.abc import Callable

from ..ir import Apply, Constant, Value

Make = Callable[[str, Value, Value | float], Value]  # Applies an operator, in its cheapest form.


def cheaper(op: str, a: Value, b: Value, make: Make) -> Value | None:
    """`op` of two floats in fewer or quicker steps, if there are any."""
    if op == "div" and isinstance(b, Constant) and _is_power_of_two(b):
        return make("mul", a, 1 / b.number)
    if op in ("add", "sub") and not isinstance(b, Constant):
        # (x + 0) + b is x + b. The gradient of a slice is padded with such zeros.
        x = _beside_zero(a)
        if x is not None:
            return make(op, x, b)
    if op == "mul":
        return _cheaper_product(a, b, make) or _cheaper_product(b, a, make)
    if op == "add":
        return _cheaper_sum(a, b, make) or _cheaper_sum(b, a, make)
    return None


def _cheaper_product(x: Value, y: Value, make: Make) -> Value | None:
    match y:
        case Constant(number=1):
            return x
        case Apply(op="mul", operands=(p, q)) if x.axes < y.axes:
            # x * (2 * q) is q * (x * 2), which scales the factor that has fewer elements.
            for scale, rest in ((p, q), (q, p)):
                if _is_power_of_two(scale):
                    return make("mul", rest, make("mul", x, scale))
    return None


def _cheaper_sum(x: Value, y: Value, make: Make) -> Value | None:
    match y:
        case Apply(op="neg", operands=(p,)):  # x + -p
            return make("sub", x, p)
        case Apply(op="mul", operands=(p, q)) if is_op(p, "neg") and q.axes <= p.axes:  # x + -r * q
            return make("sub", x, make("mul", p.operands[0], q))
        case Apply(op="add") if not isinstance(x, Constant) and _beside_zero(y):  # x + (p + 0)
            return make("add", y, x)
        case Apply(op="add" | "sub") if is_zero(x):  # 0 + (p + q)
            return y
    return None


def _beside_zero(value: Value) -> Value | None:
    """`x`, if `value` is `x + 0` or `0 + x`."""
    if not is_op(value, "add"):
        return None
    left, right = value.operands
    if is_zero(left):
        return right
    return left if is_zero(right) else None


def is_op(value: Value, op: str) -> bool:
    return isinstance(value, Apply) and value.op == op


def is_zero(value: Value) -> bool:
    return isinstance(value, Constant) and value.number == 0


def _is_power_of_two(value: Value) -> bool:
    """Of either sign, and so near 1 that scaling by it earlier or later hardly risks overflow."""
    if not isinstance(value, Constant):
        return False
    magnitude = abs(value.number)
    mantissa, _ = math.frexp(magnitude)
    return 2**-20 <= magnitude <= 2**20 and mantissa == 0.5
