"""Mends those of torch_npu's fake kernels with which nothing can be traced."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch_private import operators


def install() -> None:
    # torch_npu's wants arguments that the dispatcher leaves out, and returns two results for one.
    if hasattr(torch.ops.npu, "npu_geglu_grad"):
        operators.replace_fake_kernel(torch.ops.npu.npu_geglu_grad.default, _geglu_grad)


def _geglu_grad(grad: Tensor, packed: Tensor, *rest: object, **options: object) -> Tensor:
    return packed.new_empty(packed.shape)
