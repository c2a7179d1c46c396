"""What the engines for many devices do with a model's outputs. Tested with torch 2.13."""

import functools
import sys
from collections.abc import Callable

from torch import nn

_ENGINES = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")


def is_an_engine(module: nn.Module) -> bool:
    """Whether it is an engine's wrapper, or a module that FSDP2 has sharded."""
    return any(kind.__name__ in _ENGINES for kind in type(module).__mro__)


def leaves_them_unread(engine: nn.Module) -> bool:
    """Whether it needs neither the values of the outputs nor their gradients.

    DeepSpeed scales those gradients. DDP copies the outputs if it looks for unused weights.
    """
    if isinstance(engine, nn.parallel.DistributedDataParallel):
        return not (engine.find_unused_parameters or engine.static_graph)
    return not isinstance(engine, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def ignores_the_gradient(hook: Callable[..., object]) -> bool:
    """FSDP hooks each output only to learn that the backward has begun."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed.fsdp.")
