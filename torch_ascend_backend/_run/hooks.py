"""Waits for a process to train. The compiler is imported only once it does."""

import contextvars
import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._libraries import deepspeed
from . import models, settings

if TYPE_CHECKING:
    from .._update.update import Update

_CLIPPING = ("clip_grad_norm_", "get_total_norm", "clip_grads_with_norm_")
# Ours hands what it does not cover back to torch's, through the same names.
_is_clipping = contextvars.ContextVar("is_clipping", default=False)


def start() -> None:
    """Called as soon as torch has been imported."""
    register_module_forward_pre_hook(_before_forward)
    register_optimizer_step_post_hook(_after_step)
    deepspeed.before_initialize(models.take_hold)
    for name in _CLIPPING:
        _intercept(name)


def _before_forward(module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling():
        models.consider(module)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    models.take_those_waiting()
    if models.has_taken_hold():
        _update().serve(optimizer)  # It declines one that it serves already.


def _intercept(name: str) -> None:
    """It is done early, since scripts import these functions. A hook in torch would retire it."""
    original = getattr(nn.utils, name)

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not models.has_taken_hold() or _is_clipping.get():
            return original(*args, **kwargs)
        token = _is_clipping.set(True)
        try:
            return getattr(_update(), name)(*args, **kwargs)
        finally:
            _is_clipping.reset(token)

    setattr(nn.utils, name, intercepted)


@functools.cache
def _update() -> "Update":
    from .._options import parse_options
    from .._update.update import Update

    return Update(parse_options(None, settings.options()))
