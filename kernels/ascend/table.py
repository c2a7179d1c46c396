"""Runs one kernel over many tensors in one launch, through a table of addresses on the device.

The kernel is an ordinary one over vectors of one length. The host cuts all the tensors into
*pieces*, an equal share for each core, and writes a line for each: the kernel's arguments for that
piece. A core runs the kernel's usual code, as a grid of one, for each of its lines.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import textwrap
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ir import ITEM_BYTES, Accumulate, Kernel
from ..ir.ops import identity
from ..target import BuildError, Launcher
from .chips import Chip
from .driver import shared_driver
from .emit.tile import TYPES
from .emit.tiling import Style
from .emit.triton_emitter import Program, emit, module_text
from .target import NpuTarget

Column = Sequence[Tensor] | Tensor  # One argument, for each row. A tensor stands for its rows.

_PLANNED_LENGTH = 1 << 26  # Long enough for the largest tile.


@dataclass(frozen=True)
class Piece:
    row: int
    start: int
    length: int
    core: int


def cut(lengths: Sequence[int], tile: int, cores: int) -> list[Piece]:
    """Whole tiles, in order, such that no core has more than one tile more than another."""
    counts = [-(-length // tile) for length in lengths]
    total, done, core, pieces = sum(counts), 0, 0, []
    for row, (length, count) in enumerate(zip(lengths, counts)):
        first = 0
        while first < count:
            while (room := -(-total * (core + 1) // cores) - done) == 0:
                core += 1
            taken = min(room, count - first)
            pieces.append(Piece(row, first * tile, min(taken * tile, length - first * tile), core))
            first, done = first + taken, done + taken
    return pieces


def table_programs(kernel: Kernel, chip: Chip, style: Style = Style.FULL) -> list[Program]:
    plain = emit(kernel, dict.fromkeys(kernel.sizes, _PLANNED_LENGTH), chip, style)
    if len(plain) != len(kernel.stages):
        raise BuildError("a table needs one launch for each stage")
    return [_over_lines(kernel, program, chip.cores) for program in plain]


def _over_lines(kernel: Kernel, program: Program, cores: int) -> Program:
    """The table starts with each core's first line. `floats` is the same memory as `table`."""
    arguments = [
        *((own.name, f"tl.pointer_type({TYPES[own.dtype]})") for own in kernel.buffers),
        *((name, "tl.int32") for name in kernel.sizes),
        *((scalar.name, None) for scalar in kernel.scalars),
    ]
    lines = [
        "zero, one = tl.full((), 0, tl.int32), tl.full((), 1, tl.int32)",
        "first_line = tl.load(table + tl.program_id(0)).to(tl.int32)",
        "last_line = tl.load(table + tl.program_id(0) + 1).to(tl.int32)",
        "for line in range(first_line, last_line):",
        f"    entry = {cores + 1} + line * {len(arguments)}",
        *(
            f"    {name} = tl.load(table + entry + {column}).to({kind})"
            if kind
            else f"    {name} = tl.load(floats + 2 * (entry + {column}))"
            for column, (name, kind) in enumerate(arguments)
        ),
    ]
    alone = program.body.replace("tl.program_id(0)", "zero").replace("tl.num_programs(0)", "one")
    body = textwrap.indent("\n".join([*lines, alone]), "    ")
    signature = {"table": "*i64", "floats": "*fp32"}
    return dataclasses.replace(program, signature=signature, body=body, grid=cores)


