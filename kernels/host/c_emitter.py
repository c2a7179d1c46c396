"""Emits a kernel as plain C: threads over a nest's axes, `omp simd` along its densest axis.

Each nest becomes a function that does the *tasks* from `first` to `last`. A nest has one of two
forms, according to where its memory is densest:

- In *row form*, as for `x.sum(1)`, a task is one row, and the vectors run along it.
- In *column form*, as for `x.sum(0)` or for pointwise work, a task is a tile of neighbouring
  columns, and the vectors run across those.

The entry point runs each function through `SHARE` (`c_math.h`), which divides the tasks between the
threads if there is enough work. A nest that accumulates divides its workers instead, and each
worker always has the same tasks, so sums never depend on the number of threads.
"""

import contextlib
import math
from collections.abc import Iterator

from .. import ir
from ..ir.ops import ERRORS
from ..ir.sizes import ceil_div
from ..schedule.layout import transposed_axis
from .c_lanes import Fold, LaneEmitter, Overwrites, Places, fits_one_block
from .c_text import MEMORY_TYPES, VALUE_TYPES, CCode, neutral, times
from .row_buffers import cost_of, plan_row_buffers

ENTRY = "run"

# The columns of one task.
_STREAM_TILE = 4096  # With no reduction.
_COLUMN_TILE = 128  # With reductions down the columns.
_TRANSPOSE_TILE = 32  # Each lane holds a cache line, and they may all fall in a few sets.

_COLUMN_BLOCK = 256  # Floats are summed down a column in blocks of this many, then in double.
_STACK_ELEMENTS = 1024  # A longer row buffer is on the heap.
_LOOP_COST = 2  # Of one iteration itself, in additions.
_OUT_OF_MEMORY = ERRORS["memory"].bit


def emit_c(kernel: ir.Kernel) -> str:
    """The kernel's code, which needs `c_math.h` before it."""
    parameters = _parameters(kernel)
    declarations = [f"{c_type} {name}" for name, c_type in parameters.items()]
    arguments = ", ".join([*parameters, "first", "last"])
    nest_signature = ",\n        ".join([*declarations, "i64 first, i64 last"])

    code = CCode()
    calls = []
    for number, nest in enumerate(kernel.nests()):
        emitter = _NestEmitter(nest, kernel.overwrites, code)
        with code.block(f"NEST int nest{number}({nest_signature})"):
            tasks = emitter.emit()
        code.add("")
        calls.append(f"SHARE({tasks}, {emitter.work()}, nest{number}({arguments}))")
    with code.block(f"int {ENTRY}({', '.join([*declarations, 'int threads'])})"):
        code.add("int status = 0;", *calls, "return status;")
    return "\n".join(code.lines) + "\n"


def _parameters(kernel: ir.Kernel) -> dict[str, str]:
    """The C type of each of the kernel's arguments, by name."""
    written = kernel.written()
    may_overlap = {*kernel.overwrites, *kernel.overwrites.values()}
    types = {}
    for buffer in kernel.buffers:
        qualifier = "" if buffer in written else "const "
        pointer = "*" if buffer in may_overlap else "*restrict"
        types[buffer.name] = f"{qualifier}{MEMORY_TYPES[buffer.dtype]} {pointer}"
    for size in kernel.sizes:
        types[size] = "i64"
    for scalar in kernel.scalars:
        types[scalar.name] = "double" if scalar.dtype == "float32" else "i64"
    return types


