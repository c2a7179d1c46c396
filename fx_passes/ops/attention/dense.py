"""Masks and biases in the forms that CANN takes. In all of its masks, true means hidden.

These are plain tensor code, which is either traced into a graph or run when a mask is read.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

# A score this far below the others gets a weight of exactly 0. It is -10,000 in bfloat16.
HIDING = -9984.0
_COMPRESSED = 2048  # The side of the one mask that the causal and band modes take at any length.

Size = int | torch.SymInt


def compressed_mask(device: torch.device) -> Tensor:
    return torch.ones(_COMPRESSED, _COMPRESSED, dtype=torch.bool, device=device).triu(1)


def is_broadcast(masks: Sequence[Tensor], axis: int) -> bool:
    """Whether all are the same along that axis of the (batch, heads, queries, keys) scores."""
    return all(x.dim() < 4 - axis or statically_known_true(x.size(axis - 4) == 1) for x in masks)


def mask_shape(scores: Sequence[Size], masks: Sequence[Tensor]) -> list[Size]:
    """CANN broadcasts a mask over heads, or over batch and heads, but never over a length."""
    batch, heads, queries, keys = scores
    if is_broadcast(masks, 1):
        return [1 if is_broadcast(masks, 0) else batch, 1, queries, keys]
    return [batch, heads, queries, keys]


def bias_shape(scores: Sequence[Size], biases: Sequence[Tensor]) -> list[Size]:
    """CANN broadcasts a bias over the queries or over the batch, but never over heads."""
    batch, heads, queries, keys = scores
    if is_broadcast(biases, 2):
        return [batch, heads, 1, keys]
    return [1 if is_broadcast(biases, 0) else batch, heads, queries, keys]


def hidden_keys(visible: Tensor, shape: Sequence[Size]) -> Tensor:
    return visible.expand(shape).logical_not().contiguous()


def with_empty_rows_open(visible: Tensor, shape: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """The hidden keys, once each query that sees none sees all; and which queries those were."""
    hidden = hidden_keys(visible, shape)
    empty_rows = hidden.all(-1, keepdim=True)
    return hidden & ~empty_rows, empty_rows


def bias_of(
    added: Tensor, shape: Sequence[Size], dtype: torch.dtype, summed_in: torch.dtype
) -> Tensor:
    """A bias that weighs keys as `added` does in eager, whose sum has the type `summed_in`.

    It matters for a row that is all low. The operator sums in float32 and must meet no infinity.
    """
    bias = added.float()
    is_infinite = bias == -math.inf
    if summed_in != torch.float32:
        # Beside such a number eager's sum loses the scores, so the operator's must lose them too.
        precision = torch.finfo(summed_in).eps / torch.finfo(torch.float32).eps
        bias = torch.where(bias <= HIDING, bias * precision, bias)
    bias = bias.clamp(min=-1e30).masked_fill(is_infinite, -1e32)
    bias = bias.masked_fill(is_infinite.all(-1, keepdim=True), math.nan)
    return bias.to(dtype).expand(shape).contiguous()
