"""Runs one kernel over many tensors in one launch, through a table of addresses on the device.

The kernel is an ordinary one over vectors of one length, and each *row* is one set of tensors for
it. The host cuts all the rows into *assignments*, an equal share for each core, and writes a line
for each: the kernel's arguments for that stretch. A core runs the kernel's usual code, as a grid of
one, for each of its lines. With two cores and tiles of 100, rows of 300 and 100 elements give:

    core 0    row 0 from 0 to 200
    core 1    row 0 from 200 to 300, and row 1 from 0 to 100

The table is int64. It starts with the number of each core's first line, and then the total.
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
from ..ir.sizes import ceil_div
from ..target import BuildError, Loaded
from .chips import Chip
from .driver import Run, shared_driver
from .emit.tile_text import TYPES
from .emit.tiling import Style
from .emit.triton_emitter import TritonProgram, emit
from .target import Launches, NpuTarget, first_that_builds, listing, loaders

Column = Sequence[Tensor] | Tensor  # One argument, for each row. A tensor stands for its rows.
Numbers = Sequence[Sequence[Any]]  # A column for each argument.

_PLANNED_LENGTH = 1 << 26  # Long enough for the largest tile.


class Assignment(NamedTuple):
    """A stretch of one row, and the core that computes it."""

    row: int
    start: int
    length: int
    core: int


def cut(lengths: Sequence[int], tile: int, cores: int) -> list[Assignment]:
    """Divide rows of these lengths between the cores, in whole tiles and as equally as can be."""
    tile_counts = [ceil_div(length, tile) for length in lengths]
    total = sum(tile_counts)
    assignments = []
    assigned = 0  # Tiles, of all rows.
    core = 0
    for row, (length, count) in enumerate(zip(lengths, tile_counts)):
        first = 0
        while first < count:
            room = ceil_div(total * (core + 1), cores) - assigned
            if room == 0:
                core += 1
                continue
            taken = min(room, count - first)
            start = first * tile
            assignments.append(Assignment(row, start, min(taken * tile, length - start), core))
            first += taken
            assigned += taken
    return assignments


def table_programs(kernel: Kernel, chip: Chip, style: Style = Style.FULL) -> list[TritonProgram]:
    """A program for each stage, which takes a table in place of the kernel's arguments."""
    plain = emit(kernel, dict.fromkeys(kernel.sizes, _PLANNED_LENGTH), chip, style)
    if len(plain) != len(kernel.stages):
        raise BuildError("a table needs one launch for each stage")
    return [_over_lines(kernel, program, chip.cores) for program in plain]


def _over_lines(kernel: Kernel, program: TritonProgram, cores: int) -> TritonProgram:
    """`program` inside a loop over a core's lines. `floats` is the same memory as `table`."""
    integer_types = {
        buffer.name: f"tl.pointer_type({TYPES[buffer.dtype]})" for buffer in kernel.buffers
    }
    integer_types |= dict.fromkeys(kernel.sizes, "tl.int32")
    arguments = [*integer_types, *(scalar.name for scalar in kernel.scalars)]
    lines = [
        "zero, one = tl.full((), 0, tl.int32), tl.full((), 1, tl.int32)",
        "first_line = tl.load(table + tl.program_id(0)).to(tl.int32)",
        "last_line = tl.load(table + tl.program_id(0) + 1).to(tl.int32)",
        "for line in range(first_line, last_line):",
        f"    entry = {cores + 1} + line * {len(arguments)}",
    ]
    for column, name in enumerate(arguments):
        if name in integer_types:
            value = f"tl.load(table + entry + {column}).to({integer_types[name]})"
        else:  # A float's bits are in the low half of its entry.
            value = f"tl.load(floats + 2 * (entry + {column}))"
        lines.append(f"    {name} = {value}")
    # Each line is one core's whole work, so the body runs as the only program of its grid.
    alone = program.body.replace("tl.program_id(0)", "zero").replace("tl.num_programs(0)", "one")
    body = textwrap.indent("\n".join([*lines, alone]), "    ")
    signature = {"table": "*i64", "floats": "*fp32"}
    return dataclasses.replace(program, signature=signature, body=body, grid=cores)


