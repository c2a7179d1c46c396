"""What the engines for many devices do with a model's outputs.

Tested with torch 2.13 and DeepSpeed 0.20.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

_ENGINES = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


def is_an_engine(module: nn.Module) -> bool:
    """Whether it is an engine's wrapper, or a module that FSDP2 has sharded."""
    return any(kind.__name__ in _ENGINES for kind in type(module).__mro__)


def leaves_them_unread(engine: nn.Module) -> bool:
    """Whether it hands on the model's own outputs, and needs none of their values.

    ZeRO-3 wraps those of each module. DDP copies them if it looks for unused weights.
    """
    if isinstance(engine, nn.parallel.DistributedDataParallel):
        return not (engine.find_unused_parameters or engine.static_graph)
    deepspeed: Any = sys.modules.get("deepspeed")
    if deepspeed and isinstance(engine, deepspeed.DeepSpeedEngine):
        return engine.zero_optimization_stage() < 3
    return True


def ignores_the_gradient(hook: Callable[..., object]) -> bool:
    """FSDP hooks each output only to learn that the backward has begun."""
    return _module_of(hook).startswith("torch.distributed.fsdp.")


def scales_the_gradient(hook: Callable[..., object]) -> bool:
    """DeepSpeed may divide it by the number of batches that a step accumulates."""
    return _module_of(hook) == "deepspeed.runtime.utils"


def _module_of(hook: Callable[..., object]) -> str:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return getattr(function, "__module__", None) or ""
