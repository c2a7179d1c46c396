"""One NPUGraph of a compiled graph: where its inputs must be, and how its outputs are handed out.

A replay overwrites the outputs of the last. They are *lent*, with no copy, and the capture is not
replayed while anything still holds one. Those that callers are known to keep are copied instead.
"""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _torch_private as private
from ..._codegen.program import Compiled
from .. import npu_device
from ..support import Device, copied, distinct_elements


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
        self.outputs = outputs  # By position.
        self.first = min(outputs)
        some = outputs[self.first]
        self.storage = some.untyped_storage()
        self.address = self.storage.data_ptr()
        elements = self.storage.nbytes() // some.element_size()
        self.whole = some.as_strided([elements], [1], 0)
        self.uses_by_capture = 0  # Any more references to the storage are a caller's.

    def is_held(self) -> bool:
        is_shared = private.storage_use_count(self.storage) > self.uses_by_capture
        return is_shared or self.storage.data_ptr() != self.address


class Capture:
    def __init__(self, graph: Compiled, args: list[Any], moving: list[int], device: Device) -> None:
        """Nothing is run. The inputs at `moving` get buffers; the others are read in place."""
        self._buffers = {n: copied(args[n], args[n].stride(), device) for n in moving}
        inputs = [self._buffers.get(position, x) for position, x in enumerate(args)]
        in_place = (x for n, x in enumerate(args) if is_on_npu(x) and n not in moving)
        self._read_in_place = [private.StorageWeakRef(x.untyped_storage()) for x in in_place]
        self._graph, outputs, self.bytes = _record(graph, inputs, device)
        self._sort_outputs(outputs, inputs)
        del outputs
        for block in self.blocks:
            block.uses_by_capture = private.storage_use_count(block.storage)

    def _sort_outputs(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Into blocks of the capture's memory, and others: views of inputs, and host values."""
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
                base = inputs[position]
                _require_one_type([x, base])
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

    def is_stale(self) -> bool:
        """Whether an input that it reads in place has been freed."""
        return any(storage.expired() for storage in self._read_in_place)

    def held_outputs(self) -> list[int]:
        """For each block that a replay must not overwrite yet, the position of its first output."""
        return [block.first for block in self.blocks if block.is_held()]

    def replay(self, args: Sequence[Any], kept: Collection[int]) -> list[Any]:
        """Blocks whose first output is in `kept` are copied, and the rest are lent."""
        _copy_all(_distinct_pair(buffer, args[n]) for n, buffer in self._buffers.items())
        self._graph.replay()
        outputs = [x.clone() if isinstance(x, Tensor) else x for x in self._others]
        outputs = [x.of(args) if isinstance(x, _ViewOfInput) else x for x in outputs]
        copies = []
        for block in self.blocks:
            if block.first not in kept:
                for number, x in block.outputs.items():
                    outputs[number] = x.detach()
                continue
            fresh = torch.empty_like(block.whole)
            copies.append((fresh, block.whole))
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
        before = npu.memory_reserved()
        captured = npu.NPUGraph()
        pool = npu.graph_pool_handle()
        with npu.stream(_capture_stream(device)):
            # Other threads, such as a DataLoader's, may go on using the device.
            captured.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = graph(list(inputs))
            finally:
                _end_capture(captured, pool)
        return captured, outputs, npu.memory_reserved() - before


def _end_capture(captured: Any, pool: tuple[int, int]) -> None:
    """If CANN refuses the capture, leave the device fit to run the graph launch by launch.

    `replay_plan.py` avoids each refusal that we know of. After any other, torch_npu before 2.13
    still takes its allocator and its generator to be capturing, and every later dropout raises.
    Dropping those releases retires this.
    """
    try:
        captured.capture_end()
    except RuntimeError:
        npu = npu_device.module()
        extension = sys.modules["torch_npu"]._C
        for name in ("_npu_endAllocateCurrentStreamToPool", "_npu_endAllocateToPool"):
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(extension, name)(npu.current_device(), pool)
        extension._npu_releasePool(npu.current_device(), pool)
        empty = npu.NPUGraph()  # Only a capture that ends well resets the generator.
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    return npu_device.module().Stream(device)


def _distinct_pair(buffer: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Without the elements that a stride of 0 repeats, to which nothing can be copied."""
    strides = buffer.stride()
    return distinct_elements(buffer, strides), distinct_elements(given, strides)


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
            destinations, sources = zip(*batch)
            torch._foreach_copy_(destinations, sources)
