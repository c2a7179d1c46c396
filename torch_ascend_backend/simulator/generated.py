"""Runs generated kernels on the simulated device: as C, as Triton, or from the last IR."""

import copy
import itertools
import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..kernels import ir
from ..kernels.ascend.chips import Chip
from ..kernels.ascend.driver import Run
from ..kernels.ascend.emit.triton_emitter import Program
from ..kernels.ascend.table import Column, TableLauncher
from ..kernels.ascend.target import programs_for, with_plain_scalars
from ..kernels.host.target import HostTarget
from ..kernels.target import BuildError, Launcher, Loaded
from . import final_ir, graphs, interpreter, session
from .compiler import check
from .compiler.huawei_compiler import compile_kernels
from .graphs import Tensors
from .memory import host_view, plain_cpu
from .no_values.kernels import PartialKernel


def load(kernels: Sequence[ir.Kernel], chip: Chip, real: object) -> list[Loaded]:
    """Launchers that stand in for those of the class `real`."""
    if any(kernel.is_rival for kernel in kernels):
        return [BuildError("the simulator's clock cannot tell two tilings apart")] * len(kernels)
    on_host: Sequence[Loaded | None] = [None] * len(kernels)
    if session.mode() == "no-values":
        on_host = [PartialKernel(_without_faults(kernel)) for kernel in kernels]
    elif not session.mode():
        on_host = HostTarget().load([_without_faults(kernel) for kernel in kernels])
    make = _TableLauncher if real is TableLauncher else _Launcher
    pairs = zip(kernels, on_host)
    return [c if isinstance(c, BuildError) else make(kernel, chip, c) for kernel, c in pairs]


def as_triton(program: Program, arguments: Sequence[Any], others: Tensors = ()) -> Launcher:
    """What runs it on host tensors. It may load the addresses of `others` from a table."""
    if session.mode() != "final-ir":
        return partial(interpreter.run, program, arguments)
    [verdict] = compile_kernels([check.request_for(program)])
    if not verdict.compiled:
        raise BuildError(f"Huawei's compiler could not compile it: {verdict.message}")
    given = [_pointer(own) if isinstance(own, Tensor) else own for own in arguments]
    return partial(final_ir.run, verdict.final_ir, program.grid, given, [*map(_pointer, others)])


def _pointer(tensor: Tensor) -> final_ir.Pointer:
    storage, at = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
    return final_ir.Pointer.into(storage.data_ptr(), storage.nbytes(), at)


class _Launcher:
    """Tiles as a real launch does, so it refuses the same sizes and counts the same launches."""

    def __init__(self, kernel: ir.Kernel, chip: Chip, host: Launcher | None) -> None:
        self._kernel, self._host = kernel, host
        self._programs = lru_cache(lambda sizes: programs_for(kernel, sizes, chip))

    def __call__(self, *arguments: Any) -> None:
        kernel, count = self._kernel, len(self._kernel.buffers)
        numbers = with_plain_scalars(kernel, arguments)[count:]
        programs = self._programs(numbers[: len(kernel.sizes)])
        with plain_cpu():
            on_host = (*map(host_view, arguments[:count]), *numbers)
        for program in programs:
            check.note_kernel(program, on_host, program.operand_bytes)
        # As on a device, no stage runs unless all compile.
        steps = [(lambda: None) if self._host else as_triton(own, on_host) for own in programs]
        if self._host and steps:  # One call of the C function does all the stages.
            steps[-1] = partial(self._host, *on_host)
        tensors = dict(zip(kernel.buffers, arguments))
        for program, step in zip(programs, steps):
            reads, writes = ([tensors[buffer] for buffer in own] for own in _uses(program.nests))
            graphs.launch_generated(program.name, reads, writes, step)


class _TableLauncher(TableLauncher):
    """The table is always made and copied, but only Triton reads it: C runs row by row."""

    def __init__(self, kernel: ir.Kernel, chip: Chip, host: Launcher | None) -> None:
        super().__init__(kernel, chip)
        self._host = host

    def run_rows(self, columns: Sequence[Column], lengths: Sequence[int], scalars: Any) -> None:
        self._columns = {buffer: list(own) for buffer, own in zip(self.kernel.buffers, columns)}
        self._numbers, self._stages = (lengths, *scalars), iter(self.kernel.stages)
        try:
            super().run_rows(columns, lengths, scalars)
        finally:
            self._columns = {}

    def build(self, device: torch.device, program: Program) -> Run:
        return lambda _, arguments: self._launch(program, arguments[0], next(self._stages))

    def _launch(self, program: Program, table: Any, stage: list[ir.Nest]) -> None:
        columns, entries = self._columns, host_view(table)

        def run() -> None:
            if self._host is None:
                tensors = itertools.chain(*columns.values())
                as_triton(program, (entries, entries.view(torch.float32)), tensors)()
            elif stage is self.kernel.stages[-1]:  # One call of C does all the stages.
                for row in zip(*(map(host_view, own) for own in columns.values()), *self._numbers):
                    self._host(*row)

        reads, writes = ([x for one in own for x in columns[one]] for own in _uses(tuple(stage)))
        with plain_cpu():
            graphs.launch_generated(program.name, [table, *reads], writes, run)
            if session.check_folder():  # With only the lengths, which are alike in each step.
                sizes, count = entries.clone(), len(self.kernel.buffers)
                lines = sizes[program.grid + 1 :].view(-1, count + 1 + len(self.kernel.scalars))
                lines[:, :count] = lines[:, count + 1 :] = 0
                moved = sum(x.nbytes for x in (table, *reads, *writes))
                check.note_kernel(program, (None, None), moved, sizes.tolist())


@lru_cache(4096)
def _uses(nests: Sequence[ir.Nest]) -> tuple[list[ir.Buffer], list[ir.Buffer]]:
    """The buffers that are read, and those that are written."""
    reads = [load.buffer for nest in nests for load in nest.loads()]
    return reads, [write.buffer for nest in nests for write in nest.all_writes()]


def _without_faults(kernel: ir.Kernel) -> ir.Kernel:
    """A copy in which a bad label gives NaN, as on the device, where the host's C would raise."""
    kernel = copy.deepcopy(kernel)
    for nest in kernel.nests():
        not_a_number = ir.Constant("float32", frozenset(), (), math.nan)
        for value in nest.all_values():
            if isinstance(value, ir.Apply) and value.op == "valid_label":
                loss, is_valid = value.operands
                value.op, value.operands = "where", (is_valid, loss, not_a_number)
                if not_a_number not in nest.body:
                    nest.body.insert(0, not_a_number)
    return kernel
