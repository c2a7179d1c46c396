"""What a model needs in order to be compiled under FSDP1. Tested with torch 2.13."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

_WRAPPED = "_fsdp_wrapped_module"
_MOST_INNER_UNITS = 64  # Each takes a few frames of Python's stack.


class _InnerUnit(NamedTuple):
    wrapper: Any
    parent: nn.Module
    name: str


def with_weights_gathered(block: nn.Module, run: Callable[[], Any]) -> Any:
    """Call `run`, which is the block's forward, with no wrapper of FSDP's left inside the block.

    A flat parameter must be all frozen or all trained, so with LoRA each small matrix is a unit of
    its own, whose wrapper would cut the graph. Those wrappers are called around the block instead:

        lora_A(lambda: lora_B(lambda: ... run()))

    Each gathers its weight on the way in, and hooks the block's result for its gradient.
    """
    if not vars(block).get("_is_fsdp_managed_module"):
        return run()
    allow_flat_weights(block)
    units = list(_inner_units(block))
    casts_inputs = any(unit.wrapper.mixed_precision.cast_forward_inputs for unit in units)
    if casts_inputs or len(units) > _MOST_INNER_UNITS:
        return run()

    def innermost() -> Any:
        with _unwrapped(units):
            return run()

    call: Callable[[], Any] = innermost
    for unit in reversed(units):
        call = functools.partial(_call_through, unit.wrapper, call)
    return call()


def allow_flat_weights(module: nn.Module) -> None:
    """Dynamo refuses FSDP1 without `use_orig_params`, since it cannot trace the flattening.

    It never traces a wrapper, and inside one the weights are plain views. Only Dynamo reads this
    mark. It can go when Dynamo refuses the wrapper alone.
    """
    if vars(module).get("_fsdp_use_orig_params") is False:
        for part in module.modules():
            vars(part)["_fsdp_use_orig_params"] = True


def has_units_inside(model: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 gathers its weights in several goes."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FullyShardedDataParallel, fsdp.FSDPModule) if fsdp else ()
    return sum(isinstance(module, kinds) for module in model.modules()) > 1


def _inner_units(block: nn.Module) -> Iterator[_InnerUnit]:
    """The outer ones first."""
    wrapper_class = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    for parent in block.modules():
        for name, child in parent.named_children():
            if isinstance(child, wrapper_class):
                yield _InnerUnit(child, parent, name)


@contextlib.contextmanager
def _unwrapped(units: list[_InnerUnit]) -> Iterator[None]:
    for unit in units:
        unit.parent._modules[unit.name] = unit.wrapper._modules[_WRAPPED]
    try:
        yield
    finally:
        for unit in units:
            unit.parent._modules[unit.name] = unit.wrapper


def _call_through(wrapper: nn.Module, call: Callable[[], Any]) -> Any:
    """An attribute of the instance hides the wrapped module, so the wrapper calls `call`."""
    stand_in = functools.partial(call)
    vars(stand_in)["training"] = wrapper.training  # All else that the wrapper asks of it.
    vars(wrapper)[_WRAPPED] = stand_in
    try:
        return wrapper.forward()
    finally:
        del vars(wrapper)[_WRAPPED]
