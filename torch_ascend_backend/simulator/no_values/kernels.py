"""Runs only the part of a generated kernel that reads no unset tensor."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from ...kernels.ascend.emit.forms import rebuilt_nest
from ...kernels.host.target import HostTarget
from ...kernels.ir import Kernel, Load, LoopNest
from ...kernels.ir.walk import reachable
from ...kernels.target import BuildError, Launcher
from . import checks, notices, values

Positions = frozenset[int]  # Of buffers, among the kernel's arguments.


class PartialKernel:
    """A launcher over host views. It builds C only when it has something to compute."""

    def __init__(self, kernel: Kernel) -> None:
        checks.excuse_kernels()
        self._kernel = kernel
        self._written = frozenset(map(kernel.buffers.index, kernel.written()))
        self._launcher_for = functools.cache(self._build)
        self._tainted_by = functools.cache(self._find_tainted)

    def __call__(self, *arguments: Tensor | float) -> None:
        views = {at: value for at, value in enumerate(arguments) if isinstance(value, Tensor)}
        unset = frozenset(at for at in views if values.is_unset(views[at], is_device=True))
        if unset:
            notices.note_skipped()
        tainted = self._tainted_by(unset)
        computable = self._written - tainted
        to_make_up = [views[at].detach() for at in (self._written & tainted) - unset]

        if any(map(values.can_steer, to_make_up)):
            notices.note_steering("a generated kernel")
            unset_views = {at: views[at] for at in unset}
            if values.can_stand_in_for(unset_views.values()):
                self._run_on_stand_ins(arguments, unset_views)
                # That has written every result, but floats may now be infinite.
                computable = frozenset()
                to_make_up = [view for view in to_make_up if view.is_floating_point()]

        if computable:
            self._launcher_for(computable)(*arguments)
        for view in to_make_up:
            values.make_up(view)

    def _run_on_stand_ins(
        self, arguments: Sequence[Tensor | float], unset: dict[int, Tensor]
    ) -> None:
        with values.computing():
            stand_ins = {at: _stand_in(view) for at, view in unset.items()}
        replaced = [stand_ins.get(at, value) for at, value in enumerate(arguments)]
        self._launcher_for(self._written)(*replaced)

    def _find_tainted(self, unset: Positions) -> Positions:
        """The buffers that are unset, and those that are computed from them."""
        buffers = self._kernel.buffers
        tainted = {buffers[at] for at in unset}
        for nest in self._kernel.nests():
            for write in nest.all_writes():
                sources = reachable([write.value])
                if any(isinstance(x, Load) and x.buffer in tainted for x in sources):
                    tainted.add(write.buffer)
        return frozenset(map(buffers.index, tainted))

    def _build(self, written: Positions) -> Launcher:
        """The kernel, cut down to what computes those buffers."""
        kernel = self._kernel
        kept = {kernel.buffers[at] for at in written}

        def only_kept(stage: list[LoopNest]) -> Iterator[LoopNest]:
            for nest in stage:
                if writes := [write for write in nest.all_writes() if write.buffer in kept]:
                    yield rebuilt_nest(nest, nest.axes, writes, nest.lane)

        if written != self._written:
            stages = [list(only_kept(stage)) for stage in kernel.stages]
            kernel = dataclasses.replace(kernel, stages=stages)
        (built,) = HostTarget().load([kernel])
        if isinstance(built, BuildError):
            raise built
        return built


def _stand_in(view: Tensor) -> Tensor:
    """Random memory that covers every address which the kernel may reach through `view`."""
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride()))
    return values.noise(max(span, 0), signed=True).to(view.dtype)
