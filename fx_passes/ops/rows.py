"""`ascend::gather_rows` and `ascend::spread_rows`: some rows of a tensor, and the way back.

No row is taken twice, so each is the other's gradient. `index_select`'s own gradient cannot know
that, and adds the rows up one by one.
"""

from typing import Any

import torch
from torch import Tensor

from . import define, library


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, index).contiguous()


def _spread(rows: Tensor, index: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, index, rows)


gather_rows = define(
    "gather_rows(Tensor x, Tensor index) -> Tensor",
    _gather,
    lambda x, index: x.new_empty(index.size(0), *x.shape[1:]),
)
# The other rows are zeros.
spread_rows = define(
    "spread_rows(Tensor rows, Tensor index, SymInt count) -> Tensor",
    _spread,
    lambda rows, index, count: rows.new_empty(count, *rows.shape[1:]),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[0].size(0)
    ctx.save_for_backward(inputs[1])


def _gradient_of_gather(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
    return spread_rows(upstream, *ctx.saved_tensors, ctx.count), None


def _gradient_of_spread(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
    return gather_rows(upstream, *ctx.saved_tensors), None, None


torch.library.register_autograd(gather_rows, _gradient_of_gather, setup_context=_save, lib=library)
torch.library.register_autograd(spread_rows, _gradient_of_spread, setup_context=_save, lib=library)
