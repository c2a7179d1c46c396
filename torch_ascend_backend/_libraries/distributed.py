"""The wrappers of the engines for many devices. Tested with torch 2.13."""

import sys

from torch import nn

# By each wrapper's class, the attribute that holds the module.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def wrapped_by(wrapper: nn.Module) -> nn.Module | None:
    """The module inside an engine's wrapper, or inside `checkpoint_wrapper`."""
    for kind in type(wrapper).__mro__:
        if kind.__name__ in _WRAPPERS:
            return getattr(wrapper, _WRAPPERS[kind.__name__])
    return None


def class_before_sharding(module: nn.Module) -> type:
    """FSDP2 gives a module a new class, whose bases are its own mixin and the old class."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    bases = type(module).__bases__
    if fsdp is not None and bases[0] is fsdp.FSDPModule:
        return bases[-1]
    return type(module)
