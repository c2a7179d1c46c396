"""What generated functions call."""

from __future__ import annotations

import torch
from torch import Tensor

from ._torch_private import empty_on_cpu

__all__ = ["as_traced", "empty_on_cpu", "with_strides"]


def with_strides(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """`x`, laid out as tracing predicted. A copy only if some element would be elsewhere."""
    if x.shape != shape or x.layout != torch.strided:
        return x  # Not what was traced at all, like torch_npu's packed dropout mask.
    moves = any(size > 1 and a != b for size, a, b in zip(shape, x.stride(), strides))
    if not moves or not x.numel():
        return x.as_strided(shape, strides)
    result = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[distinct].copy_(x[distinct])
    return result


def as_traced(
    x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """An eager result whose type or shape is not the traced one, made safe for a kernel to read."""
    if x.numel() != torch.Size(shape).numel():
        raise RuntimeError(
            f"ascend backend: an operator gave shape {tuple(x.shape)} where its fake kernel "
            f"promised {shape}. Correct its `register_fake`, or compile with "
            "options={'disable': ['fuse']}."
        )
    return with_strides(x.reshape(shape).to(dtype), shape, strides)
