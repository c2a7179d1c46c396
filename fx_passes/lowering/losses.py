"""Losses and their gradients. Picking one class in each row is a comparison, never a gather."""

from __future__ import annotations

import math

import torch

from ...kernels.ir import Size
from ...kernels.ir import expr as ex
from ...kernels.ir.expr import Expr, apply, reduce, where
from ..ops.class_scores import CENTRED, COUNTED, MOMENTS, PICK, PLACE
from .activations import log_sigmoid, sigmoid
from .pointwise import absolute, numeric
from .rules import EXACT_OPERANDS, Call, Unsupported, as_value, count, dims_of, mean, rule

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's codes for `reduction`.
_EXACT_IN_FLOAT32 = 2**24
Number = float | Size | Expr


def _checks(labels: Expr, classes: Size, ignore: Number | None) -> tuple[Expr, Expr]:
    """Whether each label counts, and whether it is allowed."""
    if ignore is not None and (not isinstance(ignore, int) or abs(ignore) >= _EXACT_IN_FLOAT32):
        raise Unsupported("its ignore_index is not a small constant")
    # Ascend compares int64 one lane at a time. The float catches what narrowing would wrap.
    narrow, wide = ex.cast(labels, "int32"), ex.cast(labels, "float32")
    in_range = (wide >= 0) & (wide <= as_value(classes, "float32"))
    is_class = in_range & (narrow < as_value(classes, "int32"))
    if ignore is None:
        return ex.full(labels.shape, True, "bool"), is_class
    counted = apply("ne", wide, ignore)
    return counted, ~counted | is_class


def _is_chosen(shape: ex.Shape, labels: Expr, dim: int, start: int = 0) -> Expr:
    narrow = ex.cast(labels, "int32")
    return apply("eq", ex.iota(shape, dim, "int32"), narrow - start if start else narrow)


class _Labels:
    """Class labels, shaped to broadcast against the scores."""

    def __init__(self, scores: Expr, labels: Expr, weight: Expr | None, ignore: Number) -> None:
        self.dim = min(1, len(scores.shape) - 1)
        classes = scores.shape[self.dim]
        labels = ex.reshape(labels, ex.resized(scores.shape, self.dim, 1))
        self.counted, self.valid = _checks(labels, classes, ignore)
        self.chosen = _is_chosen(scores.shape, labels, self.dim)
        self.weight = ex.cast(self.counted, "float32")
        if weight is not None:
            by_class = ex.resized((1,) * len(scores.shape), self.dim, classes)
            self.weight = where(self.counted, self.pick(ex.reshape(weight, by_class)), 0)

    def pick(self, x: Expr) -> Expr:
        return reduce("sum", where(self.chosen, x, 0), [self.dim])

    def checked(self, x: Expr) -> Expr:
        return apply("valid_label", where(self.counted, x, 0), self.valid)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    call: Call, x: Expr, target: Expr, weight: Expr | None, reduction: int, ignore: Number
) -> tuple[Expr, Expr]:
    labels = _Labels(x, target, weight, ignore)
    losses = labels.checked(-labels.pick(x) * labels.weight)
    if reduction == _NONE and len(x.shape) > 1:
        return losses, ex.full((), 0, "float32")
    total, total_weight = (reduce("sum", y, dims_of(y, None)) for y in (losses, labels.weight))
    return total / total_weight if reduction == _MEAN else total, total_weight


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(
    call: Call,
    grad: Expr,
    x: Expr,
    target: Expr,
    weight: Expr | None,
    reduction: int,
    ignore: Number,
    total_weight: Expr,
) -> Expr:
    labels = _Labels(x, target, weight, ignore)
    if reduction == _NONE:
        grad = ex.reshape(grad, labels.counted.shape)
    grad = grad / total_weight if reduction == _MEAN else grad
    return where(labels.chosen, labels.checked(-grad * labels.weight), 0)


# The backward subtracts the forward's maximum from the scores, so both must see them rounded alike.


@rule(MOMENTS, kinds=[EXACT_OPERANDS])
def _moments(call: Call, scores: Expr, dim: int) -> tuple[Expr, Expr, Expr]:
    peak = reduce("max", scores, [dim])
    centred = scores - peak
    weights = apply("exp", centred)
    total = where(apply("eq", absolute(peak), math.inf), 1, reduce("sum", weights, [dim]))
    if getattr(call.traced[scores], "dtype", None) == torch.float32:
        return peak, total, reduce("sum", weights * centred, [dim])
    # Precise enough for a half type, and it needs no second read of the row.
    return peak, total, reduce("sum", weights * scores, [dim]) - peak * total