class _NestEmitter(LaneEmitter):
    """Writes one nest's function: its tasks, its workers, and the loops around the vector loops."""

    def __init__(self, nest: ir.LoopNest, overwrites: Overwrites, code: CCode) -> None:
        super().__init__(nest, overwrites, code)
        self.transposed_axis: ir.Axis | None = None
        if self.column_lane:
            self.transposed_axis = transposed_axis(nest.accesses(), self.column_lane)
        if self.transposed_axis:
            self.tile = _TRANSPOSE_TILE // 2 if nest.reduction_loops else _TRANSPOSE_TILE
        else:
            self.tile = _COLUMN_TILE if nest.reduction_loops else _STREAM_TILE
        self.rows = plan_row_buffers(nest, self.column_lane)

    def emit(self) -> str:
        """Write the function's body, and return how many tasks or workers there are to share."""
        code = self.code
        code.add("int status = 0;")
        uses_heap = self._allocate_row_buffers()
        counts = self._task_counts()
        if self.nest.workers:
            with code.loop("worker", "first", "last"):
                self._worker(counts)
        else:
            with code.loop("task", "first", "last"):
                self._task(counts)
        if uses_heap:
            code.add("__builtin_free(rows);")
        code.add("return status;")
        return str(self.nest.workers or times(counts.values()))

    def work(self) -> str:
        """An expression for about how many additions the nest makes."""
        between_loops = [step for step in self.nest.body if isinstance(step, ir.Value)]
        per_row = [str(_LOOP_COST + sum(map(cost_of, between_loops)))]
        for loop, values in self.rows.computed.items():
            sizes = [axis.size for axis in loop.axes]
            per_row.append(times([*sizes, _LOOP_COST + sum(map(cost_of, values))]))
        rows = times(axis.size for axis in self.nest.axes)
        return f"{rows} * (0.0 + {' + '.join(per_row)})"

    def _allocate_row_buffers(self) -> bool:
        """Declare the buffers that `row_buffers` has planned. Gives whether any is on the heap."""
        code = self.code
        on_heap = []
        for value, loop in self.rows.kept.items():
            name = f"row_{self.names[value]}"
            c_type = VALUE_TYPES[value.dtype]
            sizes = [axis.size for axis in loop.axes]
            if self.column_lane:
                sizes.append(self.tile)
            is_static = all(isinstance(size, int) for size in sizes)
            if is_static and math.prod(sizes) <= _STACK_ELEMENTS:
                code.add(f"{c_type} {name}[{times(sizes)}];")
            else:
                whole_lines = f"((i64){times(sizes)} * sizeof({c_type}) + 63) / 64 * 64"
                on_heap.append((name, c_type, whole_lines))
        if not on_heap:
            return False

        # One allocation holds them all, each aligned to a cache line.
        total = " + ".join(size for _, _, size in on_heap)
        code.add(f"char *const rows = __builtin_malloc({total} + 64);")
        code.add(f"if (!rows) return {_OUT_OF_MEMORY};")
        code.add("char *unused = rows + (-(__UINTPTR_TYPE__)rows & 63);")
        for name, c_type, size in on_heap:
            code.add(f"{c_type} *restrict {name} = ({c_type} *)unused; unused += {size};")
        return True

    def _task_counts(self) -> dict[ir.Axis, ir.Size]:
        """How many tasks there are along each axis. A task's number counts the last fastest."""
        counts = {axis: axis.size for axis in self.nest.axes}
        lane = self.column_lane
        if lane is None:
            return counts
        if isinstance(lane.size, int):
            counts[lane] = ceil_div(lane.size, self.tile)
        else:
            counts[lane] = f"(({lane.size} + {self.tile - 1}) / {self.tile})"
        if self.transposed_axis in counts:
            # It goes last, so that the next task uses the rest of each cache line.
            counts[self.transposed_axis] = counts.pop(self.transposed_axis)
        return counts

    # Workers

    def _worker(self, counts: dict[ir.Axis, ir.Size]) -> None:
        """One worker's tasks. A result that is one number stays in a register until they end."""
        code = self.code
        writes = self.nest.accumulates()
        for write in writes:
            start = neutral(write.op, write.value.dtype)
            if write.at.terms:
                with code.loop("element", 0, write.worker_stride):
                    code.add(f"{self._partial(write, 'element')} = {start};")
            else:
                c_type = _total_type(write.op, write.value.dtype)
                code.add(f"{c_type} {self._total(write)} = {start};")
        with self._worker_tasks(times(counts.values())):
            self._task(counts)
        for write in writes:
            if not write.at.terms:
                code.add(f"{self._partial(write)} = {self._total(write)};")

    @contextlib.contextmanager
    def _worker_tasks(self, tasks: str) -> Iterator[None]:
        """The loop over one worker's tasks.

        A float sum of many rows would lose digits. So a long loop goes in blocks, and after each
        block moves its columns' sums into doubles.
        """
        code = self.code
        workers = self.nest.workers
        start = f"(i64){tasks} * worker / {workers}"
        end = f"(i64){tasks} * (worker + 1) / {workers}"
        column_sums = [
            write
            for write in self.nest.accumulates()
            if write.at.terms and _total_type(write.op, write.value.dtype) == "double"
        ]
        is_short = tasks.isdigit() and int(tasks) <= _COLUMN_BLOCK * workers
        if is_short or not column_sums:
            with code.loop("task", start, end):
                yield
            return

        code.add(f"const i64 start = {start}, end = {end};")
        self._allocate_doubles(column_sums)
        with code.block(f"for (i64 from = start; from < end; from += {_COLUMN_BLOCK})"):
            with code.loop("task", "from", f"LESSER(from + {_COLUMN_BLOCK}, end)"):
                yield
            for write in column_sums:
                partial = self._partial(write, "element")
                total = f"{self._total(write)}[element]"
                with code.loop("element", 0, write.worker_stride):
                    code.add(f"{total} += {partial};")
                    # The next block starts from 0, and the last leaves the whole sum.
                    code.add(f"{partial} = from + {_COLUMN_BLOCK} < end ? 0 : {total};")
        code.add("__builtin_free(wide);")

    def _allocate_doubles(self, column_sums: list[ir.Accumulate]) -> None:
        code = self.code
        elements = " + ".join(str(write.worker_stride) for write in column_sums)
        code.add(f"double *const wide = __builtin_calloc({elements} + 1, sizeof(double));")
        code.add(f"if (!wide) {{ status |= {_OUT_OF_MEMORY}; break; }}")
        unused = "wide"
        for write in column_sums:
            code.add(f"double *restrict {self._total(write)} = {unused};")
            unused = f"{self._total(write)} + {write.worker_stride}"

    # One task

    def _task(self, counts: dict[ir.Axis, ir.Size]) -> None:
        self._locate_task(counts)
        pending: list[ir.Value] = []
        for step in self.nest.body:
            if isinstance(step, ir.ReductionLoop):
                self._before_loop(pending)
                self._reduction_loop(step)
                pending = []
            else:
                pending.append(step)
        writes = self.nest.writes
        if self.column_lane:
            self._vector_loop(self.column_lane, pending, writes, reductions=[], save={})
        else:
            self._statements(pending, writes, self._accumulations(writes, None))

    def _locate_task(self, counts: dict[ir.Axis, ir.Size]) -> None:
        """Define the position along each of the nest's axes, from the task's number."""
        sizes = list(counts.values())
        task = "(u64)task" if len(sizes) > 1 else "task"  # Unsigned division takes fewer steps.
        for depth, (axis, count) in enumerate(counts.items()):
            tasks_per_step = times(sizes[depth + 1 :])
            index = task if tasks_per_step == "1" else f"{task} / {tasks_per_step}"
            if count == 1:
                index = "0"
            elif depth:
                index += f" % {count}"
            if axis is self.column_lane:
                end = axis.size if count == 1 else f"LESSER(low + {self.tile}, {axis.size})"
                self.code.add(f"const i64 low = {index} * {self.tile}, high = {end};")
            else:
                self.code.add(f"const i64 {axis} = {index};")

    def _before_loop(self, values: list[ir.Value]) -> None:
        """Compute what a reduction loop needs. In column form, that takes an array for each."""
        lane = self.column_lane
        if lane is None:
            self._statements(values)
            return
        places: Places = {}
        for value in values:
            if lane in value.axes:
                array = f"{self.names[value]}s"
                self.code.add(f"{VALUE_TYPES[value.dtype]} {array}[{self.tile}];")
                places[value] = f"{array}[{lane} - low]"
        self._vector_loop(lane, values, writes=[], reductions=[], save=places)

    def _reduction_loop(self, loop: ir.ReductionLoop) -> None:
        code = self.code
        lane = self.column_lane or loop.axes[-1]
        folds = [self._start_reduction(total, loop, lane) for total in loop.reductions]
        with contextlib.ExitStack() as scopes:
            for axis in loop.axes:
                if axis is not lane:
                    scopes.enter_context(code.loop(axis, 0, axis.size))
            if loop.axes == (lane,):  # A scope all the same, since each loop reuses its names.
                scopes.enter_context(code.block())
            values = self.rows.computed[loop]
            self._vector_loop(lane, values, loop.writes, folds, save=self._kept_by(loop))
        for total, fold in zip(loop.reductions, folds):
            if fold.per_lane:
                self.saved[total] = f"({VALUE_TYPES[total.dtype]}){fold.into}"
            else:
                self._define(total, fold.into)

    def _start_reduction(self, total: ir.Reduce, loop: ir.ReductionLoop, lane: ir.Axis) -> Fold:
        """Declare its running result: one variable, or an array with an element for each lane."""
        code = self.code
        running = f"total_{self.names[total]}"
        start = neutral(total.op, total.dtype)
        if fits_one_block(loop.axes) and not self.column_lane:
            c_type = VALUE_TYPES[total.dtype]
        else:
            c_type = _total_type(total.op, total.dtype)

        per_lane = lane in total.axes
        if per_lane:
            code.add(f"{c_type} {running}[{self.tile}];")
            running += f"[{lane} - low]"
            with code.loop(lane, "low", "high"):
                code.add(f"{running} = {start};")
        else:
            code.add(f"{c_type} {running} = {start};")
        return Fold(running, total.op, total.operands[0], per_lane)

    def _kept_by(self, loop: ir.ReductionLoop) -> Places:
        """Where, in its row buffer, the loop leaves each value that a later one will read."""
        outermost, *inner_axes = loop.axes
        element = str(outermost)
        for axis in inner_axes:
            element = f"({element}) * {axis.size} + {axis}"
        if self.column_lane:
            element = f"({element}) * {self.tile} + {self.column_lane} - low"
        return {
            value: f"row_{self.names[value]}[{element}]"
            for value, first_loop in self.rows.kept.items()
            if first_loop is loop
        }


def _total_type(op: str, dtype: str) -> str:
    """The type of a running result that may combine any number of values."""
    if op == "sum" and dtype == "float32":
        return "double"
    return VALUE_TYPES[dtype]
