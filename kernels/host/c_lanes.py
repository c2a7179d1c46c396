"""Spells in C one vectorised loop of a nest: its values, its stores and its running results.

Each iteration of an `omp simd` loop is a *lane*. A sum across the lanes looks like this:

    float part0 = (float)0.0;
    #pragma omp simd reduction(+: part0)
    for (i64 i1 = 0; i1 < 128; i1++) {
        const float v0 = in0[128 * i0 + i1];
        part0 = part0 + v0;
    }
    total_v1 = total_v1 + part0;

GCC ends such a loop by adding its lanes one after another, which for a short row takes as long as
the loop. So a row of known length is walked in *strips* of one vector, with a running result for
each lane in an array, which is then folded in halves.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .. import ir
from ..ir.ops import ERRORS, OPS, REDUCTIONS
from .c_text import VALUE_TYPES, CCode, literal, neutral
from .row_buffers import cost_of

_SIMD_OPERATORS = {"sum": "+", "prod": "*", "max": "max", "min": "min"}
_MACROS = {"sum": "SUM", "prod": "PRODUCT", "max": "GREATER", "min": "LESSER"}  # Of `c_math.h`.
_SUM_BLOCK = 1024  # Floats are summed in blocks of this many, and the blocks in double.
# The least and the most that `STRIP` of `c_math.h` can be.
_NARROWEST_VECTOR = 4
_WIDEST_VECTOR = 16
_CHEAP_BODY = 8  # In additions. Up to this, counting the strips is a good share of a loop's work.
_LONGEST_UNROLLED = 256  # Elements of a row.

Places = dict[ir.Value, str]  # An lvalue for each value.
Overwrites = dict[ir.Buffer, ir.Buffer]  # As in `ir.Kernel`.


@dataclass
class Fold:
    """Combines `value` into the lvalue `into`, which may be a different element for each lane."""

    into: str
    op: str
    value: ir.Value
    per_lane: bool
    # An lvalue that notes any NaN. With it a plain maximum will do, which is much quicker.
    nan_flag: str = ""
    condition: str = ""  # If given, lanes that fail it are left out.

    def statement(self, operand: str) -> str:
        into = self.into
        if self.condition:
            operand = f"({self.condition} ? {operand} : {neutral(self.op, self.value.dtype)})"
        if self.nan_flag:
            picked = f"{into} = {_MACROS[self.op]}({into}, {operand});"
            return f"{picked} {self.nan_flag} |= -({operand} != {operand});"
        template = OPS[REDUCTIONS[self.op].combine].c
        return f"{into} = {template.format(into, operand)};"


class _Strip(NamedTuple):
    """What one turn of a loop takes: as many lanes as fill a vector of its narrowest type."""

    vectors: int  # Of floats.
    cost: int  # Of one lane, in additions.
    loaded: list[ir.Buffer]

    @property
    def width(self) -> str:
        return "STRIP" if self.vectors == 1 else f"({self.vectors} * STRIP)"

    @property
    def most_lanes(self) -> int:
        """On any processor."""
        return self.vectors * _WIDEST_VECTOR


class LaneEmitter:
    """The part of a nest's emitter that writes the innermost loops.

    In row form, the lanes run along each reduction loop. In column form they run along the nest's
    last axis, `column_lane`, from `low` to `high`, and each has its own running results.
    """

    def __init__(self, nest: ir.LoopNest, overwrites: Overwrites, code: CCode) -> None:
        self.nest = nest
        self._overwrites = overwrites
        self.code = code
        self.names = {value: f"v{number}" for number, value in enumerate(nest.all_values())}
        self.column_lane: ir.Axis | None = None
        if nest.axes and (not nest.reduction_loops or nest.lane is nest.axes[-1]):
            self.column_lane = nest.axes[-1]
        self.saved: Places = {}  # Where to find what an earlier loop has computed.

    def _partial(self, write: ir.Accumulate, element: str | None = None) -> str:
        """This worker's partial result in memory."""
        return f"{write.buffer.name}[worker * {write.worker_stride} + {element or write.at}]"

    def _total(self, write: ir.Accumulate) -> str:
        """The variable in which a worker keeps its running result."""
        return f"{write.buffer.name}_total"

    def _accumulations(self, writes: Iterable[ir.Write], lane: ir.Axis | None) -> list[Fold]:
        folds = []
        for write in writes:
            if isinstance(write, ir.Accumulate):
                into = self._partial(write) if write.at.terms else self._total(write)
                folds.append(Fold(into, write.op, write.value, per_lane=lane in write.at.axes))
        return folds

    def _vector_loop(
        self,
        lane: ir.Axis,
        values: Sequence[ir.Value],
        writes: Sequence[ir.Write],
        reductions: list[Fold],
        save: Places,
    ) -> None:
        """One loop over `lane`, which computes `values`, makes `writes` and feeds `reductions`.

        What is the same in every lane is computed before it. `save` says which values it keeps for
        a later loop, and where.
        """
        code = self.code
        self._statements([value for value in values if lane not in value.axes])
        varying = [value for value in values if lane in value.axes]
        folds = reductions + self._accumulations(writes, lane)
        if not (varying or writes or folds):
            return

        per_lane = [fold for fold in folds if fold.per_lane]
        across_lanes = [fold for fold in folds if not fold.per_lane]
        if lane is self.column_lane:
            # Such a reduction is the same in every column, so the lanes must not be combined.
            self._statements([], [], [fold for fold in reductions if not fold.per_lane])
            across_lanes = [fold for fold in across_lanes if fold not in reductions]
        parts = [_part_of(fold, number) for number, fold in enumerate(across_lanes)]
        has_checks = any(isinstance(value, ir.Apply) and value.op in ERRORS for value in varying)
        clauses = " reduction(|: status)" if has_checks else ""

        with self._blocks(lane, across_lanes) as (start, end):
            strip = _strip_for(varying, writes)
            if self._suits_strips(lane, strip, writes, parts):
                bodies = self._strips(lane, start, end, parts, clauses, strip)
            else:
                bodies = self._simd_loop(lane, start, end, parts, clauses)
            for running in bodies:
                self._statements(varying, writes, per_lane + running)
                for value, place in save.items():
                    code.add(f"{place} = {self.names[value]};")
            for fold, part in zip(across_lanes, parts):
                if part.nan_flag:
                    code.add(f"if ({part.nan_flag}) {part.into} = NAN_F;")
                code.add(fold.statement(part.into))
        self.saved.update(save)

    @contextlib.contextmanager
    def _blocks(self, lane: ir.Axis, across_lanes: list[Fold]) -> Iterator[tuple[object, object]]:
        """Gives the first lane and the end. A long sum gets a loop over blocks around them."""
        start, end = ("low", "high") if lane is self.column_lane else (0, lane.size)
        if fits_one_block([lane]) or not any(fold.op == "sum" for fold in across_lanes):
            yield start, end
            return
        with self.code.block(f"for (i64 block = {start}; block < {end}; block += {_SUM_BLOCK})"):
            self.code.add(f"const i64 block_end = LESSER(block + {_SUM_BLOCK}, {end});")
            yield "block", "block_end"

    # The next two write a loop around a body. They yield at each place where the caller is to write
    # that body, with the folds that it is to make there.

    def _simd_loop(
        self, lane: ir.Axis, start: object, end: object, parts: list[Fold], clauses: str
    ) -> Iterator[list[Fold]]:
        code = self.code
        for part in parts:
            dtype = part.value.dtype
            code.add(f"{VALUE_TYPES[dtype]} {part.into} = {neutral(part.op, dtype)};")
            if part.nan_flag:
                code.add(f"i32 {part.nan_flag} = 0;")
                clauses += f" reduction(f{part.op}: {part.into}) reduction(|: {part.nan_flag})"
            else:
                clauses += f" reduction({_SIMD_OPERATORS[part.op]}: {part.into})"
        code.add(f"#pragma omp simd{clauses}")
        with code.loop(lane, start, end):
            yield parts

    def _strips(
        self,
        lane: ir.Axis,
        start: object,
        end: object,
        parts: list[Fold],
        clauses: str,
        strip: _Strip,
    ) -> Iterator[list[Fold]]:
        """Loops of whole vectors, with no scalar tail.

        If the row does not end on a whole strip, a last one overlaps the one before it. In a row of
        20, with strips of 16, that takes elements 4 to 19, and folds only those from 16 on.
        """
        code = self.code
        size = lane.size
        width = strip.width

        def lanes(first: str, condition: str) -> Iterator[list[Fold]]:
            code.add(f"#pragma omp simd{clauses}")
            with code.loop("j", 0, width):
                code.add(f"const i64 {lane} = {first} + j;")
                yield [_in_lane(part, condition) for part in parts]

        for part in parts:
            self._start_lanes(part, width)
        if _is_unrolled(lane, strip):
            code.add(f"#pragma GCC unroll {_LONGEST_UNROLLED // _NARROWEST_VECTOR}")
        with code.block(f"for (i64 strip = {start}; strip + {width} <= {end}; strip += {width})"):
            yield from lanes("strip", condition="")
        if size % strip.most_lanes:
            with code.block(f"if ({size} % {width})"):
                is_new = f"(i32)j >= {width} - {size} % {width}"
                yield from lanes(f"{size} - {width}", condition=is_new)
        fold = f"FOLD_{strip.vectors}"
        for part in parts:
            c_type = VALUE_TYPES[part.value.dtype]
            code.add(f"{fold}({c_type}, {_MACROS[part.op]}, {part.into}, {part.into}s)")
            if part.nan_flag:
                code.add(f"{fold}(i32, SUM, {part.nan_flag}, {part.nan_flag}s)")

    def _start_lanes(self, part: Fold, width: str) -> None:
        """Declare an array with a running result for each lane of a strip."""
        code = self.code
        dtype = part.value.dtype
        code.add(f"{VALUE_TYPES[dtype]} {part.into}s[{width}];")
        if part.nan_flag:
            code.add(f"i32 {part.nan_flag}s[{width}] = {{0}};")
        code.add("#pragma omp simd")
        with code.loop("j", 0, width):
            code.add(f"{part.into}s[j] = {neutral(part.op, dtype)};")

    def _suits_strips(
        self, lane: ir.Axis, strip: _Strip, writes: Sequence[ir.Write], parts: list[Fold]
    ) -> bool:
        """Whether a plain loop would spend much on folding lanes, on a tail or on counting."""
        if lane is self.column_lane or not isinstance(lane.size, int):
            return False
        if lane.size < strip.most_lanes:
            return False
        if lane.size % strip.most_lanes == 0:
            return bool(parts) or _is_unrolled(lane, strip)
        return fits_one_block([lane]) and all(self._can_repeat(write, strip) for write in writes)

    def _can_repeat(self, write: ir.Write, strip: _Strip) -> bool:
        """Whether the write can safely be made twice, as it is where two strips overlap."""
        changed = self._overwrites.get(write.buffer, write.buffer)
        return isinstance(write, ir.Store) and changed not in strip.loaded

    def _statements(
        self,
        values: Sequence[ir.Value],
        writes: Sequence[ir.Write] = (),
        folds: Sequence[Fold] = (),
    ) -> None:
        """Define `values`, then make the folds, and then the stores among `writes`."""
        stores = [write for write in writes if isinstance(write, ir.Store)]
        used = [operand for value in values for operand in value.operands]
        used += [store.value for store in stores]
        used += [fold.value for fold in folds]
        for value in dict.fromkeys(used):
            if value in self.saved and value not in values:
                self._define(value, self.saved[value])
        for value in values:
            self._define(value, self._expression(value))

        for fold in folds:
            self.code.add(fold.statement(self.names[fold.value]))
        for store in stores:
            text = self.names[store.value]
            if store.buffer.dtype in ir.HALF_TYPES:
                text = f"to_{store.buffer.dtype}({text})"
            self.code.add(f"{store.buffer.name}[{store.at}] = {text};")

    def _define(self, value: ir.Value, text: str) -> None:
        self.code.add(f"const {VALUE_TYPES[value.dtype]} {self.names[value]} = {text};")

    def _expression(self, value: ir.Value) -> str:
        match value:
            case ir.Apply():
                operands = [self.names[operand] for operand in value.operands]
                return OPS[value.op].c.format(*operands, type=VALUE_TYPES[value.dtype])
            case ir.Load():
                return _loaded(value)
            case ir.Index():
                return str(value.at)
            case ir.Constant():
                return literal(value.number, value.dtype)
            case ir.Scalar():
                return value.name
        raise TypeError(type(value))


