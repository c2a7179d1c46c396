"""Runs, in numpy, the final IR that Huawei's compiler writes for the 910B and the 910_93.

`syntax` parses the text. `core` follows its control flow, with `scalars` for single numbers and
`memrefs` for addresses, and hands each operation on memory to `vector`, by way of `decoding`.

This tests the compiler's own rewrites and its plan of the buffer. Not modelled: the order of the
pipes, a load's padding, the chip's own exp, log and division, and the making of the binary.
"""

from collections.abc import Sequence

import numpy

from ...kernels.ascend.chips import BUFFER_BYTES_OF_910
from . import vector
from .core import Argument, Core, Pointer, compiled
from .memory import POISON
from .syntax import FinalIrError  # noqa: F401


def run(text: str, grid: int, given: Sequence[Argument], others: Sequence[Pointer] = ()) -> None:
    """Run each program in turn, on a buffer that holds nothing of the one before."""
    function = compiled(text)
    buffer = numpy.empty(BUFFER_BYTES_OF_910, "u1")
    with numpy.errstate(all="ignore"):
        for program in range(grid):
            buffer.fill(POISON)
            Core(program, buffer, vector.perform, others).launch(function, grid, given)
