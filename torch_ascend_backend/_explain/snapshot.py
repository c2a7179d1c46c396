"""Saves the tensors and random state that a function can reach, and restores them afterwards."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._torch_private.basics import ignoring_subclasses

_MAX_OBJECTS = 200_000


def reachable_from(root: Any) -> Iterator[Any]:
    """What `root` holds in containers, attributes, closures and the globals that its code names."""
    seen: dict[int, Any] = {}
    pending = collections.deque([root])
    while pending and len(seen) < _MAX_OBJECTS:
        item = pending.popleft()
        if (
            not isinstance(item, str | int | float | type | types.ModuleType)
            and id(item) not in seen
        ):
            seen[id(item)] = item
            yield item
            pending += _held_by(item)


def _held_by(item: Any) -> list[Any]:
    if isinstance(item, Tensor):
        return []
    if isinstance(item, dict):
        return [*item.keys(), *item.values()]
    if isinstance(item, list | tuple | set | collections.deque):
        return list(item)
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        if wrapped := getattr(item, "__wrapped__", None):
            return [wrapped]
        if item.__globals__.get("__name__", "").partition(".")[0] == "torch":
            return []
        held = [item.__globals__.get(name) for name in _names_in(item.__code__)]
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                held.append(cell.cell_contents)
        return [*held, item.__defaults__, item.__kwdefaults__]
    return list(getattr(item, "__dict__", {}).values())


def _names_in(code: types.CodeType) -> list[str]:
    inner = (own for own in code.co_consts if isinstance(own, types.CodeType))
    return [*code.co_names, *(name for own in inner for name in _names_in(own))]


class Snapshot:
    def __init__(self, root: Any) -> None:
        self._undo = contextlib.ExitStack()
        self._saved: set[int] = set()
        self._root = root

    def __enter__(self) -> Snapshot:
        self._undo.callback(random.setstate, random.getstate())
        self._undo.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            self._undo.callback(numpy.random.set_state, numpy.random.get_state())
        for device in (getattr(torch, name, None) for name in ("npu", "cuda")):
            if device and device.is_initialized():
                self._undo.callback(device.set_rng_state_all, device.get_rng_state_all())
        self.add(list(reachable_from(self._root)))
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()

    def add(self, items: Iterable[Any]) -> None:
        for item in items:
            if id(item) in self._saved:
                continue
            if isinstance(item, Tensor):
                self._saved.add(id(item))
                with ignoring_subclasses():
                    self._save_tensor(item)
            elif isinstance(item, torch.Generator):
                self._undo.callback(item.set_state, item.get_state())
            elif isinstance(item, torch.nn.Module):  # It may assign a new tensor to a name.
                for table in (item._parameters, item._buffers):
                    self._undo.callback(_refill, table, dict(table))
            elif isinstance(item, torch.optim.Optimizer):  # A first step creates its state.
                self._undo.callback(
                    _refill, item.state, {k: dict(v) for k, v in item.state.items()}
                )

    def _save_tensor(self, tensor: Tensor) -> None:
        if tensor.is_leaf or tensor.retains_grad:
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            self.add([tensor.grad])
        if not tensor.is_meta and tensor.layout == torch.strided and not tensor.is_nested:
            version = None if tensor.is_inference() else tensor._version
            copy = tensor.detach().to("cpu", copy=True)
            self._undo.callback(_restore, tensor, tensor.data, copy, version)


def _refill(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    table.clear()
    table.update(content)


def _restore(tensor: Tensor, data: Tensor, copy: Tensor, version: int | None) -> None:
    # Whatever its version says: batch norm and `.data` change a tensor without counting.
    with ignoring_subclasses(), torch.inference_mode(version is None):
        distinct = tuple(slice(None) if stride else slice(1) for stride in data.stride())
        if not torch.equal(data.cpu(), copy):
            data[distinct].copy_(copy[distinct])
        if (tensor.shape, tensor.stride()) != (data.shape, data.stride()):
            tensor.data = data
        if version is not None and tensor._version != version:
            private.set_versions([tensor], [version])
