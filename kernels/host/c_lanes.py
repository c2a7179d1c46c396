"""Spells in C one vectorised loop of a nest: its values, its stores and its running results."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from .. import ir
from ..ir.ops import FAULTS, OPS, REDUCTIONS, identity
from ..ir.printer import Code

VALUE_TYPES = {"bool": "i32", "int32": "i32", "int64": "i64", "float32": "float"}
_SIMD_OPERATORS = {"sum": "+", "prod": "*", "max": "max", "min": "min"}
_SUM_BLOCK = 1024  # Floats are summed in blocks of this many, and the blocks in double.
_WIDEST_STRIP = 16  # The most that `STRIP` of `c_math.h` can be.


class CCode(Code):
    def block(self, head: str = "") -> contextlib.AbstractContextManager[None]:
        return self.under(f"{head} {{".lstrip(), "}")

    def loop(self, name: object, start: object, end: object) -> contextlib.AbstractContextManager:
        return self.block(f"for (i64 {name} = {start}; {name} < {end}; {name}++)")


@dataclass
class Fold:
    """Combines `value` into the lvalue `into`, which may be a different cell for each lane."""

    into: str
    op: str
    value: ir.Value
    per_lane: bool
    flags_nan: bool = False  # A plain maximum and a flag are much quicker than one that keeps NaN.
    counts: str = ""  # The condition under which this lane has not been combined already.

    def statement(self, operand: str) -> str:
        into = self.into
        if self.counts:
            operand = f"({self.counts} ? {operand} : {neutral(self.op, self.value.dtype)})"
        if self.flags_nan:
            pick = "GREATER" if self.op == "max" else "LESSER"
            return f"{into} = {pick}({into}, {operand}); {into}_nan |= -({operand} != {operand});"
        return f"{into} = {OPS[REDUCTIONS[self.op].combine].c.format(into, operand)};"


Folds = list[Fold]
Values = Sequence[ir.Value]
Writes = Sequence[ir.Write]
Places = dict[ir.Value, str]
Ends = tuple[object, object]


class LaneEmitter:
    """Lanes run along each sweep (*row* form) or along the nest's last axis (*column* form)."""

    def __init__(self, nest: ir.Nest, code: CCode) -> None:
        self.nest, self.code = nest, code
        self.names = {value: f"v{number}" for number, value in enumerate(nest.all_values())}
        by_column = bool(nest.axes) and (not nest.sweeps or nest.lane is nest.axes[-1])
        self.lane = nest.axes[-1] if by_column else None
        self.saved: Places = {}  # Where to find what an earlier loop has computed.

    def _partial(self, write: ir.Accumulate, cell: object = None) -> str:
        return f"{write.buffer.name}[worker * {write.worker_stride} + {cell or write.at}]"

    def _total(self, write: ir.Accumulate) -> str:
        return f"{write.buffer.name}_total"

    def _folds(self, writes: Iterable[object], lane: ir.Axis | None) -> list[Fold]:
        own = [write for write in writes if isinstance(write, ir.Accumulate)]
        places = (self._partial(w) if w.at.terms else self._total(w) for w in own)
        return [Fold(place, w.op, w.value, lane in w.at.axes) for place, w in zip(places, own)]

    def _lanes(
        self, lane: ir.Axis, values: Values, writes: Writes, reductions: Folds, save: Places
    ) -> None:
        """One vectorised loop, after those of the values that are the same in every lane."""
        code = self.code
        self._statements([value for value in values if lane not in value.axes])
        varying = [value for value in values if lane in value.axes]
        folds = reductions + self._folds(writes, lane)
        if not (varying or writes or folds):
            return
        across = [fold for fold in folds if not fold.per_lane]
        if lane is self.lane and any(fold in across for fold in reductions):
            # The same in every lane, so the lanes must not be combined.
            self._statements([], [], [fold for fold in reductions if not fold.per_lane])
            across = [fold for fold in across if fold not in reductions]
        parts = [Fold(f"part{n}", fold.op, fold.value, False) for n, fold in enumerate(across)]
        for part in parts:
            part.flags_nan = part.value.dtype == "float32" and part.op in ("max", "min")
        start, end = ("low", "high") if lane is self.lane else (0, lane.size)
        with contextlib.ExitStack() as scope:
            if any(fold.op == "sum" for fold in across) and not fits_one_block([lane]):
                head = f"for (i64 block = {start}; block < {end}; block += {_SUM_BLOCK})"
                scope.enter_context(code.block(head))
                code.add(f"const i64 block_end = LESSER(block + {_SUM_BLOCK}, {end});")
                start, end = "block", "block_end"
            loops = self._strips if self._is_ragged(lane, writes, parts) else self._simd_loop
            checks = any(isinstance(v, ir.Apply) and v.op in FAULTS for v in varying)
            for own in loops(lane, (start, end), parts, " reduction(|: fault)" * checks):
                self._statements(varying, writes, [f for f in folds if f.per_lane] + own)
                for value, place in save.items():
                    code.add(f"{place} = {self.names[value]};")
            for fold, part in zip(across, parts):
                if part.flags_nan:
                    code.add(f"if ({part.into}_nan) {part.into} = NAN_F;")
                code.add(fold.statement(part.into))
        self.saved.update(save)

    def _simd_loop(self, lane: ir.Axis, ends: Ends, parts: Folds, clauses: str) -> Iterator[Folds]:
        code = self.code
        for part in parts:
            dtype = part.value.dtype
            code.add(f"{VALUE_TYPES[dtype]} {part.into} = {neutral(part.op, dtype)};")
            if part.flags_nan:
                code.add(f"i32 {part.into}_nan = 0;")
                clauses += f" reduction(f{part.op}: {part.into}) reduction(|: {part.into}_nan)"
            else:
                clauses += f" reduction({_SIMD_OPERATORS[part.op]}: {part.into})"
        code.add(f"#pragma omp simd{clauses}")
        with code.loop(lane, *ends):
            yield parts

    def _is_ragged(self, lane: ir.Axis, writes: Writes, parts: Folds) -> bool:
        """A short row of 4-byte cells that would end in scalar code, and may be stored twice."""
        loaded = {load.buffer for load in self.nest.loads()}
        along = (access for access in self.nest.accesses() if lane in access.at.axes)
        return (
            lane is not self.lane
            and fits_one_block([lane])
            and lane.size > _WIDEST_STRIP
            and lane.size % _WIDEST_STRIP
            and all(ir.ITEM_BYTES[access.buffer.dtype] == 4 for access in along)
            and all(part.op == "sum" for part in parts)
            and all(isinstance(w, ir.Store) and w.buffer not in loaded for w in writes)
        )

    def _strips(self, lane: ir.Axis, _: Ends, parts: Folds, clauses: str) -> Iterator[Folds]:
        """Whole vectors only: the last steps back over cells that are done, and sums the rest."""
        code, size = self.code, lane.size
        for part in parts:
            code.add(f"{VALUE_TYPES[part.value.dtype]} {part.into}s[STRIP] = {{0}};")
        for head, first, counts in (
            (f"for (i64 strip = 0; strip + STRIP <= {size}; strip += STRIP)", "strip", ""),
            (f"if ({size} % STRIP)", f"{size} - STRIP", f"(i32)j >= STRIP - {size} % STRIP"),
        ):
            with code.block(head):
                code.add(f"#pragma omp simd{clauses}")
                with code.loop("j", 0, "STRIP"):
                    code.add(f"const i64 {lane} = {first} + j;")
                    yield [replace(p, into=f"{p.into}s[j]", counts=counts) for p in parts]
        for part in parts:
            code.add(f"SUM_LANES({VALUE_TYPES[part.value.dtype]}, {part.into}, {part.into}s)")

    def _statements(self, values: Values, writes: Writes = (), folds: Sequence[Fold] = ()) -> None:
        stores = [write for write in writes if isinstance(write, ir.Store)]
        used = [operand for value in values for operand in value.operands]
        used += [item.value for item in (*stores, *folds)]  # type: ignore[attr-defined]
        earlier = [v for v in dict.fromkeys(used) if v in self.saved and v not in values]
        for value in (*earlier, *values):
            text = self.saved[value] if value in earlier else self._expression(value)
            self.code.add(f"const {VALUE_TYPES[value.dtype]} {self.names[value]} = {text};")
        for fold in folds:
            self.code.add(fold.statement(self.names[fold.value]))
        for store in stores:
            text, dtype = self.names[store.value], store.buffer.dtype
            text = f"to_{dtype}({text})" if dtype in ir.HALF_TYPES else text
            self.code.add(f"{store.buffer.name}[{store.at}] = {text};")

    def _expression(self, value: ir.Value) -> str:
        match value:
            case ir.Apply():
                operands = (self.names[operand] for operand in value.operands)
                return OPS[value.op].c.format(*operands, type=VALUE_TYPES[value.dtype])
            case ir.Load():
                cell, dtype = f"{value.buffer.name}[{value.at}]", value.buffer.dtype
                if dtype == "bool":
                    return f"{cell} != 0"  # Bytes viewed as bools may hold anything.
                return f"from_{dtype}({cell})" if dtype in ir.HALF_TYPES else cell
            case ir.Index():
                return str(value.at)
            case ir.Constant():
                return literal(value.number, value.dtype)
            case ir.Scalar():
                return value.name
        raise TypeError(type(value))


def fits_one_block(axes: Sequence[ir.Axis]) -> bool:
    size = math.prod(axis.size for axis in axes)
    return isinstance(size, int) and size <= _SUM_BLOCK


def literal(number: bool | int | float, dtype: str) -> str:
    if dtype != "float32":
        return f"(-{-number - 1}LL - 1)" if number <= -(2**31) else str(int(number))
    if math.isnan(number):
        return "NAN_F"
    if math.isinf(number):
        return "INF" if number > 0 else "-INF"
    return f"(float){float(number)!r}"


def neutral(op: str, dtype: str) -> str:
    return literal(identity(op, dtype), dtype)
