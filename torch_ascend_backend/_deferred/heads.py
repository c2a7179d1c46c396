"""Finds the head of a wrapped model that a compiled function calls, and has it defer its logits."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._codegen.program import Compiled
from .._libraries import engine_outputs
from .._optimize import forwards
from .._optimize.compiler import Function
from .._torch_private import subclasses
from .._tracing import attempts
from ..fx_passes.head.rewriting import MANY_CLASSES
from .logits import defer

# By `id`, since a module may define equality.
_searched: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def install() -> None:
    if subclasses.DEFERRED_LOGITS.is_available:
        attempts.preparations.append(_take_hold)


def reaching_later_models(compiled: Compiled) -> Compiled:
    """A second model of the same class passes the same guards, and has no frame traced for it."""
    if not subclasses.DEFERRED_LOGITS.is_available or _awaited_model() is None:
        return compiled

    def run(*args: object) -> Sequence[object]:
        _take_hold()
        return compiled(*args)

    return run


def _take_hold() -> None:
    """Called before the model's first frame is traced, so even its first call has the gain."""
    model = _awaited_model()
    if model is None or id(model) in _searched:
        return
    _searched[id(model)] = model
    head = _head_of(model)
    if head is not None and not forwards.is_replaced(head):
        forwards.replace(head, _forward)


def _awaited_model() -> nn.Module | None:
    """The engine's wrapper whose call is under way, if compiled code will get its results."""
    calls = subclasses.module_calls_under("ascend")
    for call in calls:
        if engine_outputs.is_an_engine(call.module):
            is_awaited = call.has_a_caller and engine_outputs.leaves_them_unread(call.module)
            return call.module if is_awaited else None
    return None


def _head_of(model: nn.Module) -> nn.Module | None:
    """The last plain linear layer that has a class for each row of an embedding."""
    vocabularies = {x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)}
    heads = [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and module.out_features in vocabularies
        and module.out_features >= max(MANY_CLASSES, 2 * module.in_features)
    ]
    return heads[-1] if heads else None


def _forward(forward: Function, head: nn.Module, args: Any, kwargs: Any) -> Any:
    is_plain = forward is nn.Linear.forward and len(args) == 1
    if torch.compiler.is_compiling() and is_plain and _is_awaited():
        return _deferred_head(head, args[0])
    return forward(head, *args, **kwargs)


@torch.compiler.assume_constant_result
def _is_awaited() -> bool:
    return _awaited_model() is not None


@torch.compiler.disable
def _deferred_head(head: nn.Linear, hidden: Tensor) -> Tensor:
    operands = [x for x in (hidden, head.weight, head.bias) if x is not None]
    dtype = _common_type(operands)
    is_worth_a_copy = hidden.numel() > head.in_features**2  # The logits outweigh the weight.
    if dtype is None or not is_worth_a_copy or _awaited_model() is None:
        return nn.Linear.forward(head, hidden)
    # FSDP frees the weight before the loss runs, and a step may come before the logits are read.
    copies = [x.to(dtype, copy=True, memory_format=torch.contiguous_format) for x in operands]
    return defer(copies, dtype)


def _common_type(operands: list[Tensor]) -> torch.dtype | None:
    """That in which `F.linear` would multiply them, if they are plain tensors."""
    if any(type(x) not in (Tensor, nn.Parameter) for x in operands):
        return None
    types = {x.dtype for x in operands}
    device = operands[0].device.type
    if torch.is_autocast_enabled(device) and torch.float64 not in types:
        return torch.get_autocast_dtype(device)
    return types.pop() if len(types) == 1 else None
