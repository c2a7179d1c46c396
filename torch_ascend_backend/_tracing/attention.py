"""Attention on the NPU as tracing sees it: any length, and a dropout seed that is not a constant.

torch_npu's `scaled_dot_product_attention` is C++ that reads concrete sizes, so each length would
get a graph of its own. The kernel here makes the same calls and compares no length.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._torch_private.python_kernels import by_name, device_kernel, while_tracing
from ..fx_passes.ops import attention as ops

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def install() -> None:
    """Needs torch_npu to have been imported."""
    while_tracing(_SDPA, _scaled_dot_product)
    while_tracing(torch.ops.npu.npu_fusion_attention.default, _keeping_its_seed)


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
    masks = []
    if is_causal:
        masks = [ops.compressed_mask(query)]
        settings |= {"sparse_mode": ops.CAUSAL, "next_tockens": 0}
    elif attn_mask is not None:
        masks = [_in_a_shape_for_cann(attn_mask, query, key).logical_not()]
        if not statically_known_true(query.size(2) == 1):
            settings["inner_precise"] = ops.HIDDEN_ROWS
    return ops.fused(*operands, None, masks, None, 1 - dropout_p, [settings])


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


def _in_a_shape_for_cann(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """CANN broadcasts a mask over heads, or over batch and heads, but never over a length."""
    sizes = [*query.shape[:3], key.size(2)]
    mask = mask[(None,) * (4 - mask.dim())]
    for axis in (1, 0):
        if not statically_known_true(mask.size(axis) == 1):
            break
        sizes[axis] = 1
    return mask.expand(sizes)


def _keeping_its_seed(*args: object, **kwargs: object) -> object:
    op = torch.ops.npu.npu_fusion_attention.default
    given = by_name(op, *args, **kwargs)
    keep_prob = given.pop("keep_prob", 1.0)
    names = ("query", "key", "value", "pse", "sink", "atten_mask")
    *operands, mask = (given.pop(name, None) for name in names)
    if keep_prob == 1 or any(isinstance(x, Tensor) for x in given.values()):
        return device_kernel(op, *args, **kwargs)
    assert isinstance(keep_prob, float)
    masks, ways = [] if mask is None else [mask], ops.encoded(given, is_third=False)
    mixed, peak, total, _ = ops.wrapper(keep_prob)(*operands, masks, None, keep_prob, ways)
    return mixed, peak, total, mixed.new_empty(0), 0, 0, 0
