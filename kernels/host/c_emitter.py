"""Emits a kernel as plain C: threads over a nest's axes, `omp simd` along its densest axis."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from .. import ir
from ..ir.ops import FAULTS, OPS, REDUCTIONS, identity
from ..schedule.nests import reachable

ENTRY = "run"
_VALUE_TYPES = {"bool": "i32", "int32": "i32", "int64": "i64", "float32": "float"}
_MEMORY_TYPES = _VALUE_TYPES | {"bool": "u8", "float16": "u16", "bfloat16": "u16"}
_SIMD_OPERATORS = {"sum": "+", "prod": "*", "max": "max", "min": "min"}

_SUM_BLOCK = 1024  # Floats are summed in blocks of this many, and the blocks in double.
_COLUMN_BLOCK = 256  # The same down a column, where no lanes share the sum.
_WIDEST_STRIP = 16  # The most that `STRIP` of `c_math.h` can be.
_STREAM_TILE = 4096
_COLUMN_TILE = 128
_TRANSPOSE_TILE = 32  # Each lane holds a cache line, and they may all fall in a few sets.
_WORTH_KEEPING = 6  # A value that costs this much is kept for later sweeps, not computed again.
_STACK_ELEMENTS = 1024


def emit_c(kernel: ir.Kernel) -> str:
    """The kernel's code, which needs `c_math.h` before it."""
    written = kernel.written()
    parameters = [
        f"{'' if buffer in written else 'const '}{_MEMORY_TYPES[buffer.dtype]} "
        f"*restrict {buffer.name}"
        for buffer in kernel.buffers
    ]
    parameters += [f"i64 {size}" for size in kernel.sizes]
    parameters += [
        f"{'double' if s.dtype == 'float32' else 'i64'} {s.name}" for s in kernel.scalars
    ]
    names = [parameter.rpartition(" ")[2] for parameter in parameters]

    code, calls = _Code(), []
    for number, nest in enumerate(kernel.nests()):
        signature = ",\n        ".join([*parameters, "i64 first, i64 last"])
        with code.block(f"NEST int nest{number}({signature})"):
            emitter = _NestEmitter(nest, code)
            tasks = emitter.emit()
        code.line("")
        call = f"nest{number}({', '.join([*names, 'first', 'last'])})"
        calls.append(f"SHARE({tasks}, {_work(nest, emitter.needed)}, {call})")
    with code.block(f"int {ENTRY}({', '.join([*parameters, 'int threads'])})"):
        for line in ("int fault = 0;", *calls, "return fault;"):
            code.line(line)
    return "\n".join(code.lines) + "\n"


class _Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text if text else "")

    @contextlib.contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def loop(self, name: object, start: object, end: object) -> contextlib.AbstractContextManager:
        return self.block(f"for (i64 {name} = {start}; {name} < {end}; {name}++)")


@dataclass(frozen=True)
class _Fold:
    """Combines `value` into the lvalue `into`, which may be a different cell for each lane."""

    into: str
    op: str
    value: ir.Value
    per_lane: bool
    flags_nan: bool = False  # A plain maximum and a flag are much quicker than one that keeps NaN.
    counts: str = ""  # The condition under which this lane has not been combined already.

    def across_lanes(self, into: str) -> _Fold:
        is_extreme = self.value.dtype == "float32" and self.op in ("max", "min")
        return _Fold(into, self.op, self.value, per_lane=False, flags_nan=is_extreme)

    @property
    def neutral(self) -> str:
        return _literal(identity(self.op, self.value.dtype), self.value.dtype)

    def statement(self, operand: str) -> str:
        into = self.into
        operand = f"({self.counts} ? {operand} : {self.neutral})" if self.counts else operand
        if self.flags_nan:
            pick = "GREATER" if self.op == "max" else "LESSER"
            return f"{into} = {pick}({into}, {operand}); {into}_nan |= -({operand} != {operand});"
        return f"{into} = {OPS[REDUCTIONS[self.op].combine].c.format(into, operand)};"


