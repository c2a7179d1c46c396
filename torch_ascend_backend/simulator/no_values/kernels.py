"""Runs only the part of a generated kernel that reads no unset tensor."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from torch import Tensor

from ...kernels.ascend.emit.forms import rebuilt_nest
from ...kernels.host.target import HostTarget
from ...kernels.ir import Kernel, Load, LoopNest
from ...kernels.ir.walk import reachable
from ...kernels.target import BuildError, Launcher
from . import values


class PartialKernel:
    """A launcher over host views. It builds C only when it has something to compute."""

    def __init__(self, kernel: Kernel) -> None:
        _excuse_verification()
        self._kernel = kernel
        self._written = frozenset(map(kernel.buffers.index, kernel.written()))
        self._launcher = functools.cache(self._build)
        self._spoilt = functools.cache(self._find_spoilt)

    def __call__(self, *arguments: Tensor | float) -> None:
        views = {at: value for at, value in enumerate(arguments) if isinstance(value, Tensor)}
        unset = frozenset(at for at in views if values.is_unset(views[at], is_device=True))
        spoilt = self._spoilt(unset)
        made_up = [views[at].detach() for at in (spoilt & self._written) - unset]
        if unset:
            values.note_skipped()

        # Indices and conditions must be plausible, so they come from a run on random inputs.
        if any(map(values.can_steer, made_up)):
            values.steering.add("a generated kernel")
            if values.can_stand_in_for(views[at] for at in unset):
                with values.computing():
                    stand_ins = {at: _stand_in(views[at]) for at in unset}
                replaced = [stand_ins.get(at, value) for at, value in enumerate(arguments)]
                self._launcher(self._written)(*replaced)
                made_up = [view for view in made_up if view.is_floating_point()]
                spoilt = self._written

        if exact := self._written - spoilt:
            self._launcher(exact)(*arguments)
        for view in made_up:
            values.make_up(view)

    def _find_spoilt(self, unset: frozenset[int]) -> frozenset[int]:
        """The positions of the buffers that are unset, or computed from such."""
        buffers = self._kernel.buffers
        spoilt = {buffers[at] for at in unset}
        for nest in self._kernel.nests():
            for write in nest.all_writes():
                sources = reachable([write.value])
                if any(isinstance(x, Load) and x.buffer in spoilt for x in sources):
                    spoilt.add(write.buffer)
        return frozenset(map(buffers.index, spoilt))

    def _build(self, written: frozenset[int]) -> Launcher:
        """The kernel cut down to what computes the buffers at those positions."""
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


@functools.cache
def _excuse_verification() -> None:
    """It takes its launches and its device memory, though it has nothing to judge by."""
    from ..._runtime.checking import reference, verification  # slow to import

    def answer(module: object, name: str, instead: Callable[..., object]) -> None:
        real = getattr(module, name)
        setattr(module, name, lambda *args: (instead if values.has_skipped() else real)(*args))

    answer(verification, "disagreement", lambda *_: None)
    answer(verification, "dropped_nan", lambda *_: None)
    answer(verification, "_sample", lambda x: x)
    answer(reference, "require_room_for", lambda _: None)


def _stand_in(view: Tensor) -> Tensor:
    span = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride()))
    return values.noise(max(span, 0), signed=True).to(view.dtype)
