"""What generated functions call."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch_private import empty_on_cpu
from .npu_device import has_private_format

__all__ = ["as_traced", "empty_on_cpu", "has_private_format", "with_strides"]


def with_strides(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """`x`, laid out as tracing predicted. A copy only if some element would be elsewhere."""
    if x.shape != shape or x.layout != torch.strided:
        return x  # Not what was traced at all, like torch_npu's packed dropout mask.
    moves = any(size > 1 and a != b for size, a, b in zip(shape, x.stride(), strides))
    if (moves and x.numel()) or (x.device.type == "npu" and has_private_format(x)):
        return copied(x, strides, x.device)
    return x.as_strided(shape, strides)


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


def copied(
    x: Tensor, strides: tuple[int, ...], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """A copy with exactly these strides, which `clone` and `to` do not promise."""
    result = torch.empty_strided(x.shape, strides, dtype=dtype or x.dtype, device=device)
    distinct_cells(result, strides).copy_(distinct_cells(x, strides))
    return result


def distinct_cells(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x` without the repeats that a stride of 0 makes, since those cannot be written to."""
    return x if all(strides) else x[tuple(slice(None) if step else slice(1) for step in strides)]
