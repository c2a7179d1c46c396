"""Compiles transformers' `flash_attention_2` on the NPU. Tested with 5.6, 5.19 and 5.27.

`_flash_attention_forward` branches on the batch's values and reads the lengths back in every layer,
so it cuts the graph many times. For this backend Dynamo traces one operator in its place, which
decides the same things at run time, once a step, with transformers' own helpers:

    a mask with padding   ->  its real tokens, as sequences
    else cu_seq_lens_*    ->  those ends
    else position_ids     ->  a sequence wherever they start again, in a batch of one row
    else                  ->  each row is one sequence

On the NPU transformers passes on neither a sliding window nor a sink, and so neither do we.
This can go when transformers finds the lengths outside its layers, and keeps them on the host.
"""

import functools
import importlib.util
import inspect
import json
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from .._common.notices import warn_once
from .._torch_private import features, substitutes
from ..fx_passes.graph import modules
from ..fx_passes.graph.scopes import Scopes, reads_values
from ..fx_passes.ops import define, library
from ..fx_passes.ops.attention import vendor
from ..fx_passes.ops.attention.facts import Band, Facts, Form, Plan, plan_of, traced_plan
from ..fx_passes.ops.attention.memo import Memo
from ..fx_passes.ops.attention.operators import Operands, Settings, attend
from ..fx_passes.ops.attention.sequences import plan_for_padding
from ..fx_passes.ops.attention.verification import Checks

