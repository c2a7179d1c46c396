"""What a checkpoint around the call that is being compiled, or run, needs of torch."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import frames
from .features import Feature
from .tensors import is_in_backward

EARLY_STOP = Feature("a checkpoint around a compiled block repeats its last matmul", since="2.9")
_innermost_hooks = EARLY_STOP.needs("torch._C:_autograd._top_saved_tensors_default_hooks")
GRAPH_ORDER = Feature("a checkpoint may raise once its function has two graphs", since="2.10")
_set_lru_cache = GRAPH_ORDER.needs("torch._C:_dynamo.eval_frame._set_lru_cache")
BUDGET = Feature("activation_memory keeps nothing")
_running_node = BUDGET.needs("torch._C:_current_autograd_node")
_has_forward_gradients = BUDGET.needs("torch._C:_is_fwd_grad_enabled")
_queue_callback = BUDGET.needs("torch.autograd:Variable._execution_engine.queue_callback")
OUTER_BUDGET = Feature("activation_memory misses a checkpoint around a block", since="2.9")
OUTER_BUDGET.needs("torch._C:_autograd._top_saved_tensors_default_hooks")

_COMPILED_NODE = "CompiledFunctionBackward"


class Run(NamedTuple):
    """One run of a checkpoint's function."""

    checkpoint: Any  # An object that lives as long as a later run may come.
    is_first: bool


@EARLY_STOP.or_else(bool)
def is_inside_one() -> bool:
    """One that is not reentrant, which works through saved-tensor hooks."""
    hooks = _innermost_hooks(True)  # Even though they are switched off for tracing.
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@GRAPH_ORDER.or_else(lambda: None)
def try_oldest_graphs_first() -> None:
    """A checkpoint's second run must take the graph that its first took.

    Dynamo tries the latest graph first, which may have been made in between and accept the same
    call. This can go when the checkpoint remembers its graph (pytorch/pytorch#166926).
    """
    _set_lru_cache(False)


def is_inside_any() -> bool:
    """For a graph with gradients, which a reentrant checkpoint calls only in the backward."""
    return is_inside_one() or is_in_backward()


def after_this_backward(callback: Callable[[], None]) -> None:
    _queue_callback(callback)


def node_of_compiled_forward() -> Any:
    """Inside a compiled forward: autograd's node for the call, or None if it has no backward."""
    innermost = next(_nodes_in_their_forward(), None)
    return innermost if type(innermost).__name__ == _COMPILED_NODE else None


def node_of_compiled_backward() -> Any:
    """Inside a compiled backward: the node that `node_of_compiled_forward` gave."""
    node = _running_node()
    return node if type(node).__name__ == _COMPILED_NODE else None


def current_run(has_gradients: bool) -> Run | None:
    """Of the innermost checkpoint around a compiled forward."""
    if not has_gradients:
        for node in filter(_is_reentrant_checkpoint, _nodes_in_their_forward()):
            return Run(node, is_first=True)
    if run := _run_through_hooks():
        return run
    node = _running_node()
    return Run(node, is_first=False) if _is_reentrant_checkpoint(node) else None


def _is_reentrant_checkpoint(node: object) -> bool:
    """DeepSpeed, Megatron and Unsloth each have their own, and all name it so.

    Another function's backward may call the same graph on other values, as a reversible net's does.
    """
    return "Checkpoint" in type(node).__name__


def _nodes_in_their_forward() -> Iterator[Any]:
    """Of each `autograd.Function` whose forward is running, innermost first.

    torch has a name only for the node whose backward is running, so the stack is searched. A name
    for the node whose forward is running would retire this.
    """
    if _has_forward_gradients():  # They are off inside every such forward.
        return
    for frame in frames.running():
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            yield frame.f_locals["ctx"]


@OUTER_BUDGET.or_else(lambda: None)
def _run_through_hooks() -> Run | None:
    """The hooks of both runs close over one object, the checkpoint's frame."""
    if not is_inside_one():
        return None
    pack = inspect.unwrap(_innermost_hooks(True)[0])
    held = dict(zip(pack.__code__.co_freevars, pack.__closure__))
    if "frame" in held:
        return Run(held["frame"].cell_contents, is_first=True)
    if "target_frame_ref" in held:
        return Run(held["target_frame_ref"].cell_contents(), is_first=False)
    OUTER_BUDGET.lose("the frame of a checkpoint's hooks")
    return None
