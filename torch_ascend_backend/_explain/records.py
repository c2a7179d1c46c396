"""What `explain` finds out about one step, as plain data."""

import dataclasses
from dataclasses import dataclass

from .._codegen.program import EagerOp
from .._tracing.skipped import Uncompiled
from ..fx_passes.graph.context import Rewrite


@dataclass(frozen=True)
class KernelLaunch:
    name: str
    phase: str
    target: str
    ops: list[str]
    source: str = dataclasses.field(repr=False)
    lines: list[str]
    ends_because: list[str]
    choice: str | None


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    line: str | None


@dataclass(frozen=True)
class Replay:
    """One call of a graph that was compiled with `replay`."""

    phase: str
    replayed: bool
    reason: str | None  # Why not.


@dataclass(frozen=True)
class Records:
    kernels: list[KernelLaunch]
    eager_ops: list[EagerOp]
    rewrites: list[Rewrite]
    graph_breaks: list[GraphBreak]
    replays: list[Replay]
    uncompiled: list[Uncompiled]
