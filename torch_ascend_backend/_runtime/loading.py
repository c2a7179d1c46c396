"""Makes a Program callable: builds its kernels and binds each to its place in the graph."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any

from .. import _torch_private as private
from .._codegen.program import KernelPlan, Program
from .._options import Options
from ..fx_passes.graph.context import Constant
from ..kernels.notices import warn_once
from ..kernels.reasons import Cause
from ..kernels.target import Target
from . import recordings
from .replay import Replayer
from .table_site import site_for

_announced: set[str | None] = set()


class LoadedProgram:
    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        # AOTAutograd then hands over its list, so inputs can be freed early.
        self._boxed_call = True
        namespace: dict[str, Any] = {}
        with private.real_tensors():
            for name, value in program.objects.items():
                namespace[name] = (
                    value.data.to(value.device) if isinstance(value, Constant) else value
                )
        exec(compile(program.source, f"<ascend {program.phase} graph>", "exec"), namespace)
        if "torch.ops.npu." in program.source:
            # torch_npu's fused operators say this of their own results, to no user's benefit.
            warnings.filterwarnings("ignore", "Cannot create tensor with internal format")
        by_target: dict[Target, list[KernelPlan]] = defaultdict(list)
        for plan in program.kernels:
            by_target[plan.target].append(plan)
        sites = [
            site_for(program, plan, launcher, namespace, options)
            for target, plans in by_target.items()
            for plan, launcher in zip(plans, target.load([plan.kernel for plan in plans]))
        ]
        self.sites = sorted(sites, key=lambda site: site.plan.number)
        self._graph = namespace["graph"]
        self.replayer: Replayer | None = None
        if options.replay and program.replay:
            self._graph = self.replayer = Replayer(
                self._graph, program.replay, program.phase, self.sites, options
            )
        _announce_cpu_operators(program)

    def __call__(self, args: list[Any]) -> Any:
        if recordings.active:
            recordings.note_run(self)
        return self._graph(args)


def _announce_cpu_operators(program: Program) -> None:
    """Once for each line of the user's: the gradient of an operator needs no second notice."""
    moved = [
        op for op in program.eager_ops if op.reason.cause in (Cause.NO_NPU_KERNEL, Cause.CPU_OPS)
    ]
    is_new = program.phase == "forward" or any(op.line not in _announced for op in moved)
    _announced.update(op.line for op in moved)
    if moved and is_new:
        warn_once(
            f"these operators run on the CPU: {', '.join(sorted({op.op for op in moved}))}. "
            "They have no NPU kernel or are in cpu_ops. The rest of the model stays on the NPU."
        )
