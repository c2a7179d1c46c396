"""What the Triton emitter refuses, because it would be wrong or scalar, or would not compile."""

from collections import defaultdict
from collections.abc import Iterator

from ..ir import Accumulate, Apply, Kernel, LoopNest, Reduce
from ..ir.ops import OPS
from .chips import Chip
from .emit.integers import IntegerRanges
from .emit.launch_sizes import LARGEST_OFFSET, Sizes, concrete
from .emit.tiling import lane_of

_MOST_BUFFERS = 64


def why_declined(kernel: Kernel, chip: Chip, sizes: Sizes | None = None) -> str | None:
    """Why the kernel cannot run at `sizes`; or, without them, at any."""
    if sizes is None:
        sizes = defaultdict(lambda: 1)
    return next(_reasons(kernel, chip, sizes), None)


def _reasons(kernel: Kernel, chip: Chip, sizes: Sizes) -> Iterator[str]:
    if len(kernel.buffers) > _MOST_BUFFERS:
        yield f"more than {_MOST_BUFFERS} tensors would leave each too little of the on-chip buffer"
    worker_counts = {nest.workers for nest in kernel.nests() if nest.workers}
    if len(worker_counts) > 1:
        yield "its partial results are for different numbers of cores"
    integers = IntegerRanges(kernel, sizes)
    for nest in kernel.nests():
        yield from _arithmetic_reasons(nest, chip, integers)
        yield from _address_reasons(nest, sizes)


def _arithmetic_reasons(nest: LoopNest, chip: Chip, integers: IntegerRanges) -> Iterator[str]:
    scalar_int64 = f"{chip.name} does int64 arithmetic one element at a time"
    for value in nest.all_values():
        if isinstance(value, Apply) and OPS[value.op].triton is None:
            yield f"Ascend has no fast and exact form of {value.op}"
        if isinstance(value, Reduce) and value.op == "prod":
            if value.dtype != "float32":
                yield "Huawei's compiler cannot reduce integers by multiplying"
            if chip.is_950:
                yield f"{chip.name} reduces by multiplying one element at a time"
        if not chip.is_950 and integers.needs_int64_arithmetic(value):
            yield scalar_int64
    if chip.is_950:
        return
    for access in nest.accesses():
        if isinstance(access, Accumulate) and integers.accumulated_type(access) == "int64":
            yield scalar_int64
        strides = [stride for _, stride in access.at.terms]
        if access.buffer.dtype == "int64" and strides and 1 not in strides:
            yield f"{chip.name} moves strided int64 one element at a time"


def _address_reasons(nest: LoopNest, sizes: Sizes) -> Iterator[str]:
    lanes = {lane_of(nest)}
    lanes.update(loop.axes[-1] for loop in nest.reduction_loops if loop.axes)
    for access in nest.accesses():
        if any(axis in lanes and concrete(stride, sizes) < 0 for axis, stride in access.at.terms):
            yield "Ascend cannot read or write a block backwards"
        if isinstance(access, Accumulate):
            elements = nest.workers * concrete(access.worker_stride, sizes)
            if elements > LARGEST_OFFSET:
                yield "an offset into its partial results does not fit in 32 bits"
