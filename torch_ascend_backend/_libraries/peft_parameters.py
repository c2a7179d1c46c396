"""Lets Dynamo trace LoRA on a bare parameter, which is how PEFT adapts experts and routers.

At each call PEFT's `ParamWrapper` registers a parametrization, which gives the module a new class,
and then removes it. Dynamo breaks the graph there, and meets a new class every time. While tracing
for this backend, the same sum of weight and update is lent to the module by `functional_call`.
This module can go once PEFT does likewise. Tested with PEFT 0.22.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_private import dynamo_hooks, substitutes

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_AS_WRITTEN: dict[str, Callable[..., Any]] = {}


def trace_without_parametrizations() -> None:
    wrapper = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    if wrapper is not None and not _AS_WRITTEN:
        _AS_WRITTEN["forward"] = substitutes.unsubstituted(wrapper.forward)
        substitutes.trace_method_instead(wrapper.forward, _forward)


def _forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (
        not substitutes.is_for_us()
        or "adapter_names" in kwargs
        or not _adds_to_a_plain_weight(self)
    ):
        return _AS_WRITTEN["forward"](self, x, *args, **kwargs)
    # The weight is put back before the call returns, so a checkpoint loses no effect.
    call = dynamo_hooks.allowed_inside_checkpoints(_call_with_weight)
    return call(self.base_layer, _path_of_weight(self), _adapted_weight(self), (x, *args), kwargs)


def _adds_to_a_plain_weight(wrapper: Any) -> bool:
    if wrapper.disable_adapters or wrapper.merged or not _active_adapters(wrapper):
        return False
    is_parametrized = hasattr(wrapper.get_base_layer(), "parametrizations")
    return not is_parametrized and wrapper.get_param().dtype in _PLAIN_DTYPES


def _active_adapters(wrapper: Any) -> list[str]:
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _adapted_weight(wrapper: Any) -> Tensor:
    """By the operators that PEFT uses, so that it rounds as in eager."""
    weight: Tensor = wrapper.get_param()
    first, *others = _active_adapters(wrapper)
    if not others and wrapper.num_experts > 1 and hasattr(wrapper, "get_delta_factors"):
        left, right, scaling = wrapper.get_delta_factors(first)
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left, right, alpha=scaling)
    update: Tensor = wrapper.get_delta_weight(first)
    for name in others:
        update = update + wrapper.get_delta_weight(name)
    return weight + update


def _path_of_weight(wrapper: Any) -> str:
    """From its `base_layer`. A module with several adapted weights has a wrapper for each."""
    path: str = wrapper.parameter_name
    inner = wrapper.base_layer
    while hasattr(inner, "base_layer"):
        path = "base_layer." + path
        inner = inner.base_layer
    return path


def _call_with_weight(module: nn.Module, path: str, weight: Tensor, args: Any, kwargs: Any) -> Any:
    return torch.func.functional_call(module, {path: weight}, args, kwargs, tie_weights=False)
