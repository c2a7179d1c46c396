"""The accuracy of the functions in c_math.h, through the kernels that call them."""

import math

import pytest
import torch
from support import compiled, reporting

# The greatest error allowed, in units of the last place of the float64 result rounded to float32.
ULPS = {"exp": 2, "expm1": 3, "log": 3, "log1p": 4, "tanh": 2, "erf": 3, "sin": 1, "cos": 1}


def in_a_kernel(function, x):
    torch._dynamo.reset()
    with reporting() as report:
        result = compiled(function)(x)
    assert report().kernels and not report().eager_ops, str(report())
    return result


def floats():
    """Every 1,021st bit pattern, a dense run over the usual range, and the special values."""
    spread = torch.arange(-(2**31), 2**31, 1021).int().view(torch.float32)
    special = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan])
    near_zeros = torch.arange(1, 100_000, dtype=torch.float64) * (math.pi / 2)
    return torch.cat([spread, torch.linspace(-110, 110, 1_000_001), special, near_zeros.float()])


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert ((got.signbit() == want.signbit()) | want.isnan()).all()


@pytest.mark.parametrize("name", ULPS)
def test_error_in_ulps(name):
    function, x = getattr(torch, name), floats()
    got, exact = in_a_kernel(lambda x: function(x), x), function(x.double())
    nearest = exact.float()
    is_special = ~nearest.isfinite() | (exact == 0)
    assert_identical(got[is_special], nearest[is_special])
    ulp = torch.exp2((nearest.double().frexp().exponent - 24).clamp(min=-149).double())
    error = ((got - exact) / ulp.where(nearest != 0, 2.0**-149)).abs().where(~is_special, 0)
    assert error.max() <= ULPS[name], f"{error.max():.2f} ulp at {x[error.argmax()].item()!r}"


def all_values(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_widens_exactly(dtype):
    halves = all_values(dtype)
    assert_identical(in_a_kernel(lambda x: x.float(), halves), halves.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrowing_rounds_to_nearest_even_around_every_half_value(dtype):
    values = all_values(dtype).double()
    ties = ((values + values.roll(1)) / 2).float()
    beside = [ties.nextafter(torch.tensor(side)) for side in (math.inf, -math.inf)]
    overflow = torch.tensor([65519.996, 65520.0, -65520.0])
    x = torch.cat([values.float(), ties, *beside, overflow, floats()])
    stored, kept = in_a_kernel(lambda x: (x.to(dtype), -x.to(dtype).float()), x)
    assert_identical(stored, x.to(dtype))
    assert_identical(kept, -x.to(dtype).float())
