"""Layer, RMS, group and batch normalisation, and their gradients.

The backward subtracts saved statistics from the input, so both must see it rounded alike.
"""

from typing import Any

import torch

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr, apply, reduce
from ...kernels.ir.sizes import exact_quotient
from ..graph.nodes import aten
from .reductions import moments
from .rules import Argument, Call, Unsupported, as_value, count, exact, mean

Maybe = Expr | None
Results = tuple[Expr, ...]


def _inverse_deviation(variance: Expr, eps: Argument) -> Expr:
    return apply("rsqrt", variance + as_value(eps, "float32"))


def _affine(x: Expr, weight: Maybe, bias: Maybe = None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _input_gradient(grad: Expr, normal: Expr, rstd: Expr, dims: list[int]) -> Expr:
    return rstd * (grad - mean(grad, dims) - normal * mean(grad * normal, dims))


def _normalised(x: Expr, dims: list[int], eps: Argument, weight: Maybe, bias: Maybe) -> Results:
    """The result, the mean, the inverse deviation and the variance."""
    variance, centre = moments(x, dims)
    rstd = _inverse_deviation(variance, eps)
    return _affine((x - centre) * rstd, weight, bias), centre, rstd, variance


def _parameter_gradients(grad: Expr, normal: Expr, dims: list[int]) -> tuple[Expr, Expr]:
    return reduce("sum", grad * normal, dims), reduce("sum", grad, dims)


def _split_dims(x: Expr, normalized_shape: list[Size]) -> tuple[list[int], list[int]]:
    first = len(x.shape) - len(normalized_shape)
    return list(range(first)), list(range(first, len(x.shape)))


@exact(aten.native_layer_norm)
def _layer_norm(call: Call, x: Expr, shape: list[Size], *rest: Any) -> Results:
    if 0 in shape:
        raise Unsupported("it normalises nothing")
    return _normalised(x, _split_dims(x, shape)[1], rest[2], *rest[:2])


@exact(aten.native_layer_norm_backward)
def _layer_norm_backward(call: Call, grad: Expr, x: Expr, shape: list[Size], *rest: Any) -> Results:
    (centre, rstd, weight), (rows, row) = rest[:3], _split_dims(x, shape)
    normal = (x - centre) * rstd
    wrt_input = _input_gradient(_affine(grad, weight), normal, rstd, row)
    return wrt_input, *_parameter_gradients(grad, normal, rows)


if hasattr(aten, "_fused_rms_norm_backward"):

    @exact(aten._fused_rms_norm)
    def _rms_norm(call: Call, x: Expr, shape: list[Size], weight: Maybe, eps: Any) -> Results:
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        rstd = _inverse_deviation(mean(x * x, _split_dims(x, shape)[1]), eps)
        return _affine(x * rstd, weight), rstd

    @exact(aten._fused_rms_norm_backward)
    def _rms_norm_backward(call: Call, grad: Expr, x: Expr, *rest: Any) -> Results:
        (rows, row), (rstd, weight) = _split_dims(x, rest[0]), rest[1:3]
        normal, weighted = x * rstd, _affine(grad, weight)
        wrt_input = rstd * (weighted - normal * mean(weighted * normal, row))
        return wrt_input, reduce("sum", grad * normal, rows)


def _grouped(batch: Size, channels: Size, cells: Size, groups: Size) -> list[Size]:
    if (width := exact_quotient(channels, groups)) is None or 0 in (channels, cells):
        raise Unsupported("its channels are not known to divide into groups")
    return [batch, groups, width, cells]


def _shaped(x: Maybe, shape: list[Size]) -> Maybe:
    return None if x is None else ex.reshape(x, shape)


@exact(aten.native_group_norm)
def _group_norm(call: Call, x: Expr, weight: Maybe, bias: Maybe, *rest: Any) -> Results:
    shape, eps = _grouped(*rest[:4]), rest[4]
    weight, bias = (_shaped(vector, [*shape[1:3], 1]) for vector in (weight, bias))
    return _normalised(ex.reshape(x, shape), [2, 3], eps, weight, bias)


@exact(aten.native_group_norm_backward)
def _group_norm_backward(call: Call, grad: Expr, x: Expr, *rest: Any) -> Results:
    weight, shape = rest[2], _grouped(*rest[3:7])
    centre, rstd = (ex.reshape(statistic, [*shape[:2], 1, 1]) for statistic in rest[:2])
    grad, normal = ex.reshape(grad, shape), (ex.reshape(x, shape) - centre) * rstd
    weighted = _affine(grad, _shaped(weight, [*shape[1:3], 1]))
    wrt_input = _input_gradient(weighted, normal, rstd, [2, 3])
    return wrt_input, *_parameter_gradients(grad, normal, [0, 3])


def _by_channel(x: Expr, *vectors: Maybe) -> list[Any]:
    """The dimensions other than the channel, then each vector shaped to broadcast along them."""
    others = [dim for dim in range(len(x.shape)) if dim != 1]
    shape = [1 if dim in others else size for dim, size in enumerate(x.shape)]
    return [others, *(_shaped(vector, shape) for vector in vectors)]


@exact(aten._native_batch_norm_legit_no_training)
def _frozen_batch_norm(call: Call, x: Expr, *rest: Any) -> Results:
    _, weight, bias, centre, variance = _by_channel(x, *rest[:4])
    rstd = _inverse_deviation(variance, rest[5])
    return _affine((x - centre) * rstd, weight, bias), centre, rstd


@exact(aten._native_batch_norm_legit_functional)
def _batch_norm(call: Call, x: Expr, *rest: Any) -> Results:
    dims, weight, bias, old_centre, old_variance = _by_channel(x, *rest[:4])
    training, momentum, eps = rest[4:]
    if not training:
        return *_frozen_batch_norm(call, x, *rest[:4], momentum, eps), old_centre, old_variance
    result, centre, rstd, variance = _normalised(x, dims, eps, weight, bias)
    cells, momentum = count(x.shape, dims), as_value(momentum, "float32")
    new_centre = momentum * centre + (1 - momentum) * old_centre
    new_variance = momentum * (variance * (cells / (cells - 1))) + (1 - momentum) * old_variance
    return result, centre, rstd, new_centre, new_variance


@exact(aten._native_batch_norm_legit.no_stats)
def _batch_norm_without_history(call: Call, x: Expr, *rest: Any) -> Results:
    dims, weight, bias = _by_channel(x, *rest[:2])
    return _normalised(x, dims, rest[4], weight, bias)


def batch_norm_as_placed(call: Call, x: Expr, *rest: object) -> Results:
    if rest[2] is not None:
        raise Unsupported("it updates its statistics in place")
    return _batch_norm_without_history(call, x, *rest[:2], *rest[4:])


@exact(aten.native_batch_norm_backward)
def _batch_norm_backward(call: Call, grad: Expr, x: Expr, weight: Maybe, *rest: Any) -> Results:
    training, eps = rest[4:6]
    dims, weight, centre, spread = _by_channel(x, weight, *(rest[2:4] if training else rest[:2]))
    rstd = spread if training else _inverse_deviation(spread, eps)
    normal, gain = (x - centre) * rstd, _affine(rstd, weight)
    wrt_input = _input_gradient(grad, normal, gain, dims) if training else grad * gain
    return wrt_input, *_parameter_gradients(grad, normal, dims)
