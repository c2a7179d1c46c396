"""From tensor expressions to a finished kernel.

A finished kernel knows nothing of the graph. Its arguments are called `in0`, `out0`, `n0` and `a0`,
so the same work in another layer has the same text, and is compiled once.
"""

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
from .nests import Scratches, Stages, arrange

_SERIAL_LAUNCHES = 16  # Work that is left to one core is too much if it takes this many launches.


@dataclass(frozen=True)
class Scratch:
    """A buffer that the caller allocates for partial results."""

    dtype: str
    elements: ir.Size


@dataclass
class BuiltKernel:
    """A kernel, with what to pass for each of its arguments."""

    kernel: ir.Kernel
    buffers: list[Hashable]  # A source's key, or a Scratch.
    sizes: list[ir.Size]
    scalars: list[Hashable]
    time: float  # As `cost` models it.
    traffic: int  # In bytes.
    is_serial: bool  # Much work, in too few rows to share out.


class _SizeArguments:
    """Gives each distinct symbolic size an argument, so that no kernel does arithmetic on them."""

    def __init__(self) -> None:
        self.symbols: dict[ir.Size, sympy.Symbol] = {}

    def name(self, size: ir.Size) -> ir.Size:
        if isinstance(size, int):
            return size
        return self.symbols.setdefault(size, sympy.Symbol(f"n{len(self.symbols)}"))


def build_kernel(
    outputs: list[Output], computed: Keys, target: Target, shapes: Shapes
) -> BuiltKernel:
    """One kernel that stores `outputs`. Raises Unfusable, with the reason, if there is none."""
    evaluation = evaluate(outputs, computed, shapes)
    values = evaluation.values
    stages, scratch = arrange(evaluation.stores, target, shapes)

    buffers = _named_buffers(stages, list(values.buffers.values()), scratch)
    scalars = {
        scalar: ir.Scalar(scalar.dtype, scalar.axes, (), f"a{number}")
        for number, scalar in enumerate(values.scalars)
    }
    sizes = _SizeArguments()
    renamed: dict[object, object] = dict([*buffers.items(), *scalars.items()])
    stages = [[lay_out(nest, shapes, sizes.name, renamed) for nest in stage] for stage in stages]
    nests = [nest for stage in stages for nest in stage]
    hints = {symbol: shapes.hint(size) for size, symbol in sizes.symbols.items()}
    kernel_shapes = Shapes(proves=lambda _: False, estimate=hints.__getitem__)

    keys: dict[ir.Buffer, Hashable] = {buffer: key for key, buffer in values.buffers.items()}
    for buffer, elements in scratch.items():
        keys[buffer] = Scratch(buffer.dtype, elements)
    passed_for = {named: keys[buffer] for buffer, named in buffers.items()}
    sharing_rows = [nest for nest in nests if cost.shares_rows(nest, target, kernel_shapes)]
    for spare in _spare_buffers(sharing_rows):
        passed_for[spare] = Scratch(spare.dtype, ir.SPARE_ELEMENTS)

    size_names = tuple(map(str, hints))
    kernel = ir.Kernel("kernel", tuple(passed_for), size_names, tuple(scalars.values()), stages)
    objection = target.declines(kernel, dict(zip(size_names, hints.values())))
    if objection:
        raise Unfusable(objection)

    traffic = {nest: cost.traffic(nest, kernel_shapes) for nest in nests}
    on_one_core = [nest for nest in nests if not nest.axes and nest not in sharing_rows]
    return BuiltKernel(
        kernel=kernel,
        buffers=list(passed_for.values()),
        sizes=list(sizes.symbols),
        scalars=list(values.scalars.values()),
        time=cost.time_of(stages, target, kernel_shapes),
        traffic=sum(traffic.values()),
        is_serial=any(
            traffic[nest] > _SERIAL_LAUNCHES * target.launch_bytes for nest in on_one_core
        ),
    )


def _named_buffers(
    stages: Stages, tensors: list[ir.Buffer], scratch: Scratches
) -> dict[ir.Buffer, ir.Buffer]:
    """A named buffer for each that is used, in the order of the kernel's arguments."""
    nests = [nest for stage in stages for nest in stage]
    written = {write.buffer for nest in nests for write in nest.all_writes()}
    only_read = {load.buffer for nest in nests for load in nest.loads()} - written
    by_role = {
        "in": [buffer for buffer in tensors if buffer in only_read],
        "out": [buffer for buffer in tensors if buffer in written],
        "partial": list(scratch),
    }
    named = {}
    for role, buffers in by_role.items():
        for number, buffer in enumerate(buffers):
            named[buffer] = ir.Buffer(f"{role}{number}", buffer.dtype)
    return named


def _spare_buffers(nests: list[ir.LoopNest]) -> list[ir.Spare]:
    """One for each type in which cores that share a row must hand each other results."""
    types = {total.dtype for nest in nests for total in nest.reductions()}
    return [ir.Spare(f"spare{number}", dtype) for number, dtype in enumerate(sorted(types))]