class TableLauncher:
    """Writes the table for each call, copies it to the device, and launches each stage once."""

    def __init__(self, kernel: Kernel, chip: Chip) -> None:
        self.kernel = kernel
        self.chip = chip
        self._ready: dict[int, Launches] = {}  # By device.
        self._assign = functools.lru_cache(8)(
            cut
        )  # An optimizer has the same lengths at every step.
        accesses = [access for nest in kernel.stages[0] for access in nest.accesses()]
        self._partials = {
            write.buffer: write for write in accesses if isinstance(write, Accumulate)
        }
        self._vectors = {access.buffer for access in accesses if access.at.terms}

    def __call__(self, *arguments: Tensor | float) -> None:
        """Run a table of one row, so that this can be called as any other launcher is."""
        count = len(self.kernel.buffers)
        tensors = [x[None] for x in arguments[:count] if isinstance(x, Tensor)]
        length, *scalars = map(float, arguments[count:])
        self.run_rows(tensors, [int(length)], [[number] for number in scalars])

    def run_rows(self, columns: Sequence[Column], lengths: Sequence[int], scalars: Numbers) -> None:
        """Run the kernel for each row. `columns` has one entry for each of the kernel's buffers.

        A buffer of partial results must be given as one tensor, whose first dimension is the rows.
        """
        device = columns[0][0].device
        with torch.get_device_module(device).device(device):
            launches = self._launches_on(device)
            self._reset_partials(columns)
            addresses = [[x.data_ptr() for x in column] for column in columns]
            float_bits = [array("i", array("f", column).tobytes()) for column in scalars]
            for stage, (run, program) in enumerate(launches):
                # A second stage finishes each row's partial results, which is one piece of work.
                work = (1,) * len(lengths) if stage else tuple(lengths)
                tile = math.prod(program.constants.values())
                assignments = self._assign(work, tile, program.grid)
                table = self._table(assignments, addresses, float_bits, stage)
                table = table.pin_memory().to(device, non_blocking=True)
                run(program.grid, (table, table.view(torch.float32)))

    def _launches_on(self, device: torch.device) -> Launches:
        if device.index not in self._ready:
            planned = partial(table_programs, self.kernel)
            build = partial(self.build, device)
            self._ready[device.index] = first_that_builds(planned, self.chip, build)
        return self._ready[device.index]

    def _reset_partials(self, columns: Sequence[Column]) -> None:
        """Most cores never see a given row, and so leave nothing for it."""
        for buffer, column in zip(self.kernel.buffers, columns):
            if buffer in self._partials:
                assert isinstance(column, Tensor)
                column.fill_(identity(self._partials[buffer].op, buffer.dtype))

    def _table(
        self, assignments: list[Assignment], addresses: Numbers, float_bits: Numbers, stage: int
    ) -> Tensor:
        columns = []
        for buffer, by_row in zip(self.kernel.buffers, addresses):
            # In the first stage, a vector's pointer is moved to the assignment's start, and that
            # of partial results to the core's own. The second stage takes every buffer whole.
            item_bytes = 0 if stage else ITEM_BYTES[buffer.dtype]
            per_element = item_bytes if buffer in self._vectors else 0
            per_core = item_bytes if buffer in self._partials else 0
            column = [
                by_row[row] + per_element * start + per_core * core
                for row, start, _, core in assignments
            ]
            columns.append(column)
        columns.append([assignment.length for assignment in assignments])
        for by_row in float_bits:
            columns.append([by_row[assignment.row] for assignment in assignments])

        line_counts = [0] * self.chip.cores
        for assignment in assignments:
            line_counts[assignment.core] += 1
        first_lines = itertools.accumulate(line_counts, initial=0)
        lines = zip(*columns)
        entries = array("q", itertools.chain(first_lines, *lines))
        return torch.frombuffer(entries, dtype=torch.int64)

    def build(self, device: torch.device, program: TritonProgram) -> Run:
        table = torch.empty(1, dtype=torch.int64, device=device)
        return shared_driver().compile(program, device.index, (table, table.view(torch.float32)))


@dataclass(frozen=True)
class NpuTableTarget(NpuTarget):
    """Its launchers also have `run_rows`."""

    def source(self, kernel: Kernel) -> str:
        return listing(table_programs(kernel, self.chip), [])

    def load(self, kernels: Sequence[Kernel]) -> list[Loaded]:
        return loaders[-1](kernels, self.chip, TableLauncher)
