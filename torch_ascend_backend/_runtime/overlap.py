"""Guards a graph that changes its inputs against inputs that share memory.

AOTAutograd assumes that inputs which were separate when it traced are separate on every call.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch.fx import GraphModule

from .._codegen.program import Compiled
from .._torch_private import has_storage
from ..kernels.notices import Cause
from . import recordings
from .support import span_of

_Span = tuple[int, int, bool]  # The first byte, the end, and whether it is written.
_WHY = "an input that the graph changes shares memory with another, so all of it ran in eager"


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
    tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
    storages = {n: x.untyped_storage() for n, x in tensors.items() if has_storage(x)}
    # A storage that cannot be resized borrows its memory, from NumPy for one, and so may share it.
    if len({own._cdata for own in storages.values() if own.resizable()}) == len(storages):
        return False
    spans: dict[Hashable, list[_Span]] = defaultdict(list)
    for position, storage in storages.items():
        if (x := tensors[position]).numel():
            # Subclasses may have no address: DDP also calls compiled graphs on fake tensors.
            is_real = type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_meta
            start = x.data_ptr() if is_real else int(x.storage_offset()) * x.itemsize
            span = start, start + span_of(x) * x.itemsize, position in written
            spans[x.device if is_real else storage._cdata].append(span)
    return any(map(_collide, spans.values()))


def _collide(spans: list[_Span]) -> bool:
    # In order of their first byte, so that a flat buffer of many parameters is quick to check.
    any_end = written_end = 0
    for start, end, is_written in sorted(spans):
        if start < (any_end if is_written else written_end):
            return True
        any_end, written_end = max(any_end, end), max(written_end, end * is_written)
    return False
