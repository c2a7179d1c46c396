"""Decides which of a process's models to optimize.

A model is taken when it is called with gradients on and has a weight to train. A frozen model is
taken only if it is of a class that is being trained, as a reference model is. So an inference
engine in the same process, which has a compiler of its own, is left alone.
"""

import os
import sys
import weakref

import torch
from torch import nn

from . import settings

# By `id`, since a module may define equality. Those of a model that was taken, with its wrappers.
_settled: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_trained_classes: set[type] = set()
_waiting: list[nn.Module] = []


def has_taken_hold() -> bool:
    return bool(_trained_classes)


def consider(module: nn.Module) -> None:
    """Before each call of any module. The outermost comes first, and settles all inside it."""
    if id(module) in _settled:
        return
    if _is_being_trained(module) or _is_like_a_trained_model(module):
        take_hold(module)


def take_hold(model: nn.Module) -> None:
    from .._optimize.model import is_optimized
    from .._optimize.units import units_of
    from .._torch_private import frames

    _settled.update({id(module): module for module in model.modules()})
    units = units_of(model)
    is_compiled = is_optimized(model) or any(map(frames.is_compiled, model.modules()))
    if is_compiled or not units:
        _note_training(model)
    elif any(unit.is_block for unit in units):
        _optimize(model, f"in {sum(unit.is_block for unit in units)} blocks")
    else:
        # This call has chosen its `forward` already, and a checkpoint must find the same again.
        _waiting.append(model)


def take_those_waiting() -> None:
    """Between steps."""
    while _waiting:
        _optimize(_waiting.pop(), "whole")


def _optimize(model: nn.Module, how: str) -> None:
    from .._optimize.model import optimize
    from . import framework_losses

    optimize(model, settings.options())
    framework_losses.compile_all()
    kind = _class_of(model)
    if kind not in _trained_classes and _is_first_rank():
        print(f"ascend backend: compiling {kind.__name__} {how}.", file=sys.stderr, flush=True)
    _note_training(model)


def _note_training(model: nn.Module) -> None:
    _trained_classes.add(_class_of(model))
    settings.leave_receipt()


def _is_being_trained(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())


def _is_like_a_trained_model(module: nn.Module) -> bool:
    has_parts = next(module.children(), None) is not None
    return has_parts and has_taken_hold() and _class_of(module) in _trained_classes


def _class_of(model: nn.Module) -> type:
    from .._optimize.units import class_of, unwrapped

    return class_of(unwrapped(model))


def _is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"
