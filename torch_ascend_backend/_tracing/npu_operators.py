"""torch_npu's operators as tracing sees them, and mends for what some releases trace wrongly.

Its `scaled_dot_product_attention` is C++ that reads concrete sizes, so each length would get a
graph of its own. The kernel here makes the same calls and compares no length.
"""

import functools
import sys
import warnings

import torch
from torch import Tensor, is_grad_enabled
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._torch_private import OpOverload, operators
from .._torch_private.operators import by_name, device_kernel, end_graph_before, while_tracing
from ..fx_passes.ops import attention as ops

aten = torch.ops.aten
_SDPA = aten.scaled_dot_product_attention.default


def install_attention() -> None:
    """Needs torch_npu to have been imported."""
    while_tracing(_SDPA, _scaled_dot_product)
    for name in ("npu_fusion_attention", "npu_fusion_attention_v2"):
        if op := getattr(getattr(torch.ops.npu, name, None), "default", None):
            while_tracing(op, functools.partial(_keeping_its_seed, op))
    # It warns that the seed is lost, which no longer happens.
    warnings.filterwarnings("ignore", "CAUTION: On Ascend950, when npu_fusion_attention is")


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

    scale, mask = int(query.size(3)) ** -0.5 if scale is None else scale, None
    settings = {"head_num": int(query.size(1)), "input_layout": "BNSD", "scale": scale}
    if is_causal:
        mask = ops.compressed_mask(query)
        settings |= ops.Band(after=0).settings
    elif attn_mask is not None:
        shape = ops.mask_shape([*query.shape[:3], key.size(2)], [attn_mask])
        mask = attn_mask.expand(shape).logical_not()
        if not statically_known_true(query.size(2) == 1):
            settings["inner_precise"] = ops.HIDDEN_ROWS
    return ops.fused(operands, None, mask, 1 - dropout_p, settings)


def _is_valid(operands: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool) -> bool:
    query = operands[0]
    is_alike = all((x.dtype, x.device) == (query.dtype, query.device) for x in operands)
    is_plain = query.device.type == "npu" and all(x.dim() > 1 and not x.is_nested for x in operands)
    fits = mask is None or (mask.dtype in (torch.bool, query.dtype) and mask.dim() <= query.dim())
    return is_alike and is_plain and fits and (mask is None or not is_causal)


def _keeping_its_seed(op: OpOverload, *args: object, **kwargs: object) -> object:
    given = by_name(op, *args, **kwargs)
    keep_prob = given.pop("keep_prob", 1.0)
    if not isinstance(keep_prob, float) or keep_prob == 1:
        return device_kernel(op, *args, **kwargs)
    names = ("query", "key", "value", "pse", "sink", "atten_mask")
    tensors = [given.pop(name, None) for name in names]
    is_plain = not any(isinstance(x, Tensor) for x in given.values())
    # Without autograd, the caller may want the seed for a gradient of its own.
    if not (op is torch.ops.npu.npu_fusion_attention.default and is_plain and is_grad_enabled()):
        end_graph_before(op)
    mixed, peak, total, _ = ops.wrapped(tensors, keep_prob, False, given)
    return mixed, peak, total, mixed.new_empty(0), 0, 0, 0


def mend() -> None:
    # torch_npu's wants arguments that the dispatcher leaves out, and returns two results for one.
    if hasattr(torch.ops.npu, "npu_geglu_grad"):
        gradient = torch.ops.npu.npu_geglu_grad.default
        operators.replace_fake_kernel(gradient, lambda grad, x, *_, **__: x.new_empty(x.shape))
    # The rest is for older releases, such as 2.7.1 and 2.9.0.
    theirs = sys.modules.get("torch_npu.op_plugin.meta._meta_registrations")
    if not hasattr(theirs, "_matmul_get_output_size"):
        operators.replace_fake_kernel(aten.matmul_backward.default, _matmul_backward)
        for op in (aten.to.device, aten.to.dtype_layout, aten.to.other):
            while_tracing(op, functools.partial(_to, op))
    operators.replace_fake_kernel(torch.ops.npu.npu_geglu.default, _geglu)
    while_tracing(aten.dropout.default, _dropout)


def _to(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Theirs fixes every size. It is kept for float64, of which it makes float32."""
    if any(getattr(x, "dtype", x) is torch.float64 for x in (*args, *kwargs.values())):
        return device_kernel(op, *args, **kwargs)
    return op.decompose(*args, **kwargs)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Theirs reads a concrete size, and so fails at a second length. This draws the same mask."""
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not train:
        return x
    return x * 0 if p == 1 else torch.native_dropout(x, p, train)[0]


def _matmul_backward(grad: Tensor, a: Tensor, b: Tensor, _: object) -> tuple[Tensor, Tensor]:
    """A gradient is not summed over a batch that was broadcast, unless it is of a single matrix."""

    def gradient(own: Tensor, other: Tensor) -> Tensor:
        is_summed = other.dim() <= 2 or all(size == 1 for size in own.shape[:-2])
        return own.new_empty(own.shape if is_summed else (*grad.shape[:-2], *own.shape[-2:]))

    return gradient(a[None] if a.dim() == 1 and b.dim() <= 2 else a, b), gradient(b, a)


def _geglu(packed: Tensor, dim: int = -1, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    shape = list(packed.shape)
    shape[dim] //= 2
    return packed.new_empty(shape), packed.new_empty(shape)
