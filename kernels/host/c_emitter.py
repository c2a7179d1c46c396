"""Emits a kernel as plain C: threads over a nest's axes, `omp simd` along its densest axis."""

import contextlib
import math
from collections.abc import Iterable, Iterator

from .. import ir
from ..ir.ops import FAULTS, OPS
from ..schedule.nests import reachable
from .c_lanes import VALUE_TYPES, CCode, Fold, LaneEmitter, fits_one_block, neutral

_Kept = dict[ir.Value, ir.Sweep]
_Computed = dict[ir.Sweep, list[ir.Value]]
ENTRY = "run"
_SCALAR_TYPES = {"float32": "double"}
_MEMORY_TYPES = VALUE_TYPES | {"bool": "u8", "float16": "u16", "bfloat16": "u16"}

_COLUMN_BLOCK = 256  # The same down a column, where no lanes share the sum.
_STREAM_TILE = 4096
_COLUMN_TILE = 128
_TRANSPOSE_TILE = 32  # Each lane holds a cache line, and they may all fall in a few sets.
_WORTH_KEEPING = 6  # A value that costs this much is kept for later sweeps, not computed again.
_STACK_ELEMENTS = 1024


def emit_c(kernel: ir.Kernel) -> str:
    """The kernel's code, which needs `c_math.h` before it."""
    written = kernel.written()
    types = {x: "const " * (x not in written) + _MEMORY_TYPES[x.dtype] for x in kernel.buffers}
    parameters = [f"{kind} *restrict {buffer.name}" for buffer, kind in types.items()]
    parameters += [f"i64 {size}" for size in kernel.sizes]
    parameters += [f"{_SCALAR_TYPES.get(x.dtype, 'i64')} {x.name}" for x in kernel.scalars]
    names = [parameter.rpartition(" ")[2] for parameter in parameters]

    code, calls = CCode(), []
    for number, nest in enumerate(kernel.nests()):
        signature = ",\n        ".join([*parameters, "i64 first, i64 last"])
        with code.block(f"NEST int nest{number}({signature})"):
            emitter = _NestEmitter(nest, code)
            tasks = emitter.emit()
        code.add("")
        call = f"nest{number}({', '.join([*names, 'first', 'last'])})"
        calls.append(f"SHARE({tasks}, {_work(nest, emitter.needed)}, {call})")
    with code.block(f"int {ENTRY}({', '.join([*parameters, 'int threads'])})"):
        code.add("int fault = 0;", *calls, "return fault;")
    return "\n".join(code.lines) + "\n"


