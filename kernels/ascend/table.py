"""Runs one kernel over many tensors in one launch, through a table of addresses on the device.

The kernel is an ordinary one over vectors of one length. The host cuts all the tensors into
*pieces*, an equal share for each core, and writes a line for each: the kernel's arguments for that
piece. A core runs the kernel's usual code, as a grid of one, for each of its lines.
"""

import dataclasses
import functools
import itertools
import math
import textwrap
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import ITEM_BYTES, Accumulate, Kernel
from ..ir.ops import identity
from ..target import BuildError, Loaded
from .chips import Chip
from .driver import Run, shared_driver
from .emit.tile import TYPES
from .emit.tiling import Style
from .emit.triton_emitter import Program, emit
from .target import Launches, NpuTarget, first_that_builds, listing, loaders

Column = Sequence[Tensor] | Tensor  # One argument, for each row. A tensor stands for its rows.

Numbers = Sequence[Sequence[Any]]  # A column for each argument.
_PLANNED_LENGTH = 1 << 26  # Long enough for the largest tile.


class Piece(NamedTuple):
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
    kinds = {own.name: f"tl.pointer_type({TYPES[own.dtype]})" for own in kernel.buffers}
    kinds |= dict.fromkeys(kernel.sizes, "tl.int32") | {own.name: "" for own in kernel.scalars}
    lines = [
        "zero, one = tl.full((), 0, tl.int32), tl.full((), 1, tl.int32)",
        "first_line = tl.load(table + tl.program_id(0)).to(tl.int32)",
        "last_line = tl.load(table + tl.program_id(0) + 1).to(tl.int32)",
        "for line in range(first_line, last_line):",
        f"    entry = {cores + 1} + line * {len(kinds)}",
    ]
    for at, (name, kind) in enumerate(kinds.items()):
        whole = f"tl.load(table + entry + {at}).to({kind})"
        lines += [f"    {name} = " + (whole if kind else f"tl.load(floats + 2 * (entry + {at}))")]
    alone = program.body.replace("tl.program_id(0)", "zero").replace("tl.num_programs(0)", "one")
    body = textwrap.indent("\n".join([*lines, alone]), "    ")
    signature = {"table": "*i64", "floats": "*fp32"}
    return dataclasses.replace(program, signature=signature, body=body, grid=cores)


class TableLauncher:
    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        self.kernel, self.chip = kernel, chip
        self._ready: dict[int, Launches] = {}  # By device.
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

    def run_rows(self, columns: Sequence[Column], lengths: Sequence[int], scalars: Numbers) -> None:
        """Partial results must be given as one tensor, with a row for each row."""
        device = columns[0][0].device
        with torch.get_device_module(device).device(device):
            if device.index not in self._ready:
                planned = partial(table_programs, self.kernel, self.chip)
                self._ready[device.index] = first_that_builds(planned, partial(self.build, device))
            for buffer, column in zip(self.kernel.buffers, columns):
                if write := self._partials.get(buffer):  # Most cores never see a given row.
                    assert isinstance(column, Tensor)
                    column.fill_(identity(write.op, buffer.dtype))
            addresses = [[x.data_ptr() for x in column] for column in columns]
            bits = [array("i", array("f", column).tobytes()) for column in scalars]
            for stage, (run, program) in enumerate(self._ready[device.index]):
                # A second stage finishes each row's partial results.
                work = (1,) * len(lengths) if stage else tuple(lengths)
                pieces = self._cut(work, math.prod(program.constants.values()), program.grid)
                table = self._table(pieces, addresses, bits, stage).pin_memory()
                table = table.to(device, non_blocking=True)
                run(program.grid, (table, table.view(torch.float32)))

    def _table(self, pieces: list[Piece], addresses: Numbers, bits: Numbers, stage: int) -> Tensor:
        columns = []
        for buffer, own in zip(self.kernel.buffers, addresses):
            size = 0 if stage else ITEM_BYTES[buffer.dtype]
            along, across = size * (buffer in self._walked), size * (buffer in self._partials)
            columns.append([own[p.row] + along * p.start + across * p.core for p in pieces])
        columns.append([piece.length for piece in pieces])
        columns += ([own[piece.row] for piece in pieces] for own in bits)
        shares = [0] * (self.chip.cores + 1)
        for piece in pieces:
            shares[piece.core + 1] += 1
        entries = array("q", itertools.chain(itertools.accumulate(shares), *zip(*columns)))
        return torch.frombuffer(entries, dtype=torch.int64)

    def build(self, device: torch.device, program: Program) -> Run:
        table = torch.empty(1, dtype=torch.int64, device=device)
        return shared_driver().compile(program, device.index, (table, table.view(torch.float32)))


@dataclass(frozen=True)
class NpuTableTarget(NpuTarget):
    """Its launchers also have `run_rows`."""

    def source(self, kernel: Kernel) -> str:
        return listing(table_programs(kernel, self.chip), [])

    def load(self, kernels: Sequence[Kernel]) -> list[Loaded]:
        return loaders[-1](kernels, self.chip, TableLauncher)
