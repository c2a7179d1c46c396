"""What the Triton emitter refuses, because it would be wrong or scalar, or would not compile."""

from collections import defaultdict
from collections.abc import Iterator

from ..ir import Accumulate, Apply, Kernel, Nest, Reduce
from ..ir.ops import OPS
from .chips import Chip
from .emit.integers import LARGEST_OFFSET, Integers, Sizes, number
from .emit.tiling import lane_of

_MOST_BUFFERS = 64


def objection(kernel: Kernel, chip: Chip, sizes: Sizes | None = None) -> str | None:
    """Why the kernel cannot run at `sizes`; or, without them, at any."""
    return next(_objections(kernel, chip, defaultdict(lambda: 1) if sizes is None else sizes), None)


def _objections(kernel: Kernel, chip: Chip, sizes: Sizes) -> Iterator[str]:
    if len(kernel.buffers) > _MOST_BUFFERS:
        yield f"more than {_MOST_BUFFERS} tensors would leave each too little of the on-chip buffer"
    if len({nest.workers for nest in kernel.nests()} - {0}) > 1:
        yield "its partial results are for different numbers of cores"
    integers = Integers(kernel, sizes)
    for nest in kernel.nests():
        yield from _arithmetic_objections(nest, chip, integers)
        yield from _address_objections(nest, sizes)


def _arithmetic_objections(nest: Nest, chip: Chip, integers: Integers) -> Iterator[str]:
    scalar = f"{chip.name} does int64 arithmetic one element at a time"
    for value in nest.all_values():
        if isinstance(value, Apply) and OPS[value.op].triton is None:
            yield f"Ascend has no fast and exact form of {value.op}"
        if isinstance(value, Reduce) and value.op == "prod" and value.dtype != "float32":
            yield "Huawei's compiler cannot reduce integers by multiplying"
        if isinstance(value, Reduce) and value.op == "prod" and chip.is_950:
            yield f"{chip.name} reduces by multiplying one element at a time"
        if not chip.is_950 and integers.needs_int64_arithmetic(value):
            yield scalar
    for access in () if chip.is_950 else nest.accesses():
        if isinstance(access, Accumulate) and integers.accumulated_type(access) == "int64":
            yield scalar
        strides = [stride for _, stride in access.at.terms]
        if access.buffer.dtype == "int64" and strides and 1 not in strides:
            yield f"{chip.name} moves strided int64 one element at a time"


def _address_objections(nest: Nest, sizes: Sizes) -> Iterator[str]:
    lanes = {lane_of(nest), *(sweep.axes[-1] for sweep in nest.sweeps if sweep.axes)}
    for access in nest.accesses():
        if any(axis in lanes and number(step, sizes) < 0 for axis, step in access.at.terms):
            yield "Ascend cannot read or write a block backwards"
        stride = access.worker_stride if isinstance(access, Accumulate) else 0
        if nest.workers * number(stride, sizes) > LARGEST_OFFSET:
            yield "an offset into its partial results does not fit in 32 bits"
