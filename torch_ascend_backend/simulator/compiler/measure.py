"""What a launch moves and computes, read from the final IR of Huawei's compiler.

Bytes and cores are counted. Cycles are a model, good for comparing two kernels and for no more.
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
_CYCLES_OF_TWO_BLOCKS = 1.3
_CYCLES_OF_NARROWING = 0.6
_CYCLES_TO_FOLD_A_REPEAT = 7
_BYTES_A_CYCLE_A_CORE = 32

_BYTES_A_CYCLE = TYPICAL_RATES.bandwidth / TYPICAL_CLOCK
_CYCLES_TO_LAUNCH = TYPICAL_RATES.other_launch * TYPICAL_CLOCK
_STEPS_TO_SAMPLE = 300


class Measure(NamedTuple):
    moved_bytes: int  # Between memory and the buffer.
    vector_cycles: int  # Of all cores together.
    cores: int  # That store something.
    bound: str


class _Work(NamedTuple):
    """Of one program."""

    moved_bytes: int
    cycles: float
    stores: bool
    steps: int


class _Tally(Core):
    """Follows one program's scalar code, with no data: a scalar reads as 0, or from `table`."""

    def __init__(self, program: int, table: Sequence[int]) -> None:
        super().__init__(program, None, self._count)
        self._table = table
        self._is_at_lines = bool(table)  # Whether the next loop is the one over the table's lines.
        self.moved = 0.0
        self.cycles = 0.0
        self.stores = False
        self.steps = 0

    def _count(self, step: Instruction) -> int | None:
        moved = _bytes(step)
        self.moved += moved
        self.cycles += _cycles(step)
        self.stores |= bool(moved and step.result and step.result.space == "gm")
        self.steps += 1
        place = _views(step)[0]
        is_entry = step.op == "scalar_load" and (place.space, place.dtype) == ("gm", "i64")
        return self._table[place.offset] if is_entry and self._table else None

    def iterations(self, counters: range) -> Iterator[int]:
        """The first, the last, and enough of the others to stand for them all."""
        if self._is_at_lines:  # The outermost loop, whose turns are not alike.
            self._is_at_lines = False
            yield from counters
            return
        yield from counters[:1]
        steps = self.steps
        moved = self.moved
        cycles = self.cycles
        middle = counters[1:-1]
        for done, counter in enumerate(middle):
            if self.steps - steps > _STEPS_TO_SAMPLE:
                self.moved = moved + (self.moved - moved) * len(middle) / done
                self.cycles = cycles + (self.cycles - cycles) * len(middle) / done
                break
            yield counter
        yield from counters[1:][-1:]


def measure(final_ir: str, grid: int, given: Numbers, cores: int, table: Sequence[int]) -> Measure:
    """`given` has None for each pointer. Raises FinalIrError for what cannot be followed."""

    @functools.cache
    def work(program: int) -> _Work:
        tally = _Tally(program, table)
        with numpy.errstate(all="ignore"):
            tally.launch(compiled(final_ir), grid, given)
        return _Work(round(tally.moved), tally.cycles, tally.stores, tally.steps)

    def between(first: int, last: int) -> list[_Work]:
        """Work is dealt in order, so a long program between two that are alike is like them."""
        if last - first < 2 or (is_long and work(first) == work(last)):
            return [work(first)] * (last - first)
        middle = (first + last) // 2
        return between(first, middle) + between(middle, last)

    is_long = not table and work(0).steps > _STEPS_TO_SAMPLE
    moved, cycles, stores, _ = zip(*between(0, grid - 1), work(grid - 1))
    busy = min(cores, sum(stores))
    bandwidth = min(_BYTES_A_CYCLE, _BYTES_A_CYCLE_A_CORE * max(1, busy))
    slowest = max(sum(cycles[core::cores]) for core in range(cores))
    times = {"launch": _CYCLES_TO_LAUNCH, "memory": sum(moved) / bandwidth, "vector": slowest}
    return Measure(sum(moved), round(sum(cycles)), busy, max(times, key=times.__getitem__))


def _views(step: Instruction) -> list[View]:
    return [value for value in (*step.operands, step.result) if isinstance(value, View)]


def _bytes(step: Instruction) -> int:
    in_memory = [view for view in _views(step) if view.space == "gm"]
    is_scalar = step.op.startswith("scalar")
    return sum((1 if is_scalar else math.prod(v.shape)) * BITS[v.dtype] // 8 for v in in_memory)


def _cycles(step: Instruction) -> float:
    views = _views(step)
    if step.op.startswith("scalar") or any(view.space == "gm" for view in views):
        return 0
    largest = max(views, key=lambda view: (math.prod(view.shape), BITS[view.dtype]))
    elements = math.prod(largest.shape)
    bits = BITS[largest.dtype]
    is_flat = all(x.shape == largest.shape and is_dense(x.shape, x.strides) for x in views)
    row = elements if is_flat or not largest.shape else largest.shape[-1]
    rows = elements // max(1, row)
    repeats = rows * math.ceil(row * bits / _REPEAT_BITS)
    if step.op == "reduce":
        folds_lanes = views[-1].shape[-1] < row
        ending = _CYCLES_TO_START + rows * _CYCLES_TO_FOLD_A_REPEAT if folds_lanes else 0
        return _CYCLES_TO_START + repeats * _CYCLES_OF_TWO_BLOCKS + ending
    rate = _CYCLES_OF_TWO_BLOCKS if len(views) > 2 else 1
    if step.op == "cast" and BITS[views[-1].dtype] < bits:
        rate = _CYCLES_OF_NARROWING
    return _CYCLES_TO_START + repeats * _CYCLES_A_REPEAT.get(step.op, rate)
