"""Makes a Program callable: builds its kernels and binds each to its place in the graph."""

import inspect
import warnings
from collections import defaultdict

from .._codegen.program import KernelPlan, Program
from .._common.notices import Cause, warn_once
from ..fx_passes.graph.context import Options, loaded
from ..fx_passes.ops.attention import memo
from ..kernels.target import Target
from . import early_stop, recordings
from .interrupts import Interrupts
from .kernel_site import KernelSite, Names
from .replay.replayer import Replayer
from .table_site import TableSite

_announced: set[str | None] = set()


class LoadedProgram:
    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        # AOTAutograd then hands over its list, so inputs can be freed early.
        self._boxed_call = True
        namespace = loaded(program.objects)
        exec(compile(program.source, f"<ascend {program.phase} graph>", "exec"), namespace)
        if "torch.ops.npu." in program.source:
            # torch_npu's fused operators say this of their own results, to no user's benefit.
            warnings.filterwarnings("ignore", "Cannot create tensor with internal format")
        self._interrupts = Interrupts()
        self._updates = any(plan.updated for plan in program.kernels)
        self._reads_a_mask = any(op.op.endswith("attention_plan") for op in program.eager_ops)
        self.sites = _sites_of(program, namespace, options, self._interrupts)
        self._graph = namespace["graph"]
        self.pauses = inspect.isgeneratorfunction(self._graph)
        if self.pauses:
            self._graph = early_stop.until_its_pause(self._graph)
        self.replayer: Replayer | None = None
        if options.replay and program.replay:
            self._graph = self.replayer = Replayer(self._graph, program, self.sites, options)
        _announce_cpu_operators(program)

    def __call__(self, args: list[object]) -> object:
        for recording in recordings.active:
            recording.runs.append(self)
        if self._reads_a_mask:
            memo.note_forward(self, args)
        if not self._updates:
            return self._graph(args)
        with self._interrupts.raised_at_the_end():
            return self._graph(args)


def _sites_of(
    program: Program, namespace: Names, options: Options, interrupts: Interrupts
) -> list[KernelSite]:
    """A target is given all of its kernels at once, so that it can build them side by side."""
    by_target: dict[Target, list[KernelPlan]] = defaultdict(list)
    for plan in program.kernels:
        by_target[plan.target].append(plan)
    sites = []
    for target, plans in by_target.items():
        launchers = target.load([plan.kernel for plan in plans])
        for plan, launcher in zip(plans, launchers):
            kind = TableSite if plan.table else KernelSite
            sites.append(kind(program, plan, launcher, namespace, options, interrupts))
    return sorted(sites, key=lambda site: site.plan.number)


def _announce_cpu_operators(program: Program) -> None:
    """Once for each line of the user's: the gradient of an operator needs no second notice."""
    causes = Cause.NO_NPU_KERNEL, Cause.CPU_OPS
    moved = [op for op in program.eager_ops if op.reason.cause in causes]
    is_new = program.phase == "forward" or any(op.line not in _announced for op in moved)
    _announced.update(op.line for op in moved)
    if moved and is_new:
        warn_once(
            f"these operators run on the CPU: {', '.join(sorted({op.op for op in moved}))}. "
            "They have no NPU kernel or are in cpu_ops. The rest of the model stays on the NPU."
        )