class TableLauncher:
    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self._programs: dict[int, list[Program]] = {}  # By device.
        self._cut = functools.lru_cache(8)(cut)
        first = [access for nest in kernel.stages[0] for access in nest.accesses()]
        self._partials = {own.buffer: own for own in first if isinstance(own, Accumulate)}
        self._walked = {access.buffer for access in first if access.at.terms}

    def __call__(self, *arguments: Tensor | float) -> None:
        """As any launcher: a table of one row."""
        count = len(self.kernel.buffers)
        tensors = [x[None] for x in arguments[:count] if isinstance(x, Tensor)]
        length, *scalars = map(float, arguments[count:])
        self.run_rows(tensors, [int(length)], [[number] for number in scalars])

    def run_rows(
        self, columns: Sequence[Column], lengths: Sequence[int], scalars: Sequence[Sequence[float]]
    ) -> None:
        """Partial results must be given as one tensor, with a row for each row."""
        device = columns[0][0].device
        with torch.get_device_module(device).device(device):
            programs = self._built_for(device)
            for buffer, column in zip(self.kernel.buffers, columns):
                if write := self._partials.get(buffer):  # Most cores never see a given row.
                    assert isinstance(column, Tensor)
                    column.fill_(identity(write.op, buffer.dtype))
            addresses = [[x.data_ptr() for x in column] for column in columns]
            bits = [array("i", array("f", column).tobytes()) for column in scalars]
            for stage, program in enumerate(programs):
                # A second stage finishes each row's partial results.
                work = (1,) * len(lengths) if stage else tuple(lengths)
                pieces = self._cut(work, math.prod(program.constants.values()), program.grid)
                table = self._table(pieces, addresses, bits, stage)
                on_device = table.pin_memory().to(device, non_blocking=True)
                self.launch(stage, program, on_device, columns, lengths, scalars)

    def _table(
        self,
        pieces: list[Piece],
        addresses: list[list[int]],
        scalars: Sequence[Sequence[int]],
        stage: int,
    ) -> Tensor:
        columns = []
        for buffer, own in zip(self.kernel.buffers, addresses):
            size = 0 if stage else ITEM_BYTES[buffer.dtype]
            along, across = size * (buffer in self._walked), size * (buffer in self._partials)
            columns.append([own[p.row] + along * p.start + across * p.core for p in pieces])
        columns.append([piece.length for piece in pieces])
        columns += ([own[piece.row] for piece in pieces] for own in scalars)
        shares = [0] * (self.chip.cores + 1)
        for piece in pieces:
            shares[piece.core + 1] += 1
        entries = array("q", itertools.chain(itertools.accumulate(shares), *zip(*columns)))
        return torch.frombuffer(entries, dtype=torch.int64)

    def _built_for(self, device: torch.device) -> list[Program]:
        """Every stage is compiled before any runs, so a failure leaves the tensors untouched."""
        if device.index not in self._programs:
            try:
                programs = self.build(table_programs(self.kernel, self.chip), device)
            except BuildError:
                programs = self.build(
                    table_programs(self.kernel, self.chip, Style.CAUTIOUS), device
                )
            self._programs[device.index] = programs
        return self._programs[device.index]

    def build(self, programs: list[Program], device: torch.device) -> list[Program]:
        table = torch.empty(1, dtype=torch.int64, device=device)
        for program in programs:
            shared_driver().compile(program, device.index, (table, table.view(torch.float32)))
        return programs

    def launch(self, stage: int, program: Program, table: Tensor, *_: object) -> None:
        arguments = table, table.view(torch.float32)
        shared_driver().compile(program, table.device.index, arguments)(program.grid, arguments)


_launchers: list[Callable[[Kernel, Chip], Launcher | BuildError]] = [TableLauncher]


def register_launcher(make: Callable[[Kernel, Chip], Launcher | BuildError]) -> None:
    """Have `make` take the place of `TableLauncher`."""
    _launchers.append(make)


@dataclass(frozen=True)
class NpuTableTarget(NpuTarget):
    """Its launchers also have `run_rows`."""

    def source(self, kernel: Kernel) -> str:
        programs = table_programs(kernel, self.chip)
        notes = (f"# Launched as {own.name}[({own.grid},)], {own.constants}\n" for own in programs)
        return "".join(notes) + module_text([program.function for program in programs])

    def load(self, kernels: Sequence[Kernel]) -> list[Launcher | BuildError]:
        return [_launchers[-1](kernel, self.chip) for kernel in kernels]