class _NestEmitter(LaneEmitter):
    def __init__(self, nest: ir.Nest, code: CCode) -> None:
        super().__init__(nest, code)
        self.crossing = _crossing_axis(nest, self.lane) if self.lane else None
        self.tile = _COLUMN_TILE if nest.sweeps else _STREAM_TILE
        if self.crossing:
            self.tile = _TRANSPOSE_TILE // 2 if nest.sweeps else _TRANSPOSE_TILE
        self.kept, self.needed = _plan_row_buffers(nest, self.lane)

    def emit(self) -> str:
        """Write the function's body and return the number of its tasks."""
        code, nest = self.code, self.nest
        code.add("int fault = 0;")
        on_heap = self._allocate_row_buffers()
        counts = self._task_counts()
        points = _times(counts.values())
        if nest.workers:
            with code.loop("worker", "first", "last"):
                accumulated, own = self._start_partials(), ("worker", "(worker + 1)")
                start, end = (f"(i64){points} * {w} / {nest.workers}" for w in own)
                with self._worker_tasks(start, end, points):
                    self._task(counts)
                for write in accumulated:
                    code.add(f"{self._partial(write)} = {self._total(write)};")
        else:
            with code.loop("task", "first", "last"):
                self._task(counts)
        code.add(*["__builtin_free(rows);"] * on_heap, "return fault;")
        return str(nest.workers or points)

    def _allocate_row_buffers(self) -> bool:
        """Declare them all; say whether any is on the heap."""
        heap = []
        for value, sweep in self.kept.items():
            sizes = [*(axis.size for axis in sweep.axes), self.tile if self.lane else 1]
            name, kind = f"row_{self.names[value]}", VALUE_TYPES[value.dtype]
            small = all(isinstance(n, int) for n in sizes) and math.prod(sizes) <= _STACK_ELEMENTS
            if small:
                self.code.add(f"{kind} {name}[{_times(sizes)}];")
            else:
                heap.append((name, kind, f"((i64){_times(sizes)} * sizeof({kind}) + 63) / 64 * 64"))
        if heap:
            total = " + ".join(size for _, _, size in heap)
            self.code.add(f"char *const rows = __builtin_malloc({total} + 64);")
            self.code.add(f"if (!rows) return {FAULTS['memory'].bit};")
            self.code.add("char *unused = rows + (-(__UINTPTR_TYPE__)rows & 63);")
            for name, kind, size in heap:
                self.code.add(f"{kind} *restrict {name} = ({kind} *)unused; unused += {size};")
        return bool(heap)

    def _task_counts(self) -> dict[ir.Axis, ir.Size]:
        counts = {axis: axis.size for axis in self.nest.axes}
        if self.lane:
            size, tile = self.lane.size, self.tile
            symbolic = f"(({size} + {tile - 1}) / {tile})"
            counts[self.lane] = -(-size // tile) if isinstance(size, int) else symbolic
            if self.crossing in counts:  # Neighbouring tasks then use the rest of each cache line.
                counts[self.crossing] = counts.pop(self.crossing)
        return counts

    def _start_partials(self) -> list[ir.Accumulate]:
        """Reset this worker's partial results. Return the scalar ones, which stay in registers."""
        for write in self.nest.accumulates():
            start = neutral(write.op, write.value.dtype)
            if write.at.terms:
                with self.code.loop("cell", 0, write.worker_stride):
                    self.code.add(f"{self._partial(write, 'cell')} = {start};")
            else:
                kind = _total_type(write.op, write.value.dtype)
                self.code.add(f"{kind} {self._total(write)} = {start};")
        return [write for write in self.nest.accumulates() if not write.at.terms]

    @contextlib.contextmanager
    def _worker_tasks(self, start: str, end: str, tasks: str) -> Iterator[None]:
        """One worker's loop. A long one moves its columns' sums into doubles after each block."""
        code, nest = self.code, self.nest
        columns = (write for write in nest.accumulates() if write.at.terms)
        sums = [write for write in columns if _total_type(write.op, write.value.dtype) == "double"]
        if not sums or (tasks.isdigit() and int(tasks) <= _COLUMN_BLOCK * nest.workers):
            with code.loop("task", start, end):
                yield
            return
        totals = {write: self._total(write) for write in sums}
        code.add(f"const i64 start = {start}, end = {end};")
        cells = " + ".join(str(write.worker_stride) for write in sums)
        code.add(f"double *const wide = __builtin_calloc({cells} + 1, sizeof(double));")
        code.add(f"if (!wide) {{ fault |= {FAULTS['memory'].bit}; break; }}")
        place = "wide"
        for write, total in totals.items():
            code.add(f"double *restrict {total} = {place};")
            place = f"{total} + {write.worker_stride}"
        with code.block(f"for (i64 from = start; from < end; from += {_COLUMN_BLOCK})"):
            with code.loop("task", "from", f"LESSER(from + {_COLUMN_BLOCK}, end)"):
                yield
            for write, total in totals.items():
                partial = self._partial(write, "cell")
                with code.loop("cell", 0, write.worker_stride):
                    code.add(f"{total}[cell] += {partial};")
                    code.add(f"{partial} = from + {_COLUMN_BLOCK} < end ? 0 : {total}[cell];")
        code.add("__builtin_free(wide);")

    def _task(self, counts: dict[ir.Axis, ir.Size]) -> None:
        code, sizes = self.code, list(counts.values())
        for position, axis in enumerate(counts):
            inner = _times(sizes[position + 1 :])
            index = "task" if inner == "1" else f"task / {inner}"
            is_single = sizes[position] == 1
            index = "0" if is_single else index + f" % {sizes[position]}" * bool(position)
            if axis is self.lane:
                end = axis.size if is_single else f"LESSER(low + {self.tile}, {axis.size})"
                code.add(f"const i64 low = {index} * {self.tile}, high = {end};")
            else:
                code.add(f"const i64 {axis} = {index};")
        pending: list[ir.Value] = []
        for step in self.nest.body:
            if isinstance(step, ir.Sweep):
                self._between_sweeps(pending)
                self._sweep(step)
                pending = []
            else:
                pending.append(step)
        if self.lane:
            self._lanes(self.lane, pending, self.nest.writes, [], {})
        else:
            self._statements(pending, self.nest.writes, self._folds(self.nest.writes, None))

    def _between_sweeps(self, values: list[ir.Value]) -> None:
        if not self.lane:
            return self._statements(values)
        arrays = {v: f"{self.names[v]}s[{self.lane} - low]" for v in values if self.lane in v.axes}
        for value in arrays:
            self.code.add(f"{VALUE_TYPES[value.dtype]} {self.names[value]}s[{self.tile}];")
        self._lanes(self.lane, values, [], [], save=arrays)

    def _sweep(self, sweep: ir.Sweep) -> None:
        code, lane = self.code, self.lane or sweep.axes[-1]
        folds = []
        for reduction in sweep.reductions:
            total = f"total_{self.names[reduction]}"
            kind = _total_type(reduction.op, reduction.dtype)
            if fits_one_block(sweep.axes) and not self.lane:
                kind = VALUE_TYPES[reduction.dtype]
            start = neutral(reduction.op, reduction.dtype)
            per_lane = lane in reduction.axes
            if per_lane:
                code.add(f"{kind} {total}[{self.tile}];")
                total += f"[{lane} - low]"
                with code.loop(lane, "low", "high"):
                    code.add(f"{total} = {start};")
            else:
                code.add(f"{kind} {total} = {start};")
            folds.append(Fold(total, reduction.op, reduction.operands[0], per_lane))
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
            kind = VALUE_TYPES[reduction.dtype]
            if fold.per_lane:
                self.saved[reduction] = f"({kind}){fold.into}"
            else:
                code.add(f"const {kind} {self.names[reduction]} = {fold.into};")


def _plan_row_buffers(nest: ir.Nest, lane: ir.Axis | None) -> tuple[_Kept, _Computed]:
    """The values to keep, with the sweep that first computes each; and what each sweep computes."""
    kept, needed = _Kept(), _Computed()
    for sweep in nest.sweeps:
        earlier = {v: s for s in reversed(needed) if s.axes == sweep.axes for v in needed[s]}
        cost: dict[ir.Value, int] = {}
        for value in sweep.values:
            cost[value] = _cost(value) + sum(cost.get(operand, 0) for operand in value.operands)
        varying = (v for v in sweep.values if (lane or sweep.axes[-1]) in v.axes)
        worth = {value for value in varying if value in earlier and cost[value] >= _WORTH_KEEPING}
        roots = [r.operands[0] for r in sweep.reductions] + [write.value for write in sweep.writes]
        used = set(reachable(roots, (cost.keys() - worth).__contains__))
        kept.update({v: kept.get(v, earlier[v]) for v in sweep.values if v in used and v in worth})
        needed[sweep] = [value for value in sweep.values if value in used and value not in worth]
    return kept, needed


def _cost(value: ir.Value) -> int:
    if isinstance(value, ir.Load):
        return {"float16": 8, "bool": 4}.get(value.buffer.dtype, 1)
    return OPS[value.op].cost if isinstance(value, ir.Apply) else 1


def _work(nest: ir.Nest, computed: _Computed) -> str:
    """About how many additions the nest makes."""
    per_row = [str(2 + sum(_cost(step) for step in nest.body if isinstance(step, ir.Value)))]
    for sweep, values in computed.items():
        per_row.append(_times([*(a.size for a in sweep.axes), 2 + sum(map(_cost, values))]))
    return f"{_times(axis.size for axis in nest.axes)} * (0.0 + {' + '.join(per_row)})"


def _crossing_axis(nest: ir.Nest, lane: ir.Axis) -> ir.Axis | None:
    """An axis along which some operand is dense though the lanes stride across it."""
    across = (access.at for access in nest.accesses() if access.at.stride(lane) not in (0, 1))
    return next((axis for at in across for axis, stride in at.terms if stride == 1), None)


def _total_type(op: str, dtype: str) -> str:
    return "double" if (op, dtype) == ("sum", "float32") else VALUE_TYPES[dtype]


def _times(factors: Iterable[ir.Size]) -> str:
    factors = list(factors)
    constant = math.prod(factor for factor in factors if isinstance(factor, int))
    parts = [str(factor) for factor in factors if not isinstance(factor, int)]
    parts += [str(constant)] if constant != 1 or not parts else []
    return parts[0] if len(parts) == 1 else f"({' * '.join(parts)})"
