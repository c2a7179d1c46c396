"""Losses and their gradients.

Picking one class in each row is a comparison, never a gather: `x[label]` is lowered as
`sum(where(position == label, x, 0))`, so that no address depends on data.
"""

from collections.abc import Callable

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr, apply, reduce, where
from ..graph.nodes import aten
from ..ops.class_scores import CENTRED, COUNTED, MOMENTS, PICK, PLACE
from .activations import log_sigmoid, sigmoid
from .pointwise import absolute, clamped, is_infinite
from .rules import Argument, Call, Unsupported, as_value, count, dims_of, exact, mean, rule

# ATen's codes for `reduction`. The third is the sum.
_NONE = 0
_MEAN = 1
_EXACT_IN_FLOAT32 = 2**24


def _reduced(losses: Expr, reduction: int) -> Expr:
    if reduction == _NONE:
        return losses
    dims = dims_of(losses, None)
    if reduction == _MEAN:
        return mean(losses, dims)
    return reduce("sum", losses, dims)


# Losses on class labels


def _check_labels(labels: Expr, classes: Size, ignored: Argument | None) -> tuple[Expr, Expr]:
    """Two bools for each label: that it is not ignored, and that it is ignored or a class."""
    if ignored is not None and (not isinstance(ignored, int) or abs(ignored) >= _EXACT_IN_FLOAT32):
        raise Unsupported("its ignore_index is not a small constant")
    # Ascend compares int64 one lane at a time. The float catches what narrowing would wrap.
    as_int = ex.cast(labels, "int32")
    as_float = ex.cast(labels, "float32")
    in_range = (as_float >= 0) & (as_float <= as_value(classes, "float32"))
    is_class = in_range & (as_int < as_value(classes, "int32"))
    if ignored is None:
        return ex.full(labels.shape, True, "bool"), is_class
    counted = apply("ne", as_float, ignored)
    return counted, ~counted | is_class


def _is_chosen(shape: ex.Shape, labels: Expr, dim: int, start: int = 0) -> Expr:
    """True at each row's label, among classes that are numbered from `start` along `dim`."""
    position = ex.cast(labels, "int32")
    if start:
        position = position - start
    return apply("eq", ex.iota(shape, dim, "int32"), position)


class _Labels:
    """Class labels, shaped to broadcast against the scores."""

    def __init__(self, scores: Expr, labels: Expr, weight: Expr | None, ignored: Argument) -> None:
        rank = len(scores.shape)
        self.dim = 1 if rank > 1 else 0  # Of the classes.
        classes = scores.shape[self.dim]
        labels = ex.reshape(labels, ex.resized(scores.shape, self.dim, 1))
        self.counted, self.valid = _check_labels(labels, classes, ignored)
        self.chosen = _is_chosen(scores.shape, labels, self.dim)
        if weight is None:
            self.weight = ex.cast(self.counted, "float32")
        else:
            by_class = ex.reshape(weight, ex.resized((1,) * rank, self.dim, classes))
            self.weight = where(self.counted, self.pick(by_class), 0)

    def pick(self, x: Expr) -> Expr:
        """Each row's element at its label."""
        return reduce("sum", where(self.chosen, x, 0), [self.dim])

    def checked(self, x: Expr) -> Expr:
        """`x`, but 0 for an ignored label, and an error for one that is out of range."""
        return apply("valid_label", where(self.counted, x, 0), self.valid)


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    call: Call, x: Expr, target: Expr, weight: Expr | None, reduction: int, ignore_index: Argument
) -> tuple[Expr, Expr]:
    labels = _Labels(x, target, weight, ignore_index)
    losses = labels.checked(-labels.pick(x) * labels.weight)
    if reduction == _NONE and len(x.shape) > 1:
        return losses, ex.full((), 0, "float32")
    total = reduce("sum", losses, dims_of(losses, None))
    total_weight = reduce("sum", labels.weight, dims_of(labels.weight, None))
    if reduction == _MEAN:
        return total / total_weight, total_weight
    return total, total_weight


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(
    call: Call,
    grad: Expr,
    x: Expr,
    target: Expr,
    weight: Expr | None,
    reduction: int,
    ignore_index: Argument,
    total_weight: Expr,
) -> Expr:
    labels = _Labels(x, target, weight, ignore_index)
    if reduction == _NONE:
        grad = ex.reshape(grad, labels.counted.shape)
    elif reduction == _MEAN:
        grad = grad / total_weight
    return where(labels.chosen, labels.checked(-grad * labels.weight), 0)


