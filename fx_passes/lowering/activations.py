"""Common activations and their gradients, by formula. `decomposed` has the rarer ones."""

import math

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr, apply, where
from ..graph.nodes import aten
from .pointwise import absolute, formula
from .rules import Argument, Call, discontinuous, elementwise, exact, rule

# GELU's approximation is `x * (1 + tanh(SLOPE * (x + CUBIC * x**3))) / 2`.
_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def log_sigmoid(x: Expr) -> Expr:
    return apply("minimum", x, 0) - apply("log1p", apply("exp", -apply("abs", x)))


def _silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


formula(sigmoid, aten.sigmoid)
formula(lambda grad, y: grad * (1 - y) * y, aten.sigmoid_backward)
formula(lambda grad, y: grad * (1 - y * y), aten.tanh_backward)
formula(lambda x: where(x < 0, 0, x), aten.relu)
formula(lambda grad, x, limit: where(x <= limit, 0, grad), aten.threshold_backward)
formula(lambda x: x * sigmoid(x), aten.silu)
formula(_silu_backward, aten.silu_backward)


@rule(aten.log_sigmoid_forward.default)
def _log_sigmoid(call: Call, x: Expr) -> tuple[Expr, Expr]:
    # Eager's backward reads the second result, though ours does not.
    return log_sigmoid(x), apply("exp", -absolute(x))


@elementwise(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(call: Call, grad: Expr, x: Expr, buffer: Expr) -> Expr:
    return grad * sigmoid(-x)


def _halves(x: Expr, dim: int, half: Size) -> tuple[Expr, Expr]:
    dim %= len(x.shape)
    return ex.narrow(x, dim, 0, half), ex.narrow(x, dim, half, half)


@rule(aten.glu.default)
def _glu(call: Call, x: Expr, dim: int = -1) -> Expr:
    value, gate = _halves(x, dim, call.shape[dim])
    return value * sigmoid(gate)


@rule(aten.glu_backward.default)
def _glu_backward(call: Call, grad: Expr, x: Expr, dim: int) -> Expr:
    value, gate = _halves(x, dim, grad.shape[dim])
    gate = sigmoid(gate)
    value_grad = grad * gate
    gate_grad = (1 - gate) * gate * value * grad
    return ex.concat([value_grad, gate_grad], dim % len(x.shape))


@exact(aten._prelu_kernel_backward.default)
def _prelu_backward(call: Call, grad: Expr, x: Expr, weight: Expr) -> tuple[Expr, Expr]:
    input_grad = where(x > 0, grad, weight * grad)
    weight_grad = where(x > 0, 0, x * grad)
    return input_grad, weight_grad


@discontinuous(aten.softshrink_backward.default, aten.hardshrink_backward.default)
def _shrink_backward(call: Call, grad: Expr, x: Expr, width: Argument) -> Expr:
    return where(apply("abs", x) > call.convert(width), grad, 0)


def _normal_cdf(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
        return sigmoid(x * (2 * _GELU_SLOPE + (2 * _GELU_SLOPE * _GELU_CUBIC) * (x * x)))
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


@elementwise(aten.gelu)
def _gelu(call: Call, x: Expr, approximate: str = "none") -> Expr:
    return x * _normal_cdf(x, approximate)


@elementwise(aten.gelu_backward)
def _gelu_backward(call: Call, grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        inner_slope = 2 * _GELU_SLOPE + (6 * _GELU_SLOPE * _GELU_CUBIC) * (x * x)
        density = cdf * (1 - cdf) * inner_slope
    else:
        density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)
