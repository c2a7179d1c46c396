"""What Dynamo sees of `Adam.step`, `AdamW.step` and `SGD.step`: one operator for each group.

torch's own steps cut the graph before and after themselves, so clipping could not join them, and
fix the learning rate in it. Whatever is not covered here, other backends included, meets a graph
break where it met one before, and is then traced as torch wrote it.
"""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from .. import _targets
from .._torch_private import dynamo_hooks, graph_break, real_tensors
from .._torch_private.dynamo_hooks import ComptimeContext, comptime
from ..fx_passes.ops import optimizer_steps  # noqa: F401

Group = Mapping[str, Any]

_STEPS = dynamo_hooks.plain_step(Adam.step), dynamo_hooks.plain_step(SGD.step)
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_is_covered = False  # Of the step that is being traced. Dynamo's compile lock is held.


def install() -> None:
    for step in _STEPS:
        torch.compiler.substitute_in_graph(step, skip_signature_check=True)(_step)
    dynamo_hooks.whenever_dynamo_meets("torch", _trace_through_schedulers)


def _trace_through_schedulers() -> None:
    """A scheduler wraps its optimizer's `step` in a new closure, in a file that Dynamo skips."""
    function = dynamo_hooks.function_being_looked_up()
    is_wrapper = isinstance(function, FunctionType) and hasattr(function, "_wrapped_by_lr_sched")
    if is_wrapper and callable(function) and dynamo_hooks.plain_step(function) in _STEPS:
        dynamo_hooks.trace_into(function)


def _step(self: Optimizer, closure: Callable[[], float] | None = None) -> None:
    comptime(_prepare)
    if closure is not None or not _was_covered() or hasattr(self, "found_inf"):
        graph_break()
    # Not `self.param_groups`, for which Dynamo would take every setting as a constant. And before
    # `self.state`: a gradient first reached through one of its keys is guarded by identity.
    groups = self.__dict__["param_groups"]
    trained = [[p for p in group["params"] if p.grad is not None] for group in groups]
    with torch.no_grad():
        for group, parameters in zip(groups, trained):
            if parameters:
                (_sgd if isinstance(self, SGD) else _adam)(group, parameters, self.state)


def _adam(group: Group, parameters: list[Tensor], state: Mapping[Tensor, Group]) -> None:
    numbers = group["lr"], group["weight_decay"], group["betas"][0], group["betas"][1], group["eps"]
    rate, decay, beta1, beta2, eps = _as_tensors(numbers)
    states = [state[p] for p in parameters]
    steps = [own["step"] for own in states]
    counts = torch.stack(steps) + 1
    torch._foreach_add_(steps, 1)
    corrections = (-torch.expm1(counts * beta1.log().float())).unbind()
    roots = (-torch.expm1(counts * beta2.log().float())).sqrt().unbind()
    names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
    updated, read = [], []
    for parameter, own, correction, root in zip(parameters, states, corrections, roots):
        updated.extend([parameter, *[own[name] for name in names]])
        read.extend([parameter.grad, correction, root])
    settings = [rate, decay, 1 - beta1, 1 - beta2, eps]
    flags = [group["maximize"], group["decoupled_weight_decay"]]
    new = torch.ops.ascend.adam_step(updated, read, settings, len(parameters), flags)
    torch._foreach_copy_(updated, new)


def _sgd(group: Group, parameters: list[Tensor], state: Mapping[Tensor, Group]) -> None:
    settings = _as_tensors((group["lr"], group["weight_decay"], group["momentum"]))
    if group["dampening"] != 0:
        graph_break()
    updated = parameters
    if group["momentum"] != 0:
        updated = [x for p in parameters for x in (p, state[p]["momentum_buffer"])]
    read, flags = [p.grad for p in parameters], [group["maximize"], group["nesterov"]]
    new = torch.ops.ascend.sgd_step(updated, read, settings, len(parameters), flags)
    torch._foreach_copy_(updated, new)


def _as_tensors(numbers: Sequence[float | Tensor]) -> list[Tensor]:
    comptime(dynamo_hooks.keep_numbers_unknown)
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return [x.reshape(()) if isinstance(x, Tensor) else one * x for x in numbers]


# The rest runs while Dynamo traces, on the real objects.


@torch.compiler.assume_constant_result
def _was_covered() -> bool:
    return _is_covered


def _prepare(context: ComptimeContext) -> None:
    """Make the state now, as Dynamo does for torch's steps, so the first graph serves them all."""
    global _is_covered
    optimizer = dynamo_hooks.real_object(context, "self")
    _is_covered = False
    if dynamo_hooks.backend_name(context) != "ascend" or type(optimizer) not in (Adam, AdamW, SGD):
        return
    assert isinstance(optimizer, Optimizer)
    dynamo_hooks.note_step_for_schedulers(optimizer)
    with real_tensors():
        _is_covered = all(map(_covers, optimizer.param_groups))
        if _is_covered and isinstance(optimizer, SGD):
            _make_velocities(optimizer)
        elif _is_covered:
            dynamo_hooks.make_state(optimizer, lists=6)


def _covers(group: Group) -> bool:
    tensors = [x for p in group["params"] if p.grad is not None for x in (p, p.grad)]
    devices = {x.device for x in tensors}
    return (
        not (group["differentiable"] or group.get("dampening"))
        and not any(isinstance(x, Tensor) for x in (*group.get("betas", ()), group.get("momentum")))
        and len(devices) <= 1
        and not any(isinstance(_targets.target_for(own, strict=False), str) for own in devices)
        and all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
        and all(x.dtype in _TYPES and x.layout == torch.strided for x in tensors)
    )


def _make_velocities(optimizer: SGD) -> None:
    """From zero, an undamped first step gives the gradient, which is what torch starts with."""
    for group in optimizer.param_groups:
        for parameter in (p for p in group["params"] if group["momentum"] and p.grad is not None):
            if (state := optimizer.state[parameter]).get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)
