"""A compiled graph as plain data, which can be pickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._common.notices import Reason
from ..fx_passes.fusion.groups import Table
from ..fx_passes.graph.context import Rewrite
from ..kernels.ir import Kernel
from ..kernels.target import Target

Compiled = Callable[..., Sequence[object]]


@dataclass(frozen=True)
class EagerOp:
    """An operator that is in no kernel, and why."""

    op: str
    phase: str
    reason: Reason
    line: str | None
    bytes: int = field(default=0, compare=False)  # Read and written, at the sizes first traced.


@dataclass(eq=False)
class KernelPlan:
    """What the runtime needs to know of one kernel.

    For kernel N, the source defines `launch_N` and `original_N`, with the same arguments and
    results. So has `original_N_vendor`, if there is a vendor operator. Loading adds `run_N`, the
    built kernel, and `kernel_N`, which is what the graph calls.
    """

    number: int
    kernel: Kernel
    target: Target
    device: torch.device
    operators: list[tuple[str, str | None]]  # Each with its source line.
    updated: list[int]  # The positions of the arguments that it overwrites.
    ends_because: list[str]
    vendor: str | None  # The operators of torch_npu that `original_N_vendor` uses.
    is_dynamic: bool  # Whether its sizes can change from call to call.
    coarsest: torch.dtype  # The least precise type that its operators round to in eager.
    table: Table | None = None  # If so, the graph calls `kernel_N_table`, with lists.


@dataclass
class ReplayPlan:
    """What capturing a graph needs to know of it."""

    device: torch.device
    obstacle: str | None  # Why it can never be captured.
    mutated: list[int]  # The positions of the inputs that it changes.
    returned: int  # How many outputs the caller sees. The rest are saved for the backward.


@dataclass
class Program:
    """One compiled forward or backward."""

    phase: str
    source: str  # A module whose `graph(args)` empties the list of inputs and gives the outputs.
    objects: dict[str, Any]  # What the source names but cannot spell: constants and subgraphs.
    kernels: list[KernelPlan]
    eager_ops: list[EagerOp]
    rewrites: list[Rewrite] = field(default_factory=list)
    graph_break: tuple[str, str | None] | None = None  # Why the graph ends, and at which line.
    replay: ReplayPlan | None = None  # None unless it launches something on an NPU.
