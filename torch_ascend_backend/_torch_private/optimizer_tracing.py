"""What it takes to trace an optimizer's step our own way."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FunctionType

import torch
from torch._dynamo import trace_rules
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.variables import LazyVariableTracker, UserFunctionVariable

__all__ = ["ComptimeContext", "comptime"]


def plain_step(wrapped: Callable[..., object]) -> FunctionType:
    """An optimizer's own `step`, beneath the wrappers of the hooks and of a scheduler."""
    step: FunctionType = inspect.unwrap(wrapped, stop=lambda f: not hasattr(f, "hooked"))
    return step


def function_being_looked_up() -> object:
    """In a callback of `whenever_dynamo_meets`: what Dynamo has met."""
    frame = inspect.currentframe()
    for _ in range(6):
        frame = frame and frame.f_back
        if frame and frame.f_code is trace_rules._maybe_init_lazy_module.__code__:
            return frame.f_locals.get("obj")
    return None


def trace_into(function: Callable[..., object]) -> None:
    """Let Dynamo inline a function of a file that it skips."""
    trace_rules.get_torch_obj_rule_map().setdefault(function, UserFunctionVariable)


def backend_name(context: ComptimeContext) -> str | None:
    compiler = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.compiler_fn
    return getattr(compiler, "_compiler_name", None)


def real_object(context: ComptimeContext, name: str) -> object:
    """What a local variable of the function being traced stands for."""
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return getattr(variable, "value", None)


def keep_floats_unknown(context: ComptimeContext, name: str) -> None:
    """Make inputs of the floats in a local variable, without the recompile that Dynamo needs."""
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    with torch._dynamo.config.patch(assume_static_by_default=False):
        LazyVariableTracker.realize_all(variable)


def note_step_for_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """Dynamo drops what traced code stores on an optimizer, so a scheduler would warn."""
    vars(optimizer)["_opt_called"] = True


def make_state(optimizer: torch.optim.Optimizer, lists: int) -> None:
    """Give each parameter that has a gradient the state that a first step would."""
    for group in optimizer.param_groups:
        optimizer._init_group(group, *([] for _ in range(lists)))  # type: ignore[attr-defined]


def take_foreach_devices_as_constant() -> None:
    """torch_npu's version asks the device for its name, which would cut every optimizer's graph."""
    function = sys.modules["torch.optim.optimizer"]._get_foreach_kernels_supported_devices
    torch.compiler.assume_constant_result(function)
