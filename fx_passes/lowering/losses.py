"""Losses and their gradients. Picking one class in each row is a comparison, never a gather."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr, apply, reduce, where
from ..graph.nodes import aten
from ..ops.class_scores import CENTRED, COUNTED, MOMENTS, PICK, PLACE
from .activations import log_sigmoid, sigmoid
from .pointwise import absolute
from .rules import Call, Unsupported, as_value, count, dims_of, exact, mean, rule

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
def _nll_loss(call: Call, x: Expr, *rest: Any) -> tuple[Expr, Expr]:
    target, weight, reduction, ignore = rest
    labels = _Labels(x, target, weight, ignore)
    losses = labels.checked(-labels.pick(x) * labels.weight)
    if reduction == _NONE and len(x.shape) > 1:
        return losses, ex.full((), 0, "float32")
    total, total_weight = (reduce("sum", y, dims_of(y, None)) for y in (losses, labels.weight))
    return total / total_weight if reduction == _MEAN else total, total_weight


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(call: Call, grad: Expr, x: Expr, *rest: Any) -> Expr:
    target, weight, reduction, ignore, total_weight = rest
    labels = _Labels(x, target, weight, ignore)
    if reduction == _NONE:
        grad = ex.reshape(grad, labels.counted.shape)
    grad = grad / total_weight if reduction == _MEAN else grad
    return where(labels.chosen, labels.checked(-grad * labels.weight), 0)


# The backward subtracts the forward's maximum from the scores, so both must see them rounded alike.


@exact(MOMENTS)
def _moments(call: Call, scores: Expr, dim: int) -> tuple[Expr, Expr, Expr]:
    peak = reduce("max", scores, [dim])
    centred = scores - peak
    weights = apply("exp", centred)
    total = where(apply("eq", absolute(peak), math.inf), 1, reduce("sum", weights, [dim]))
    if getattr(call.traced[scores], "dtype", None) == torch.float32:
        return peak, total, reduce("sum", weights * centred, [dim])
    # Precise enough for a half type, and it needs no second read of the row.
    return peak, total, reduce("sum", weights * scores, [dim]) - peak * total


exact(CENTRED)(lambda call, scores, peak: scores - peak)


@exact(PICK)
def _pick(call: Call, scores: Expr, label: Expr, dim: int, start: int) -> Expr:
    return reduce("sum", where(_is_chosen(scores.shape, label, dim, start), scores, 0), [dim])


rule(PLACE)(lambda call, value, label, *at: where(_is_chosen(call.shape, label, *at[:2]), value, 0))


@rule(COUNTED)
def _counted(call: Call, label: Expr, classes: Size, ignored: int | None) -> Expr:
    counted, valid = _checks(label, classes, ignored)
    return apply("valid_label", ex.cast(counted, "float32"), valid)


def _reduced(losses: Expr, reduction: int) -> Expr:
    if reduction == _NONE:
        return losses
    dims = dims_of(losses, None)
    return mean(losses, dims) if reduction == _MEAN else reduce("sum", losses, dims)


def _smooth_l1(x: Expr, target: Expr, beta: Expr) -> tuple[Expr, Expr]:
    gap = absolute(error := x - target)
    slope = where(error <= -beta, -1, where(error >= beta, 1, error / beta))
    return where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta), slope


def _huber(x: Expr, target: Expr, delta: Expr) -> tuple[Expr, Expr]:
    gap = absolute(error := x - target)
    slope = apply("minimum", apply("maximum", error, -delta), delta)
    return where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), slope


def _soft_margin(x: Expr, target: Expr, _: Expr) -> tuple[Expr, Expr]:
    return apply("log1p", apply("exp", -(x * target))), -target * sigmoid(-target * x)


def _by_cell(name: str, loss_and_slope: Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]) -> None:
    def cells(call: Call, x: Expr, target: Expr, width: Number = 1.0) -> tuple[Expr, Expr]:
        return loss_and_slope(call.numeric(x), call.numeric(target), call.number(width))

    @rule(getattr(aten, name).default)
    def forward(call: Call, x: Expr, y: Expr, reduction: int = _MEAN, *width: Number) -> Expr:
        return _reduced(cells(call, x, y, *width)[0], reduction)

    @rule(getattr(aten, f"{name}_backward").default)
    def backward(call: Call, grad: Expr, x: Expr, y: Expr, reduction: int, *width: Number) -> Expr:
        slope, grad = cells(call, x, y, *width)[1], call.numeric(grad)
        return slope * (grad / count(x.shape, dims_of(x, None)) if reduction == _MEAN else grad)


_by_cell("mse_loss", lambda x, target, _: ((error := x - target) * error, 2 * error))
_by_cell("smooth_l1_loss", _smooth_l1)
_by_cell("huber_loss", _huber)
_by_cell("soft_margin_loss", _soft_margin)


@rule(aten.binary_cross_entropy_with_logits.default)
def _binary_cross_entropy_with_logits(call: Call, x: Expr, target: Expr, *given: Any) -> Expr:
    weight, pos_weight, reduction = given + (None, None, _MEAN)[len(given) :]
    x, target = call.number(x), call.number(target)
    likelihood = log_sigmoid(x)
    if pos_weight is not None:
        likelihood = likelihood * ((call.number(pos_weight) - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    return _reduced(losses if weight is None else losses * call.number(weight), reduction)
