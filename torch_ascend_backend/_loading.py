"""Makes a Program callable: builds its kernels and binds each to its place in the graph."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from . import _recording
from . import _torch_private as private
from ._kernel_site import KernelSite
from ._options import Options
from ._program import KernelPlan, Program
from .fx_passes.context import Constant
from .kernels.target import Target


class LoadedProgram:
    def __init__(self, program: Program, options: Options) -> None:
        self.program = program
        self._boxed_call = (
            True  # AOTAutograd then hands over its list, so inputs can be freed early.
        )
        namespace: dict[str, Any] = {}
        with private.real_tensors():
            for name, value in program.objects.items():
                namespace[name] = (
                    value.data.to(value.device) if isinstance(value, Constant) else value
                )
        exec(compile(program.source, f"<ascend {program.phase} graph>", "exec"), namespace)
        by_target: dict[Target, list[KernelPlan]] = defaultdict(list)
        for plan in program.kernels:
            by_target[plan.target].append(plan)
        sites = [
            KernelSite(plan, launcher, namespace, options)
            for target, plans in by_target.items()
            for plan, launcher in zip(plans, target.load([plan.kernel for plan in plans]))
        ]
        self.sites = sorted(sites, key=lambda site: site.plan.number)
        self._graph = namespace["graph"]

    def __call__(self, args: list[Any]) -> Any:
        if _recording.active:
            _recording.note_run(self)
        return self._graph(args)
