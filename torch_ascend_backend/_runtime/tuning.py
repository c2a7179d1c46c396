"""Times the ways of running one kernel's work on an NPU, and remembers the times on disk."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._codegen.program import KernelPlan
from ..kernels import cache
from . import npu_device
from .verification import with_spare_outputs

_ROUNDS = 3
_REPEATS = 4


def fingerprint(plan: KernelPlan) -> str:
    """The same for the same kernel in any layer, graph or process."""
    anonymous = dataclasses.replace(plan.kernel, name="kernel", comments=())
    return cache.key_of(
        plan.target, plan.target.source(anonymous), [op for op, _ in plan.operators]
    )


def timings(
    ways: Mapping[str, Callable[..., Any]], plan: KernelPlan, args: Sequence[Any]
) -> dict[str, float]:
    """Microseconds a call, by name. Nothing in `args` is changed."""
    layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in args if isinstance(x, Tensor)]
    key = cache.key_of(fingerprint(plan), list(ways), layouts, npu_device.installation())
    if saved := cache.read("tuning", key):
        return json.loads(saved)
    measured = _measure(ways, plan, with_spare_outputs(plan, args))
    with contextlib.suppress(OSError):
        cache.write("tuning", key, json.dumps(measured).encode())
    return measured


def _measure(
    ways: Mapping[str, Callable[..., Any]], plan: KernelPlan, args: Sequence[Any]
) -> dict[str, float]:
    calls = {name: functools.partial(way, *args) for name, way in ways.items()}
    for call in calls.values():
        call()  # A first call compiles, and grows the allocator's pool.
    # In turns, so that whatever else the machine is doing slows them alike.
    rounds = [
        {name: npu_device.microseconds(call, plan.device, _REPEATS) for name, call in calls.items()}
        for _ in range(_ROUNDS)
    ]
    return {name: min(times[name] for times in rounds) for name in calls}
