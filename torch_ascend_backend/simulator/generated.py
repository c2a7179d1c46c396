"""Runs generated kernels on the simulated device: as C, as Triton, or from the last IR."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_ascend_backend.kernels.ascend.chips import Chip
from torch_ascend_backend.kernels.ascend.emit.triton_emitter import Program
from torch_ascend_backend.kernels.ascend.launch import programs_for, with_plain_scalars
from torch_ascend_backend.kernels.ascend.target import register_loader
from torch_ascend_backend.kernels.host.target import HostTarget
from torch_ascend_backend.kernels.ir import Apply, Constant, Kernel, Load, Nest
from torch_ascend_backend.kernels.target import BuildError, Launcher
from torch_ascend_backend.simulator import graphs, session, tables
from torch_ascend_backend.simulator.compiler import check, running
from torch_ascend_backend.simulator.memory import host_view, plain_cpu
from torch_ascend_backend.simulator.no_values.kernels import PartialKernel


def install() -> None:
    """Take the place of the last compiler stage and the launch, which need CANN."""
    register_loader(_load)
    tables.install()


def _load(kernels: Sequence[Kernel], chip: Chip) -> list[Launcher | BuildError]:
    if any(kernel.is_rival for kernel in kernels):
        return [BuildError("the simulator's clock cannot tell two tilings apart")] * len(kernels)
    if session.wants_interpreter() or session.wants_final_ir():
        return [_SimulatedLauncher(kernel, chip, None) for kernel in kernels]
    if session.skips_values():
        parts = [PartialKernel(_without_faults(kernel)) for kernel in kernels]
        return [_SimulatedLauncher(kernel, chip, part) for kernel, part in zip(kernels, parts)]
    built = HostTarget().load([_without_faults(kernel) for kernel in kernels])
    return [
        host if isinstance(host, BuildError) else _SimulatedLauncher(kernel, chip, host)
        for kernel, host in zip(kernels, built)
    ]


class _SimulatedLauncher:
    """Tiles as a real launch does, so it refuses the same sizes and counts the same launches."""

    def __init__(self, kernel: Kernel, chip: Chip, host: Launcher | None) -> None:
        self._kernel, self._host = kernel, host
        self._programs = functools.lru_cache(lambda sizes: programs_for(kernel, sizes, chip))
        self._uses = functools.lru_cache(functools.partial(_reads_and_writes, kernel))

    def __call__(self, *arguments: Any) -> None:
        kernel, count = self._kernel, len(self._kernel.buffers)
        tensors: Sequence[Tensor] = arguments[:count]
        numbers = with_plain_scalars(kernel, arguments)[count:]
        programs = self._programs(numbers[: len(kernel.sizes)])
        with plain_cpu():
            on_host = (*map(host_view, tensors), *numbers)
        steps = []
        for program in programs:  # As on a device, no stage runs unless all compile.
            text = program.name, program.source, program.signature, program.constants
            check.note_kernel(*text, program.grid, on_host, program.operand_bytes)
            steps.append(self._step(program, program is programs[-1], on_host))
        for program, step in zip(programs, steps):
            reads, writes = ([tensors[n] for n in own] for own in self._uses(program.nests))
            graphs.launch_generated(program.name, reads, writes, step)

    def _step(
        self, program: Program, is_last: bool, on_host: tuple[Any, ...]
    ) -> Callable[[], None]:
        if self._host is None:
            return running.prepared(program, on_host)
        # One call of the C function does all the stages.
        return functools.partial(self._host, *on_host) if is_last else lambda: None


def _reads_and_writes(kernel: Kernel, stage: Sequence[Nest]) -> tuple[list[int], list[int]]:
    """The positions among the kernel's arguments of the buffers that a stage reads, and writes."""
    reads: list[int] = []
    writes: list[int] = []
    for access in (access for nest in stage for access in nest.accesses()):
        (reads if isinstance(access, Load) else writes).append(kernel.buffers.index(access.buffer))
    return reads, writes


def _without_faults(kernel: Kernel) -> Kernel:
    """A copy in which a bad label gives NaN, as on the device, where the host's C would raise."""
    kernel = copy.deepcopy(kernel)
    for nest in kernel.nests():
        not_a_number = Constant("float32", frozenset(), (), math.nan)
        for value in nest.all_values():
            if isinstance(value, Apply) and value.op == "valid_label":
                loss, is_valid = value.operands
                value.op, value.operands = "where", (is_valid, loss, not_a_number)
                if not_a_number not in nest.body:
                    nest.body.insert(0, not_a_number)
    return kernel
