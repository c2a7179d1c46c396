"""One NPUGraph of a compiled graph: where its inputs must be, and how its outputs are handed out.

A replay overwrites the outputs of the last. They are *lent*, with no copy, and the capture is not
replayed while anything still holds one. Those that callers are known to keep are copied instead.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private as private
from .._codegen.program import Compiled
from . import npu_device
from .support import Device, copied, distinct_cells


class NotCapturable(RuntimeError):
    """What was captured cannot stand in for a call."""


@dataclass(frozen=True)
class _ViewOfInput:
    """An output in an input's memory, which must be that of the input given at each call."""

    position: int
    layout: tuple[torch.Size, tuple[int, ...], int] | None  # None for the input itself.

    def of(self, args: Sequence[Any]) -> Tensor:
        base = args[self.position]
        if self.layout is None:
            return base
        shape, strides, offset = self.layout
        return base.as_strided(shape, strides, base.storage_offset() + offset)


class _Block:
    """Memory of the capture's own, and the outputs that lie in it."""

    def __init__(self, outputs: dict[int, Tensor]) -> None:
        self.outputs, self.first = outputs, min(outputs)
        self.storage = (some := outputs[self.first]).untyped_storage()
        self.address = self.storage.data_ptr()
        self.whole = some.as_strided([self.storage.nbytes() // some.element_size()], [1], 0)
        self.own_uses = 0

    def is_held(self) -> bool:
        is_shared = private.storage_use_count(self.storage) > self.own_uses
        return is_shared or self.storage.data_ptr() != self.address


class Capture:
    def __init__(self, graph: Compiled, args: list[Any], moving: list[int], device: Device) -> None:
        """Nothing is run. The inputs at `moving` get buffers; the others are read in place."""
        self._buffers = {n: copied(args[n], args[n].stride(), device) for n in moving}
        inputs = [self._buffers.get(position, x) for position, x in enumerate(args)]
        in_place = (x for n, x in enumerate(args) if is_on_npu(x) and n not in moving)
        self.read_in_place = [private.StorageWeakRef(x.untyped_storage()) for x in in_place]
        self._graph, outputs, self.bytes = _record(graph, inputs, device)
        self._sort_outputs(outputs, inputs)
        del outputs
        for block in self.blocks:
            block.own_uses = private.storage_use_count(block.storage)

    def _sort_outputs(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        tensors = {n: x for n, x in enumerate(inputs) if isinstance(x, Tensor)}
        by_object = {id(x): n for n, x in tensors.items()}
        by_storage = {storage_id(x): n for n, x in tensors.items()}
        in_blocks: dict[int, dict[int, Tensor]] = defaultdict(dict)
        self._others: list[Any] = [None] * len(outputs)
        for number, x in enumerate(outputs):
            if not isinstance(x, Tensor):
                self._others[number] = x
            elif id(x) in by_object:
                self._others[number] = _ViewOfInput(by_object[id(x)], None)
            elif x.layout != torch.strided or x.is_conj() or x.is_neg():
                raise NotCapturable("one of its results is not plain strided memory")
            elif is_on_npu(x) and npu_device.has_private_format(x):
                raise NotCapturable("one of its results is in a private format")
            elif (position := by_storage.get(storage_id(x))) is not None:
                _require_one_type([x, base := inputs[position]])
                offset = x.storage_offset() - base.storage_offset()
                self._others[number] = _ViewOfInput(position, (x.shape, x.stride(), offset))
            elif is_on_npu(x):
                # Detached, so that no view keeps a base alive that would count as a holder.
                in_blocks[storage_id(x)][number] = x.detach()
            else:
                self._others[number] = x  # It follows from the CPU inputs, which are the same.
        for sharing in in_blocks.values():
            _require_one_type(sharing.values())
        self.blocks = [_Block(sharing) for sharing in in_blocks.values()]

    def held_outputs(self) -> list[int]:
        """For each block that a replay must not overwrite yet, the position of its first output."""
        return [block.first for block in self.blocks if block.is_held()]

    def replay(self, args: Sequence[Any], kept: Collection[int]) -> list[Any]:
        moving = ((buffer, args[n], buffer.stride()) for n, buffer in self._buffers.items())
        _copy_all((distinct_cells(a, steps), distinct_cells(b, steps)) for a, b, steps in moving)
        self._graph.replay()
        outputs = [x.clone() if isinstance(x, Tensor) else x for x in self._others]
        outputs = [x.of(args) if isinstance(x, _ViewOfInput) else x for x in outputs]
        copies = []
        for block in self.blocks:
            if block.first not in kept:
                for number, x in block.outputs.items():
                    outputs[number] = x.detach()
                continue
            copies.append((fresh := torch.empty_like(block.whole), block.whole))
            for number, x in block.outputs.items():
                outputs[number] = fresh.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        _copy_all(copies)
        return outputs


def is_on_npu(x: object) -> bool:
    return isinstance(x, Tensor) and not x.is_cpu


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def _require_one_type(sharing: Iterable[Tensor]) -> None:
    if len({x.dtype for x in sharing}) > 1:
        raise NotCapturable("one of its results views memory as another type")


def _record(graph: Compiled, inputs: list[object], device: torch.device) -> tuple[Any, Any, int]:
    """The NPUGraph, its outputs, and the bytes of its pool."""
    npu = npu_device.module()
    with npu.device(device):
        # Not `torch.npu.graph`, which leaves the wrong stream current when a capture fails.
        npu.synchronize()
        npu.empty_cache()  # A capture cannot use cached blocks, nor free them if it runs short.
        before, captured = npu.memory_reserved(), npu.NPUGraph()
        with npu.stream(_capture_stream(device)):
            # Other threads, such as a DataLoader's, may go on using the device.
            captured.capture_begin(capture_error_mode="thread_local")
            try:
                outputs = graph(list(inputs))
            finally:
                captured.capture_end()
        return captured, outputs, npu.memory_reserved() - before


_capture_stream = functools.cache(lambda device: npu_device.module().Stream(device))


def _copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each (destination, source), with one launch for the contiguous ones of each type."""
    batches = defaultdict(list)
    for destination, source in pairs:
        if destination.numel():
            is_plain = destination.is_contiguous() and destination.is_floating_point()
            key = destination.dtype if is_plain else id(destination)
            batches[key].append((destination, source))
    for batch in batches.values():
        if len(batch) == 1:
            Tensor.copy_(*batch[0])
        else:
            torch._foreach_copy_([pair[0] for pair in batch], [pair[1] for pair in batch])
