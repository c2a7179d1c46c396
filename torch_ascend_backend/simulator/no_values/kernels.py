"""Runs only the part of a generated kernel that reads no unset tensor."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable

from torch import Tensor

from torch_ascend_backend.kernels.host.target import HostTarget
from torch_ascend_backend.kernels.ir import Kernel, Load, Sweep, Value
from torch_ascend_backend.kernels.target import BuildError, Launcher
from torch_ascend_backend.simulator.no_values import checks, values


class PartialKernel:
    """A launcher over host views. It builds C only when it has something to compute."""

    def __init__(self, kernel: Kernel) -> None:
        checks.install()
        self._kernel = kernel
        self._written = frozenset(map(kernel.buffers.index, kernel.written()))
        self._launcher = functools.cache(self._build)
        self._spoilt = functools.cache(self._find_spoilt)

    def __call__(self, *arguments: Tensor | float) -> None:
        views = {n: x for n, x in enumerate(arguments) if isinstance(x, Tensor)}
        unset = frozenset(n for n, view in views.items() if values.is_unset(view, is_device=True))
        spoilt = self._spoilt(unset)
        made_up = [views[n].detach() for n in (spoilt & self._written) - unset]
        if unset:
            values.note_skipped()
        if any(map(values.can_steer, made_up)):
            values.note_steering("a generated kernel")
            if values.can_stand_in_for(views[n] for n in unset):
                with values.computing():
                    stand_ins = {n: _stand_in(views[n]) for n in unset}
                self._launcher(self._written)(*(stand_ins.get(*x) for x in enumerate(arguments)))
                made_up = [view for view in made_up if view.is_floating_point()]
                spoilt = self._written
        if exact := self._written - spoilt:
            self._launcher(exact)(*arguments)
        for view in made_up:
            values.make_up(view)

    def _find_spoilt(self, unset: frozenset[int]) -> frozenset[int]:
        """The positions of the buffers that are unset, or computed from such."""
        buffers = self._kernel.buffers
        spoilt = {buffers[n] for n in unset}
        for nest in self._kernel.nests():
            for write in nest.all_writes():
                sources = _needed_by([write.value])
                if any(isinstance(x, Load) and x.buffer in spoilt for x in sources):
                    spoilt.add(write.buffer)
        return frozenset(map(buffers.index, spoilt))

    def _build(self, written: frozenset[int]) -> Launcher:
        kernel = self._kernel if written == self._written else _writing_only(self._kernel, written)
        (built,) = HostTarget().load([kernel])
        if isinstance(built, BuildError):
            raise built
        return built


def _stand_in(view: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride()))
    return values.noise(max(span, 0), signed=True).to(view.dtype)


def _needed_by(results: Iterable[Value]) -> set[Value]:
    found: set[Value] = set()
    waiting = list(results)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.operands
    return found


def _writing_only(kernel: Kernel, positions: frozenset[int]) -> Kernel:
    kernel = copy.deepcopy(kernel)
    kept = {kernel.buffers[n] for n in positions}
    for nest in kernel.nests():
        nest.writes = [write for write in nest.writes if write.buffer in kept]
        for sweep in nest.sweeps:
            sweep.writes = [write for write in sweep.writes if write.buffer in kept]
        needed = _needed_by(write.value for write in nest.all_writes())
        for sweep in nest.sweeps:
            sweep.values = [value for value in sweep.values if value in needed]
            sweep.reductions = [value for value in sweep.reductions if value in needed]
        nest.body = [
            step
            for step in nest.body
            if (step.writes or step.reductions if isinstance(step, Sweep) else step in needed)
        ]
    kernel.stages = [[nest for nest in stage if nest.all_writes()] for stage in kernel.stages]
    return kernel
