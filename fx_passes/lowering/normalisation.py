"""Layer, RMS, group and batch normalisation, and their gradients.

The backward subtracts saved statistics from the input, so both must see it rounded alike: every
rule here is `exact`. `rstd` is the reciprocal of the standard deviation, as in ATen. A rule gives
every gradient, and those that nothing reads are never computed.
"""

from typing import NamedTuple

import torch

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr, apply, reduce
from ...kernels.ir.sizes import exact_quotient
from ..graph.nodes import aten
from .reductions import moments
from .rules import Argument, Call, Unsupported, as_value, count, exact, mean

Results = tuple[Expr, ...]


class _Normalised(NamedTuple):
    """The three results of ATen's norms, and then the variance, which batch norm needs too."""

    result: Expr
    centre: Expr
    rstd: Expr
    variance: Expr


def _rstd(variance: Expr, eps: Argument) -> Expr:
    return apply("rsqrt", variance + as_value(eps, "float32"))


def _affine(x: Expr, weight: Expr | None, bias: Expr | None = None) -> Expr:
    if weight is not None:
        x = x * weight
    if bias is not None:
        x = x + bias
    return x


def _normalised(
    x: Expr, dims: list[int], eps: Argument, weight: Expr | None, bias: Expr | None
) -> _Normalised:
    variance, centre = moments(x, dims)
    rstd = _rstd(variance, eps)
    result = _affine((x - centre) * rstd, weight, bias)
    return _Normalised(result, centre, rstd, variance)


def _input_gradient(grad: Expr, normal: Expr, rstd: Expr, dims: list[int]) -> Expr:
    """`normal` is the normalised input, and `grad` the gradient of that."""
    return rstd * (grad - mean(grad, dims) - normal * mean(grad * normal, dims))


def _parameter_gradients(grad: Expr, normal: Expr, dims: list[int]) -> tuple[Expr, Expr]:
    """The gradients of the weight and of the bias."""
    return reduce("sum", grad * normal, dims), reduce("sum", grad, dims)


def _gradients(
    grad: Expr,
    x: Expr,
    centre: Expr,
    rstd: Expr,
    weight: Expr | None,
    within: list[int],
    across: list[int],
) -> Results:
    """The gradients of the input, the weight and the bias.

    The norm is `within` some dimensions, and its weight and bias are shared `across` others.
    """
    normal = (x - centre) * rstd
    input_grad = _input_gradient(_affine(grad, weight), normal, rstd, within)
    return input_grad, *_parameter_gradients(grad, normal, across)


def _shaped(x: Expr | None, shape: list[Size]) -> Expr | None:
    return None if x is None else ex.reshape(x, shape)


# Layer and RMS norm


def _split_dims(x: Expr, normalized_shape: list[Size]) -> tuple[list[int], list[int]]:
    """The dimensions that count rows, and those within a row."""
    rank = len(x.shape)
    first = rank - len(normalized_shape)
    return list(range(first)), list(range(first, rank))


@exact(aten.native_layer_norm)
def _layer_norm(
    call: Call, x: Expr, shape: list[Size], weight: Expr | None, bias: Expr | None, eps: Argument
) -> Results:
    if 0 in shape:
        raise Unsupported("it normalises nothing")
    _, within_row = _split_dims(x, shape)
    return _normalised(x, within_row, eps, weight, bias)


@exact(aten.native_layer_norm_backward)
def _layer_norm_backward(
    call: Call,
    grad: Expr,
    x: Expr,
    shape: list[Size],
    centre: Expr,
    rstd: Expr,
    weight: Expr | None,
    *_: object,
) -> Results:
    across_rows, within_row = _split_dims(x, shape)
    return _gradients(grad, x, centre, rstd, weight, within=within_row, across=across_rows)


def _rms_norm(
    call: Call, x: Expr, shape: list[Size], weight: Expr | None, eps: Argument | None
) -> Results:
    if eps is None:
        eps = torch.finfo(torch.float32).eps
    _, within_row = _split_dims(x, shape)
    rstd = _rstd(mean(x * x, within_row), eps)
    return _affine(x * rstd, weight), rstd


def _rms_norm_backward(
    call: Call, grad: Expr, x: Expr, shape: list[Size], rstd: Expr, weight: Expr | None, *_: object
) -> Results:
    across_rows, within_row = _split_dims(x, shape)
    normal = x * rstd
    weighted = _affine(grad, weight)
    input_grad = rstd * (weighted - normal * mean(weighted * normal, within_row))
    return input_grad, reduce("sum", grad * normal, across_rows)


if hasattr(aten, "_fused_rms_norm_backward"):  # An older torch spells the norm out.
    exact(aten._fused_rms_norm)(_rms_norm)
    exact(aten._fused_rms_norm_backward)(_rms_norm_backward)


# Group norm, on the input as [batch, groups, channels of a group, positions]


def _grouped(x: Expr, batch: Size, channels: Size, positions: Size, groups: Size) -> Expr:
    width = exact_quotient(channels, groups)
    if width is None or 0 in (channels, positions):
        raise Unsupported("its channels are not known to divide into groups")
    return ex.reshape(x, [batch, groups, width, positions])


