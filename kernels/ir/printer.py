"""The kernel IR as text, for `dump_dir` and for snapshot tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from . import (
    Accumulate,
    Apply,
    Axis,
    Constant,
    Index,
    Kernel,
    Load,
    Nest,
    Reduce,
    Scalar,
    Store,
    Sweep,
    Value,
)


def text_of(kernel: Kernel) -> str:
    parameters = [f"{buffer.name}: {buffer.dtype}*" for buffer in kernel.buffers]
    parameters += [*kernel.sizes, *(f"{own.name}: {own.dtype}" for own in kernel.scalars)]
    lines = [f"kernel {kernel.name}({', '.join(parameters)})"]
    for number, stage in enumerate(kernel.stages):
        lines += ["then"] if number else []
        for nest in stage:
            lines += _indented(_NestText(nest).lines())
    return "".join(f"{line}\n" for line in lines)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _ranges(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{axis} < {axis.size}" for axis in axes) or "once"


class _NestText:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        named = (value for value in nest.all_values() if not isinstance(value, Constant | Scalar))
        self.names = {value: f"v{number}" for number, value in enumerate(named)}

    def lines(self) -> Iterator[str]:
        nest = self.nest
        lane = f", lane {nest.lane}" if nest.lane else ""
        workers = f", {nest.workers} workers" if nest.workers else ""
        yield f"nest {_ranges(nest.axes)}{lane}{workers}"
        yield from _indented(self._steps([*nest.body, *nest.writes]))

    def _steps(self, steps: Iterable[Value | Sweep | Store | Accumulate]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Sweep):
                yield f"sweep {_ranges(step.axes)}"
                yield from _indented(self._steps([*step.values, *step.reductions, *step.writes]))
            elif isinstance(step, Store):
                yield f"{step.buffer.name}[{step.at}] = {self._name(step.value)}"
            elif isinstance(step, Accumulate):
                place = f"{step.buffer.name}[{step.worker_stride} * worker + {step.at}]"
                yield f"{place} {step.op}= {self._name(step.value)}"
            elif step in self.names:
                kind = "" if step.dtype == "float32" else f": {step.dtype}"
                yield f"{self.names[step]}{kind} = {self._definition(step)}"

    def _name(self, value: Value) -> str:
        if isinstance(value, Constant):
            return repr(value.number)
        return value.name if isinstance(value, Scalar) else self.names.get(value, "undefined")

    def _definition(self, value: Value) -> str:
        operands = ", ".join(map(self._name, value.operands))
        if isinstance(value, Load):
            return f"{value.buffer.name}[{value.at}]"
        if isinstance(value, Index):
            return str(value.at)
        assert isinstance(value, Apply | Reduce)
        return f"{'reduce ' if isinstance(value, Reduce) else ''}{value.op}({operands})"