class _NestEmitter:
    """Lanes run along each sweep (*row* form) or along the nest's last axis (*column* form)."""

    def __init__(self, nest: ir.Nest, code: _Code) -> None:
        self.nest, self.code = nest, code
        values = nest.all_values()
        self.names = {value: f"v{number}" for number, value in enumerate(values)}
        by_column = bool(nest.axes) and (not nest.sweeps or nest.lane is nest.axes[-1])
        self.lane = nest.axes[-1] if by_column else None
        self.crossing = _crossing_axis(nest, self.lane) if self.lane else None
        self.tile = _COLUMN_TILE if nest.sweeps else _STREAM_TILE
        if self.crossing:
            self.tile = _TRANSPOSE_TILE // 2 if nest.sweeps else _TRANSPOSE_TILE
        self.kept, self.needed = _plan_row_buffers(nest, self.lane)
        self.saved: dict[ir.Value, str] = {}  # Where to find what an earlier loop has computed.

    def emit(self) -> str:
        """Write the function's body and return the number of its tasks."""
        code, nest = self.code, self.nest
        code.line("int fault = 0;")
        on_heap = self._allocate_row_buffers()
        counts = self._task_counts()
        points = _times(counts.values())
        if nest.workers:
            with code.loop("worker", "first", "last"):
                accumulated = self._start_partials()
                share = [
                    f"(i64){points} * {w} / {nest.workers}" for w in ("worker", "(worker + 1)")
                ]
                with self._worker_tasks(share[0], share[1], points):
                    self._task(counts)
                for write in accumulated:
                    code.line(f"{self._partial(write)} = {self._total(write)};")
        else:
            with code.loop("task", "first", "last"):
                self._task(counts)
        if on_heap:
            code.line("__builtin_free(rows);")
        code.line("return fault;")
        return str(nest.workers or points)

    def _allocate_row_buffers(self) -> bool:
        """Declare them all; say whether any is on the heap."""
        heap = []
        for value, sweep in self.kept.items():
            sizes = [*(axis.size for axis in sweep.axes), self.tile if self.lane else 1]
            name, kind = f"row_{self.names[value]}", _VALUE_TYPES[value.dtype]
            small = all(isinstance(n, int) for n in sizes) and math.prod(sizes) <= _STACK_ELEMENTS
            if small:
                self.code.line(f"{kind} {name}[{_times(sizes)}];")
            else:
                heap.append((name, kind, f"((i64){_times(sizes)} * sizeof({kind}) + 63) / 64 * 64"))
        if heap:
            total = " + ".join(size for _, _, size in heap)
            self.code.line(f"char *const rows = __builtin_malloc({total} + 64);")
            self.code.line(f"if (!rows) return {FAULTS['memory'].bit};")
            self.code.line("char *unused = rows + (-(__UINTPTR_TYPE__)rows & 63);")
            for name, kind, size in heap:
                self.code.line(f"{kind} *restrict {name} = ({kind} *)unused; unused += {size};")
        return bool(heap)

    def _task_counts(self) -> dict[ir.Axis, ir.Size]:
        counts = {axis: axis.size for axis in self.nest.axes}
        if self.lane:
            size, tile = self.lane.size, self.tile
            is_static = isinstance(size, int)
            counts[self.lane] = (
                -(-size // tile) if is_static else f"(({size} + {tile - 1}) / {tile})"
            )
            if self.crossing in counts:  # Neighbouring tasks then use the rest of each cache line.
                counts[self.crossing] = counts.pop(self.crossing)
        return counts

    def _start_partials(self) -> list[ir.Accumulate]:
        """Reset this worker's partial results. Return the scalar ones, which stay in registers."""
        scalars = []
        for write in self.nest.all_writes():
            if isinstance(write, ir.Accumulate):
                start = _literal(identity(write.op, write.value.dtype), write.value.dtype)
                if write.at.terms:
                    with self.code.loop("cell", 0, write.worker_stride):
                        self.code.line(f"{self._partial(write, 'cell')} = {start};")
                else:
                    kind = _total_type(write.op, write.value.dtype)
                    self.code.line(f"{kind} {self._total(write)} = {start};")
                    scalars.append(write)
        return scalars

    @contextlib.contextmanager
    def _worker_tasks(self, start: str, end: str, tasks: str) -> Iterator[None]:
        """One worker's loop. A long one moves its columns' sums into doubles after each block."""
        code, nest = self.code, self.nest
        sums = [
            write
            for write in nest.all_writes()
            if isinstance(write, ir.Accumulate) and write.at.terms
            if _total_type(write.op, write.value.dtype) == "double"
        ]
        if not sums or (tasks.isdigit() and int(tasks) <= _COLUMN_BLOCK * nest.workers):
            with code.loop("task", start, end):
                yield
            return
        totals = {write: self._total(write) for write in sums}
        code.line(f"const i64 start = {start}, end = {end};")
        cells = " + ".join(str(write.worker_stride) for write in sums)
        code.line(f"double *const wide = __builtin_calloc({cells} + 1, sizeof(double));")
        code.line(f"if (!wide) {{ fault |= {FAULTS['memory'].bit}; break; }}")
        place = "wide"
        for write, total in totals.items():
            code.line(f"double *restrict {total} = {place};")
            place = f"{total} + {write.worker_stride}"
        with code.block(f"for (i64 from = start; from < end; from += {_COLUMN_BLOCK})"):
            with code.loop("task", "from", f"LESSER(from + {_COLUMN_BLOCK}, end)"):
                yield
            for write, total in totals.items():
                partial = self._partial(write, "cell")
                with code.loop("cell", 0, write.worker_stride):
                    code.line(f"{total}[cell] += {partial};")
                    code.line(f"{partial} = from + {_COLUMN_BLOCK} < end ? 0 : {total}[cell];")
        code.line("__builtin_free(wide);")

    def _partial(self, write: ir.Accumulate, cell: object = None) -> str:
        return f"{write.buffer.name}[worker * {write.worker_stride} + {cell or write.at}]"

    def _total(self, write: ir.Accumulate) -> str:
        return f"{write.buffer.name}_total"

    def _task(self, counts: dict[ir.Axis, ir.Size]) -> None:
        code, sizes = self.code, list(counts.values())
        for position, axis in enumerate(counts):
            inner = _times(sizes[position + 1 :])
            index = "task" if inner == "1" else f"task / {inner}"
            index = (
                "0"
                if sizes[position] == 1
                else f"{index} % {sizes[position]}"
                if position
                else index
            )
            if axis is self.lane:
                end = (
                    axis.size if sizes[position] == 1 else f"LESSER(low + {self.tile}, {axis.size})"
                )
                code.line(f"const i64 low = {index} * {self.tile}, high = {end};")
            else:
                code.line(f"const i64 {axis} = {index};")
        pending: list[ir.Value] = []
        for step in self.nest.body:
            if isinstance(step, ir.Sweep):
                self._between_sweeps(pending)
                self._sweep(step)
                pending = []
            else:
                pending.append(step)
        if self.lane:
            self._lanes(self.lane, pending, self.nest.writes, [])
        else:
            self._statements(pending, self.nest.writes, self._folds(self.nest.writes, None))

    def _between_sweeps(self, values: list[ir.Value]) -> None:
        if not self.lane:
            return self._statements(values, [], [])
        arrays = {v: f"{self.names[v]}s[{self.lane} - low]" for v in values if self.lane in v.axes}
        for value in arrays:
            self.code.line(f"{_VALUE_TYPES[value.dtype]} {self.names[value]}s[{self.tile}];")
        self._lanes(self.lane, values, [], [], save=arrays)

    def _sweep(self, sweep: ir.Sweep) -> None:
        code, lane = self.code, self.lane or sweep.axes[-1]
        folds = []
        for reduction in sweep.reductions:
            total = f"total_{self.names[reduction]}"
            kind = _total_type(reduction.op, reduction.dtype)
            if _fits_one_block(sweep.axes) and not self.lane:
                kind = _VALUE_TYPES[reduction.dtype]
            start = _literal(identity(reduction.op, reduction.dtype), reduction.dtype)
            per_lane = lane in reduction.axes
            if per_lane:
                code.line(f"{kind} {total}[{self.tile}];")
                total += f"[{lane} - low]"
                with code.loop(lane, "low", "high"):
                    code.line(f"{total} = {start};")
            else:
                code.line(f"{kind} {total} = {start};")
            folds.append(_Fold(total, reduction.op, reduction.operands[0], per_lane))
        cell = "0"
        for axis in sweep.axes:
            cell = f"{axis}" if cell == "0" else f"({cell}) * {axis.size} + {axis}"
        cell = f"({cell}) * {self.tile} + {lane} - low" if self.lane else cell
        save = {v: f"row_{self.names[v]}[{cell}]" for v, own in self.kept.items() if own is sweep}
        with contextlib.ExitStack() as loops:
            for axis in sweep.axes:
                if axis is not lane:
                    loops.enter_context(code.loop(axis, 0, axis.size))
            if sweep.axes == (lane,):
                loops.enter_context(code.block())
            self._lanes(lane, self.needed[sweep], sweep.writes, folds, save=save)
        for reduction, fold in zip(sweep.reductions, folds):
            kind = _VALUE_TYPES[reduction.dtype]
            if fold.per_lane:
                self.saved[reduction] = f"({kind}){fold.into}"
            else:
                code.line(f"const {kind} {self.names[reduction]} = {fold.into};")

    def _folds(self, writes: Iterable[object], lane: ir.Axis | None) -> list[_Fold]:
        return [
            _Fold(
                self._partial(w) if w.at.terms else self._total(w), w.op, w.value, lane in w.at.axes
            )
            for w in writes
            if isinstance(w, ir.Accumulate)
        ]

    def _lanes(
        self,
        lane: ir.Axis,
        values: Sequence[ir.Value],
        writes: Sequence[ir.Store | ir.Accumulate],
        reductions: list[_Fold],
        save: dict[ir.Value, str] | None = None,
    ) -> None:
        """One vectorised loop, after those of the values that are the same in every lane."""
        code, save = self.code, save or {}
        self._statements([value for value in values if lane not in value.axes], [], [])
        varying = [value for value in values if lane in value.axes]
        folds = reductions + self._folds(writes, lane)
        if not (varying or writes or folds):
            return
        across = [fold for fold in folds if not fold.per_lane]
        if lane is self.lane and any(fold in across for fold in reductions):
            # The same in every lane, so the lanes must not be combined.
            self._statements([], [], [fold for fold in reductions if not fold.per_lane])
            across = [fold for fold in across if fold not in reductions]
        parts = [fold.across_lanes(f"part{n}") for n, fold in enumerate(across)]
        start, end = ("low", "high") if lane is self.lane else (0, lane.size)
        with contextlib.ExitStack() as scope:
            if any(fold.op == "sum" for fold in across) and not _fits_one_block([lane]):
                head = f"for (i64 block = {start}; block < {end}; block += {_SUM_BLOCK})"
                scope.enter_context(code.block(head))
                code.line(f"const i64 block_end = LESSER(block + {_SUM_BLOCK}, {end});")
                start, end = "block", "block_end"
            loops = self._strips if self._is_ragged(lane, writes, parts) else self._simd_loop
            checks = any(isinstance(v, ir.Apply) and v.op in FAULTS for v in varying)
            for own in loops(lane, (start, end), parts, " reduction(|: fault)" * checks):
                self._statements(varying, writes, [f for f in folds if f.per_lane] + own)
                for value, place in save.items():
                    code.line(f"{place} = {self.names[value]};")
            for fold, part in zip(across, parts):
                if part.flags_nan:
                    code.line(f"if ({part.into}_nan) {part.into} = NAN_F;")
                code.line(fold.statement(part.into))
        self.saved.update(save)

    def _simd_loop(
        self, lane: ir.Axis, ends: tuple[object, object], parts: list[_Fold], clauses: str
    ) -> Iterator[list[_Fold]]:
        code = self.code
        for part in parts:
            code.line(f"{_VALUE_TYPES[part.value.dtype]} {part.into} = {part.neutral};")
            if part.flags_nan:
                code.line(f"i32 {part.into}_nan = 0;")
                clauses += f" reduction(f{part.op}: {part.into}) reduction(|: {part.into}_nan)"
            else:
                clauses += f" reduction({_SIMD_OPERATORS[part.op]}: {part.into})"
        code.line(f"#pragma omp simd{clauses}")
        with code.loop(lane, *ends):
            yield parts

    def _is_ragged(
        self, lane: ir.Axis, writes: Sequence[ir.Store | ir.Accumulate], parts: list[_Fold]
    ) -> bool:
        """A short row of 4-byte cells that would end in scalar code, and may be stored twice."""
        loaded = {load.buffer for load in self.nest.loads()}
        along = (access for access in self.nest.accesses() if lane in access.at.axes)
        return (
            lane is not self.lane
            and _fits_one_block([lane])
            and lane.size > _WIDEST_STRIP
            and lane.size % _WIDEST_STRIP
            and all(ir.ITEM_BYTES[access.buffer.dtype] == 4 for access in along)
            and all(part.op == "sum" for part in parts)
            and all(isinstance(w, ir.Store) and w.buffer not in loaded for w in writes)
        )

    def _strips(
        self, lane: ir.Axis, _: object, parts: list[_Fold], clauses: str
    ) -> Iterator[list[_Fold]]:
        """Whole vectors only: the last steps back over cells that are done, and sums the rest."""
        code, size = self.code, lane.size
        for part in parts:
            code.line(f"{_VALUE_TYPES[part.value.dtype]} {part.into}s[STRIP] = {{0}};")
        for head, first, counts in (
            (f"for (i64 strip = 0; strip + STRIP <= {size}; strip += STRIP)", "strip", ""),
            (f"if ({size} % STRIP)", f"{size} - STRIP", f"(i32)j >= STRIP - {size} % STRIP"),
        ):
            with code.block(head):
                code.line(f"#pragma omp simd{clauses}")
                with code.loop("j", 0, "STRIP"):
                    code.line(f"const i64 {lane} = {first} + j;")
                    yield [replace(p, into=f"{p.into}s[j]", counts=counts) for p in parts]
        for part in parts:
            code.line(f"SUM_LANES({_VALUE_TYPES[part.value.dtype]}, {part.into}, {part.into}s)")

    def _statements(
        self, values: Sequence[ir.Value], writes: Sequence[object], folds: Sequence[_Fold]
    ) -> None:
        stores = [write for write in writes if isinstance(write, ir.Store)]
        used = [operand for value in values for operand in value.operands]
        used += [item.value for item in (*stores, *folds)]  # type: ignore[attr-defined]
        earlier = [v for v in dict.fromkeys(used) if v in self.saved and v not in values]
        for value in (*earlier, *values):
            text = self.saved[value] if value in earlier else self._expression(value)
            self.code.line(f"const {_VALUE_TYPES[value.dtype]} {self.names[value]} = {text};")
        for fold in folds:
            self.code.line(fold.statement(self.names[fold.value]))
        for store in stores:
            text, dtype = self.names[store.value], store.buffer.dtype
            text = f"to_{dtype}({text})" if dtype in ir.HALF_TYPES else text
            self.code.line(f"{store.buffer.name}[{store.at}] = {text};")

    def _expression(self, value: ir.Value) -> str:
        match value:
            case ir.Apply():
                operands = (self.names[operand] for operand in value.operands)
                return OPS[value.op].c.format(*operands, type=_VALUE_TYPES[value.dtype])
            case ir.Load():
                cell, dtype = f"{value.buffer.name}[{value.at}]", value.buffer.dtype
                if dtype == "bool":
                    return f"{cell} != 0"  # Bytes viewed as bools may hold anything.
                return f"from_{dtype}({cell})" if dtype in ir.HALF_TYPES else cell
            case ir.Index():
                return str(value.at)
            case ir.Constant():
                return _literal(value.number, value.dtype)
            case ir.Scalar():
                return value.name
        raise TypeError(type(value))


def _plan_row_buffers(
    nest: ir.Nest, lane: ir.Axis | None
) -> tuple[dict[ir.Value, ir.Sweep], dict[ir.Sweep, list[ir.Value]]]:
    """The values to keep, with the sweep that first computes each; and what each sweep computes."""
    kept: dict[ir.Value, ir.Sweep] = {}
    needed: dict[ir.Sweep, list[ir.Value]] = {}
    for sweep in nest.sweeps:
        earlier = {v: s for s in reversed(needed) if s.axes == sweep.axes for v in needed[s]}
        cost: dict[ir.Value, int] = {}
        for value in sweep.values:
            cost[value] = _cost(value) + sum(cost.get(operand, 0) for operand in value.operands)
        worth = {
            value
            for value in sweep.values
            if value in earlier and cost[value] >= _WORTH_KEEPING
            if (lane or sweep.axes[-1]) in value.axes
        }
        roots = [r.operands[0] for r in sweep.reductions] + [write.value for write in sweep.writes]
        used = set(reachable(roots, (cost.keys() - worth).__contains__))
        kept.update({v: kept.get(v, earlier[v]) for v in sweep.values if v in used and v in worth})
        needed[sweep] = [value for value in sweep.values if value in used and value not in worth]
    return kept, needed


def _cost(value: ir.Value) -> int:
    if isinstance(value, ir.Load):
        return {"float16": 8, "bool": 4}.get(value.buffer.dtype, 1)
    return OPS[value.op].cost if isinstance(value, ir.Apply) else 1


def _work(nest: ir.Nest, computed: dict[ir.Sweep, list[ir.Value]]) -> str:
    """About how many additions the nest makes."""
    per_row = [str(2 + sum(_cost(step) for step in nest.body if isinstance(step, ir.Value)))]
    for sweep, values in computed.items():
        per_row.append(_times([*(a.size for a in sweep.axes), 2 + sum(map(_cost, values))]))
    return f"{_times(axis.size for axis in nest.axes)} * (0.0 + {' + '.join(per_row)})"


def _crossing_axis(nest: ir.Nest, lane: ir.Axis) -> ir.Axis | None:
    """An axis along which some operand is dense though the lanes stride across it."""
    for access in nest.accesses():
        for axis, stride in access.at.terms:
            if stride == 1 and access.at.stride(lane) not in (0, 1):
                return axis
    return None


def _fits_one_block(axes: Sequence[ir.Axis]) -> bool:
    size = math.prod(axis.size for axis in axes)
    return isinstance(size, int) and size <= _SUM_BLOCK


def _total_type(op: str, dtype: str) -> str:
    return "double" if (op, dtype) == ("sum", "float32") else _VALUE_TYPES[dtype]


def _times(factors: Iterable[ir.Size]) -> str:
    factors = list(factors)
    constant = math.prod(factor for factor in factors if isinstance(factor, int))
    parts = [str(factor) for factor in factors if not isinstance(factor, int)]
    parts += [str(constant)] if constant != 1 or not parts else []
    return parts[0] if len(parts) == 1 else f"({' * '.join(parts)})"


def _literal(number: bool | int | float, dtype: str) -> str:
    if dtype != "float32":
        return f"(-{-number - 1}LL - 1)" if number <= -(2**31) else str(int(number))
    if math.isnan(number):
        return "NAN_F"
    if math.isinf(number):
        return "INF" if number > 0 else "-INF"
    return f"(float){float(number)!r}"
