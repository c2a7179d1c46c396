"""Rules for products. Both operands get zeros in their padding, which then adds nothing.

The `valid_shapes` pass finds those masks, and has the device multiply only what lies inside them.
"""

from typing import Any

import torch
from torch import Tensor

from ..fx_passes.ops.tile_algebra import Sizes
from ..fx_passes.ops.tile_markers import Extents
from .movement import transpose, unsqueeze
from .padded import Function, Padded, cast, common_extents, intersect, lift, mask, masked
from .pointwise import pointwise


def _matmul(func: object, input: Any, other: Any) -> Padded:
    a = lift(input)
    b = lift(other)
    if a.rank == 0 or b.rank == 0:
        raise ValueError("both operands of matmul need at least one dimension")
    if a.rank == 1:
        row = _matmul(None, unsqueeze(a, 0), b)
        dim = row.rank - min(b.rank, 2)
        return Padded(row.data.squeeze(dim), [*row.extents[:dim], *row.extents[dim + 1 :]])
    if b.rank == 1:
        column = _matmul(None, a, unsqueeze(b, 1))
        return Padded(column.data.squeeze(-1), column.extents[:-1])
    return _matrix_product(a, b)


def _matrix_product(a: Padded, b: Padded) -> Padded:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"tiles of shapes {a.shape} and {b.shape} cannot be multiplied")
    batch_shape = list(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    batch = common_extents([a, b], batch_shape, kept=2)
    rows = a.extents[-2]
    columns = b.extents[-1]
    inner = intersect([a.extents[-1], b.extents[-2]], a.shape[-1])
    left = _zero_padded(a, batch, batch_shape, [rows, inner])
    right = _zero_padded(b, batch, batch_shape, [inner, columns])

    # On an NPU `matmul` and its gradient stay whole, which would hide the rows from the pass.
    if not batch_shape:
        data = torch.mm(left, right)
    elif a.rank == 3 and b.rank == 3 and a.shape[0] == b.shape[0]:
        data = torch.bmm(left, right)
    else:
        data = torch.matmul(left, right)
    return masked(data, [*batch, rows, columns])


def _zero_padded(x: Padded, batch: Extents, batch_shape: Sizes, matrix: Extents) -> Tensor:
    """One operand, masked to the product's extents except where it is broadcast."""
    missing = len(batch_shape) + 2 - x.rank
    extents = []
    for extent, size, batch_size in zip(batch[missing:], x.shape, batch_shape[missing:]):
        extents.append(extent if size == batch_size else None)
    return mask(x.data, [*extents, *matrix])


def _reflected_matmul(func: object, right: Any, left: Any) -> Padded:
    return _matmul(None, left, right)


def _matmul_of_rank(rank: int) -> Function:
    def rule(func: Any, input: Any, mat2: Any) -> Padded:
        if lift(input).rank != rank or lift(mat2).rank != rank:
            raise ValueError(f"{func.__name__} takes operands with {rank} dimension(s)")
        return _matmul(None, input, mat2)

    return rule


def _linear(func: object, input: Any, weight: Any, bias: Any = None) -> Padded:
    product = _matmul(None, input, transpose(lift(weight), 0, -1))
    if bias is None:
        return product
    return pointwise(torch.add, product, cast(lift(bias), product.data.dtype))  # For autocast.


RULES: dict[str, Function] = {
    "matmul": _matmul,
    "__matmul__": _matmul,
    "__rmatmul__": _reflected_matmul,
    "dot": _matmul_of_rank(1),
    "mm": _matmul_of_rank(2),
    "bmm": _matmul_of_rank(3),
    "linear": _linear,
}
