"""A tensor with its extents, and the steps from which every operator's rule is built.

Dynamo traces this module and those that use it, so nothing in them reads an extent's value. Which
extents are None, and which are one object, depends on the program alone and never on a tail length.

Padding may hold anything, in a tensor and in its gradient. Masks make it harmless: one on each
computed result, and one wherever elements are about to be summed, forward or backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..fx_passes.ops.tile_algebra import Sizes
from ..fx_passes.ops.tile_markers import Extents, ops

Function = Callable[..., Any]  # One of torch's, or a rule, which is given that and its arguments.


class Padded:
    """What rules work on. An extent of None says that its dimension is valid throughout."""

    def __init__(self, data: Tensor, extents: Extents) -> None:
        self.data = data
        self.extents = list(extents)

    @property
    def shape(self) -> list[int]:
        return list(self.data.shape)

    @property
    def rank(self) -> int:
        return len(self.extents)


def lift(x: Padded | Tensor) -> Padded:
    """A plain tensor is a tile with no padding."""
    return x if isinstance(x, Padded) else Padded(x, [None] * x.dim())


def is_operand(x: object) -> bool:
    return isinstance(x, (Padded, Tensor))


def data_of(x: object) -> Any:
    """An argument, or a list of them, with the plain tensor in place of each `Padded`."""
    if isinstance(x, (list, tuple)):
        return [data_of(item) for item in x]
    return x.data if isinstance(x, Padded) else x


def is_full(extents: Extents) -> bool:
    return all(extent is None for extent in extents)


def infer(rule: str, extents: Extents, shape: Sizes, numbers: Sizes = (), count: int = 1) -> Any:
    """The `count` extents that a rule of `tile_algebra` gives."""
    return ops.tile_infer.default(rule, list(extents), list(shape), list(numbers), count)


def mask(data: Tensor, extents: Extents, fill: float = 0) -> Tensor:
    """`data` with `fill` in its padding, and with zeros in the padding of its gradient."""
    return data if is_full(extents) else ops.tile_mask.default(data, fill, list(extents))


def masked(data: Tensor, extents: Extents) -> Padded:
    """A rule's result, with zeros in its padding."""
    return Padded(mask(data, extents), extents)


def cast(x: Padded, dtype: torch.dtype) -> Padded:
    if x.data.dtype == dtype:
        return x
    return masked(x.data.to(dtype), x.extents)


def intersect(extents: Extents, size: int) -> Tensor | None:
    """The least of several extents of a dimension of that size."""
    distinct: list[Tensor] = []
    for extent in extents:
        if extent is not None and not any(extent is other for other in distinct):
            distinct.append(extent)
    if len(distinct) > 1:
        return infer("intersect", distinct, [size] * len(distinct))[0]
    return distinct[0] if distinct else None


def broadcast_extents(extents: Extents, old: Sizes, new: Sizes) -> list[Tensor | None]:
    """A tile's extents after an expand. A dimension of size 1 becomes all valid or all padding."""
    added = len(new) - len(old)
    result: list[Tensor | None] = [None] * added
    for extent, before, after in zip(extents, old, new[added:]):
        if extent is not None and before != after:
            extent = infer("product", [extent, None], [1, after])[0]
        result.append(extent)
    return result


def common_extents(operands: Sequence[Padded], shape: Sizes, kept: int = 0) -> Extents:
    """The intersection of the operands' boxes, each broadcast to `shape`.

    The last `kept` dimensions of each operand are left out, as a batched matmul's two are.
    """
    boxes = []
    for x in operands:
        end = x.rank - kept
        boxes.append(broadcast_extents(x.extents[:end], x.shape[:end], shape))
    return [intersect([box[dim] for box in boxes], size) for dim, size in enumerate(shape)]


def dim_of(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for a tile with {rank} dimensions")
    return dim % rank


def as_list(values: Sequence[Any]) -> list[Any]:
    """Sizes or dimensions, given one by one or as one sequence."""
    is_wrapped = len(values) == 1 and isinstance(values[0], (list, tuple, torch.Size))
    return list(values[0] if is_wrapped else values)
