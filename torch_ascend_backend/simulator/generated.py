"""Runs generated kernels on the simulated device: as C, as Triton, or from the final IR."""

import contextlib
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
from ..kernels.ascend.emit.triton_emitter import TritonProgram
from ..kernels.ascend.table import Column, TableLauncher
from ..kernels.ascend.target import first_that_builds, programs_for, with_plain_scalars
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
    if any(kernel.is_tuning_candidate for kernel in kernels):
        return [BuildError("the simulator's clock cannot tell two tilings apart")] * len(kernels)
    on_host: Sequence[Loaded | None] = [None] * len(kernels)
    if session.mode() == "no-values":
        on_host = [PartialKernel(_without_label_errors(kernel)) for kernel in kernels]
    elif not session.mode():
        on_host = HostTarget().load([_without_label_errors(kernel) for kernel in kernels])
    launcher = _TableLauncher if real is TableLauncher else _Launcher
    return [
        host if isinstance(host, BuildError) else launcher(kernel, chip, host)
        for kernel, host in zip(kernels, on_host)
    ]


def as_triton(program: TritonProgram, arguments: Sequence[Any], others: Tensors = ()) -> Launcher:
    """What runs it on host tensors. It may load the addresses of `others` from a table."""
    if session.mode() != "final-ir":
        return partial(interpreter.run, program, arguments)
    compiled = _final_ir_of(program)
    given = [_pointer(value) if isinstance(value, Tensor) else value for value in arguments]
    return partial(final_ir.run, compiled, program.grid, given, [*map(_pointer, others)])


def _final_ir_of(program: TritonProgram) -> str:
    [verdict] = compile_kernels([check.request_for(program)])
    if not verdict.compiled:
        raise BuildError(f"Huawei's compiler could not compile it: {verdict.message}")
    return verdict.final_ir


def _programs_that_build(
    kernel: ir.Kernel, chip: Chip, sizes: Sequence[int]
) -> list[TritonProgram]:
    """Where Huawei's compiler is asked, the tiles shrink until it accepts them, as on a device."""
    planned = partial(programs_for, kernel, sizes)
    if session.mode() == "final-ir" or session.check_folder():
        # If no tiling builds, the first is the one to be reported.
        with contextlib.suppress(BuildError):
            return [program for _, program in first_that_builds(planned, chip, _final_ir_of)]
    return planned(chip)


def _pointer(tensor: Tensor) -> final_ir.Pointer:
    storage = tensor.untyped_storage()
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return final_ir.Pointer.into(storage.data_ptr(), storage.nbytes(), offset)


class _Launcher:
    """Tiles as a real launch does, so it refuses the same sizes and counts the same launches."""

    def __init__(self, kernel: ir.Kernel, chip: Chip, host: Launcher | None) -> None:
        self._kernel = kernel
        self._host = host
        self._programs = lru_cache(partial(_programs_that_build, kernel, chip))

    def __call__(self, *arguments: Any) -> None:
        kernel = self._kernel
        count = len(kernel.buffers)
        numbers = with_plain_scalars(kernel, arguments)[count:]
        programs = self._programs(numbers[: len(kernel.sizes)])
        with plain_cpu():
            on_host = (*map(host_view, arguments[:count]), *numbers)
        for program in programs:
            check.note_kernel(program, on_host, program.operand_bytes)

        tensors = dict(zip(kernel.buffers, arguments))
        for program, step in zip(programs, self._steps(programs, on_host)):
            reads = [tensors[buffer] for buffer in _buffers_read(program.nests)]
            writes = [tensors[buffer] for buffer in _buffers_written(program.nests)]
            graphs.launch_generated(program.name, reads, writes, step)

    def _steps(self, programs: list[TritonProgram], arguments: Sequence[Any]) -> list[Launcher]:
        """What each launch runs. As on a device, no stage runs unless all compile."""
        if self._host is None:
            return [as_triton(program, arguments) for program in programs]
        # One call of the C function does all the stages.
        whole = partial(self._host, *arguments)
        return [whole if program is programs[-1] else lambda: None for program in programs]


class _TableLauncher(TableLauncher):
    """The table is always made and copied, but only Triton reads it: C runs row by row."""

    def __init__(self, kernel: ir.Kernel, chip: Chip, host: Launcher | None) -> None:
        super().__init__(kernel, chip)
        self._host = host

    def run_rows(self, columns: Sequence[Column], lengths: Sequence[int], scalars: Any) -> None:
        self._columns = dict(zip(self.kernel.buffers, map(list, columns)))
        self._numbers = (lengths, *scalars)
        self._stages = iter(self.kernel.stages)
        try:
            super().run_rows(columns, lengths, scalars)
        finally:
            self._columns = {}

    def build(self, device: torch.device, program: TritonProgram) -> Run:
        return lambda _, arguments: self._launch(program, arguments[0], next(self._stages))

    def _launch(self, program: TritonProgram, table: Any, stage: list[ir.LoopNest]) -> None:
        columns = self._columns
        entries = host_view(table)

        def run() -> None:
            if self._host is None:
                tensors = itertools.chain(*columns.values())
                as_triton(program, (entries, entries.view(torch.float32)), tensors)()
            elif stage is self.kernel.stages[-1]:  # One call of C does all the stages.
                views = [map(host_view, column) for column in columns.values()]
                for row in zip(*views, *self._numbers):
                    self._host(*row)

        nests = tuple(stage)
        reads = [tensor for buffer in _buffers_read(nests) for tensor in columns[buffer]]
        writes = [tensor for buffer in _buffers_written(nests) for tensor in columns[buffer]]
        with plain_cpu():
            graphs.launch_generated(program.name, [table, *reads], writes, run)
            if session.check_folder():
                moved = sum(tensor.nbytes for tensor in (table, *reads, *writes))
                check.note_kernel(program, (None, None), moved, self._lengths(program, entries))

    def _lengths(self, program: TritonProgram, entries: Tensor) -> list[int]:
        """The table without its addresses and scalars, which is then alike in each step."""
        table = entries.clone()
        addresses = len(self.kernel.buffers)
        rows = table[program.grid + 1 :].view(-1, addresses + 1 + len(self.kernel.scalars))
        rows[:, :addresses] = 0
        rows[:, addresses + 1 :] = 0
        return table.tolist()


@lru_cache(4096)
def _buffers_read(nests: Sequence[ir.LoopNest]) -> list[ir.Buffer]:
    return [load.buffer for nest in nests for load in nest.loads()]


@lru_cache(4096)
def _buffers_written(nests: Sequence[ir.LoopNest]) -> list[ir.Buffer]:
    return [write.buffer for nest in nests for write in nest.all_writes()]


def _without_label_errors(kernel: ir.Kernel) -> ir.Kernel:
    """A copy in which a bad label gives NaN, as on the device, where the host's C would raise."""
    kernel = copy.deepcopy(kernel)
    for nest in kernel.nests():
        not_a_number = ir.Constant("float32", frozenset(), (), math.nan)
        for value in nest.all_values():
            if isinstance(value, ir.Apply) and value.op == "valid_label":
                loss, is_valid = value.operands
                value.op = "where"
                value.operands = (is_valid, loss, not_a_number)
                if not_a_number not in nest.body:
                    nest.body.insert(0, not_a_number)
    return kernel
