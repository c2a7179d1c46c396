"""Rules for reductions. Each first fills the padding with a number that it ignores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fx_passes.ops.tile_algebra import ValidShapeError
from . import padded
from .padded import Function, Padded, as_list, cast, mask, masked
from .pointwise import pointwise

Dims = int | Sequence[int] | None


class Extremes(NamedTuple):
    """What `max` and `min` give along a dimension."""

    values: Any
    indices: Any


def _dims(x: Padded, dim: Dims) -> list[int]:
    """Counted from 0. None, or an empty list, means all."""
    chosen = [] if dim is None else as_list([dim])
    return [padded.dim_of(each, x.rank) for each in chosen] or list(range(x.rank))


def _reduced(x: Padded, data: Tensor, dims: list[int]) -> Padded:
    """`data` is `x` reduced along `dims`, which it may or may not have kept."""
    if data.dim() == x.rank:
        extents = [None if dim in dims else extent for dim, extent in enumerate(x.extents)]
    else:
        extents = [extent for dim, extent in enumerate(x.extents) if dim not in dims]
    return masked(data, extents)


def _reduce(func: Function, fill: float, x: Padded, *args: Any, **kwargs: Any) -> Any:
    """Reduce with `fill` in the padding, which must be a value that `func` ignores."""
    dim = args[0] if args else kwargs.get("dim", kwargs.get("axis"))
    result = func(mask(x.data, x.extents, fill), *args, **kwargs)
    dims = _dims(x, dim)
    if isinstance(result, Tensor):
        return _reduced(x, result, dims)
    return Extremes(_reduced(x, result[0], dims), _reduced(x, result[1], dims))


def _ignoring_zeros(func: Function, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    return _reduce(func, 0, input, *args, **kwargs)


def _ignoring_ones(func: Function, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    return _reduce(func, 1, input, *args, **kwargs)


def _limit_of(dtype: torch.dtype, highest: bool) -> Any:
    if dtype == torch.bool:
        return highest
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def _selecting(smallest: bool) -> Function:
    """The rule of `min` and its like, or of `max`."""

    def rule(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        if any(padded.is_operand(arg) for arg in [*args, *kwargs.values()]):  # As `max(a, b)`.
            return pointwise(func, input, *args, **kwargs)
        never_chosen = _limit_of(input.data.dtype, highest=smallest)
        return _reduce(func, never_chosen, input, *args, **kwargs)

    return rule


def _logsumexp(func: Function, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    if not input.data.is_floating_point():
        input = cast(input, torch.get_default_dtype())
    return _reduce(func, -math.inf, input, *args, **kwargs)


# Means and variances, which divide by the number of valid elements


def widened(x: Padded, name: str) -> Padded:
    """`x` in float32 or wider. `name` is that of the operator, for the error."""
    if not x.data.is_floating_point():
        raise TypeError(f"{name} of a tile needs a floating-point type, not {x.data.dtype}")
    return cast(x, torch.promote_types(x.data.dtype, torch.float32))


def _count(x: Padded, dims: list[int]) -> Any:
    """How many valid elements a reduction combines: a number, or an extent."""
    extents = [x.extents[dim] for dim in dims]
    sizes = [x.shape[dim] for dim in dims]
    if padded.is_full(extents):
        return math.prod(sizes)
    if len(dims) == 1:
        return extents[0]
    return padded.infer("product", extents, sizes)[0]


def _sum_divided(x: Padded, dims: list[int], keepdim: bool, count: Any) -> Padded:
    total = mask(x.data, x.extents).sum(dims, keepdim)
    return _reduced(x, total / count, dims)


def average(x: Padded, dims: list[int], keepdim: bool) -> Padded:
    return _sum_divided(x, dims, keepdim, _count(x, dims))


def centred(x: Padded, dims: list[int]) -> Padded:
    return pointwise(torch.sub, x, average(x, dims, keepdim=True))


def _mean(
    func: object,
    input: Padded,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Padded:
    x = input if dtype is None else cast(input, dtype)
    dims = _dims(x, dim)
    return cast(average(widened(x, "mean"), dims, keepdim), x.data.dtype)


def _wide_variance(
    x: Padded, dim: Dims = None, unbiased: Any = None, keepdim: bool = False, correction: Any = None
) -> Padded:
    """The variance, in float32 or wider. The arguments are those of `torch.var`."""
    if isinstance(dim, bool):  # As `var(x, False)`.
        unbiased = dim
        dim = None
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    x = widened(x, "var")
    dims = _dims(x, dim)
    freedom = _count(x, dims) - correction
    freedom = freedom.clamp_min(0) if isinstance(freedom, Tensor) else max(freedom, 0)
    squares = pointwise(torch.square, centred(x, dims))
    return _sum_divided(squares, dims, keepdim, freedom)


def _var(func: object, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    return cast(_wide_variance(input, *args, **kwargs), input.data.dtype)


def _std(func: object, input: Padded, *args: Any, **kwargs: Any) -> Padded:
    variance = _wide_variance(input, *args, **kwargs)
    # Where the variance is 0, eager's gradient is 0 too, and that of `sqrt` is not.
    is_flat = variance.data == 0
    positive = torch.where(is_flat, 1, variance.data)
    root = torch.where(is_flat, 0, positive.sqrt())
    return masked(root.to(input.data.dtype), variance.extents)


# Norms


def vector_norm(
    func: object,
    x: Padded,
    ord: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Padded:
    if isinstance(ord, str) or ord < 0:  # Zeros in the padding would change these.
        raise ValidShapeError(f"a norm of order {ord} has no valid-shape rule")
    data = torch.linalg.vector_norm(mask(x.data, x.extents), ord, dim, keepdim, dtype=dtype)
    return _reduced(x, data, _dims(x, dim))


def _norm(func: object, input: Padded, p: object = "fro", *args: Any, **kwargs: Any) -> Padded:
    """`args` are `dim`, `keepdim`, `out` and `dtype`. `out` is dropped: it can only be None."""
    kwargs.pop("out", None)
    order = 2 if p in ("fro", None) else p
    return vector_norm(None, input, order, *args[:2], *args[3:], **kwargs)


RULES: dict[str, Function] = {
    **dict.fromkeys(("sum", "nansum", "any", "count_nonzero"), _ignoring_zeros),
    **dict.fromkeys(("prod", "all"), _ignoring_ones),
    **dict.fromkeys(("amax", "max", "argmax"), _selecting(smallest=False)),
    **dict.fromkeys(("amin", "min", "argmin"), _selecting(smallest=True)),
    "logsumexp": _logsumexp,
    "mean": _mean,
    "var": _var,
    "std": _std,
    "norm": _norm,
    "linalg_vector_norm": vector_norm,
}
