"""What Dynamo sees of `clip_grad_norm_` and of the steps of Adam, AdamW and SGD: one call each.

Traced as torch wrote them, they take time for each weight, cut the graph, and fix the learning rate
in it. `_update` does their work instead, when the graph runs. What is not covered here, other
backends included, is traced as torch wrote it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch_private import dynamo_hooks, graph_break, optimizers as private, real_tensors
from .._torch_private.dynamo_hooks import comptime
from .._torch_private.optimizers import ComptimeContext
from .._update import calls, stepping
from . import eager_steps

_CLIP, _clip_as_written = private.copy_of_clip_grad_norm()
_is_covered = False  # Of the call that is being traced. Dynamo's compile lock is held.


def install() -> None:
    torch.compiler.allow_in_graph([calls.step, calls.clip_grad_norm])
    for step in private.STEPS:
        torch.compiler.substitute_in_graph(step, skip_signature_check=True)(_step)
    torch.compiler.substitute_in_graph(_CLIP)(_clip_grad_norm)
    dynamo_hooks.whenever_dynamo_meets("torch", _trace_through_schedulers)


def _trace_through_schedulers() -> None:
    """A scheduler wraps its optimizer's `step` in a new closure, in a file that Dynamo skips."""
    function = dynamo_hooks.function_being_looked_up()
    if not private.is_a_schedulers_wrapper(function):
        return
    if private.without_hooks(function) in private.STEPS:
        private.trace_into(function)


def _step(self: Optimizer, closure: Callable[[], float] | None = None) -> None:
    comptime(_look_at_step)
    if closure is not None or not _was_covered() or hasattr(self, "found_inf"):
        graph_break()  # Where torch's own step has one. Dynamo then calls that.
    calls.step(id(self))


def _clip_grad_norm(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    comptime(_look_at_clipping)
    if _was_covered() and not error_if_nonfinite:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if parameters:
            return calls.clip_grad_norm(parameters, max_norm, float(norm_type))
    return _clip_as_written(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


# The rest runs while Dynamo traces, on the real objects.


@torch.compiler.assume_constant_result
def _was_covered() -> bool:
    return _is_covered


def _look_at_clipping(context: ComptimeContext) -> None:
    global _is_covered
    is_ours = private.backend_name(context) == "ascend"
    _is_covered = is_ours and not private.has_pending_changes(context)


def _look_at_step(context: ComptimeContext) -> None:
    global _is_covered
    _is_covered = False
    optimizer = private.real_object(context, "self")
    if private.backend_name(context) != "ascend" or not isinstance(optimizer, Optimizer):
        return
    if not stepping.knows(optimizer):
        return
    # After the graph break that this causes, the changes are made and the step is met again.
    if private.has_pending_changes(context, _containers_of(optimizer)):
        return
    _is_covered = True
    calls.optimizers[id(optimizer)] = optimizer
    eager_steps.note_compiled(optimizer)
    private.note_step_for_schedulers(optimizer)
    with real_tensors():
        stepping.make_state(optimizer)  # The rest of the function may read it.


def _containers_of(optimizer: Optimizer) -> list[object]:
    groups = optimizer.param_groups
    lists = [group["params"] for group in groups]
    return [groups, *groups, *lists, optimizer.state, *optimizer.state.values()]
