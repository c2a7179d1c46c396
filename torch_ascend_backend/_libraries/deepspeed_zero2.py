"""The optimizer of DeepSpeed's ZeRO-1 and ZeRO-2. Tested with 0.20.

It has no hooks, so three of its methods are wrapped. Hooks in DeepSpeed would retire that. A
release that has renamed one of them is left as it is.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._common.imports import after_import
from .._common.notices import log

Optimizer = Any
# Is given the ranks that add up their gradients, and the numbers of the weights in the order in
# which this rank put their gradients into buckets.
OrderCheck = Callable[[list[int], list[int]], None]
# Is given a weight of the model, and this rank's part of the gradients. None leaves it to ZeRO.
OverflowCheck = Callable[[Tensor, list[Tensor]], Tensor | None]


def before_each_step(check: OrderCheck) -> None:
    orders: weakref.WeakKeyDictionary[Optimizer, list[int]] = weakref.WeakKeyDictionary()

    def add_to_bucket(original: Any, optimizer: Optimizer, weight: Tensor, *rest: Any) -> Any:
        if optimizer.get_gradient_for_reduction(weight) is not None:
            orders.setdefault(optimizer, []).append(optimizer.get_param_id(weight))
        return original(optimizer, weight, *rest)

    def step(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        group = dist.get_process_group_ranks(optimizer.dp_process_group)
        check(group, orders.pop(optimizer, []))
        return original(optimizer, *args, **kwargs)

    _wrap("reduce_independent_p_g_buckets_and_remove_grads", add_to_bucket)
    _wrap("step", step)


def check_overflow_with(has_overflow: OverflowCheck) -> None:
    def check(original: Any, optimizer: Optimizer) -> Tensor:
        groups = range(len(optimizer.bit16_groups))
        partition = [x for group in groups for x in optimizer.averaged_gradients[group]]
        gradients = [x for x in partition if x is not None]
        answer = has_overflow(optimizer.bit16_groups[0][0], gradients)
        return original(optimizer) if answer is None else answer.reshape(1)

    _wrap("has_overflow_partitioned_grads_serial", check)


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the original method before that method's arguments."""

    def replace(_: object) -> None:
        module = sys.modules.get("deepspeed.runtime.zero.stage_1_and_2")
        owner = getattr(module, "DeepSpeedZeroOptimizer", None)
        original = getattr(owner, name, None)
        if original is None:
            log.info("this release of DeepSpeed has no DeepSpeedZeroOptimizer.%s", name)
            return

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, method)

    after_import("deepspeed", replace)
