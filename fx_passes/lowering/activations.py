"""Activations and their gradients: common ones by formula, the rest as torch decomposes them."""

import math
from functools import partial
from typing import Any, cast

import torch

from ..._torch_private import OpOverload, TorchDispatchMode, decompositions, real_tensors, tree_map
from ...kernels.ir import Size, expr as ex, value_type
from ...kernels.ir.expr import Expr, apply, where
from ..graph.nodes import aten
from . import rules
from .pointwise import absolute, formula, is_nan
from .rules import Argument, Call, Unsupported, discontinuous, elementwise, exact, rule, type_name

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


formula(sigmoid, aten.sigmoid)
formula(lambda grad, y: grad * (1 - y) * y, aten.sigmoid_backward)
formula(lambda grad, y: grad * (1 - y * y), aten.tanh_backward)
formula(lambda x: where(x < 0, 0, x), aten.relu)
formula(lambda grad, x, limit: where(x <= limit, 0, grad), aten.threshold_backward)
formula(lambda x: x * sigmoid(x), aten.silu)
formula(lambda grad, x: grad * (gate := sigmoid(x)) * (1 + x * (1 - gate)), aten.silu_backward)


def log_sigmoid(x: Expr) -> Expr:
    return apply("minimum", x, 0) - apply("log1p", apply("exp", -apply("abs", x)))


# Eager's backward reads the second result.
rule(aten.log_sigmoid_forward.default)(lambda call, x: (log_sigmoid(x), apply("exp", -absolute(x))))
elementwise(aten.log_sigmoid_backward.default)(lambda call, grad, x, buffer: grad * sigmoid(-x))


def _halves(x: Expr, dim: int, half: Size) -> list[Expr]:
    return [ex.narrow(x, dim % len(x.shape), start, half) for start in (0, half)]


@rule(aten.glu.default)
def _glu(call: Call, x: Expr, dim: int = -1) -> Expr:
    value, gate = _halves(x, dim, call.shape[dim])
    return value * sigmoid(gate)


@rule(aten.glu_backward.default)
def _glu_backward(call: Call, grad: Expr, x: Expr, dim: int) -> Expr:
    value, gate = _halves(x, dim, grad.shape[dim])
    gate = sigmoid(gate)
    return ex.concat([grad * gate, (1 - gate) * gate * value * grad], dim % len(x.shape))


@exact(aten._prelu_kernel_backward.default)
def _prelu_backward(call: Call, grad: Expr, x: Expr, weight: Expr) -> tuple[Expr, Expr]:
    return where(x > 0, grad, weight * grad), where(x > 0, 0, x * grad)


@discontinuous(aten.softshrink_backward.default, aten.hardshrink_backward.default)
def _shrink_backward(call: Call, grad: Expr, x: Expr, width: Argument) -> Expr:
    return where(apply("abs", x) > call.convert(width), grad, 0)


def _normal_cdf(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
        return sigmoid(x * (2 * _GELU_SLOPE + (2 * _GELU_SLOPE * _GELU_CUBIC) * (x * x)))
    return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


elementwise(aten.gelu)(lambda call, x, approximate="none": x * _normal_cdf(x, approximate))


@elementwise(aten.gelu_backward)
def _gelu_backward(call: Call, grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = cdf * (1 - cdf) * (2 * _GELU_SLOPE + (6 * _GELU_SLOPE * _GELU_CUBIC) * (x * x))
    else:
        density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)


class _Expansion(TorchDispatchMode):
    """Follows a decomposition as it runs on one-element stand-ins, so that it adds no guard."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = Call(None, call.shapes)
        self.expressions: dict[torch.Tensor, Expr] = {}  # Tensors hash by identity.

    def stand_in(self, x: Expr, like: torch.Tensor) -> torch.Tensor:
        tensor = torch.ones([1] * min(like.dim(), 1), dtype=like.dtype, device="cpu")
        self.expressions[tensor], self.call.traced[x] = x, tensor
        return tensor

    def expression(self, value: object) -> object:
        if isinstance(value, torch.Tensor) and value not in self.expressions:
            # Made from no operand, so it is a constant.
            constant = rules.as_value(value.item(), value_type(type_name(value.dtype)))
            self.expressions[value], self.call.traced[constant] = constant, value
        return self.expressions[value] if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if not tensors or name.endswith("_like") or name.startswith(("new_", "lift_fresh")):
            return result
        operands, options = tree_map(self.expression, (args, kwargs or {}))
        if op in (aten.expand.default, aten.detach.default, aten.alias.default):
            x = operands[0]
        elif rules.is_listed(op, rules.ELEMENTWISE) and not op._schema.is_mutable:
            self.call.result = result
            x = rules.rule_for(op)(self.call, *operands, **options)  # type: ignore[misc]
            x = ex.cast(x, value_type(type_name(result.dtype)))
        else:
            raise Unsupported(f"it is made of {op.overloadpacket}, which has no lowering")
        x = ex.View(x.shape, x.dtype, x, tuple(map(ex.Walk, range(len(x.shape)))))  # A new key.
        self.expressions[result], self.call.traced[x] = x, result
        return result


def _decomposed(op: OpOverload, call: Call, *args: object, **kwargs: object) -> Expr:
    expansion = _Expansion(call)

    def stand_in(x: object) -> object:
        if isinstance(x, Expr) and isinstance(like := call.traced[x], torch.Tensor):
            return expansion.stand_in(x, like)
        if not isinstance(x, bool | int | float | str | None):
            raise Unsupported("one of its coefficients changes from call to call")
        return x

    with real_tensors():
        args, kwargs = tree_map(stand_in, (args, kwargs))
        with expansion:
            result = decompositions[op](*args, **kwargs)
        return cast(Expr, expansion.expression(result))


def _with_nan(op: OpOverload, at: int, gives: float, call: Call, *args: Expr) -> Expr:
    """At NaN, follow eager's vector loops, with which torch's decomposition disagrees."""
    return where(is_nan(args[at]), gives, _decomposed(op, call, *args))


_SMOOTH = """celu elu hardsigmoid hardswish mish mish_backward softplus softplus_backward logit frac
    leaky_relu hardtanh softshrink deg2rad rad2deg _prelu_kernel"""
_JUMPING = """hardsigmoid_backward leaky_relu_backward threshold hardshrink nan_to_num heaviside
    isposinf isneginf logit_backward"""
for _names, _register in ((_SMOOTH, elementwise), (_JUMPING, discontinuous)):
    for _op in {getattr(aten, name).default for name in _names.split()} & decompositions.keys():
        _register(_op)(partial(_decomposed, _op))
elementwise(_op := aten.elu_backward.default)(partial(_with_nan, _op, 5, math.nan))
discontinuous(_op := aten.hardswish_backward.default)(partial(_with_nan, _op, 1, math.nan))
discontinuous(_op := aten.hardtanh_backward.default)(partial(_with_nan, _op, 1, 0.0))
