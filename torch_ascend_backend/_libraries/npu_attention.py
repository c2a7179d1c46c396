"""torch_npu's attention as tracing sees it. Tested with its releases 2.7.1 to 2.13.

Its `scaled_dot_product_attention` is C++ that reads concrete sizes, so each length would get a
graph of its own. The kernel here makes the same calls and compares no length.

`npu_fusion_attention` returns its seed as an int and takes the ends of packed sequences as ints.
Tracing would fix both, so a user's own call becomes our operator, for which they are tensors.

All this can go when torch_npu takes symbolic sizes there, and has the third version on every chip.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._torch_private import OpOverload, features, substitutes
from .._torch_private.operators import by_name, device_kernel, end_graph_before, while_tracing
from ..fx_passes.ops import define, library
from ..fx_passes.ops.attention import dense, vendor
from ..fx_passes.ops.attention.facts import CAUSAL, UNLIMITED, Facts
from ..fx_passes.ops.attention.operators import Operands, Settings, attend

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_TENSORS = ("query", "key", "value", "pse", "sink", "atten_mask")
_PASSED_ON = ("gen_mask_parallel", "sync", "softmax_layout", "sink")

_as_written: Any = None  # torch_npu's own overload, which has no substitute.


def install() -> None:
    """Needs torch_npu to have been imported."""
    while_tracing(_SDPA, _scaled_dot_product)
    kernels = {
        "npu_fusion_attention": _older_version,
        "npu_fusion_attention_v2": _older_version,
        "npu_fusion_attention_grad": _older_gradient,
        "npu_fusion_attention_grad_v2": _older_gradient,
    }
    for name, kernel in kernels.items():
        if packet := getattr(torch.ops.npu, name, None):
            while_tracing(packet.default, functools.partial(kernel, packet.default))
    if features.ATTENTION_SUBSTITUTES.is_available:
        global _as_written
        _as_written = torch.ops.npu.npu_fusion_attention.default
        substitutes.trace_instead(torch.ops.npu.npu_fusion_attention, _users_call)
    # It warns that the seed is lost, which no longer happens.
    warnings.filterwarnings("ignore", "CAUTION: On Ascend950, when npu_fusion_attention is")


# scaled_dot_product_attention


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
    operands = query, key, value
    options = {"scale": scale, "enable_gqa": enable_gqa}
    if not _is_valid(operands, attn_mask, is_causal):  # The error is torch_npu's.
        return device_kernel(_SDPA, *operands, attn_mask, dropout_p, is_causal, **options)
    is_additive = attn_mask is not None and attn_mask.dtype != torch.bool
    if is_additive or not vendor.can_fuse(*operands, query.dtype):
        if attn_mask is not None and not is_additive:
            zeros = torch.zeros_like(attn_mask, dtype=query.dtype)
            attn_mask = zeros.masked_fill(attn_mask.logical_not(), -torch.inf)
        unfused = torch.ops.aten._scaled_dot_product_attention_math
        return unfused(*operands, attn_mask, dropout_p, is_causal, **options)[0]

    scale = int(query.size(3)) ** -0.5 if scale is None else scale
    arguments = {"head_num": int(query.size(1)), "input_layout": "BNSD", "scale": scale}
    mask = None
    if is_causal:
        mask = dense.compressed_mask(query.device)
        arguments |= CAUSAL.arguments
    elif attn_mask is not None:
        shape = dense.mask_shape([*query.shape[:3], key.size(2)], [attn_mask])
        mask = attn_mask.expand(shape).logical_not()
        if not statically_known_true(query.size(2) == 1):
            arguments["inner_precise"] = vendor.HIDDEN_ROWS
    keep_prob = 1 - dropout_p
    if vendor.has_third_version():
        fused = torch.ops.npu.npu_fusion_attention_v3.default
        return fused(*operands, atten_mask=mask, keep_prob=keep_prob, **arguments)[0]
    # The older one is tagged as random even with no dropout, so a checkpoint would save its state.
    return attend(Operands(*operands, mask=mask), keep_prob, Settings(arguments, False))[0]


def _is_valid(operands: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool) -> bool:
    query = operands[0]
    is_alike = all((x.dtype, x.device) == (query.dtype, query.device) for x in operands)
    is_plain = all(x.dim() > 1 and not x.is_nested for x in operands)
    if not (query.device.type == "npu" and is_alike and is_plain):
        return False
    if mask is None:
        return True
    fits = mask.dtype in (torch.bool, query.dtype) and mask.dim() <= query.dim()
    return fits and not is_causal


# A user's own call of a version before the third


def _older_version(op: OpOverload, *args: object, **kwargs: object) -> object:
    """It keeps its seed, and can be captured."""
    given = by_name(op, *args, **kwargs)
    keep_prob = given.get("keep_prob", 1.0)
    if not isinstance(keep_prob, float) or keep_prob == 1:
        return device_kernel(op, **vendor.on_one_stream(given))
    has_other_tensors = any(isinstance(given[name], Tensor) for name in given.keys() - _TENSORS)
    is_first_version = op is torch.ops.npu.npu_fusion_attention.default
    # Without autograd, the caller may want the seed for a gradient of its own.
    if has_other_tensors or not is_first_version or not is_grad_enabled():
        end_graph_before(op)
    return _with_our_operator(given, None)


def _older_gradient(op: OpOverload, *args: object, **kwargs: object) -> object:
    return device_kernel(op, **vendor.on_one_stream(by_name(op, *args, **kwargs)))


def _with_our_operator(given: dict[str, Any], facts: Tensor | None) -> tuple[Any, ...]:
    """The results of `npu_fusion_attention`. Its seed, offset and count are given as 0."""
    query, key, value, pse, sink, mask = (given.pop(name, None) for name in _TENSORS)
    keep_prob = given.pop("keep_prob", 1.0)
    operands = Operands(query, key, value, pse, sink, facts, mask)
    result, maxima, sums, _ = attend(operands, keep_prob, Settings(given, is_v3=False))
    return result, maxima, sums, result.new_empty(0), 0, 0, 0


def _users_call(*args: Any, **kwargs: Any) -> Any:
    """What Dynamo traces for `npu_fusion_attention`, before the ends are made constants."""
    results = _packed_call(*args, **kwargs) if substitutes.is_for_us() else None
    if results is None:
        return _as_written(*args, **kwargs)
    return *results, 0, 0, 0


def _packed_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: object = None,
    actual_seq_qlen: object = None,
    actual_seq_kvlen: object = None,
    sparse_mode: int = 0,
    *rest: object,
    **others: object,
) -> Any:
    """With torch_npu's parameters. None for a call that is to be traced as it is written."""
    is_rare = padding_mask is not None or prefix is not None or rest
    if input_layout != "TND" or is_rare or any(name not in _PASSED_ON for name in others):
        return None
    if keep_prob != 1 and not is_grad_enabled():
        return None
    return _packed_attention(
        _on_host(actual_seq_qlen),
        _on_host(actual_seq_kvlen),
        query=query,
        key=key,
        value=value,
        head_num=head_num,
        input_layout=input_layout,
        pse=pse,
        atten_mask=atten_mask,
        scale=scale,
        keep_prob=keep_prob,
        pre_tockens=pre_tockens,
        next_tockens=next_tockens,
        inner_precise=inner_precise,
        sparse_mode=sparse_mode,
        **others,
    )


