"""Operands and masks for the attention tests, and a record of the fused operator's calls."""

import torch
from support import observe
from torch.utils._pytree import tree_map_only


def heads(batch, count, length, width=16, dtype=torch.float32):
    return torch.randn(batch, count, length, width).to("npu", dtype).requires_grad_()


def padding(batch, length, side):
    """True for real tokens, as (batch, 1, 1, length). The first sequence is whole."""
    real = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    real = {"right": real, "left": real.flip(1), "none": torch.ones_like(real)}[side]
    return real[:, None, None].npu()


def seen(fn, *args, seed=1):
    torch.manual_seed(seed)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, observe(fn, args))
