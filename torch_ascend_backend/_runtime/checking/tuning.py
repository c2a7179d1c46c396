"""Times the candidates for one kernel's work on an NPU, and remembers the times on disk."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor

from ..._codegen.program import KernelPlan
from ..._common import cache, ranks
from ...kernels.ascend.chips import LOWEST_BANDWIDTH, TYPICAL_RATES
from .. import npu_device
from ..support import copied, distinct_elements
from .reference import Arguments, Function

KERNEL = "the kernel"
Candidates = Mapping[str, Function]
Others = Callable[[], Candidates]  # Asked only if they are worth building.
Times = dict[str, float]  # Microseconds a call.

_ROUNDS = 3
_REPEATS = 4
_TEMPORARIES = 4  # The original operators take up to about this many times their operands' memory.
# A kernel is near the limit of the slowest chip's memory if it is within these.
_BYTES_PER_US = 0.75 * LOWEST_BANDWIDTH / 1e6
_LAUNCH_US = (TYPICAL_RATES.host_launch + TYPICAL_RATES.other_launch) * 1e6


@functools.lru_cache(8)
def fingerprint(plan: KernelPlan) -> str:
    """The same for the same kernel in any layer, graph or process."""
    anonymous = dataclasses.replace(plan.kernel, name="kernel", comments=())
    operators = [op for op, _ in plan.operators]
    return cache.key_of(plan.target, plan.target.source(anonymous), operators)


def timings(kernel: Function, others: Others, plan: KernelPlan, args: Arguments) -> Times:
    """The times of the candidates that are worth timing. Nothing in `args` is changed.

    One result serves all sizes of about the same magnitude, and all the ranks of a job, which must
    make the same choice.
    """
    magnitude = _bytes_of(args).bit_length() // 3  # In steps of a factor of eight.
    subject = fingerprint(plan), plan.vendor, magnitude
    key = cache.key_of(*subject, npu_device.installation())

    def remembered_or_measured() -> Times:
        if saved := cache.read("tuning", key):
            return json.loads(saved)
        if times := _timings_within_memory(kernel, others, plan, args):
            with contextlib.suppress(OSError):
                cache.write("tuning", key, json.dumps(times).encode())
        return times

    return ranks.first_answer(f"times of {subject}", remembered_or_measured)


def described(times: Times) -> str:
    # A runtime whose events follow a model, and no device, says so with this attribute.
    is_modelled = getattr(npu_device.module().Event, "is_modelled", False)
    unit = "modelled us" if is_modelled else "us"
    return ", ".join(f"{name} {time:.1f} {unit}" for name, time in times.items())


def _timings_within_memory(
    kernel: Function, others: Others, plan: KernelPlan, args: Arguments
) -> Times:
    room = npu_device.spare_bytes(plan.device)
    updated = {n: x for n, x in enumerate(args) if n in plan.updated and isinstance(x, Tensor)}
    if _bytes_of(updated.values()) > room:
        return {}
    spares = {n: copied(x, x.stride(), x.device) for n, x in updated.items()}
    args = [spares.get(n, x) for n, x in enumerate(args)]

    traffic = _bytes_of([*args, *kernel(*args), *spares.values()])
    if _TEMPORARIES * traffic > room:
        # The others would raise the step's peak, which only a slow kernel is worth.
        alone = _measure({KERNEL: kernel}, plan, args)
        near_the_limit = _LAUNCH_US * len(plan.kernel.stages) + traffic / _BYTES_PER_US
        if alone[KERNEL] <= near_the_limit:
            return alone
    return _measure({KERNEL: kernel, **others()}, plan, args)


def _bytes_of(values: Iterable[object]) -> int:
    tensors = (x for x in values if isinstance(x, Tensor))
    return sum(distinct_elements(x, x.stride()).numel() * x.element_size() for x in tensors)


def _measure(candidates: Candidates, plan: KernelPlan, args: Arguments) -> Times:
    calls = {name: functools.partial(function, *args) for name, function in candidates.items()}
    for name in calls.keys() - {KERNEL}:
        calls[name]()  # A first call compiles, and grows the allocator's pool.
    times = dict.fromkeys(calls, math.inf)
    for _ in range(_ROUNDS):
        for name, call in calls.items():  # In turns, so that a busy machine slows them alike.
            times[name] = min(times[name], npu_device.microseconds(call, plan.device, _REPEATS))
    return times
