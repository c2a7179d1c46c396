"""Dropout, whose mask on the NPU is one bit for each element."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ascend_backend.simulator.references.table import reference


def _bit_values() -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8)


def _pack(kept: Tensor, mask_bytes: int) -> Tensor:
    bits = torch.zeros(mask_bytes * 8, dtype=torch.uint8)
    bits[: kept.numel()] = kept.flatten()
    return (bits.view(-1, 8) * _bit_values()).sum(1, dtype=torch.uint8)


def _unpack(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype != torch.uint8 or mask.numel() * 8 < like.numel():
        raise RuntimeError("a dropout mask on the NPU is uint8, with one bit for each element")
    return (mask.reshape(-1, 1) & _bit_values()).bool().flatten()[: like.numel()].view(like.shape)


@reference("npu::_npu_dropout", is_random=True)
def npu_dropout(self: Tensor, p: float, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    mask = _pack(torch.rand(self.shape, dtype=torch.float32) >= p, outputs[1].numel())
    return npu_dropout_backward(self, mask, p), mask


@reference("aten::native_dropout", ignored="train", is_random=True)
def native_dropout(input: Tensor, p: float, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """torch_npu launches nothing itself unless it is training with 0 < p < 1."""
    return npu_dropout(input, p, outputs)


@reference("npu::npu_dropout_backward")
def npu_dropout_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    return native_dropout_backward(grad_output, mask, 1 / (1 - p) if p < 1 else 0.0)


@reference("aten::native_dropout_backward")
def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * _unpack(mask, grad_output) * scale
