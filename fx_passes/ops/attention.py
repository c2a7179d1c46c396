"""torch_npu's fused attention, and wrappers for what a traced graph cannot tell that operator.

Before its third version it returns its seed as an int, which tracing fixes at 0. And its mode is a
constant, though whether a batch has padding is known only at run time.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

UNLIMITED = 2**31 - 1  # For `pre_tockens` and `next_tockens`, as torch_npu spells them.
COMPRESSED = 2048  # The side of the one mask that the causal and band modes take at any length.
CAUSAL, CAUSAL_FROM_END, BAND = 2, 3, 4  # Values of `sparse_mode`.
HIDDEN_ROWS = 2  # The `inner_precise` under which a row may see no key, and then gives zeros.

_ASCEND_950 = 260
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_HEADS, _WIDEST, _WIDEST_IF_COMPATIBLE = 2048, 512, 256

Settings = Mapping[str, object]  # torch_npu's arguments that are not tensors, by name.


def has_third_version() -> bool:
    """Whether eager calls `npu_fusion_attention_v3`, which raises on the 950."""
    if not hasattr(torch.ops.npu, "npu_fusion_attention_v3"):
        return False
    return bool(torch.get_device_module("npu").utils.get_soc_version() < _ASCEND_950)


def can_fuse(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """torch_npu's own rule, for (batch, head, length, width). No length is looked at."""
    if dtype not in _FLOATS or not query.dim() == key.dim() == value.dim() == 4:
        return False
    widths = [int(x.size(3)) for x in (query, key, value)]
    if dtype == torch.float32 and any(width % 4 for width in widths):
        return False
    if getattr(torch.get_device_module("npu"), "are_compatible_impl_enabled", bool)():
        switches = torch.backends.cuda  # They hold for every device.
        only_math = switches.math_sdp_enabled() and not switches.flash_sdp_enabled()
        if only_math or max(widths) > _WIDEST_IF_COMPATIBLE:
            return False
    heads, groups = int(query.size(1)), int(key.size(1))
    return 0 < groups <= heads <= _MOST_HEADS and heads % groups == 0 and widths[0] <= _WIDEST


def compressed_mask(like: Tensor) -> Tensor:
    """True means hidden, in all of torch_npu's masks."""
    return like.new_ones((COMPRESSED, COMPRESSED), dtype=torch.bool).triu(1)


def encoded(*ways: Settings, is_third: bool) -> str:
    """The wrappers' `ways`. Their `choice` picks one of these, and one of their `masks`."""
    return json.dumps([is_third, ways])


def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse: Tensor | None,
    masks: Sequence[Tensor],
    choice: Tensor | None,
    keep_prob: float,
    ways: Sequence[Settings],
) -> Tensor:
    """The operator that eager calls on this chip, wrapped only if it has to be."""
    is_third = has_third_version()
    results: Sequence[Tensor]
    if choice is None and (is_third or keep_prob == 1):
        given = {"pse": pse, "atten_mask": masks[0] if masks else None, "keep_prob": keep_prob}
        results = _operators(is_third)[0](query, key, value, **given, **ways[0])
    else:
        text = encoded(*ways, is_third=is_third)
        results = wrapper(keep_prob)(query, key, value, pse, None, masks, choice, keep_prob, text)
    return results[0]


def wrapper(keep_prob: float) -> Any:
    """Two operators, since only a tag can tell torch that one is random."""
    ops = torch.ops.ascend
    return ops.fusion_attention.default if keep_prob == 1 else ops.fusion_attention_dropout.default


def _operators(is_third: bool) -> tuple[Any, Any]:
    suffix = "_v3" if is_third else ""
    names = (f"npu_fusion_attention{suffix}", f"npu_fusion_attention_grad{suffix}")
    forward, gradient = (getattr(torch.ops.npu, name).default for name in names)
    return forward, gradient


_decoded = functools.lru_cache(256)(json.loads)


