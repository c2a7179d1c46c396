"""What a `transformers` layer needs in order to be compiled alone, in one graph for all layers.

Tested with transformers 5.6 to 5.27. Where a release has moved one of these names, the layer is
compiled as it stands, and may take a graph of its own. This module can go when a layer is called
inside its checkpoint, and is handed its own entry of the cache and its own lists of outputs.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

Function = Callable[..., Any]

_CAPTURING = "transformers.utils.output_capturing"
_CHECKPOINT = "_gradient_checkpointing_func"


def checkpoints_itself(layer: nn.Module, forward: Function) -> bool:
    """Recent releases call the checkpoint from a wrapper of the class's `forward`."""
    code = getattr(forward, "__code__", None)
    is_wrapper = code is not None and code.co_name == "forward_with_checkpointing"
    is_enabled = getattr(layer, "gradient_checkpointing", False) and _CHECKPOINT in vars(layer)
    return is_wrapper and is_enabled and layer.training and torch.is_grad_enabled()


@contextlib.contextmanager
def inside_the_checkpoint(layer: nn.Module, compiled: Function) -> Iterator[None]:
    """Have the layer's checkpoint call `compiled(forward, layer, ...)` in place of `forward`."""
    checkpoint = vars(layer)[_CHECKPOINT]

    def checkpoint_compiled(body: functools.partial[Any], *args: Any) -> Any:
        # A method, since frameworks find the layer as `body.func.__self__`.
        method = types.MethodType(functools.partial(compiled, body.func), layer)
        return checkpoint(functools.partial(method, *body.args[1:], **body.keywords), *args)

    vars(layer)[_CHECKPOINT] = checkpoint_compiled
    try:
        yield
    finally:
        vars(layer)[_CHECKPOINT] = checkpoint


class Recorded(NamedTuple):
    """What a model's hooks can collect from inside its layers, such as router logits."""

    names: tuple[str, ...]
    sources_of_hidden_states: tuple[type, ...]


def recorded_outputs(model: nn.Module) -> Recorded:
    names: set[str] = set()
    sources: list[type] = []
    for module in model.modules():
        outputs = getattr(type(module), "_can_record_outputs", None) or {}
        names.update(outputs)
        recorders = outputs.get("hidden_states", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            source = getattr(recorder, "target_class", recorder)
            if isinstance(source, type):
                sources.append(source)
    return Recorded(tuple(sorted(names - {"hidden_states"})), tuple(sources))


class Block:
    """Hides from Dynamo what tells one layer from the next: its index in the cache and in lists."""

    def __init__(self, layer: nn.Module, recorded: Recorded) -> None:
        indices = {vars(inner).get("layer_idx") for inner in layer.modules()} - {None}
        self._index = indices.pop() if len(indices) == 1 else None
        # The hook for hidden states acts on its list's length, so it needs the real list.
        parts = [inner for inner in layer.modules() if inner is not layer]
        has_inner_layers = any(isinstance(x, recorded.sources_of_hidden_states) for x in parts)
        self._recorded = () if has_inner_layers else recorded.names

    def call_alone(self, call: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = tuple(map(self._with_one_layer, args))
        kwargs = {name: self._with_one_layer(value) for name, value in kwargs.items()}
        with _collecting_apart(self._recorded):
            return call(*args, **kwargs)

    def _with_one_layer(self, value: Any) -> Any:
        """For a plain `DynamicCache`, a twin that updates this layer's entry by no index."""
        caches = sys.modules.get("transformers.cache_utils")
        dynamic_cache: Any = getattr(caches, "DynamicCache", None)
        is_plain_cache = type(value) is dynamic_cache
        if not is_plain_cache or self._index is None:
            return value
        if value.offloading:
            return value
        while len(value.layers) <= self._index and value.layer_class_to_replicate:
            value.layers.append(value.layer_class_to_replicate())
        if len(value.layers) <= self._index:  # It reads another layer's keys.
            return value
        twin: Any = object.__new__(_cache_of_one_layer(dynamic_cache))
        vars(twin).update(vars(value), entry=value.layers[self._index])
        return twin


@functools.cache
def _cache_of_one_layer(dynamic_cache: type) -> type:
    class CacheOfOneLayer(dynamic_cache):  # type: ignore[valid-type, misc]
        def update(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            return self.entry.update(keys, values, *args, **kwargs)

    return CacheOfOneLayer


@contextlib.contextmanager
def _collecting_apart(names: tuple[str, ...]) -> Iterator[None]:
    """Give the hooks empty lists, and then pass on what the caller asked for.

    A checkpoint's second run, for which nothing is collected, so takes the same graph as its first.
    """
    variable = getattr(sys.modules.get(_CAPTURING), "_active_collector", None)
    if not names or not hasattr(variable, "global_var"):
        yield
        return
    assert variable is not None
    wanted = variable.get() or {}
    before = dict(vars(variable))
    collected: dict[str, list[object]] = {name: [] for name in names}
    # As its own `set` does while Dynamo traces.
    vars(variable).update(global_var=collected, compiling=True)
    try:
        yield
    finally:
        vars(variable).update(before)
    for name in wanted.keys() & collected.keys():
        wanted[name].extend(collected[name])
