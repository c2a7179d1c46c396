"""Puts back what a run has changed, so that `explain` can be called in the middle of training."""

import contextlib
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._runtime.support import distinct_elements
from .._torch_private import ignoring_subclasses, set_versions
from .reachable import reachable_from


class Snapshot(contextlib.ExitStack):
    """Saves the tensors and the random state that can be reached, and restores them on exit."""

    def __init__(self, root: object) -> None:
        super().__init__()
        self._saved: set[int] = set()
        self.callback(random.setstate, random.getstate())
        self.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            self.callback(numpy.random.set_state, numpy.random.get_state())
        for device in (getattr(torch, name, None) for name in ("npu", "cuda")):
            if device and device.is_initialized():
                self.callback(device.set_rng_state_all, device.get_rng_state_all())
        self.add(list(reachable_from(root)))

    def add(self, items: Iterable[object]) -> None:
        for item in items:
            if id(item) in self._saved:
                continue
            if isinstance(item, Tensor):
                self._saved.add(id(item))
                with ignoring_subclasses():
                    self._save_tensor(item)
            elif isinstance(item, torch.Generator):
                self.callback(item.set_state, item.get_state())
            elif isinstance(item, torch.nn.Module):  # It may assign a new tensor to a name.
                for table in (item._parameters, item._buffers):
                    self.callback(_refill, table, dict(table))
            elif isinstance(item, torch.optim.Optimizer):  # A first step creates its state.
                state = {weight: dict(entries) for weight, entries in item.state.items()}
                self.callback(_refill, item.state, state)

    def _save_tensor(self, tensor: Tensor) -> None:
        if tensor.is_leaf or tensor.retains_grad:
            self.callback(setattr, tensor, "grad", tensor.grad)
            self.add([tensor.grad])
        if not tensor.is_meta and tensor.layout == torch.strided and not tensor.is_nested:
            version = None if tensor.is_inference() else tensor._version
            copy = tensor.detach().to("cpu", copy=True)
            self.callback(_restore, tensor, tensor.data, copy, version)


def _refill(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    table.clear()
    table.update(content)


def _restore(tensor: Tensor, data: Tensor, copy: Tensor, version: int | None) -> None:
    # The values are compared, since batch norm and `.data` change a tensor but not its version.
    with ignoring_subclasses(), torch.inference_mode(version is None):
        if not torch.equal(data.cpu(), copy):
            strides = data.stride()
            distinct_elements(data, strides).copy_(distinct_elements(copy, strides))
        if (tensor.shape, tensor.stride()) != (data.shape, data.stride()):
            tensor.data = data
        if version is not None and tensor._version != version:
            set_versions((tensor,), (version,))
