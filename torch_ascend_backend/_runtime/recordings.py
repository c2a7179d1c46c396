"""Lets `explain` see which compiled graphs run. Global: a backward may have its own thread."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._codegen.program import EagerOp
from .._common.notices import Reason
from ..fx_passes.graph.context import Rewrite


@dataclass(eq=False)
class Recording:
    before_write: Callable[[Iterable[Any]], None]  # Given the inputs that a graph will change.
    runs: list[Any] = field(default_factory=list)  # A LoadedProgram for each call.
    uncompiled: list[EagerOp] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)  # Those that depend on the batch.
    has_skipped_padding: bool = False  # In a model's layers, and not only in its head.
    skipped: list[object] = field(default_factory=list)  # What Dynamo gave up on meanwhile.


active: list[Recording] = []


@contextlib.contextmanager
def record(before_write: Callable[[Iterable[Any]], None] = lambda _: None) -> Iterator[Recording]:
    recording = Recording(before_write)
    active.append(recording)
    try:
        yield recording
    finally:
        active.remove(recording)


def note_eager(what: str, phase: str, reason: Reason) -> None:
    for recording in active:
        recording.uncompiled.append(EagerOp(what, phase, reason, None))


def note_rewrite(pass_name: str, description: str) -> None:
    for recording in active:
        recording.rewrites.append(Rewrite(pass_name, description))


def note_skipped_rows(share: float, in_layers: bool) -> None:
    for recording in active:
        recording.has_skipped_padding |= in_layers and share > 0
    note_rewrite("padding", f"{share:.0%} of this batch's rows were skipped")
