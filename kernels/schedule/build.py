"""From tensor expressions to a finished kernel."""

from collections.abc import Hashable
from dataclasses import dataclass

import sympy

from .. import ir
from ..ir.sizes import Shapes
from ..target import Target
from . import cost
from .affine import Unfusable
from .axes import Keys
from .indexing import Output, evaluate
from .layout import lay_out
from .nests import arrange


@dataclass(frozen=True)
class Scratch:
    """A buffer that the caller allocates for partial results."""

    dtype: str
    elements: ir.Size


@dataclass
class Built:
    """A kernel, with what to pass for each of its arguments."""

    kernel: ir.Kernel
    buffers: list[Hashable]  # A source's key, or a Scratch.
    sizes: list[ir.Size]
    scalars: list[Hashable]
    time: float
    traffic: int
    is_serial: bool  # Much work, in too few rows to share out.


def build_kernel(outputs: list[Output], computed: Keys, target: Target, shapes: Shapes) -> Built:
    """One kernel that stores `outputs`. Raises Unfusable, with the reason, if there is none."""
    evaluation = evaluate(outputs, computed, shapes)
    stages, scratch = arrange(evaluation.stores, target, shapes)
    nests = [nest for stage in stages for nest in stage]

    keys: dict[ir.Buffer, Hashable] = {buffer: key for key, buffer in evaluation.buffers.items()}
    keys.update({buffer: Scratch(buffer.dtype, n) for buffer, n in scratch.items()})
    written = {write.buffer for nest in nests for write in nest.all_writes()}
    used = {access.buffer for nest in nests for access in nest.accesses()}
    reads = [buffer for buffer in keys if buffer in used - written]
    writes = [buffer for buffer in evaluation.buffers.values() if buffer in written]
    buffers: dict[ir.Buffer, ir.Buffer] = {}
    for role, own in (("in", reads), ("out", writes), ("partial", list(scratch))):
        buffers |= {x: ir.Buffer(f"{role}{number}", x.dtype) for number, x in enumerate(own)}
    scalars = {x: ir.Scalar(x.dtype, x.axes, (), f"a{n}") for n, x in enumerate(evaluation.scalars)}
    sizes: dict[ir.Size, sympy.Symbol] = {}

    def name_size(size: ir.Size) -> ir.Size:
        is_plain = isinstance(size, int)
        return size if is_plain else sizes.setdefault(size, sympy.Symbol(f"n{len(sizes)}"))

    renamed = [*buffers.items(), *scalars.items()]
    stages = [[lay_out(nest, shapes, name_size, renamed) for nest in stage] for stage in stages]
    hints = {symbol: shapes.hint(size) for size, symbol in sizes.items()}
    named = Shapes(lambda _: False, hints.__getitem__)
    shared = [nest for stage in stages for nest in stage if cost.shares_rows(nest, target, named)]
    totals = (total for nest in shared for sweep in nest.sweeps for total in sweep.reductions)
    for number, dtype in enumerate(sorted({total.dtype for total in totals})):
        spare = ir.Spare(f"spare{number}", dtype)
        buffers[spare], keys[spare] = spare, Scratch(dtype, ir.SPARE_ELEMENTS)
    names = tuple(map(str, sizes.values()))
    kernel = ir.Kernel("kernel", tuple(buffers.values()), names, tuple(scalars.values()), stages)
    if reason := target.declines(kernel, {str(name): n for name, n in hints.items()}):
        raise Unfusable(reason)

    traffic = {nest: cost.traffic(nest, named) for nest in kernel.nests()}
    most = 16 * target.launch_bytes
    is_serial = any(not x.axes and x not in shared and moved > most for x, moved in traffic.items())
    arguments = [keys[buffer] for buffer in buffers], list(sizes), list(evaluation.scalars.values())
    time = cost.time_of(stages, target, named)
    return Built(kernel, *arguments, time, sum(traffic.values()), is_serial)
