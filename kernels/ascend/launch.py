"""Picks a kernel's programs for the sizes of each call, and runs them on the NPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..ir import Kernel, Spare
from ..target import BuildError, emitter_fault
from .chips import Chip
from .driver import Driver, Run, shared_driver
from .emit.tiling import Style
from .emit.triton_emitter import Program, emit
from .limits import objection

_REMEMBERED_SHAPES = 1024
_TYPICAL = 1024  # A size.


def programs_for(
    kernel: Kernel, sizes: Sequence[int], chip: Chip, style: Style = Style.FULL
) -> list[Program]:
    """The launches of one call, in order: none, if it has nothing to do."""
    named = dict(zip(kernel.sizes, sizes))
    if reason := objection(kernel, chip, named):
        raise BuildError(reason)
    try:
        return emit(kernel, named, chip, style)
    except BuildError:
        raise
    except Exception as error:
        raise emitter_fault(error) from error


def rival_of(kernel: Kernel, chip: Chip) -> Kernel | None:
    """The kernel tiled another way, if only a device can tell which way is quicker."""
    rival, sizes = dataclasses.replace(kernel, is_rival=True), dict.fromkeys(kernel.sizes, _TYPICAL)
    ours, theirs = ([program.key for program in emit(own, sizes, chip)] for own in (kernel, rival))
    is_shared = any(isinstance(buffer, Spare) for buffer in kernel.buffers)
    return rival if is_shared or ours != theirs else None


def with_plain_scalars(kernel: Kernel, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton takes a scalar's type from its value, so 2 must not stand for 2.0, nor True for 1."""
    first = len(arguments) - len(kernel.scalars)
    pairs = zip(kernel.scalars, arguments[first:])
    return *arguments[:first], *(float(x) if s.dtype == "float32" else int(x) for s, x in pairs)


class KernelLauncher:
    def __init__(self, kernel: Kernel, chip: Chip, driver: Driver | None = None) -> None:
        self._kernel, self._chip, self._driver = kernel, chip, driver or shared_driver()
        self._sizes = slice(len(kernel.buffers), len(kernel.buffers) + len(kernel.sizes))
        self._ready: dict[tuple[int, tuple[int, ...]], list[tuple[Run, int]]] = {}

    def __call__(self, *arguments: Any) -> None:
        device = arguments[0].get_device()
        if device != self._driver.current_device():
            with self._driver.on_device(device):
                return self(*arguments)
        if self._kernel.scalars:
            arguments = with_plain_scalars(self._kernel, arguments)
        key = device, arguments[self._sizes]
        launches = self._ready.get(key)
        if launches is None:
            if len(self._ready) >= _REMEMBERED_SHAPES:
                self._ready.clear()
            launches = self._ready[key] = self._prepare(device, arguments)
        for run, grid in launches:
            run(grid, arguments)

    def _prepare(self, device: int, arguments: tuple[Any, ...]) -> list[tuple[Run, int]]:
        """Every stage is compiled before any runs, so a failure leaves the tensors untouched."""
        errors = []
        for style in (Style.FULL, Style.CAUTIOUS):
            programs = programs_for(self._kernel, arguments[self._sizes], self._chip, style)
            try:
                return [(self._driver.compile(p, device, arguments), p.grid) for p in programs]
            except BuildError as error:
                errors.append(error)
        raise errors[0]