def _chosen(
    pse: Tensor | None,
    sink: Tensor | None,
    masks: Sequence[Tensor],
    choice: Tensor | None,
    ways: str,
) -> tuple[bool, dict[str, object]]:
    is_third, options = _decoded(ways)
    number = 0 if choice is None else int(choice)
    tensors = {"pse": pse, "sink": sink, "atten_mask": (*masks, None)[number]}
    return is_third, options[number] | {name: x for name, x in tensors.items() if x is not None}


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pse: Tensor | None,
    sink: Tensor | None,
    masks: Sequence[Tensor],
    choice: Tensor | None,
    keep_prob: float,
    ways: str,
) -> tuple[Tensor, ...]:
    is_third, given = _chosen(pse, sink, masks, choice, ways)
    results = _operators(is_third)[0](query, key, value, keep_prob=keep_prob, **given)
    if keep_prob == 1:
        return *results[:3], query.new_empty(0)
    drawn = results[4:]
    return *results[:3], torch.cat(drawn) if is_third else torch.tensor(drawn, device="cpu")


def _infer_forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    keep_prob, (is_third, options) = rest[-2], _decoded(rest[-1])
    heads, layout = options[0]["head_num"], options[0]["input_layout"].upper()
    width = value.size(-1)
    if layout in ("BSH", "SBH"):
        width = query.size(-1) * width // key.size(-1)
    sizes = {"N": heads} | dict(zip(layout, query.shape))
    rows = [sizes[axis] for axis in ("TN" if layout == "TND" else "BNS")]
    peak, total = (query.new_empty(*rows, 8, dtype=torch.float32) for _ in range(2))
    state = query.new_empty(0)
    if keep_prob != 1:
        state = query.new_empty(2 if is_third else 3, dtype=torch.int64, device="cpu")
    return query.new_empty(*query.shape[:-1], width), peak, total, state


def _gradient(
    upstream: Tensor,
    results: Sequence[Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
) -> list[Tensor]:
    pse, sink, masks, choice, keep_prob, ways = rest
    is_third, given = _chosen(pse, sink, masks, choice, ways)
    given["scale_value"] = given.pop("scale", 1.0)
    given |= zip(("attention_in", "softmax_max", "softmax_sum"), results)
    if keep_prob != 1:
        state = results[3]
        given |= zip(("seed", "offset", "numels"), state.split(1) if is_third else state.tolist())
    gradients = _operators(is_third)[1](query, key, value, upstream, keep_prob=keep_prob, **given)
    return [x for x, of in zip(gradients, (query, key, value, pse, sink)) if of is not None]


def _infer_gradient(upstream: Tensor, results: Sequence[Tensor], *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:5] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *operands, masks, choice, ctx.keep_prob, ctx.ways = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *operands, choice, *masks)


def _backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[object, ...]:
    saved = ctx.saved_tensors
    results, operands, (choice, *masks) = saved[:4], saved[4:9], saved[9:]
    gradient = torch.ops.ascend.fusion_attention_grad
    found = iter(gradient(upstream, results, *operands, masks, choice, ctx.keep_prob, ctx.ways))
    gradients = [None if x is None else next(found) for x in operands]
    return *gradients, [None] * len(masks), None, None, None


_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? pse, Tensor? sink, Tensor[] masks,"
    " Tensor? choice, float keep_prob, str ways"
)
_library = torch.library.Library("ascend", "FRAGMENT")
_library.define(f"fusion_attention_grad(Tensor upstream, Tensor[] results, {_INPUTS}) -> Tensor[]")
_library.impl("fusion_attention_grad", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake("ascend::fusion_attention_grad", _infer_gradient, lib=_library)
for _name, _tags in (
    ("fusion_attention", ()),
    ("fusion_attention_dropout", (torch.Tag.nondeterministic_seeded,)),
):
    _library.define(f"{_name}({_INPUTS}) -> (Tensor, Tensor, Tensor, Tensor)", tags=_tags)
    _library.impl(_name, _forward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ascend::{_name}", _infer_forward, lib=_library)
    torch.library.register_autograd(
        f"ascend::{_name}", _backward, setup_context=_save, lib=_library
    )
