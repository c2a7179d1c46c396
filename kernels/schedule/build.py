"""From tensor expressions to a finished kernel.

A finished kernel knows nothing of the graph. Its arguments are called `in0`, `out0`, `n0` and `a0`,
so the same work in another layer has the same text, and is compiled once.
"""

from collections.abc import Hashable, Iterable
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
from .values import Values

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
    buffers: list[Hashable]  # The key of an `ex.Source`, or a Scratch.
    sizes: list[ir.Size]  # In the graph's own symbols.
    scalars: list[Hashable]  # The key of an `ex.ScalarArgument`.
    time: float  # As `cost` models it.
    traffic: int  # In bytes.
    is_serial: bool  # Whether much of its work would run on one core.


class _SizeArguments:
    """Gives each distinct symbolic size an argument, so that no kernel does arithmetic on them."""

    def __init__(self) -> None:
        self.symbols: dict[ir.Size, sympy.Symbol] = {}

    def name(self, size: ir.Size) -> ir.Size:
        if isinstance(size, int):
            return size
        return self.symbols.setdefault(size, sympy.Symbol(f"n{len(self.symbols)}"))

    def hints(self, shapes: Shapes) -> dict[str, int]:
        """The value of each argument, by name, in the call that is being compiled."""
        return {str(symbol): shapes.hint(size) for size, symbol in self.symbols.items()}


def build_kernel(
    outputs: list[Output], computed: Keys, target: Target, shapes: Shapes
) -> BuiltKernel:
    """One kernel that stores `outputs`. Raises Unfusable, with the reason, if there is none."""
    evaluation = evaluate(outputs, computed, shapes)
    values = evaluation.values
    stages, scratch = arrange(evaluation.stores, target, shapes)

    # Laying a nest out copies it, and the copy refers to the kernel's arguments by name.
    buffers = _named_buffers(stages, list(values.buffers.values()), scratch)
    scalars = _named_scalars(values.scalars)
    sizes = _SizeArguments()
    named: dict[object, object] = dict([*buffers.items(), *scalars.items()])
    stages = [[lay_out(nest, shapes, sizes.name, named) for nest in stage] for stage in stages]
    nests = [nest for stage in stages for nest in stage]
    hints = sizes.hints(shapes)
    kernel_shapes = Shapes(proves=lambda _: False, estimate=lambda symbol: hints[str(symbol)])

    keys = _keys_of_buffers(values, scratch)
    passed_for = {buffers[buffer]: keys[buffer] for buffer in buffers}
    sharing_rows = [nest for nest in nests if cost.shares_rows(nest, target, kernel_shapes)]
    for spare in _spare_buffers(sharing_rows):
        passed_for[spare] = Scratch(spare.dtype, ir.SPARE_ELEMENTS)

    kernel = ir.Kernel("kernel", tuple(passed_for), tuple(hints), tuple(scalars.values()), stages)
    objection = target.declines(kernel, hints)
    if objection:
        raise Unfusable(objection)

    traffic = {nest: cost.traffic(nest, kernel_shapes) for nest in nests}
    on_one_core = [nest for nest in nests if not nest.axes and nest not in sharing_rows]
    most_on_one_core = _SERIAL_LAUNCHES * target.launch_bytes
    return BuiltKernel(
        kernel=kernel,
        buffers=list(passed_for.values()),
        sizes=list(sizes.symbols),
        scalars=list(values.scalars.values()),
        time=cost.time_of(stages, target, kernel_shapes),
        traffic=sum(traffic.values()),
        is_serial=any(traffic[nest] > most_on_one_core for nest in on_one_core),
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


def _named_scalars(scalars: Iterable[ir.Value]) -> dict[ir.Value, ir.Scalar]:
    return {
        scalar: ir.Scalar(scalar.dtype, scalar.axes, (), f"a{number}")
        for number, scalar in enumerate(scalars)
    }


def _keys_of_buffers(values: Values, scratch: Scratches) -> dict[ir.Buffer, Hashable]:
    """What the caller is to pass for each buffer."""
    keys: dict[ir.Buffer, Hashable] = {buffer: key for key, buffer in values.buffers.items()}
    for buffer, elements in scratch.items():
        keys[buffer] = Scratch(buffer.dtype, elements)
    return keys


def _spare_buffers(nests: list[ir.LoopNest]) -> list[ir.Spare]:
    """One for each type in which cores that share a row must hand each other results."""
    types = {total.dtype for nest in nests for total in nest.reductions()}
    return [ir.Spare(f"spare{number}", dtype) for number, dtype in enumerate(sorted(types))]
