"""What running an optimizer's step our way needs to know of torch's optimizers, and of Dynamo."""

import inspect
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

import torch
from torch.optim import SGD, Adam, Optimizer

from .features import OPTIMIZER_STEPS
from .substitutes import unsubstituted

ComptimeContext: Any = OPTIMIZER_STEPS.needs("torch._dynamo.comptime:ComptimeContext")
_rule_map = OPTIMIZER_STEPS.needs("torch._dynamo.trace_rules:get_torch_obj_rule_map")
_UserFunctionVariable = OPTIMIZER_STEPS.needs("torch._dynamo.variables:UserFunctionVariable")
_TensorVariable = OPTIMIZER_STEPS.needs("torch._dynamo.variables:TensorVariable")
OPTIMIZER_STEPS.needs("torch.optim:Adam._init_group")

_ADAM_LISTS = 6  # That `_init_group` fills.


def without_hooks(step: Callable[..., object]) -> FunctionType:
    """An optimizer's own `step`, beneath the wrappers of the hooks and of a scheduler."""
    return inspect.unwrap(step, stop=lambda function: not hasattr(function, "hooked"))


STEPS = without_hooks(Adam.step), without_hooks(SGD.step)


def plain_step(optimizer: Optimizer) -> None:
    """torch's step, for a caller that has run the hooks."""
    without_hooks(SGD.step if isinstance(optimizer, SGD) else Adam.step)(optimizer)


def gathers_as_torch_does(optimizer: Optimizer) -> bool:
    """Whether torch's step would find the usual tensors. A subclass may give it others."""
    usual = SGD if isinstance(optimizer, SGD) else Adam
    # Dynamo wraps this method in each of torch's classes.
    return inspect.unwrap(type(optimizer)._init_group) is inspect.unwrap(usual._init_group)  # type: ignore[attr-defined]


def make_adam_state(optimizer: Optimizer) -> None:
    """Give each parameter that has a gradient the state that a first step would."""
    for group in optimizer.param_groups:
        optimizer._init_group(group, *([] for _ in range(_ADAM_LISTS)))  # type: ignore[attr-defined]


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """Dynamo drops what traced code stores on an optimizer, so a scheduler would warn."""
    vars(optimizer)["_opt_called"] = True


def is_a_schedulers_wrapper(function: object) -> bool:
    return isinstance(function, FunctionType) and hasattr(function, "_wrapped_by_lr_sched")


def trace_into(function: Callable[..., object]) -> None:
    """Let Dynamo inline a function of a file that it skips."""
    _rule_map().setdefault(function, _UserFunctionVariable)


def _output_of(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def backend_name(context: ComptimeContext) -> str | None:
    return getattr(_output_of(context).compiler_fn, "_compiler_name", None)


def real_object(context: ComptimeContext, name: str) -> object:
    """What a local variable of the function being traced stands for."""
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return getattr(variable, "value", None)


def has_pending_changes(context: ComptimeContext, objects: Collection[object] = ()) -> bool:
    """Whether traced code has set a tensor's `grad`, or has changed one of `objects`.

    Dynamo makes such changes only after its graph has run.
    """
    effects = _output_of(context).side_effects
    watched = set(map(id, objects))
    return any(
        effects.is_modified(variable)
        for identity, variable in effects.id_to_variable.items()
        if identity in watched or (isinstance(variable, _TensorVariable) and variable.source)
    )


def copy_of_clip_grad_norm() -> tuple[FunctionType, Callable[..., Any]]:
    """The function beneath its `no_grad` wrapper, and its code under another identity."""
    function = inspect.unwrap(torch.nn.utils.clip_grad_norm_)
    return function, unsubstituted(function)
