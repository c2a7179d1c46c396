"""Attention on the NPU as tracing sees it: any length, and a dropout seed that is not a constant.

torch_npu's `scaled_dot_product_attention` is C++ that reads concrete sizes, so each length would
get a graph of its own. The kernel here makes the same calls and compares no length.
"""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._torch_private.python_kernels import (
    OpOverload,
    by_name,
    device_kernel,
    leave_in_eager,
    while_tracing,
)
from ..fx_passes.ops import attention as ops

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def install() -> None:
    """Needs torch_npu to have been imported."""
    while_tracing(_SDPA, _scaled_dot_product)
    for name in ("npu_fusion_attention", "npu_fusion_attention_v2"):
        if op := getattr(getattr(torch.ops.npu, name, None), "default", None):
            while_tracing(op, functools.partial(_keeping_its_seed, op))
    # It warns that the seed is lost, which no longer happens.
    warnings.filterwarnings(
        "ignore", "CAUTION: On Ascend950, when npu_fusion_attention is compiled"
    )


def _scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> object:
    operands, options = (query, key, value), {"scale": scale, "enable_gqa": enable_gqa}
    if not _is_valid(operands, attn_mask, is_causal):  # The error is torch_npu's.
        return device_kernel(_SDPA, *operands, attn_mask, dropout_p, is_causal, **options)
    is_additive = attn_mask is not None and attn_mask.dtype != torch.bool
    if is_additive or not ops.can_fuse(*operands, query.dtype):
        if attn_mask is not None and not is_additive:
            zeros = torch.zeros_like(attn_mask, dtype=query.dtype)
            attn_mask = zeros.masked_fill(attn_mask.logical_not(), -torch.inf)
        unfused = torch.ops.aten._scaled_dot_product_attention_math
        return unfused(*operands, attn_mask, dropout_p, is_causal, **options)[0]

    settings: dict[str, object] = {
        "head_num": int(query.size(1)),
        "input_layout": "BNSD",
        "scale": int(query.size(3)) ** -0.5 if scale is None else scale,
    }
    mask = None
    if is_causal:
        mask = ops.compressed_mask(query)
        settings |= {"sparse_mode": ops.CAUSAL, "next_tockens": 0}
    elif attn_mask is not None:
        shape = ops.mask_shape([*query.shape[:3], key.size(2)], [attn_mask])
        mask = attn_mask.expand(shape).logical_not()
        if not statically_known_true(query.size(2) == 1):
            settings["inner_precise"] = ops.HIDDEN_ROWS
    return ops.fused(*operands, None, mask, 1 - dropout_p, settings)


def _is_valid(operands: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool) -> bool:
    query = operands[0]
    if mask is not None and (
        is_causal or mask.dtype not in (torch.bool, query.dtype) or mask.dim() > query.dim()
    ):
        return False
    return query.device.type == "npu" and all(
        (x.dtype, x.device) == (query.dtype, query.device) and x.dim() >= 2 and not x.is_nested
        for x in operands
    )


def _keeping_its_seed(op: OpOverload, *args: object, **kwargs: object) -> object:
    given = by_name(op, *args, **kwargs)
    keep_prob = given.pop("keep_prob", 1.0)
    if not isinstance(keep_prob, float) or keep_prob == 1:
        return device_kernel(op, *args, **kwargs)
    names = ("query", "key", "value", "pse", "sink", "atten_mask")
    tensors = [given.pop(name, None) for name in names]
    is_plain = not any(isinstance(x, Tensor) for x in given.values())
    # Without autograd, the caller may want the seed for a gradient of its own.
    if not (
        op is torch.ops.npu.npu_fusion_attention.default and is_plain and torch.is_grad_enabled()
    ):
        leave_in_eager(op)
    ways = ops.encoded(given, is_third=False)
    mixed, peak, total, _ = ops.wrapper(keep_prob)(*tensors, keep_prob, ways)
    return mixed, peak, total, mixed.new_empty(0), 0, 0, 0