# The operators of `ops.class_scores`. The backward subtracts the forward's maximum from the scores,
# so both must see them rounded alike.


@exact(MOMENTS)
def _moments(call: Call, scores: Expr, dim: int) -> tuple[Expr, Expr, Expr]:
    peak = reduce("max", scores, [dim])
    centred = scores - peak
    weights = apply("exp", centred)
    total = where(is_infinite(peak), 1, reduce("sum", weights, [dim]))
    return peak, total, reduce("sum", weights * centred, [dim])


@exact(CENTRED)
def _centred(call: Call, scores: Expr, peak: Expr) -> Expr:
    return scores - peak


@exact(PICK)
def _pick(call: Call, scores: Expr, label: Expr, dim: int, start: int) -> Expr:
    chosen = _is_chosen(scores.shape, label, dim, start)
    return reduce("sum", where(chosen, scores, 0), [dim])


@rule(PLACE)
def _place(call: Call, value: Expr, label: Expr, dim: int, start: int, *_: object) -> Expr:
    return where(_is_chosen(call.shape, label, dim, start), value, 0)


@rule(COUNTED)
def _counted(call: Call, label: Expr, classes: Size, ignored: int | None) -> Expr:
    counted, valid = _check_labels(label, classes, ignored)
    return apply("valid_label", ex.cast(counted, "float32"), valid)


# Losses that compare element with element. Each function gives the loss and its slope in `x`.

_LossAndSlope = Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]


def _squared_error(x: Expr, target: Expr, _: Expr) -> tuple[Expr, Expr]:
    error = x - target
    return error * error, 2 * error


def _smooth_l1(x: Expr, target: Expr, beta: Expr) -> tuple[Expr, Expr]:
    error = x - target
    gap = absolute(error)
    loss = where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)
    slope = where(error <= -beta, -1, where(error >= beta, 1, error / beta))
    return loss, slope


def _huber(x: Expr, target: Expr, delta: Expr) -> tuple[Expr, Expr]:
    error = x - target
    gap = absolute(error)
    loss = where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))
    return loss, clamped(error, -delta, delta)


def _soft_margin(x: Expr, target: Expr, _: Expr) -> tuple[Expr, Expr]:
    loss = apply("log1p", apply("exp", -(x * target)))
    return loss, -target * sigmoid(-target * x)


def _register_loss(name: str, loss_and_slope: _LossAndSlope) -> None:
    """Add the rules of a loss and of its gradient. `width` is its `beta` or `delta`, if any."""

    @rule(getattr(aten, name).default)
    def forward(
        call: Call, x: Expr, y: Expr, reduction: int = _MEAN, width: Argument = 1.0
    ) -> Expr:
        losses, _ = loss_and_slope(call.numeric(x), call.numeric(y), call.unrounded(width))
        return _reduced(losses, reduction)

    @rule(getattr(aten, f"{name}_backward").default)
    def backward(
        call: Call, grad: Expr, x: Expr, y: Expr, reduction: int, width: Argument = 1.0
    ) -> Expr:
        _, slope = loss_and_slope(call.numeric(x), call.numeric(y), call.unrounded(width))
        grad = call.numeric(grad)
        if reduction == _MEAN:
            grad = grad / count(x.shape, dims_of(x, None))
        return slope * grad


_register_loss("mse_loss", _squared_error)
_register_loss("smooth_l1_loss", _smooth_l1)
_register_loss("huber_loss", _huber)
_register_loss("soft_margin_loss", _soft_margin)


@rule(aten.binary_cross_entropy_with_logits.default)
def _binary_cross_entropy_with_logits(
    call: Call,
    x: Expr,
    target: Expr,
    weight: Expr | None = None,
    pos_weight: Expr | None = None,
    reduction: int = _MEAN,
) -> Expr:
    x = call.unrounded(x)
    target = call.unrounded(target)
    likelihood = log_sigmoid(x)
    if pos_weight is not None:
        likelihood = likelihood * ((call.unrounded(pos_weight) - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    if weight is not None:
        losses = losses * call.unrounded(weight)
    return _reduced(losses, reduction)
