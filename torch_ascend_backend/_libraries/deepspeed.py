"""DeepSpeed's ZeRO-3, which hooks every module to gather its weights. Tested with 0.20."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

from .._common.imports import after_import


def gathers_part_by_part(module: nn.Module) -> bool:
    """Whether ZeRO-3 has hooks inside the module, each of which would cut its graph."""
    first_part = next(module.children(), None)
    return first_part is not None and _is_hooked(first_part)


def hooks_most_parts(model: nn.Module) -> bool:
    """As ZeRO-3 does unless the blocks are leaves."""
    inner = [_is_hooked(part) for part in model.modules() if part is not model]
    return sum(inner) > len(inner) / 2


def _is_hooked(module: nn.Module) -> bool:
    return "pre_bwd_fn" in vars(module)


def owns(code: CodeType) -> bool:
    package = sys.modules.get("deepspeed")
    return package is not None and code.co_filename.startswith(package.__path__[0] + os.sep)


def leave_hooks_in_eager(model: nn.Module) -> None:
    """Dynamo would compile ZeRO-3's bookkeeping for each class of module, up to its limit."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                if inspect.isfunction(hook) and owns(hook.__code__):
                    hooks[key] = torch.compiler.disable(hook)


def before_initialize(callback: Callable[[nn.Module], None]) -> None:
    """Show `callback` each model before the engine places its hooks.

    This wraps `deepspeed.initialize`. A hook for that moment in DeepSpeed would retire it.
    """

    def intercept(deepspeed: ModuleType) -> None:
        original = deepspeed.initialize

        @functools.wraps(original)
        def initialize(args: Any = None, model: Any = None, *rest: Any, **settings: Any) -> Any:
            if isinstance(model, nn.Module):
                callback(model)
            return original(args, model, *rest, **settings)

        vars(deepspeed)["initialize"] = initialize

    after_import("deepspeed", intercept)