@rule(CENTRED, kinds=[EXACT_OPERANDS])
def _centred(call: Call, scores: Expr, peak: Expr) -> Expr:
    return scores - peak


@rule(PICK, kinds=[EXACT_OPERANDS])
def _pick(call: Call, scores: Expr, label: Expr, dim: int, start: int) -> Expr:
    return reduce("sum", where(_is_chosen(scores.shape, label, dim, start), scores, 0), [dim])


@rule(PLACE)
def _place(call: Call, value: Expr, label: Expr, dim: int, start: int, classes: Size) -> Expr:
    return where(_is_chosen(call.shape, label, dim, start), value, 0)


@rule(COUNTED)
def _counted(call: Call, label: Expr, classes: Size, ignored: int | None) -> Expr:
    counted, valid = _checks(label, classes, ignored)
    return apply("valid_label", ex.cast(counted, "float32"), valid)


def _reduced(losses: Expr, reduction: int) -> Expr:
    if reduction == _NONE:
        return losses
    dims = dims_of(losses, None)
    return mean(losses, dims) if reduction == _MEAN else reduce("sum", losses, dims)


def _spread(call: Call, grad: Expr, x: Expr, reduction: int) -> Expr:
    """The gradient of each cell's own loss."""
    grad = numeric(call, grad)
    return grad / count(x.shape, dims_of(x, None)) if reduction == _MEAN else grad


@rule(aten.mse_loss.default)
def _mse_loss(call: Call, x: Expr, target: Expr, reduction: int = _MEAN) -> Expr:
    error = numeric(call, x) - numeric(call, target)
    return _reduced(error * error, reduction)


@rule(aten.mse_loss_backward.default)
def _mse_loss_backward(call: Call, grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    return (numeric(call, x) - numeric(call, target)) * (2 * _spread(call, grad, x, reduction))


@rule(aten.smooth_l1_loss.default)
def _smooth_l1(
    call: Call, x: Expr, target: Expr, reduction: int = _MEAN, beta: Number = 1.0
) -> Expr:
    gap, beta = absolute(numeric(call, x) - numeric(call, target)), call.number(beta)
    return _reduced(where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), reduction)


@rule(aten.smooth_l1_loss_backward.default)
def _smooth_l1_backward(
    call: Call, grad: Expr, x: Expr, target: Expr, reduction: int, beta: Number
) -> Expr:
    error, beta = numeric(call, x) - numeric(call, target), call.number(beta)
    slope = where(error <= -beta, -1, where(error >= beta, 1, error / beta))
    return slope * _spread(call, grad, x, reduction)


@rule(aten.huber_loss.default)
def _huber(call: Call, x: Expr, target: Expr, reduction: int = _MEAN, delta: Number = 1.0) -> Expr:
    gap, delta = absolute(numeric(call, x) - numeric(call, target)), call.number(delta)
    return _reduced(where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction)


@rule(aten.huber_loss_backward.default)
def _huber_backward(
    call: Call, grad: Expr, x: Expr, target: Expr, reduction: int, delta: Number
) -> Expr:
    error, delta = numeric(call, x) - numeric(call, target), call.number(delta)
    slope = apply("minimum", apply("maximum", error, -delta), delta)
    return slope * _spread(call, grad, x, reduction)


@rule(aten.soft_margin_loss.default)
def _soft_margin(call: Call, x: Expr, target: Expr, reduction: int = _MEAN) -> Expr:
    margin = numeric(call, x) * numeric(call, target)
    return _reduced(apply("log1p", apply("exp", -margin)), reduction)


@rule(aten.soft_margin_loss_backward.default)
def _soft_margin_backward(call: Call, grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    target = numeric(call, target)
    return -target * sigmoid(-target * numeric(call, x)) * _spread(call, grad, x, reduction)


@rule(aten.binary_cross_entropy_with_logits.default)
def _binary_cross_entropy_with_logits(
    call: Call,
    x: Expr,
    target: Expr,
    weight: Expr | None = None,
    pos_weight: Expr | None = None,
    reduction: int = _MEAN,
) -> Expr:
    x, target = call.number(x), call.number(target)
    likelihood = log_sigmoid(x)
    if pos_weight is not None:
        likelihood = likelihood * ((call.number(pos_weight) - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    return _reduced(losses if weight is None else losses * call.number(weight), reduction)
