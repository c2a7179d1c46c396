"""Values at which a formula that is right on paper is wrong in float32."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled

SPECIALS = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 30.0, -30.0]


def test_logarithms_of_whole_powers_and_their_neighbours():
    def exponents(twos, tens):
        return [
            whole(y) for y in (twos.log2(), tens.log10()) for whole in (torch.floor, torch.ceil)
        ]

    twos = torch.tensor([2.0**n for n in range(-149, 128)])
    twos = torch.cat([twos, twos[30:] * (1 - 2**-16), twos[30:] * (1 + 2**-16)])
    tens = torch.tensor([10.0**n for n in range(-37, 39)])
    check(exponents, twos, tens, tol=0)


def test_logarithms_elsewhere():
    x = torch.cat(
        [torch.tensor(SPECIALS), (torch.randn(500) * 25).exp(), 1 + torch.randn(99) / 1e4]
    )
    got = compiled(lambda x: (x.log2(), x.log10()))(x)
    torch.testing.assert_close(got, (x.log2(), x.log10()), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_equal_values_have_no_spread(dim):
    rows = torch.tensor([[0.1], [0.7], [1234.5], [-3e38], [1e-40]]).repeat(1, 1000)
    x = rows if dim else rows.t().contiguous()
    check(lambda x: (x.std(dim), *torch.var_mean(x, dim)), x, tol=0)


def test_equal_values_normalise_to_zero():
    x = torch.tensor([[0.1], [0.7], [1234.567]]).repeat(1, 1000)
    check(lambda x: F.layer_norm(x, [1000]), x, tol=0)


def test_spread_of_huge_tiny_and_offset_values():
    scales = torch.tensor([3e37, 1e25, 1e20, 1e13, 1e-11, 1e-25, 1e-35, 1.0])
    x = torch.randn(8, 100) * scales[:, None]
    x[-1] += 1e6
    fn = compiled(lambda x: (*torch.std_mean(x, 1), x.var(1)))
    want = [y.float() for y in (*torch.std_mean(x.double(), 1), x.double().var(1))]
    torch.testing.assert_close(list(fn(x)), want, rtol=2e-5, atol=0)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_gradient_of_the_spread_of_huge_and_tiny_values(scale):
    x = (torch.randn(4, 32) * scale).requires_grad_()
    check(lambda x: (x.std(-1), torch.std_mean(x)[0]), x, tol=1e-4, eager=None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_error_of_a_mean_down_the_rows_does_not_grow(dynamic):
    x = torch.full((8_000_000, 2), 0.1)
    got = compiled(lambda x: (x.mean(0), (x * x).mean(0)), dynamic=dynamic)(x)
    torch.testing.assert_close(got, (x[0], x[0] * x[0]), rtol=5e-6, atol=0)


# At NaN, some of eager's vector loops disagree with their scalar tails, on any width of vector.
@pytest.mark.parametrize("repeats", [1, 9], ids=["a tail", "vectors and a tail"])
def test_activations_and_their_gradients_at_special_values(repeats):
    names = "elu selu celu relu relu6 leaky_relu silu mish softplus hardtanh hardswish hardsigmoid"
    names += " logsigmoid sigmoid tanh"
    functions = [getattr(F, name) for name in names.split()]
    inputs = [torch.tensor(SPECIALS * repeats, requires_grad=True) for _ in functions]
    check(lambda *xs: [f(x) for f, x in zip(functions, xs)], *inputs, eager=None)


def test_softshrink_and_its_gradient_at_special_values():
    # Whole vectors: tracing follows eager's vector loop at NaN, and not its scalar tail.
    check(lambda x: F.softshrink(x), torch.tensor(SPECIALS * 8, requires_grad=True), kernels=2)


def test_any_byte_but_zero_is_true():
    mask = torch.tensor([0, 1, 2, 255, 4], dtype=torch.uint8).view(torch.bool)
    fn = compiled(lambda mask: (mask.sum(), mask.float() * 2, ~mask, mask & (mask.flip(0))))
    truth = torch.tensor([False, True, True, True, True])
    torch.testing.assert_close(fn(mask), fn(truth))
    assert fn(mask)[0] == 4
