"""A compiled graph as plain data, which can be pickled."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ._report import EagerOp
from .fx_passes.context import Rewrite
from .kernels.ir import Kernel
from .kernels.target import Target


@dataclass
class KernelPlan:
    """For kernel N, the source defines `launch_N` and `original_N`, which take and give the same.

    Loading adds `run_N`, the built kernel, and `kernel_N`, which is what the graph calls.
    """

    number: int
    kernel: Kernel
    target: Target
    operators: list[tuple[str, str | None]]  # Each with its source line.
    updated: list[int]  # The positions of the arguments that it overwrites.
    ends_because: list[str]
    original_source: str  # A module that defines only `original_N`.


@dataclass
class Program:
    phase: str
    source: str  # A module whose `graph(args)` empties the list of inputs and gives the outputs.
    objects: dict[str, Any]  # What the source names but cannot spell: constants and subgraphs.
    kernels: list[KernelPlan]
    eager_ops: list[EagerOp]
    rewrites: list[Rewrite] = field(default_factory=list)
    graph_break: tuple[str, str | None] | None = None
