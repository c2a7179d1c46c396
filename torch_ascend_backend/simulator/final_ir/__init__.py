"""Runs the last IR that Huawei's compiler writes for the 910B and the 910_93, in numpy.

That tests the compiler's own rewrites and its plan of the buffer. Not modelled: the order of the
pipes, a load's padding, the chip's own exp, log and division, and all that the last stage does.
"""

from collections.abc import Sequence

import numpy

from . import vector
from .core import Argument, Core, Pointer, compiled
from .memory import POISON
from .syntax import FinalIrError  # noqa: F401

_BUFFER_BYTES = 196_608


def run(text: str, grid: int, given: Sequence[Argument], others: Sequence[Pointer] = ()) -> None:
    """Run each program in turn, on a buffer that holds nothing of the one before."""
    function, buffer = compiled(text), numpy.empty(_BUFFER_BYTES, "u1")
    with numpy.errstate(all="ignore"):
        for program in range(grid):
            buffer.fill(POISON)
            Core(program, buffer, vector.perform, others).launch(function, grid, given)