def _part_of(fold: Fold, number: int) -> Fold:
    """The fold into a local variable, which OpenMP can reduce across lanes, that feeds `fold`."""
    part = Fold(f"part{number}", fold.op, fold.value, per_lane=False)
    if fold.value.dtype == "float32" and fold.op in ("max", "min"):
        part.nan_flag = f"{part.into}_nan"
    return part


def _strip_for(values: Sequence[ir.Value], writes: Sequence[ir.Write]) -> _Strip:
    loaded = [value.buffer for value in values if isinstance(value, ir.Load)]
    buffers = loaded + [write.buffer for write in writes]
    float_bytes = ir.ITEM_BYTES["float32"]
    narrowest = min([float_bytes, *(ir.ITEM_BYTES[buffer.dtype] for buffer in buffers)])
    return _Strip(vectors=float_bytes // narrowest, cost=sum(map(cost_of, values)), loaded=loaded)


def _is_unrolled(lane: ir.Axis, strip: _Strip) -> bool:
    """Whether to unroll all the strips, so that a short row stays in registers between loops."""
    return strip.cost <= _CHEAP_BODY and lane.size <= _LONGEST_UNROLLED


def _in_lane(part: Fold, condition: str) -> Fold:
    """The same fold, into the running result of lane `j` of a strip."""
    nan_flag = f"{part.nan_flag}s[j]" if part.nan_flag else ""
    return replace(part, into=f"{part.into}s[j]", nan_flag=nan_flag, condition=condition)


def _loaded(load: ir.Load) -> str:
    element = f"{load.buffer.name}[{load.at}]"
    if load.buffer.dtype == "bool":
        return f"{element} != 0"  # Bytes viewed as bools may hold anything.
    if load.buffer.dtype in ir.HALF_TYPES:
        return f"from_{load.buffer.dtype}({element})"
    return element


def fits_one_block(axes: Sequence[ir.Axis]) -> bool:
    """Whether a sum over these axes is short enough to be kept in a float."""
    size = math.prod(axis.size for axis in axes)
    return isinstance(size, int) and size <= _SUM_BLOCK
