"""What a launch moves and computes, read from the final IR of Huawei's compiler.

Bytes and cores are counted. Cycles are a model, good for comparing two kernels and for no more.

A launch may have millions of instructions, so only a sample is followed. Of a loop with 1,000
iterations that is the first, the last, and a few of the others, which are scaled up to stand for
998. Of a grid of long programs it is the first and the last, and those between only where two
differ, by bisection.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from ...kernels.ascend.chips import TYPICAL_CLOCK, TYPICAL_RATES
from ...kernels.ir.sizes import is_dense
from ..final_ir.core import Core, compiled
from ..final_ir.memory import BITS, View
from ..final_ir.vector import Instruction

Numbers = Sequence[float | None]
_REPEAT_BITS = 2048  # A vector instruction works through 256 bytes at a time.
# Rounded from Huawei's own fit for the 910B, in hicann/ge's `perf_param_v1.cpp`.
_CYCLES_TO_START = 22
_CYCLES_A_REPEAT = {"div": 2.9, "exp": 2.0, "ln": 2.0, "sqrt": 2.0, "sel": 1.5, "cmp": 2.0}
_CYCLES_OF_TWO_OPERANDS = 1.3
_CYCLES_OF_NARROWING = 0.6
_CYCLES_TO_FOLD_A_REPEAT = 7
_BYTES_A_CYCLE_A_CORE = 32

_BYTES_A_CYCLE = TYPICAL_RATES.bandwidth / TYPICAL_CLOCK
_CYCLES_TO_LAUNCH = TYPICAL_RATES.other_launch * TYPICAL_CLOCK
_INSTRUCTIONS_TO_SAMPLE = 300


class Measure(NamedTuple):
    moved_bytes: int  # Between memory and the buffer.
    vector_cycles: int  # Of all cores together.
    cores: int  # That store something.
    bound: str  # What takes longest: "launch", "memory" or "vector".


class _Work(NamedTuple):
    """What one program of the grid does."""

    moved_bytes: int
    cycles: float
    stores: bool
    instructions: int  # Those that were followed.


class _Tally(Core):
    """Follows one program's scalar code, with no data: a scalar reads as 0, or from `table`."""

    def __init__(self, program: int, table: Sequence[int]) -> None:
        super().__init__(program, None, self._count)
        self._table = table
        self._is_next_loop_over_table = bool(table)
        self.moved = 0.0
        self.cycles = 0.0
        self.stores = False
        self.instructions = 0

    def _count(self, instruction: Instruction) -> int | None:
        """Stands in for performing it. Gives the number that it loads, if that is in the table."""
        moved = _bytes(instruction)
        self.moved += moved
        self.cycles += _cycles(instruction)
        self.instructions += 1
        if moved and instruction.result and instruction.result.space == "gm":
            self.stores = True
        if self._table and instruction.op == "scalar_load":
            source = _views(instruction)[0]
            if source.space == "gm" and source.dtype == "i64":
                return self._table[source.offset]
        return None

    def iterations(self, counters: range) -> Iterator[int]:
        """The first, the last, and enough of the others to stand for them all."""
        if self._is_next_loop_over_table:  # Its tensors differ in size, so none stands for another.
            self._is_next_loop_over_table = False
            yield from counters
            return
        yield from counters[:1]
        yield from self._sample_of(counters[1:-1])
        if len(counters) > 1:
            yield counters[-1]

    def _sample_of(self, counters: range) -> Iterator[int]:
        """Ends early in a long loop, and scales up what has been counted in it."""
        instructions_before = self.instructions
        moved_before = self.moved
        cycles_before = self.cycles
        for done, counter in enumerate(counters):
            if self.instructions - instructions_before > _INSTRUCTIONS_TO_SAMPLE:
                self.moved = moved_before + (self.moved - moved_before) * len(counters) / done
                self.cycles = cycles_before + (self.cycles - cycles_before) * len(counters) / done
                return
            yield counter


