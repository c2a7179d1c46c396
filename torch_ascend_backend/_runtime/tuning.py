"""Times the ways of running one kernel's work on an NPU, and remembers the times on disk."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from .._codegen.program import KernelPlan
from ..kernels import cache
from . import npu_device
from .reference import Arguments, Function
from .support import copied, distinct_cells

KERNEL = "the kernel"
Ways = Mapping[str, Function]
Times = dict[str, float]
Others = Callable[[], Ways]  # Asked only if they are worth building.

_ROUNDS = 3
_REPEATS = 4
_TEMPORARIES = 4  # The original operators take up to about this many times their operands' memory.
# A kernel is near the limit of the slowest chip's memory if it is within these.
_BYTES_PER_US, _LAUNCH_US = 400e3, 15.0


@functools.lru_cache(8)
def fingerprint(plan: KernelPlan) -> str:
    """The same for the same kernel in any layer, graph or process."""
    anonymous = dataclasses.replace(plan.kernel, name="kernel", comments=())
    operators = [op for op, _ in plan.operators]
    return cache.key_of(plan.target, plan.target.source(anonymous), operators)


def timings(kernel: Function, others: Others, plan: KernelPlan, args: Arguments) -> Times:
    """Microseconds a call, for the ways that are worth timing. Nothing in `args` is changed.

    One result serves all sizes of about the same magnitude.
    """
    tensors = {n: x for n, x in enumerate(args) if isinstance(x, Tensor)}
    read = _bytes_of(list(tensors.values()))
    magnitude = read.bit_length() // 3
    key = cache.key_of(fingerprint(plan), plan.vendor, magnitude, npu_device.installation())
    if saved := cache.read("tuning", key):
        return dict(json.loads(saved))
    room = npu_device.spare_bytes(plan.device)
    if _bytes_of([tensors[n] for n in plan.updated]) > room:
        return {}
    spares = {n: copied(x := tensors[n], x.stride(), x.device) for n in plan.updated}
    args = [spares.get(n, x) for n, x in enumerate(args)]
    moved = read + _bytes_of([*kernel(*args), *spares.values()])
    measured = {}
    if _TEMPORARIES * moved > room:
        # The others would raise the step's peak, which only a slow kernel is worth.
        measured = _measure({KERNEL: kernel}, plan, args)
        if measured[KERNEL] > _LAUNCH_US * len(plan.kernel.stages) + moved / _BYTES_PER_US:
            measured = {}
    measured = measured or _measure({KERNEL: kernel, **others()}, plan, args)
    with contextlib.suppress(OSError):
        cache.write("tuning", key, json.dumps(measured).encode())
    return measured


def _bytes_of(tensors: Sequence[Tensor]) -> int:
    return sum(distinct_cells(x, x.stride()).numel() * x.element_size() for x in tensors)


def _measure(ways: Ways, plan: KernelPlan, args: Arguments) -> Times:
    calls = {name: functools.partial(way, *args) for name, way in ways.items()}
    for name in calls.keys() - {KERNEL}:
        calls[name]()  # A first call compiles, and grows the allocator's pool.
    # In turns, so that whatever else the machine is doing slows them alike.
    times = dict.fromkeys(calls, math.inf)
    for name in [*calls] * _ROUNDS:
        times[name] = min(times[name], npu_device.microseconds(calls[name], plan.device, _REPEATS))
    return times
