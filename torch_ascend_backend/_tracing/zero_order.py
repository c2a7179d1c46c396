"""Stops a step of ZeRO-2 in which the ranks have added up the gradients of different weights.

ZeRO-2 fills its buckets in the order in which gradients arrive, and trusts that order to be the
same on every rank. `_compile/handover.py` gives a compiled backward eager's order, but it must
assume that every output gets a gradient:

    def forward(x):
        return x @ w, x @ v @ w      # If the loss ignores the first, eager gives w before v.

So before each step the first rank to get there publishes its order, and the others compare. Nobody
waits. The step begins with a collective, so no rank changes a weight if one of them raises.
"""

import hashlib
import itertools

import torch

from .._common import ranks
from .._libraries import deepspeed_zero2
from .._runtime.checking.consensus import RanksDisagree

_steps = itertools.count()
_published: list[str] = []  # The questions that this rank was first to answer, from the oldest.
_MOST_PUBLISHED = 8  # A long job must not fill the store.


def install() -> None:
    deepspeed_zero2.before_each_step(_require_one_order)


@torch.compiler.disable
def _require_one_order(group: list[int], order: list[int]) -> None:
    # With the count, since a rank that began to compile in mid-step has seen only a part of it.
    question = f"the order of {len(order)} gradients in step {next(_steps)} of ranks {group}"
    digest = hashlib.sha256(repr(order).encode()).hexdigest()
    first_rank, first_digest = ranks.first_answer(question, lambda: (ranks.rank(), digest))
    if digest != first_digest:
        raise RanksDisagree(
            f"ascend backend: ranks {first_rank} and {ranks.rank()} handed their gradients to ZeRO "
            "in different orders, so it has mixed them up. No weight was changed. This can happen "
            "when only one of them runs a function in eager, and the loss ignores one of that "
            "function's outputs. Return only what the loss reads, or raise "
            "torch._dynamo.config.recompile_limit."
        )
    if first_rank == ranks.rank():
        _published.append(question)
        if len(_published) > _MOST_PUBLISHED:
            ranks.forget(_published.pop(0))