def measure(final_ir: str, grid: int, given: Numbers, cores: int, table: Sequence[int]) -> Measure:
    """`given` has None for each pointer. Raises FinalIrError for what cannot be followed."""
    programs = _work_of_programs(final_ir, grid, given, table)
    moved_bytes = sum(work.moved_bytes for work in programs)
    cycles = [work.cycles for work in programs]
    storing = sum(work.stores for work in programs)
    busy_cores = min(cores, storing)

    bytes_a_cycle = min(_BYTES_A_CYCLE, _BYTES_A_CYCLE_A_CORE * max(1, busy_cores))
    # Programs go to the cores in turn.
    slowest_core = max(sum(cycles[core::cores]) for core in range(cores))
    limits = {
        "launch": _CYCLES_TO_LAUNCH,
        "memory": moved_bytes / bytes_a_cycle,
        "vector": slowest_core,
    }
    bound = max(limits, key=lambda name: limits[name])
    return Measure(moved_bytes, round(sum(cycles)), busy_cores, bound)


def _work_of_programs(
    final_ir: str, grid: int, given: Numbers, table: Sequence[int]
) -> list[_Work]:
    @functools.cache
    def work(program: int) -> _Work:
        tally = _Tally(program, table)
        with numpy.errstate(all="ignore"):
            tally.launch(compiled(final_ir), grid, given)
        return _Work(round(tally.moved), tally.cycles, tally.stores, tally.instructions)

    may_skip = not table and work(0).instructions > _INSTRUCTIONS_TO_SAMPLE

    def between(first: int, end: int) -> list[_Work]:
        """Tiles are dealt out in order, so a program between two that are alike is like them."""
        if end - first < 2 or (may_skip and work(first) == work(end)):
            return [work(first)] * (end - first)
        middle = (first + end) // 2
        return between(first, middle) + between(middle, end)

    return [*between(0, grid - 1), work(grid - 1)]


def _views(instruction: Instruction) -> list[View]:
    """Its operands in memory, and then its result."""
    values = (*instruction.operands, instruction.result)
    return [value for value in values if isinstance(value, View)]


def _bytes(instruction: Instruction) -> int:
    """What it moves to or from global memory."""
    total = 0
    for view in _views(instruction):
        if view.space == "gm":
            elements = 1 if instruction.op.startswith("scalar") else math.prod(view.shape)
            total += elements * BITS[view.dtype] // 8
    return total


def _cycles(instruction: Instruction) -> float:
    """On the vector unit: a start, and then so much for each *repeat* of 256 bytes."""
    op = instruction.op
    views = _views(instruction)
    if op.startswith("scalar") or any(view.space == "gm" for view in views):
        return 0
    result = views[-1]
    largest = max(views, key=lambda view: (math.prod(view.shape), BITS[view.dtype]))
    elements = math.prod(largest.shape)
    bits = BITS[largest.dtype]

    # Dense operands of one shape are one long row. Otherwise each row starts a new repeat.
    is_flat = all(x.shape == largest.shape and is_dense(x.shape, x.strides) for x in views)
    row_length = elements if is_flat or not largest.shape else largest.shape[-1]
    rows = elements // max(1, row_length)
    repeats = rows * math.ceil(row_length * bits / _REPEAT_BITS)

    if op == "reduce":
        cycles = _CYCLES_TO_START + repeats * _CYCLES_OF_TWO_OPERANDS
        if result.shape[-1] < row_length:  # Along the rows: each ends by folding its lanes.
            cycles += _CYCLES_TO_START + rows * _CYCLES_TO_FOLD_A_REPEAT
        return cycles
    if op in _CYCLES_A_REPEAT:
        rate = _CYCLES_A_REPEAT[op]
    elif op == "cast" and BITS[result.dtype] < bits:
        rate = _CYCLES_OF_NARROWING
    else:
        rate = _CYCLES_OF_TWO_OPERANDS if len(views) > 2 else 1
    return _CYCLES_TO_START + repeats * rate
