"""Runs the last IR that Huawei's compiler writes for the 910B and the 910_93, in numpy.

That tests the compiler's own rewrites and its plan of the buffer. Not modelled: the order of the
pipes, a load's padding, the chip's own exp, log and division, and all that the last stage does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy

from torch_ascend_backend.simulator.final_ir import vector
from torch_ascend_backend.simulator.final_ir.core import Argument, Core, Pointer, compiled
from torch_ascend_backend.simulator.final_ir.memory import POISON
from torch_ascend_backend.simulator.final_ir.memory import View as Operand
from torch_ascend_backend.simulator.final_ir.syntax import FinalIrError
from torch_ascend_backend.simulator.final_ir.vector import Step

__all__ = ["FinalIrError", "Operand", "Pointer", "Step", "run", "trace"]

_BUFFER_BYTES = 196_608


def run(
    text: str, grid: int, arguments: Sequence[Argument], reachable: Sequence[Pointer] = ()
) -> None:
    """Run each program in turn, on a buffer that holds nothing of the one before."""
    function, buffer = compiled(text), numpy.empty(_BUFFER_BYTES, "u1")
    with numpy.errstate(all="ignore"):
        for program in range(grid):
            buffer.fill(POISON)
            Core(program, buffer, vector.perform, reachable).launch(function, grid, arguments)


def trace(
    text: str, grid: int, arguments: Sequence[Argument], programs: Iterable[int] | None = None
) -> Iterator[Step]:
    """Each operation on memory, in order, with none performed. A pointer may be None.

    A scalar that is loaded reads as 0.
    """
    for program in range(grid) if programs is None else programs:
        steps: list[Step] = []
        with numpy.errstate(all="ignore"):
            Core(program, None, steps.append).launch(compiled(text), grid, arguments)
        yield from steps
