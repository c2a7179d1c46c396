"""`ascend::gather_rows` and `ascend::spread_rows`: some rows of a tensor, and the way back.

The index is on the host, and in increasing order. No row is taken twice, so each operator is the
other's gradient. `index_select`'s own cannot know that, and adds the rows up one by one.
"""

from typing import Any

import torch
from torch import Tensor

from . import define, library
from .attention.memo import Memo

_MOST_RUNS = 64  # Of neighbouring rows, for which copies are quicker than a scatter.
_on_device = Memo[Tensor](16)


def _moved(index: Tensor, device: torch.device) -> Tensor:
    """The index on `device`. It is sent once a step, however many layers use it."""
    if index.device == device:
        return index
    return _on_device.get(device, [index], lambda: index.to(device))


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x.index_select(0, _moved(index, x.device)).contiguous()


def _spread(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """Each sequence is a run of rows, so the result is mostly a few runs with zeros between."""
    steps = index.diff(prepend=index.new_full([1], -1), append=index.new_full([1], count))
    gaps = steps - 1  # The rows of zeros before each row, and after the last.
    cuts = gaps.nonzero().squeeze(1).tolist()  # The rows that have zeros before them.
    if len(cuts) > _MOST_RUNS:
        whole = rows.new_zeros(count, *rows.shape[1:])
        return whole.index_copy_(0, _moved(index, rows.device), rows)
    if not cuts:
        return rows.clone(memory_format=torch.contiguous_format)

    zeros = rows.new_zeros(int(gaps.max()), *rows.shape[1:])
    first, *later = rows.tensor_split(cuts)
    parts = [first]
    for gap, run in zip(gaps[cuts].tolist(), later):
        parts += [zeros[:gap], run]
    return torch.cat([part for part in parts if len(part)]).contiguous()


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
