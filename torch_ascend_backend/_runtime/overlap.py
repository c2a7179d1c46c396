"""Guards a graph that changes its inputs against inputs that share memory.

AOTAutograd assumes that inputs which were separate when it traced are separate on every call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from .._codegen.program import EagerOp
from .._torch_private.basics import has_storage
from ..kernels.reasons import Cause
from . import recordings

_Compiled = Callable[..., Sequence[object]]
_REASON = Cause.OVERLAP.because(
    "an input that the graph changes shares memory with another, so all of it ran in eager"
)


class _Span(NamedTuple):
    start: int
    end: int
    is_written: bool


def guarded(compiled: _Compiled, captured: GraphModule, mutated: list[int]) -> _Compiled:
    written = frozenset(mutated)

    def run(*args: object) -> Sequence[object]:
        for recording in recordings.active:
            recording.before_write(args[position] for position in mutated)
        if not _overlaps(args, written):
            return compiled(*args)
        for recording in recordings.active:
            recording.uncompiled.append(EagerOp("the whole graph", "forward", _REASON, None))
        return captured(*args)

    return run


def _overlaps(args: Sequence[object], written: frozenset[int]) -> bool:
    tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
    storages = {n: x.untyped_storage() for n, x in tensors.items() if has_storage(x)}
    # A storage that cannot be resized borrows its memory, from NumPy for one, and so may share it.
    if len({own._cdata for own in storages.values() if own.resizable()}) == len(storages):
        return False
    spans: dict[Hashable, list[_Span]] = defaultdict(list)
    for position, storage in storages.items():
        if (x := tensors[position]).numel():
            space, start = _location(x, storage)
            spans[space].append(_Span(start, start + _extent(x), position in written))
    return any(map(_collide, spans.values()))


def _location(x: torch.Tensor, storage: torch.UntypedStorage) -> tuple[Hashable, int]:
    """An address space, and where in it `x` starts."""
    # Subclasses may have no address: DDP also calls compiled graphs on fake tensors.
    if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta:
        return x.device, x.data_ptr()
    return storage._cdata, int(x.storage_offset()) * x.element_size()


def _extent(x: torch.Tensor) -> int:
    if x.is_contiguous():
        return x.numel() * x.element_size()
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return (last + 1) * x.element_size()


def _collide(spans: list[_Span]) -> bool:
    # In order of their first byte, so that a flat buffer of many parameters is quick to check.
    any_end = written_end = 0
    for start, end, is_written in sorted(spans):
        if start < (any_end if is_written else written_end):
            return True
        any_end = max(any_end, end)
        if is_written:
            written_end = max(written_end, end)
    return False
