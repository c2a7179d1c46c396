"""Guards a graph that changes its inputs against inputs that share memory.

AOTAutograd assumes that inputs which were separate when it traced are separate on every call.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from .._codegen.program import Compiled
from .._common.notices import Cause
from .._torch_private import has_storage
from . import recordings
from .support import span_of

_WHY = "an input that the graph changes shares memory with another, so all of it ran in eager"


class _Span(NamedTuple):
    start: int  # In bytes.
    end: int
    is_written: bool


def guarded(compiled: Compiled, captured: GraphModule, mutated: list[int]) -> Compiled:
    written = frozenset(mutated)

    def run(*args: object) -> Sequence[object]:
        for recording in recordings.active:
            recording.before_write(args[position] for position in mutated)
        if not _overlaps(args, written):
            return compiled(*args)
        recordings.note_eager("the whole graph", "forward", Cause.OVERLAP.because(_WHY))
        return captured(*args)

    return run


def _overlaps(args: Sequence[object], written: frozenset[int]) -> bool:
    tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor) and has_storage(x)}
    storages = {n: x.untyped_storage() for n, x in tensors.items()}
    # A storage that cannot be resized borrows its memory, from NumPy for one, and so may share it.
    separate = {storage._cdata for storage in storages.values() if storage.resizable()}
    if len(separate) == len(storages):
        return False

    spans: dict[Hashable, list[_Span]] = defaultdict(list)
    for position, x in tensors.items():
        if not x.numel():
            continue
        if type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta:
            memory: Hashable = x.device
            start = x.data_ptr()
        else:  # Subclasses may have no address: DDP also calls compiled graphs on fake tensors.
            memory = storages[position]._cdata
            start = int(x.storage_offset()) * x.itemsize
        spans[memory].append(_Span(start, start + span_of(x) * x.itemsize, position in written))
    return any(map(_collide, spans.values()))


def _collide(spans: list[_Span]) -> bool:
    """In order of their first byte, so that a flat buffer of many parameters is quick to check."""
    furthest = 0
    furthest_written = 0
    for span in sorted(spans):
        if span.start < (furthest if span.is_written else furthest_written):
            return True
        furthest = max(furthest, span.end)
        if span.is_written:
            furthest_written = max(furthest_written, span.end)
    return False
