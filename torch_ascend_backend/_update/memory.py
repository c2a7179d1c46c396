"""Which tensors a table's kernel may read and write as plain runs of memory."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.npu_device import has_private_format
from .._runtime.support import is_plain, obstacle_to_kernels, span_of

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_CLASSES = frozenset({Tensor, torch.nn.Parameter})


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]


def sharding_of(x: Tensor) -> Sharding | None:
    """That of a DTensor, such as one of FSDP2's weights."""
    if type(x) in _PLAIN_CLASSES:
        return None
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or type(x) is not module.DTensor:
        return None
    return Sharding(x.device_mesh, x.placements)  # type: ignore[attr-defined]


def local_parts(tensors: list[Tensor]) -> list[Tensor]:
    """What this rank holds of each. Gradients must be off, or they would be views."""
    if _PLAIN_CLASSES.issuperset(map(type, tensors)):
        return tensors
    return [x.to_local() if sharding_of(x) else x for x in tensors]  # type: ignore[attr-defined]


def is_sharded_simply(x: Tensor) -> bool:
    """Whether what this rank holds are elements of `x`, and not terms of a pending sum."""
    sharding = sharding_of(x)
    return sharding is None or not any(placement.is_partial() for placement in sharding.placements)


def why_not_vectors(tensors: list[Tensor], parts: list[Tensor]) -> str | None:
    """Why one loop cannot walk all of these together, each in the order of its memory.

    `parts` are their local parts. This runs for every weight at every step, so it has a short cut.
    """
    if parts is not tensors:
        sharding = sharding_of(tensors[0])
        is_alike = all(sharding_of(x) == sharding for x in tensors[1:])
        if not is_alike or not is_sharded_simply(tensors[0]):
            return "are not sharded alike"
    return None if _are_alike_and_contiguous(parts) else _why_not_packed(parts)


def _are_alike_and_contiguous(parts: list[Tensor]) -> bool:
    first = parts[0]
    shape = first.shape
    dtype = first.dtype
    device = first.device
    try:
        for x in parts:
            if type(x) not in _PLAIN_CLASSES or not x.data_ptr() or x.is_neg():
                return False
            if x.dtype is not dtype or x.shape != shape or x.device != device:
                return False
            if not x.is_contiguous():
                return False
    except RuntimeError:  # It has no address.
        return False
    return dtype in _TYPES and not (device.type == "npu" and has_private_format(*parts))


def _why_not_packed(parts: list[Tensor]) -> str | None:
    first, *others = parts
    for x in parts:
        if type(x) not in _PLAIN_CLASSES or not is_plain(x) or obstacle_to_kernels(x):
            return "are sparse, of a subclass or in a private format"
    if first.dtype not in _TYPES:
        return f"are of type {first.dtype}"
    for x in others:
        if x.shape != first.shape or x.dtype != first.dtype or x.device != first.device:
            return "differ in shape, type or device"
    if all(x.is_contiguous() for x in parts):
        return None
    if not _is_packed(first) or any(x.stride() != first.stride() for x in others):
        return "have gaps, or differ in layout"
    return None


def _is_packed(x: Tensor) -> bool:
    """Whether its elements fill a run of memory, in any order."""
    slowest_first = sorted(range(x.dim()), key=x.stride, reverse=True)
    return x.permute(slowest_first).is_contiguous()


def sharing_memory(rows: Sequence[Sequence[Tensor]]) -> set[int]:
    """The positions of the rows that have a tensor whose memory another tensor reaches too."""
    spans = []
    for position, row in enumerate(rows):
        for x in row:
            try:
                start = x.data_ptr()
            except RuntimeError:  # It is sparse, or wraps other tensors.
                continue
            size = x.nbytes if x.is_contiguous() else span_of(x) * x.itemsize
            if start and size:
                spans.append((x.get_device(), start, start + size, position))

    # In order of address, a span overlaps an earlier one if it starts before the furthest end.
    shared: set[int] = set()
    furthest = (-2, 0)  # A device and an address. The CPU is -1.
    furthest_row = 0
    for device, start, end, position in sorted(spans):
        if (device, start) < furthest:
            shared |= {position, furthest_row}
        if (device, end) > furthest:
            furthest = device, end
            furthest_row = position
    return shared
