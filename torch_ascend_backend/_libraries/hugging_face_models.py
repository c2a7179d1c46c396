"""Spellings that Dynamo can trace, for functions of single models and adapters that it cannot.

Each can go when its library's own spelling traces in one graph for every length. Tested with
transformers 5.27 and PEFT 0.22.
"""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import substitutes
from ..fx_passes.ops.delta_rule import gated_delta_rule

Function = Callable[..., Any]


def spelling_for(
    function: types.FunctionType, as_written: Callable[..., Function]
) -> Function | None:
    """Ours, if there is one. `as_written` gives the same code again, with no substitute."""
    name = function.__code__.co_name  # A wrapper takes the name of its function, but its code not.
    if name == "torch_chunk_gated_delta_rule" and _same_parameters(function, _chunked_delta_rule):
        return _chunked_delta_rule
    if name == "dequantize_module_weight":
        theirs = as_written(function)
        return lambda module: module.weight if _has_plain_weight(module) else theirs(module)
    return None


def _same_parameters(theirs: Function, ours: Function) -> bool:
    def named(function: Function) -> list[tuple[str, object]]:
        parameters = inspect.signature(function).parameters.values()
        return [(x.name, x.default) for x in parameters if x.kind is not x.VAR_KEYWORD]

    return named(theirs) == named(ours)


def _chunked_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    """Theirs is a Python loop over chunks, which Qwen3.5, Qwen3-Next and their relatives share.

    It is called only if the user has installed no kernel for the rule.
    """
    dtype = query.dtype
    batch, _length, heads, value_width = value.shape
    key_width = key.size(-1)
    query = query.float()
    key = key.float()
    if use_qk_l2norm_in_kernel:
        query = _unit_length(query)
        key = _unit_length(key)
    if key.size(2) != heads:
        query = query.repeat_interleave(heads // query.size(2), dim=2)
        key = key.repeat_interleave(heads // key.size(2), dim=2)
    if initial_state is None:
        initial_state = key.new_zeros(batch, heads, key_width, value_width)
    query = query * key_width**-0.5
    result, state = gated_delta_rule(
        query, key, value.float(), g.float(), beta.float(), initial_state.float(), chunk_size
    )
    return result.to(dtype).contiguous(), state.clone() if output_final_state else None


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def skip_clearing_doras_empty_cache() -> None:
    """DoRA clears a cache at each call, and Dynamo refuses any such write inside a checkpoint."""
    layer = getattr(sys.modules.get("peft.tuners.lora.dora"), "DoraLinearLayer", None)
    if clear := getattr(layer, "_cache_clear", None):
        substitutes.trace_method_instead(clear, _clear_unless_empty)


def _clear_unless_empty(self: Any) -> None:
    if self._dora_cache:
        self._dora_cache.clear()


def _has_plain_weight(module: nn.Module) -> bool:
    """DoRA asks for the name of the weight's class, which Dynamo cannot give."""
    return not hasattr(module, "W_q") and type(module.weight) in (nn.Parameter, Tensor)
