"""Guards a graph that changes its inputs against inputs that share memory.

AOTAutograd assumes that inputs which were separate when it traced are separate on every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import _recording
from ._report import EagerOp

_REASON = "an input that the graph changes shares memory with another, so all of it ran in eager"


def guarded(compiled: Callable[..., Any], captured: GraphModule, mutated: list[int]) -> Any:
    def run(*args: Any) -> Any:
        for recording in _recording.active:
            recording.before_write(args[position] for position in mutated)
        if not _overlaps(args, mutated):
            return compiled(*args)
        for recording in _recording.active:
            recording.uncompiled.append(EagerOp("the whole graph", "forward", _REASON, None))
        return captured(*args)

    return run


def _overlaps(args: Sequence[Any], mutated: list[int]) -> bool:
    # By storage, not by address: DDP also calls compiled graphs on fake tensors.
    storages = [
        x.untyped_storage()._cdata
        if isinstance(x, torch.Tensor) and torch._C._has_storage(x)
        else -position - 1
        for position, x in enumerate(args)
    ]
    if len(set(storages)) == len(storages):
        return False
    sharing: dict[int, list[int]] = {}
    for position, storage in enumerate(storages):
        sharing.setdefault(storage, []).append(position)
    for storage in {storages[position] for position in mutated}:
        # In order of their first byte, so that a flat buffer of many parameters is quick to check.
        spans = sorted((*_span(args[n]), n in mutated) for n in sharing[storage] if storage >= 0)
        any_end = written_end = 0
        for start, end, is_written in (span for span in spans if span[0] < span[1]):
            if start < (any_end if is_written else written_end):
                return True
            any_end, written_end = max(any_end, end), max(written_end, end * is_written)
    return False


def _span(x: torch.Tensor) -> tuple[int, int]:
    start = int(x.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return start * x.element_size(), (start + (length if x.numel() else 0)) * x.element_size()
