"""Rules for softmax and the norms. Their statistics are over the valid elements alone."""

import math
from typing import Any

import torch

from .padded import Function, Padded, as_list, cast, common_extents, lift, mask, masked
from .pointwise import pointwise
from .reductions import Dims, average, centred, vector_norm, widened


def _softmax(func: Function, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    if not input.data.is_floating_point():
        raise TypeError(f"softmax of a tile needs a floating-point type, not {input.data.dtype}")
    scores = mask(input.data, input.extents, -math.inf)
    return masked(func(scores, *args, **kwargs), input.extents)


def _normalize(
    func: object, input: Padded, p: Any = 2, dim: Dims = 1, eps: float = 1e-12, **_: object
) -> Padded:
    length = vector_norm(None, input, p, dim, keepdim=True)
    return pointwise(torch.div, input, pointwise(torch.clamp_min, length, eps))


def _normalised(input: Any, shape: Any, weight: Any, bias: Any, eps: float, centre: bool) -> Padded:
    """A layer norm if `centre`, and else an RMS norm."""
    x = lift(input)
    shape = as_list([shape])
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"cannot normalise a tile of shape {x.shape} over a shape of {shape}")
    dims = list(range(x.rank - len(shape), x.rank))
    dtype = x.data.dtype
    x = widened(x, "normalisation")

    # Elements that the weight or bias lacks must not count in the statistics either.
    tiled_parameters = [tensor for tensor in (weight, bias) if isinstance(tensor, Padded)]
    if tiled_parameters:
        x = masked(x.data, common_extents([x, *tiled_parameters], x.shape))
    if centre:
        x = centred(x, dims)
    power = average(pointwise(torch.square, x), dims, keepdim=True)
    x = pointwise(torch.mul, x, masked(torch.rsqrt(power.data + eps), power.extents))
    if weight is not None:
        x = pointwise(torch.mul, x, weight)
    if bias is not None:
        x = pointwise(torch.add, x, bias)
    return cast(x, dtype)


def _layer_norm(
    func: object,
    input: Any,
    normalized_shape: Dims,
    weight: object = None,
    bias: object = None,
    eps: float = 1e-5,
    *_: object,
    **__: object,
) -> Padded:
    return _normalised(input, normalized_shape, weight, bias, eps, centre=True)


def _rms_norm(
    func: object,
    input: Any,
    normalized_shape: Dims,
    weight: object = None,
    eps: float | None = None,
) -> Padded:
    if eps is None:
        eps = torch.finfo(torch.promote_types(lift(input).data.dtype, torch.float32)).eps
    return _normalised(input, normalized_shape, weight, None, eps, centre=False)


RULES: dict[str, Function] = {
    "softmax": _softmax,
    "log_softmax": _softmax,
    "normalize": _normalize,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