def _by_channel(parameter: Expr | None, grouped: Expr) -> Expr | None:
    """A weight or a bias, shaped to broadcast against the grouped input."""
    _, groups, width, _ = grouped.shape
    return _shaped(parameter, [groups, width, 1])


@exact(aten.native_group_norm)
def _group_norm(
    call: Call,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    batch: Size,
    channels: Size,
    positions: Size,
    groups: Size,
    eps: Argument,
) -> Results:
    x = _grouped(x, batch, channels, positions, groups)
    return _normalised(x, [2, 3], eps, _by_channel(weight, x), _by_channel(bias, x))


@exact(aten.native_group_norm_backward)
def _group_norm_backward(
    call: Call,
    grad: Expr,
    x: Expr,
    centre: Expr,
    rstd: Expr,
    weight: Expr | None,
    batch: Size,
    channels: Size,
    positions: Size,
    groups: Size,
    *_: object,
) -> Results:
    x = _grouped(x, batch, channels, positions, groups)
    grad = ex.reshape(grad, x.shape)
    centre = ex.reshape(centre, [batch, groups, 1, 1])
    rstd = ex.reshape(rstd, [batch, groups, 1, 1])
    return _gradients(grad, x, centre, rstd, _by_channel(weight, x), within=[2, 3], across=[0, 3])


# Batch norm


def _dims_but_channel(x: Expr) -> list[int]:
    return [dim for dim in range(len(x.shape)) if dim != 1]


def _channel_shape(x: Expr) -> list[Size]:
    """The shape in which a vector with a value for each channel broadcasts against `x`."""
    return [size if dim == 1 else 1 for dim, size in enumerate(x.shape)]


@exact(aten._native_batch_norm_legit_no_training)
def _frozen_batch_norm(
    call: Call,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    running_mean: Expr,
    running_var: Expr,
    momentum: Argument,
    eps: Argument,
) -> Results:
    shape = _channel_shape(x)
    centre = ex.reshape(running_mean, shape)
    rstd = _rstd(ex.reshape(running_var, shape), eps)
    result = _affine((x - centre) * rstd, _shaped(weight, shape), _shaped(bias, shape))
    return result, centre, rstd


@exact(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_history(
    call: Call,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    training: bool,
    momentum: Argument,
    eps: Argument,
) -> _Normalised:
    shape = _channel_shape(x)
    return _normalised(x, _dims_but_channel(x), eps, _shaped(weight, shape), _shaped(bias, shape))


@exact(aten._native_batch_norm_legit_functional)
def _batch_norm(
    call: Call,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    running_mean: Expr,
    running_var: Expr,
    training: bool,
    momentum: Argument,
    eps: Argument,
) -> Results:
    """Its last two results are the new running statistics."""
    old_mean = ex.reshape(running_mean, _channel_shape(x))
    old_var = ex.reshape(running_var, _channel_shape(x))
    if not training:
        frozen = _frozen_batch_norm(call, x, weight, bias, running_mean, running_var, momentum, eps)
        return *frozen, old_mean, old_var

    batch = _batch_norm_without_history(call, x, weight, bias, training, momentum, eps)
    elements = count(x.shape, _dims_but_channel(x))
    unbiased_var = batch.variance * (elements / (elements - 1))
    momentum = as_value(momentum, "float32")
    new_mean = momentum * batch.centre + (1 - momentum) * old_mean
    new_var = momentum * unbiased_var + (1 - momentum) * old_var
    return batch.result, batch.centre, batch.rstd, new_mean, new_var


def native_batch_norm(
    call: Call,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    running_mean: Expr | None,
    running_var: Expr | None,
    training: bool,
    momentum: Argument,
    eps: Argument,
) -> Results:
    """The rule of `native_batch_norm`, which stays in a graph only when torch_npu is loaded."""
    if running_mean is not None:
        raise Unsupported("it updates its statistics in place")
    return _batch_norm_without_history(call, x, weight, bias, training, momentum, eps)


@exact(aten.native_batch_norm_backward)
def _batch_norm_backward(
    call: Call,
    grad: Expr,
    x: Expr,
    weight: Expr | None,
    running_mean: Expr,
    running_var: Expr,
    saved_mean: Expr,
    saved_rstd: Expr,
    training: bool,
    eps: Argument,
    *_: object,
) -> Results:
    shape = _channel_shape(x)
    dims = _dims_but_channel(x)
    if training:
        centre = ex.reshape(saved_mean, shape)
        rstd = ex.reshape(saved_rstd, shape)
    else:
        centre = ex.reshape(running_mean, shape)
        rstd = _rstd(ex.reshape(running_var, shape), eps)

    normal = (x - centre) * rstd
    gain = _affine(rstd, _shaped(weight, shape))
    input_grad = _input_gradient(grad, normal, gain, dims) if training else grad * gain
    return input_grad, *_parameter_gradients(grad, normal, dims)
