"""Lowering rules against eager, above all at the edges that PyTorch's own samples leave out."""

import math

import operator_table
import pytest
import torch
import torch.nn.functional as F
from support import check, compiled, leaf

aten = torch.ops.aten
NAN, INF = math.nan, math.inf
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, -20.0, 100.0, -100.0, INF, -INF, NAN]


def edges():
    return torch.tensor(EDGES)


def pairs(values=EDGES):
    column = torch.tensor(values)
    return column[:, None].repeat(1, len(values)), column.repeat(len(values), 1)


def each(*functions):
    """One function that calls them all, which compiles much faster than each alone."""
    return lambda *args: [function(*args) for function in functions]


def test_unary_operators_at_the_edges():
    names = "abs neg sign relu sigmoid tanh erf exp exp2 expm1 log log2 log10 log1p sqrt rsqrt"
    names += " reciprocal sin cos floor ceil trunc round frac square isnan isinf nan_to_num"
    check(each(*(getattr(torch, name) for name in names.split())), edges())


def test_activations_at_the_edges():
    smooth = F.silu, F.mish, F.softplus, F.logsigmoid, F.elu, F.selu, F.celu, F.hardswish
    jumping = F.leaky_relu, F.hardtanh, F.relu6, F.hardsigmoid, F.softshrink, F.hardshrink
    check(each(*smooth, *jumping), edges())


@pytest.mark.parametrize(
    "function", [F.gelu, F.silu, F.mish, F.softplus, F.logsigmoid, F.softshrink, F.hardshrink]
)
def test_activation_gradients_far_from_zero(function):
    x = torch.tensor([value for value in EDGES if math.isfinite(value)])
    check(lambda x: function(x), x.requires_grad_(), kernels=2)


def test_binary_operators_at_the_edges():
    names = "add sub mul div maximum minimum fmax fmin fmod remainder floor_divide logaddexp"
    names += " xlogy pow eq lt ge logical_xor"
    truncated = lambda a, b: torch.div(a, b, rounding_mode="trunc")  # noqa: E731
    check(each(truncated, *(getattr(torch, name) for name in names.split())), *pairs())


def test_floor_division_of_floats_is_not_the_floor_of_the_rounded_quotient():
    check(lambda a, b: a // b, torch.tensor([1.0, 6.0, -1.0]), torch.tensor([0.1, 0.2, 0.1]), tol=0)


def test_whole_powers_of_two_are_exact():
    check(lambda x: x.exp2(), torch.arange(-170.0, 170.0), tol=0)


def test_integer_division_keeps_eagers_signs():
    truncated = lambda a, b: torch.div(a, b, rounding_mode="trunc")  # noqa: E731
    operands = pairs([-7, -2, -1, 1, 2, 7, 2**40 + 1])
    check(each(torch.floor_divide, torch.remainder, torch.fmod, truncated), *operands)


def test_promotion():
    operands = torch.arange(5), torch.randn(5).bfloat16(), torch.randn(5).half(), torch.ones(5) > 0
    check(lambda i, b, h, m: (i / 2, i * 0.5, i + b, b + h, m + m, m * 3, i > 2.5), *operands)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("loss", [F.smooth_l1_loss, F.huber_loss, F.mse_loss, F.soft_margin_loss])
def test_losses(loss, reduction):
    check(lambda x, y: loss(2 * x, y, reduction=reduction), leaf(5, 17), torch.randn(5, 17))


def test_binary_cross_entropy_with_large_logits():
    def loss(x, y, weight):
        return F.binary_cross_entropy_with_logits(50 * x, y, weight, pos_weight=weight + 1)

    check(loss, leaf(5, 17), torch.rand(5, 17), torch.rand(17))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dim", [0, -1])
def test_glu(dim, dynamic):
    check(lambda x: F.glu(x, dim), leaf(6, 34), kernels=2, dynamic=dynamic)


def test_prelu():
    check(lambda x, slope: F.prelu(x, slope), leaf(3, 4, 17), leaf(4))


def test_instance_norm():
    check(lambda x, weight: F.instance_norm(x, weight=weight), leaf(3, 4, 17), leaf(4))


def test_reductions_with_nan_and_infinity():
    x = torch.tensor([[1.0, NAN, 0.0], [-INF, -INF, -INF], [INF, 2.0, 2.0], [3.0, 3.0, 0.0]])
    names = "sum nansum amax argmax argmin count_nonzero logsumexp softmax log_softmax var prod any"
    check(lambda x: [getattr(torch, name)(x, 1) for name in names.split()], x)
    check(lambda x: torch.aminmax(x, dim=1), x, kernels=1)


@pytest.mark.parametrize(
    "part", [slice(2, 9, 3), slice(0, None, 2), slice(1, 5, 3), slice(9, 11, 4)]
)
def test_gradient_of_a_slice_with_a_step(part):
    check(lambda x: x.exp()[:, part] * 2, leaf(4, 11))


@pytest.mark.parametrize("p", [1, 2, INF])
def test_pairwise_distance(p):
    check(lambda a, b: F.pairwise_distance(a, b, p), leaf(4, 17), leaf(4, 17))


def test_roll():
    check(lambda x: x.roll(5) + 1, leaf(4, 9))
    check(lambda x: x.roll((1, -2), (0, 1)) + 1, leaf(4, 9), dynamic=True)


def test_a_float_computed_from_dynamic_sizes():
    check(lambda x: x.var(1) * (1 / x.shape[0]), leaf(4, 9), dynamic=True)


@pytest.mark.skipif(not hasattr(aten, "_fused_rms_norm_backward"), reason="lists newer operators")
def test_the_table_of_operators_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), (
        "run tests/support/operator_table.py"
    )


def test_a_norm_and_its_backward_see_the_same_rounded_input():
    def run(x, y):  # The sums differ before rounding to float16, and are equal after.
        return torch.nn.functional.layer_norm(x + y, [2], eps=1e-9)

    x, y = torch.full((3, 2), 64.0).half(), torch.tensor([0.0, 0.01]).half().expand(3, 2)
    assert not compiled(run)(x, y).any()
