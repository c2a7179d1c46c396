"""Rules for operators that combine cells: reductions, softmax, normalisation and matmul."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fx_passes.ops.tile_algebra import ValidShapeError
from . import padded
from .movement import transpose, unsqueeze
from .padded import Function, Padded, as_list, common_extents, lift, mask, masked
from .pointwise import pointwise

Dims = int | Sequence[int] | None
Type = torch.dtype | None


def _dims(x: Padded, dim: Dims) -> list[int]:
    chosen = [] if dim is None else as_list([dim])
    return [padded.dim_of(own, len(x.extents)) for own in chosen] or list(range(len(x.extents)))


def _extreme(dtype: torch.dtype, highest: bool) -> Any:
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def _reduced(x: Padded, data: Tensor, dims: list[int]) -> Padded:
    if data.dim() == len(x.extents):
        return masked(data, [None if dim in dims else e for dim, e in enumerate(x.extents)])
    return masked(data, [e for dim, e in enumerate(x.extents) if dim not in dims])


def _reduce(func: Function, fill: float, x: Padded, *args: Any, **kwargs: Any) -> Any:
    """`func` takes its dimensions first, and ignores cells that hold `fill`."""
    dim = args[0] if args else kwargs.get("dim", kwargs.get("axis"))
    result = func(mask(x.data, x.extents, fill), *args, **kwargs)
    if isinstance(result, Tensor):
        return _reduced(x, result, _dims(x, dim))
    return Extremes(*[_reduced(x, part, _dims(x, dim)) for part in (result[0], result[1])])


class Extremes(NamedTuple):
    """What `max` and `min` give along a dimension."""

    values: Any
    indices: Any


def _ignoring(fill: float) -> Function:
    return lambda func, input, *args, **kwargs: _reduce(func, fill, input, *args, **kwargs)


def _selecting(smallest: bool) -> Function:
    def rule(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        if any(padded.is_operand(arg) for arg in [*args, *kwargs.values()]):
            return pointwise(func, input, *args, **kwargs)
        return _reduce(func, _extreme(input.data.dtype, smallest), input, *args, **kwargs)

    return rule


def _logsumexp(func: Function, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    if not input.data.is_floating_point():
        input = _cast(input, torch.get_default_dtype())
    return _reduce(func, -math.inf, input, *args, **kwargs)


def _cast(x: Padded, dtype: torch.dtype) -> Padded:
    return x if x.data.dtype == dtype else masked(x.data.to(dtype), x.extents)


def _widened(x: Padded, name: str) -> Padded:
    if not x.data.is_floating_point():
        raise TypeError(f"{name} of a tile needs a floating-point type, not {x.data.dtype}")
    return _cast(x, torch.promote_types(x.data.dtype, torch.float32))


def _count(x: Padded, dims: list[int]) -> Any:
    extents, sizes = [x.extents[dim] for dim in dims], [x.shape[dim] for dim in dims]
    if padded.is_full(extents):
        return math.prod(sizes)
    return extents[0] if len(dims) == 1 else padded.infer("product", extents, sizes)[0]


def _average(x: Padded, dims: list[int], keepdim: bool, count: Any) -> Padded:
    return _reduced(x, mask(x.data, x.extents).sum(dims, keepdim) / count, dims)


def _mean(_: Any, input: Any, dim: Dims = None, keepdim: bool = False, dtype: Type = None) -> Any:
    x, dims = input if dtype is None else _cast(input, dtype), _dims(input, dim)
    return _cast(_average(_widened(x, "mean"), dims, keepdim, _count(x, dims)), x.data.dtype)


def _centred(x: Padded, dims: list[int]) -> Padded:
    return pointwise(torch.sub, x, _average(x, dims, True, _count(x, dims)))


def _variance(
    x: Padded, dim: Dims = None, unbiased: Any = None, keepdim: bool = False, correction: Any = None
) -> Padded:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    x, dims = _widened(x, "var"), _dims(x, dim)
    count = _count(x, dims) - correction
    count = count.clamp_min(0) if isinstance(count, Tensor) else max(count, 0)
    return _average(pointwise(torch.square, _centred(x, dims)), dims, keepdim, count)


def _std(func: object, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    variance = _variance(input, *args, **kwargs)
    # Where the variance is 0, eager's gradient is 0 too, and that of `sqrt` is not.
    is_flat = variance.data == 0
    root = torch.where(is_flat, 0, torch.where(is_flat, 1, variance.data).sqrt())
    return masked(root.to(input.data.dtype), variance.extents)


def _vector_norm(
    _: object, x: Padded, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Type = None
) -> Padded:
    if isinstance(ord, str) or ord < 0:
        raise ValidShapeError(f"a norm of order {ord} has no valid-shape rule")
    data = torch.linalg.vector_norm(mask(x.data, x.extents), ord, dim, keepdim, dtype=dtype)
    return _reduced(x, data, _dims(x, dim))


def _norm(_: object, input: Padded, p: object = "fro", *args: Any, **kwargs: Any) -> Padded:
    kwargs.pop("out", None)
    return _vector_norm(None, input, 2 if p in ("fro", None) else p, *args[:2], *args[3:], **kwargs)


def _normalize(_: Any, input: Any, p: Any = 2, dim: Dims = 1, eps: Any = 1e-12, **__: Any) -> Any:
    length = pointwise(torch.clamp_min, _vector_norm(None, input, p, dim, True), eps)
    return pointwise(torch.div, input, length)


def _softmax(func: Function, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    if not input.data.is_floating_point():
        raise TypeError(f"softmax of a tile needs a floating-point type, not {input.data.dtype}")
    return masked(func(mask(input.data, input.extents, -math.inf), *args, **kwargs), input.extents)


def _normalised(input: Any, shape: Any, weight: Any, bias: Any, eps: float, centre: bool) -> Padded:
    x, shape = lift(input), as_list([shape])
    dims = list(range(len(x.extents) - len(shape), len(x.extents)))
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"cannot normalise a tile of shape {x.shape} over a shape of {shape}")
    dtype, x = x.data.dtype, _widened(x, "normalisation")
    # Cells that the weight or bias lacks must not count in the statistics either.
    boxes = [x, *[own for own in (weight, bias) if isinstance(own, Padded)]]
    if len(boxes) > 1:
        x = masked(x.data, common_extents(boxes, x.shape))
    if centre:
        x = _centred(x, dims)
    power = _average(pointwise(torch.square, x), dims, True, _count(x, dims))
    x = pointwise(torch.mul, x, masked(torch.rsqrt(power.data + eps), power.extents))
    if weight is not None:
        x = pointwise(torch.mul, x, weight)
    if bias is not None:
        x = pointwise(torch.add, x, bias)
    return _cast(x, dtype)


def _layer_norm(_: object, input: Any, normalized_shape: Dims, *rest: Any, **named: Any) -> Padded:
    given = dict(zip(("weight", "bias", "eps"), rest)) | named
    weight, bias, eps = given.get("weight"), given.get("bias"), given.get("eps", 1e-5)
    return _normalised(input, normalized_shape, weight, bias, eps, centre=True)


def _rms_norm(
    _: object, input: Any, normalized_shape: Dims, weight: object = None, eps: float | None = None
) -> Padded:
    if eps is None:
        eps = torch.finfo(torch.promote_types(lift(input).data.dtype, torch.float32)).eps
    return _normalised(input, normalized_shape, weight, None, eps, centre=False)


def _matmul(func: object, input: Any, other: Any) -> Padded:
    a, b = lift(input), lift(other)
    if not a.extents or not b.extents:
        raise ValueError("both operands of matmul need at least one dimension")
    if len(a.extents) == 1:
        row = _matmul(None, unsqueeze(a, 0), b)
        dim = len(row.extents) - min(len(b.extents), 2)
        return Padded(row.data.squeeze(dim), [*row.extents[:dim], *row.extents[dim + 1 :]])
    if len(b.extents) == 1:
        column = _matmul(None, a, unsqueeze(b, 1))
        return Padded(column.data.squeeze(-1), column.extents[:-1])
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"tiles of shapes {a.shape} and {b.shape} cannot be multiplied")
    sizes = list(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    batch = common_extents([a, b], sizes, kept=2)
    inner = padded.intersect([a.extents[-1], b.extents[-2]], a.shape[-1])

    def zero_padded(x: Padded, matrix: "list[Tensor | None]") -> Tensor:
        added = len(sizes) + 2 - len(x.extents)
        pairs = zip(batch[added:], x.shape, sizes[added:])
        return mask(x.data, [*[e if own == size else None for e, own, size in pairs], *matrix])

    left, right = zero_padded(a, [a.extents[-2], inner]), zero_padded(b, [inner, b.extents[-1]])
    # On an NPU `matmul` and its gradient stay whole, which would hide the rows from the pass.
    if left.dim() == right.dim() == 3 and a.shape[0] == b.shape[0]:
        data = torch.bmm(left, right)
    else:
        data = torch.matmul(left, right) if sizes else torch.mm(left, right)
    return masked(data, [*batch, a.extents[-2], b.extents[-1]])


def _matmul_of_rank(rank: int) -> Function:
    def rule(func: Any, input: Any, mat2: Any) -> Padded:
        if len(lift(input).extents) != rank or len(lift(mat2).extents) != rank:
            raise ValueError(f"{func.__name__} takes operands with {rank} dimension(s)")
        return _matmul(None, input, mat2)

    return rule


def _linear(func: object, input: Any, weight: Any, bias: Any = None) -> Padded:
    product = _matmul(None, input, transpose(lift(weight), 0, -1))
    if bias is None:
        return product
    return pointwise(torch.add, product, _cast(lift(bias), product.data.dtype))  # For autocast.


RULES: dict[str, Function] = {
    **dict.fromkeys(("sum", "nansum", "any", "count_nonzero"), _ignoring(0)),
    **dict.fromkeys(("prod", "all"), _ignoring(1)),
    **dict.fromkeys(("amax", "max", "argmax"), _selecting(smallest=False)),
    **dict.fromkeys(("amin", "min", "argmin"), _selecting(smallest=True)),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("matmul", "__matmul__"), _matmul),
    "__rmatmul__": lambda func, right, left: _matmul(None, left, right),
    "logsumexp": _logsumexp,
    "mean": _mean,
    "var": lambda func, input, *args, **kw: _cast(_variance(input, *args, **kw), input.data.dtype),
    "std": _std,
    "norm": _norm,
    "linalg_vector_norm": _vector_norm,
    "normalize": _normalize,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    **{name: _matmul_of_rank(rank) for rank, name in enumerate(("dot", "mm", "bmm"), 1)},
    "linear": _linear,
}
