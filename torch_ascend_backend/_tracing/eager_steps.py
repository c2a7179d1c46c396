"""Stops a rank that alone would step an optimizer in eager, while the others run its kernels.

That happens when the function that calls the step hits Dynamo's recompile limit, since all that it
calls then runs in eager. The two differ in their last bits, so copies of a weight would drift.
"""

import functools
import itertools

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._common import ranks
from .._runtime.checking.consensus import RanksDisagree

_poll = ranks.Poll(seconds=120)
_eager_steps = itertools.count()


def note_compiled(optimizer: Optimizer) -> None:
    ranks.first_answer(_question(optimizer), ranks.rank)


def watch() -> None:
    """From now on. Until a function has hit the limit, no rank can be alone in eager."""
    if ranks.can_be_polled():
        _register()


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        _require_company(optimizer)


@torch.compiler.disable
def _require_company(optimizer: Optimizer) -> None:
    if not ranks.is_answered(_question(optimizer)):
        return
    question = f"whether eager step {next(_eager_steps)} is taken"
    ranks.announce(question, True)
    answers = _poll.answers(question, range(dist.get_world_size()), if_silent=False)
    if not all(answers.values()):
        raise RanksDisagree(
            f"ascend backend: Dynamo has left the optimizer's step in eager on rank {ranks.rank()} "
            "and not on all ranks, so copies of a weight would drift apart. Compile the update as "
            "a function of its own, or raise torch._dynamo.config.recompile_limit."
        )


def _question(optimizer: Optimizer) -> str:
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    return f"who first compiled the step of {type(optimizer).__name__} with groups of {sizes}"