_UTILITIES = "transformers.modeling_flash_attention_utils"
_ON_NPU = "transformers.integrations.npu_flash_attention"
_MASKING = "transformers.masking_utils"
_HELPERS = (
    "_get_unpad_data",
    "_is_packed_sequence",
    "prepare_fa_kwargs_from_position_ids",
    "fa_peft_integration_check",
)
_PAGED = ("block_table", "k_cache", "v_cache")
_NPU_PARAMETERS = {
    *("q", "k", "v", "dropout_p", "softmax_scale", "causal", "kwargs"),
    *("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
}
_MASK_IS_NEEDED = "flash attention's mask is read by something else"

_substituted: set[object] = set()
_plans = Memo[Plan](8)


def install() -> None:
    """For whichever of transformers' modules have been imported."""
    if not features.ATTENTION_SUBSTITUTES.is_available:
        return
    _substitute(_UTILITIES, "_flash_attention_forward", _attention_in_place_of)
    _substitute(_MASKING, "flash_attention_mask", _mask_in_place_of)


def _substitute(module_name: str, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    scope = vars(sys.modules[module_name]) if module_name in sys.modules else {}
    original = scope.get(name)
    # A framework may have put a wrapper of its own there.
    is_theirs = isinstance(original, types.FunctionType) and original.__globals__ is scope
    if is_theirs and original not in _substituted:
        _substituted.add(original)
        traced = make(substitutes.unsubstituted(original))
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(traced)  # type: ignore[arg-type]


# What Dynamo traces


def _attention_in_place_of(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def traced(*args: Any, **kwargs: Any) -> Tensor:
        result = _attention(*args, **kwargs) if _checks_if_ours() else None
        return original(*args, **kwargs) if result is None else result

    return traced


def _attention(
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    attention_mask: Tensor | None,
    query_length: int,
    is_causal: bool,
    dropout: float = 0.0,
    position_ids: Tensor | None = None,
    softmax_scale: float | None = None,
    sliding_window: object = None,
    use_top_left_mask: bool = False,
    softcap: float | None = None,
    deterministic: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: object = None,
    max_length_k: object = None,
    target_dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    **kwargs: object,
) -> Tensor | None:
    """With transformers' parameters. None for a call that is left to it."""
    if query_states.device.type != "npu" or attn_implementation not in (None, "flash_attention_2"):
        return None
    if softcap is not None or any(kwargs.get(name) is not None for name in _PAGED):
        return None
    if not _is_as_tested():
        return None
    batch, length = query_states.shape[:2]
    if attention_mask is not None:
        # With a cache, the queries and the keys are unpadded differently.
        is_whole = attention_mask.dim() == 2 and attention_mask.size(1) == length
        if not (is_whole and key_states.size(1) == length):
            return None
    packing = cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k
    substitutes.keep_symbolic(packing)
    if len({x is None for x in packing}) > 1:
        return None
    if batch != 1 or length == 1 or cu_seq_lens_q is not None:
        position_ids = None

    cast = sys.modules[_UTILITIES].fa_peft_integration_check
    operands = cast(query_states, key_states, value_states, target_dtype)
    is_causal = is_causal and not (use_top_left_mask and length == 1)
    return _flash_attention(
        *operands,
        attention_mask,
        position_ids,
        cu_seq_lens_q,
        cu_seq_lens_k,
        dropout,
        softmax_scale,
        bool(is_causal),
        _is_bottom_right_aligned(),
        _checks_if_ours(),
    )


def _mask_in_place_of(original: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """transformers gives None for a mask with no padding, which takes a look at its values."""

    def traced(*args: Any, **kwargs: Any) -> Tensor | None:
        mask = kwargs.get("attention_mask")
        if mask is None or mask.device.type != "npu" or mask.dim() != 2:
            return original(*args, **kwargs)
        is_whole = mask.size(1) == kwargs.get("q_length") == kwargs.get("kv_length")
        if is_whole and _may_put_off_looking():
            return _unless_full(mask)  # type: ignore[no-any-return]
        return original(*args, **kwargs)

    return traced


@torch.compiler.assume_constant_result
def _checks_if_ours() -> str:
    """Empty for another backend, and if the user has disabled the attention pass."""
    options = substitutes.options_being_compiled()
    if options is None:
        return ""
    disabled = options.get("disable") or ()
    if "attention" in ([disabled] if isinstance(disabled, str) else disabled):
        return ""
    return json.dumps(Checks(options.get("verify") or "first", bool(options.get("strict"))))


@torch.compiler.assume_constant_result
def _may_put_off_looking() -> bool:
    if not _checks_if_ours() or substitutes.was_traced_again(_MASK_IS_NEEDED):
        return False
    substitutes.once_traced(_settle_masks)
    return True


@torch.compiler.assume_constant_result
def _is_bottom_right_aligned() -> bool:
    """Whether a causal mask's diagonal ends at the last key. A variable can make it top left."""
    return not sys.modules[_ON_NPU].is_npu_fa2_top_left_aligned_causal_mask()


@torch.compiler.assume_constant_result
def _is_as_tested() -> bool:
    if change := _what_has_changed():
        version = sys.modules["transformers"].__version__
        warn_once(
            f"flash attention is not compiled, since in transformers {version} {change}. "
            'Upgrade torch-ascend-backend, or use attn_implementation="sdpa".'
        )
    return not change


def _what_has_changed() -> str | None:
    utilities = vars(sys.modules[_UTILITIES])
    # transformers imports this one only when it first needs it.
    on_npu = vars(importlib.import_module(_ON_NPU)) if importlib.util.find_spec(_ON_NPU) else {}
    npu_functions = ("npu_flash_attn_func", "npu_flash_attn_varlen_func")
    missing = [name for name in _HELPERS if name not in utilities]
    missing += [name for name in (*npu_functions, "SPARSE_MODE") if name not in on_npu]
    if missing:
        return f"{missing[0]} has moved"

    def parameters(function: Any) -> set[str]:
        return set(inspect.signature(function).parameters)

    (forward,) = (x for x in _substituted if x.__name__ == "_flash_attention_forward")  # type: ignore[attr-defined]
    new = parameters(forward) - parameters(_attention) - set(_PAGED)
    for name in npu_functions:
        new |= parameters(on_npu[name]) - _NPU_PARAMETERS
    return f"it has the new parameter {min(new)}" if new else None


def _settle_masks(captured: GraphModule) -> None:
    """Tells each attention which of its masks stand for None if they have no padding.

    Any other reader needs transformers' own answer, so the frame is then traced again as written.
    """
    graphs = [x for x in captured.modules() if isinstance(x, GraphModule)]
    markers = [node for x in graphs for node in x.graph.nodes if node.target is _unless_full]
    if not markers:
        return
    scopes = Scopes(captured.graph, modules.attributes_of(captured))
    if not set(markers) <= set(scopes.nodes):
        substitutes.trace_again(_MASK_IS_NEEDED)
    for node in scopes.nodes:
        if not any(scopes.outer(x) in markers for x in node.all_input_nodes):
            continue
        if node.target is _flash_attention:
            node.update_kwarg("full_is_none", True)
        elif reads_values(node) and not scopes.is_checkpoint(node):
            substitutes.trace_again(_MASK_IS_NEEDED)
    for marker in markers:
        marker.replace_all_uses_with(marker.all_input_nodes[0])
        marker.graph.erase_node(marker)
    for module in graphs:
        module.recompile()


# The operators


def _read_batch(
    mask: Tensor | None,
    position_ids: Tensor | None,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    band: Band,
    drops: bool,
    full_is_none: bool,
    device: torch.device,
) -> Plan:
    """This is the wait for the device."""
    helpers = sys.modules[_UTILITIES]
    if mask is not None:
        mask = mask.cpu()
        if not (full_is_none and mask.all()):
            real, ends, _ = helpers._get_unpad_data(mask)
            return plan_for_padding(real, ends[1:].tolist(), mask.shape, band, drops, device)
    if query_ends is None and position_ids is not None:
        position_ids = position_ids.cpu()
        if helpers._is_packed_sequence(position_ids, 1):
            (query_ends, key_ends), _ = helpers.prepare_fa_kwargs_from_position_ids(position_ids)
    if query_ends is None or key_ends is None:
        return plan_of(Facts(band=band), device)
    query_ends, key_ends = (tuple(x.tolist()[1:]) for x in (query_ends, key_ends))  # type: ignore[assignment]
    if not query_ends or len(query_ends) != len(key_ends):
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must give the same sequences, at least one"
        )
    return plan_of(Facts(Form.BAND, band, query_ends, key_ends), device)  # type: ignore[arg-type]


def _plan(
    mask: Tensor | None,
    position_ids: Tensor | None,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    band: list[Any],
    drops: bool,
    full_is_none: bool,
) -> tuple[Tensor, ...]:
    """Every layer asks, and only the first reads the batch."""
    tensors = mask, position_ids, query_ends, key_ends
    given = [x for x in tensors if x is not None]
    settings = Band(*band), drops, full_is_none, given[0].device
    question = *(x is None for x in tensors), *settings
    read = functools.partial(_read_batch, *tensors, *settings)
    # A user's capture would fix this batch's plan for good. Its read is refused, as eager's is.
    plan = read() if vendor.is_capturing() else _plans.get(question, given, read)
    return tuple(x.detach() for x in plan)


_BATCH = "Tensor? mask, Tensor? position_ids, Tensor? cu_seq_lens_q, Tensor? cu_seq_lens_k"
_flash_attention_plan = define(
    f"flash_attention_plan({_BATCH}, int[] band, bool drops, bool full_is_none)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _plan,
    lambda *arguments: tuple(traced_plan(next(x for x in arguments if x is not None))),
    torch.Tag.data_dependent_output,  # So that no capture is begun.
)


def _planned_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    position_ids: Tensor | None,
    query_ends: Tensor | None,
    key_ends: Tensor | None,
    dropout: float,
    scale: float | None,
    is_causal: bool,
    is_from_end: bool,
    checks: str,
    full_is_none: bool = False,
) -> Tensor:
    band = Band(after=0, is_from_end=is_from_end) if is_causal else Band()
    batch = mask, position_ids, query_ends, key_ends
    plan = ()
    if any(x is not None for x in batch):
        plan = _flash_attention_plan(*batch, list(map(int, band)), dropout != 0, full_is_none)
    arguments = {
        "head_num": int(query.size(2)),
        "input_layout": "BSND",
        "scale": int(query.size(3)) ** -0.5 if scale is None else scale,
    }
    known = Facts(band=band)
    settings = Settings(arguments, False, known, checks=Checks(*json.loads(checks)))
    # Then the kernels that compute them write them in the order in which tokens are packed.
    operands = Operands(query.contiguous(), key.contiguous(), value.contiguous(), None, None, *plan)
    return attend(operands, 1 - dropout, settings)[0]  # type: ignore[no-any-return]


library.define(
    f"flash_attention(Tensor query, Tensor key, Tensor value, {_BATCH}, float dropout,"
    " float? scale, bool is_causal, bool is_from_end, str checks, bool full_is_none=False)"
    " -> Tensor"
)
library.impl("flash_attention", _planned_attention, "CompositeImplicitAutograd")
_flash_attention = torch.ops.ascend.flash_attention.default
# A mask that transformers would have replaced by None if it has no padding. It never runs.
_unless_full = define("mask_unless_full(Tensor mask) -> Tensor", torch.clone, torch.empty_like)
