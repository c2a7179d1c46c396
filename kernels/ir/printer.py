"""Text for people and compilers: indented lines, and the kernel IR for `dump_dir` and snapshots."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator

from .. import ir


class Code:
    """Lines of source in any language, with their indentation and a supply of new names."""

    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self._depth = depth
        self._numbers = itertools.count()

    def add(self, *lines: str) -> None:
        indent = "    " * self._depth
        for line in lines:
            self.lines.append(indent + line if line else "")

    def name(self, prefix: str) -> str:
        """A name that has not been used yet."""
        return f"{prefix}{next(self._numbers)}"

    @contextlib.contextmanager
    def under(self, header: str, *footer: str) -> Iterator[None]:
        """Indent what is added inside this block."""
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.add(*footer)


def product_text(factors: Iterable[ir.Size | str]) -> str:
    """Such as `n0 * 32` for `[4, n0, 8]`, in C or Python. It has no brackets around it."""
    factors = list(factors)
    constant = math.prod(factor for factor in factors if isinstance(factor, int))
    parts = [str(factor) for factor in factors if not isinstance(factor, int)]
    if constant != 1 or not parts:
        parts.append(str(constant))
    return " * ".join(parts)


def text_of(kernel: ir.Kernel) -> str:
    parameters = [f"{buffer.name}: {buffer.dtype}*" for buffer in kernel.buffers]
    parameters += kernel.sizes
    parameters += [f"{scalar.name}: {scalar.dtype}" for scalar in kernel.scalars]
    lines = [f"kernel {kernel.name}({', '.join(parameters)})"]
    for result, source in kernel.overwrites.items():
        lines.append(f"  {result.name} may overwrite {source.name}")
    for number, stage in enumerate(kernel.stages):
        if number:
            lines.append("then")
        for nest in stage:
            lines += _indented(_NestPrinter(nest).lines())
    return "\n".join(lines) + "\n"


class _NestPrinter:
    def __init__(self, nest: ir.LoopNest) -> None:
        self._nest = nest
        # Constants and scalars are written where they are used.
        computed = [x for x in nest.all_values() if not isinstance(x, ir.Constant | ir.Scalar)]
        self._names = {value: f"v{number}" for number, value in enumerate(computed)}

    def lines(self) -> Iterator[str]:
        nest = self._nest
        header = f"nest {_ranges(nest.axes)}"
        if nest.lane:
            header += f", lane {nest.lane}"
        if nest.workers:
            header += f", {nest.workers} workers"
        yield header
        yield from _indented(self._steps([*nest.body, *nest.writes]))

    def _steps(self, steps: Iterable[ir.Value | ir.ReductionLoop | ir.Write]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, ir.ReductionLoop):
                yield f"loop {_ranges(step.axes)}"
                yield from _indented(self._steps([*step.values, *step.reductions, *step.writes]))
            elif isinstance(step, ir.Store):
                yield f"{step.buffer.name}[{step.at}] = {self._name(step.value)}"
            elif isinstance(step, ir.Accumulate):
                place = f"{step.buffer.name}[{step.worker_stride} * worker + {step.at}]"
                yield f"{place} {step.op}= {self._name(step.value)}"
            elif step in self._names:
                annotation = "" if step.dtype == "float32" else f": {step.dtype}"
                yield f"{self._names[step]}{annotation} = {self._definition(step)}"

    def _name(self, value: ir.Value) -> str:
        if isinstance(value, ir.Constant):
            return repr(value.number)
        if isinstance(value, ir.Scalar):
            return value.name
        return self._names.get(value, "undefined")  # A kernel that fails its checks prints too.

    def _definition(self, value: ir.Value) -> str:
        operands = ", ".join(map(self._name, value.operands))
        if isinstance(value, ir.Apply):
            return f"{value.op}({operands})"
        if isinstance(value, ir.Reduce):
            return f"reduce {value.op}({operands})"
        if isinstance(value, ir.Load):
            return f"{value.buffer.name}[{value.at}]"
        assert isinstance(value, ir.Index)
        return str(value.at)


def _ranges(axes: Iterable[ir.Axis]) -> str:
    return ", ".join(f"{axis} < {axis.size}" for axis in axes) or "once"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
