"""Text for people and compilers: indented lines, and the kernel IR for `dump_dir` and snapshots."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from .. import ir


class Code:
    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self._depth, self._numbers = depth, itertools.count()

    def add(self, *lines: str) -> None:
        self.lines += [line and "    " * self._depth + line for line in lines]

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    @contextlib.contextmanager
    def under(self, header: str, *footer: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.add(*footer)


def text_of(kernel: ir.Kernel) -> str:
    parameters = [f"{buffer.name}: {buffer.dtype}*" for buffer in kernel.buffers]
    parameters += [*kernel.sizes, *(f"{own.name}: {own.dtype}" for own in kernel.scalars)]
    stages = ("".join(line for nest in stage for line in _lines(nest)) for stage in kernel.stages)
    return f"kernel {kernel.name}({', '.join(parameters)})\n" + "then\n".join(stages)


def _ranges(axes: Iterable[ir.Axis]) -> str:
    return ", ".join(f"{axis} < {axis.size}" for axis in axes) or "once"


def _lines(nest: ir.Nest) -> Iterator[str]:
    computed = [x for x in nest.all_values() if not isinstance(x, ir.Constant | ir.Scalar)]
    names = {value: f"v{number}" for number, value in enumerate(computed)}

    def name(value: ir.Value) -> str:
        if isinstance(value, ir.Constant):
            return repr(value.number)
        return value.name if isinstance(value, ir.Scalar) else names.get(value, "undefined")

    def steps(items: Iterable[ir.Value | ir.Sweep | ir.Write]) -> Iterator[str]:
        for step in items:
            if isinstance(step, ir.Sweep):
                yield f"sweep {_ranges(step.axes)}"
                yield from (f"  {x}" for x in steps([*step.values, *step.reductions, *step.writes]))
            elif isinstance(step, ir.Store):
                yield f"{step.buffer.name}[{step.at}] = {name(step.value)}"
            elif isinstance(step, ir.Accumulate):
                place = f"{step.buffer.name}[{step.worker_stride} * worker + {step.at}]"
                yield f"{place} {step.op}= {name(step.value)}"
            elif step in names:
                kind = "" if step.dtype == "float32" else f": {step.dtype}"
                yield f"{names[step]}{kind} = {_definition(step, map(name, step.operands))}"

    lane = f", lane {nest.lane}" if nest.lane else ""
    workers = f", {nest.workers} workers" if nest.workers else ""
    yield f"  nest {_ranges(nest.axes)}{lane}{workers}\n"
    yield from (f"    {line}\n" for line in steps([*nest.body, *nest.writes]))


def _definition(value: ir.Value, operands: Iterable[str]) -> str:
    if isinstance(value, ir.Apply | ir.Reduce):
        return f"{'reduce ' * isinstance(value, ir.Reduce)}{value.op}({', '.join(operands)})"
    assert isinstance(value, ir.Load | ir.Index)
    return f"{value.buffer.name}[{value.at}]" if isinstance(value, ir.Load) else str(value.at)
