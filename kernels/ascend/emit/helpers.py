"""Triton functions that the operator table calls, as text. A module gets those that it uses."""

import re

# The branches for scalars in `maximum` and `minimum` can go once CANN 9.0 is no longer supported,
# and `rounded` and `rounded_block` once every compiler keeps a cast there and back.
_TEXT = """
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

def smaller(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

def maximum(a, b):
    result = larger(a, b)
    if len(result.shape) == 0:  # Of scalars, the compilers of CANN 8.5 and 9.0 drop NaN.
        result = tl.where((a > b) | (a != a), a, b)
    return result

def minimum(a, b):
    result = smaller(a, b)
    if len(result.shape) == 0:  # Of scalars, the compilers of CANN 8.5 and 9.0 drop NaN.
        result = tl.where((a < b) | (a != a), a, b)
    return result

def rounded(x, narrow: tl.constexpr):
    # Huawei's compilers erase a cast there and back. They cannot see that this adds 0.
    bits = x.to(narrow).to(tl.int16, bitcast=True) + (tl.num_programs(0) >> 30).to(tl.int16)
    return bits.to(narrow, bitcast=True).to(tl.float32)

def rounded_block(x, narrow: tl.constexpr):
    # Before the 950, a change of shape is enough to keep both casts, and costs no instruction.
    return tl.expand_dims(x, 0).to(narrow).reshape(x.shape).to(tl.float32)

def multiply(a, b):
    return a * b

def largest(x, axis: tl.constexpr):
    return tl.reduce(x, axis, larger)

def smallest(x, axis: tl.constexpr):
    return tl.reduce(x, axis, smaller)

def product(x, axis: tl.constexpr):
    return tl.reduce(x, axis, multiply)

def round_to_even(x):
    below = tl.floor(x)
    excess = x - below
    is_odd = tl.floor(below * 0.5) * 2.0 != below
    return tl.where((excess > 0.5) | ((excess == 0.5) & is_odd), tl.ceil(x), below)

def tanh(x):
    # A continued fraction near 0, where the quotient of exponentials cancels.
    square = x * x
    near = x * ((square + 105.0) * square + 945.0) / ((15.0 * square + 420.0) * square + 945.0)
    grown = tl.exp(2.0 * minimum(x, 10.0))
    return tl.where(square < 0.390625, near, (grown - 1.0) / (grown + 1.0))

def expm1(x):
    # Taylor's series near 0, where subtracting 1 cancels.
    series = ((x * (1.0 / 5040) + 1.0 / 720) * x + 1.0 / 120) * x + 1.0 / 24
    series = (((series * x + 1.0 / 6) * x + 0.5) * x + 1.0) * x
    return tl.where(tl.abs(x) < 0.35, series, tl.exp(x) - 1.0)

def log1p(x):
    # 2 atanh(x / (2 + x)) near 0, where adding 1 loses digits.
    ratio = x / (2.0 + x)
    square = ratio * ratio
    series = (((square * (2.0 / 7) + 0.4) * square + 2.0 / 3) * square + 2.0) * ratio
    return tl.where(tl.abs(x) < 0.25, series, tl.log(1.0 + x))
"""


def _name_of(definition: str) -> str:
    return definition.removeprefix("def ").partition("(")[0]


# Each comes after those that it calls.
_HELPERS = {_name_of(definition): definition for definition in _TEXT.strip().split("\n\n")}


def helpers_for(code: str) -> list[str]:
    """The definitions that `code` needs, directly or not."""
    needed: list[str] = []
    for name, definition in reversed(_HELPERS.items()):
        # It is called, or passed as the last argument. `tl.maximum` is not our `maximum`.
        use = rf"(?<![.\w]){name}[()]"
        if re.search(use, "\n".join([code, *needed])):
            needed.insert(0, f"@triton.jit\n{definition}")
    return needed
