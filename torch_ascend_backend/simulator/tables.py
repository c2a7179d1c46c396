"""Runs a kernel over a table of tensors on the simulated device."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ascend_backend.kernels.ascend.chips import Chip
from torch_ascend_backend.kernels.ascend.emit.triton_emitter import Program
from torch_ascend_backend.kernels.ascend.table import Column, TableLauncher, register_launcher
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.kernels.ir import Kernel, Load
from torch_ascend_backend.kernels.target import BuildError, Launcher
from torch_ascend_backend.simulator import graphs, session
from torch_ascend_backend.simulator.compiler import check, running
from torch_ascend_backend.simulator.memory import host_view, plain_cpu


def install() -> None:
    register_launcher(_make)


def _make(kernel: Kernel, chip: Chip) -> Launcher | BuildError:
    (plain,) = NpuTarget(chip).load([kernel])
    return plain if isinstance(plain, BuildError) else _Simulated(kernel, chip, plain._host)  # type: ignore[attr-defined]


class _Simulated(TableLauncher):
    """The table is always made and copied, but only Triton reads it: C runs row by row."""

    def __init__(self, kernel: Kernel, chip: Chip, host: Launcher | None) -> None:
        super().__init__(kernel, chip)
        self._host = host

    def build(self, programs: list[Program], device: torch.device) -> list[Program]:
        return programs

    def launch(  # type: ignore[override]
        self,
        stage: int,
        program: Program,
        table: Tensor,
        columns: Sequence[Column],
        lengths: Sequence[int],
        scalars: Sequence[Sequence[float]],
    ) -> None:
        def run() -> None:
            if self._host is None:
                entries, tensors = host_view(table), itertools.chain(*rows.values())
                running.prepared(program, (entries, entries.view(torch.float32)), tensors)()
            elif stage == len(self.kernel.stages) - 1:  # One call of C does all the stages.
                for row in zip(*(map(host_view, own) for own in rows.values()), lengths, *scalars):
                    self._host(*row)

        rows = {buffer: list(column) for buffer, column in zip(self.kernel.buffers, columns)}
        reads, writes = [table], list[Tensor]()
        for access in (access for nest in self.kernel.stages[stage] for access in nest.accesses()):
            (reads if isinstance(access, Load) else writes).extend(rows[access.buffer])
        with plain_cpu():
            graphs.launch_generated(program.name, reads, writes, run)
            if session.check_folder():
                self._note(program, host_view(table), sum(x.nbytes for x in (*reads, *writes)))

    def _note(self, program: Program, table: Tensor, operand_bytes: int) -> None:
        """With only the table's lengths, which steer the kernel and are alike in each step."""
        kernel, sizes, start = self.kernel, table.clone(), program.grid + 1
        lines = sizes[start:].view(-1, len(kernel.buffers) + 1 + len(kernel.scalars))
        lines[:, : len(kernel.buffers)] = lines[:, len(kernel.buffers) + 1 :] = 0
        text = program.name, program.source, program.signature, program.constants
        check.note_kernel(*text, program.grid, (None, None), operand_bytes, sizes.tolist())