def _on_host(ends: Any) -> Tensor:
    ends = substitutes.as_tensor_if_unused(ends)
    return ends if isinstance(ends, Tensor) else _ends_on_host(list(ends or ()))


def _facts_of(query_ends: Tensor, key_ends: Tensor) -> Tensor:
    if not 0 < len(query_ends) == len(key_ends):
        raise RuntimeError("actual_seq_qlen and actual_seq_kvlen must have the same size, above 0")
    facts = Facts(query_ends=tuple(query_ends.tolist()), key_ends=tuple(key_ends.tolist()))
    return torch.tensor(facts.encoded(), device="cpu")


def _packed(query_ends: Tensor, key_ends: Tensor, **given: Any) -> tuple[Tensor, ...]:
    return _with_our_operator(given, _packed_attention_facts(query_ends, key_ends))[:4]


def _traced_on_host(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device="cpu")


_ends_on_host = define(
    "attention_ends(SymInt[] ends) -> Tensor",
    lambda ends: torch.tensor(ends, dtype=torch.int64, device="cpu"),
    lambda ends: _traced_on_host(len(ends)),
)
_packed_attention_facts = define(
    "packed_attention_facts(Tensor query_ends, Tensor key_ends) -> Tensor",
    _facts_of,
    lambda *_: _traced_on_host(1),
)
library.define(
    "packed_attention(Tensor query_ends, Tensor key_ends, *, Tensor query, Tensor key,"
    " Tensor value, int head_num, str input_layout, Tensor? pse, Tensor? atten_mask, float scale,"
    " float keep_prob, int pre_tockens, int next_tockens, int inner_precise, int sparse_mode,"
    ' bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None)'
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
library.impl("packed_attention", _packed, "CompositeImplicitAutograd")
_packed_attention = torch.ops.ascend.packed_attention.default
