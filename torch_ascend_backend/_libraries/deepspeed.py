"""DeepSpeed's ZeRO-3, which hooks every module to gather its weights. Tested with 0.20."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from .._common.imports import after_import


def gather_as_a_whole(block: nn.Module) -> None:
    """Have ZeRO-3 gather the block's weights at once, and put no hooks on its parts.

    This is the mark of DeepSpeed's `set_z3_leaf_module`, which may not have been imported yet.
    """
    vars(block)["_z3_leaf"] = True


def gathers_part_by_part(module: nn.Module) -> bool:
    """Whether ZeRO-3 has hooks inside the module, each of which would cut its graph."""
    first_part = next(module.children(), None)
    return first_part is not None and "pre_bwd_fn" in vars(first_part)


def before_initialize(callback: Callable[[nn.Module], None]) -> None:
    """Show `callback` each model before the engine places its hooks. DeepSpeed has no such hook."""

    def intercept(deepspeed: ModuleType) -> None:
        original = deepspeed.initialize

        @functools.wraps(original)
        def initialize(args: Any = None, model: Any = None, *rest: Any, **settings: Any) -> Any:
            if isinstance(model, nn.Module):
                callback(model)
            return original(args, model, *rest, **settings)

        vars(deepspeed)["initialize"] = initialize

    after_import("deepspeed", intercept)
