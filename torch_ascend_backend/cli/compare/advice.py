"""What to change to gain more, ranked by the share of the compiled step that is at stake."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .figures import Comparison, Side
from .records import Step

_SHOWN_PLACES = 3
_WORTH_SAYING = 0.03  # Of the step.
_URGENT = math.inf
_WARM_UP_STEPS = 3  # Compiling in these is expected.
# Memory is worth advice between these shares of the device. A job below the first is only a trial.
_LEAST_MEMORY_USED = 0.1
_MOST_MEMORY_USED = 0.7


class _Advice(NamedTuple):
    share: float  # The most that it could save. 0 if that is not known.
    text: str


def ranked(comparison: Comparison) -> list[str]:
    found = [
        *_on_running_at_all(comparison),
        *_on_what_is_not_compiled(comparison),
        *_on_the_update(comparison),
        *_on_padding(comparison),
        *_on_memory(comparison),
        *_on_the_host(comparison),
    ]
    return [advice.text for advice in sorted(found, key=lambda advice: -advice.share)]


def _whole(comparison: Comparison) -> str:
    """The words for what a share is a share of."""
    if not comparison.is_simulated:
        return "the compiled step"
    is_modelled = comparison.compiled.modelled_seconds() is not None
    return "the modelled step" if is_modelled else "the launches"


def _on_running_at_all(comparison: Comparison) -> Iterator[_Advice]:
    run = comparison.compiled.run
    if not run.fits:
        remedies = "a smaller batch with accumulation, activation checkpointing, or more sharding"
        yield _Advice(_URGENT, f"To make it fit, use {remedies}.")
    if len(run.steps) > _WARM_UP_STEPS and not run.steps[-1].is_steady:
        remedy = "Give more --steps to see whether that ends; TORCH_LOGS=recompiles says why."
        yield _Advice(_URGENT, f"The last step still compiled. {remedy}")


def _on_what_is_not_compiled(comparison: Comparison) -> Iterator[_Advice]:
    """At stake is the time of all operators but matmuls, attention and generated kernels."""
    side = comparison.compiled
    share = 0.0
    if side.step and (total := side.modelled_seconds()):
        share = side.step.cost.other_seconds / total
        if not side.step.is_update_compiled:
            share = max(share - side.step.update_share, 0.0)
    for place in side.run.uncompiled[:_SHOWN_PLACES]:
        yield _Advice(share, f"Not compiled: {place}.")


def _on_the_update(comparison: Comparison) -> Iterator[_Advice]:
    step = comparison.compiled.step
    if step is None or step.is_update_compiled or step.update_share < _WORTH_SAYING:
        return
    if comparison.eager.run.compiles_itself:
        remedy = 'Compile it too: optimizer.step = torch.compile(optimizer.step, backend="ascend")'
    else:
        remedy = "It was not compiled: `run` covers torch's own Adam, AdamW and SGD."
    finding = f"The optimizer is {step.update_share:.0%} of {_whole(comparison)}."
    yield _Advice(step.update_share, f"{finding} {remedy}")


def _on_padding(comparison: Comparison) -> Iterator[_Advice]:
    side = comparison.compiled
    padding = comparison.eager.run.padding_share
    if not padding or side.run.skips_padding or side.step is None:
        return
    share = _share_spent_on_padding(padding, side.step, side.modelled_seconds())
    if share < _WORTH_SAYING:
        return
    finding = f"Padding takes up to {share:.0%} of {_whole(comparison)}"
    if why := side.run.why_padding_is_computed:
        remedy = "Pack the sequences, or sort them by length."
        yield _Advice(share, f"{finding}, and is {why}. {remedy}")
    else:
        option = """--options '{"skip_padding": true}'"""
        yield _Advice(share, f"{finding}. If results at padded positions may be zeros: {option}")


def _share_spent_on_padding(padding: float, step: Step, modelled_seconds: float | None) -> float:
    """All the work before the update shrinks with the rows, but not the cost of launching it."""
    if not modelled_seconds:
        return padding * (1 - step.update_share)
    on_device = modelled_seconds - step.cost.idle_seconds
    fixed = step.cost.launch_seconds + step.update_share * modelled_seconds
    saved = padding * max(on_device - fixed, 0)
    without_padding = max(on_device - saved, step.cost.host_seconds)
    return 1 - without_padding / modelled_seconds


def _on_memory(comparison: Comparison) -> Iterator[_Advice]:
    side = comparison.compiled
    if side.run.has_budget or not _has_memory_left_over(side):
        return
    option = """--options '{"activation_memory": "auto"}'"""
    total = side.modelled_seconds()
    # Inside a compiled graph the repeated work cannot be told apart, so eager's stands for it.
    eager = comparison.eager.step
    if not (total and eager):
        remedy = f"Use a larger batch or, if the model is checkpointed, recompute less: {option}"
        yield _Advice(0.0, f"Memory is left over. {remedy}")
        return
    share = eager.cost.recomputed_seconds / total
    if share >= _WORTH_SAYING:
        finding = f"Checkpoints repeat up to {share:.0%} of the modelled step"
        yield _Advice(share, f"{finding}, and memory is left over. Recompute less: {option}")
    else:
        yield _Advice(0.0, "Memory is left over for a larger batch.")


def _has_memory_left_over(side: Side) -> bool:
    if not (side.run.fits and side.run.device_bytes):
        return False
    used = side.peak_bytes / side.run.device_bytes
    return _LEAST_MEMORY_USED < used < _MOST_MEMORY_USED


def _on_the_host(comparison: Comparison) -> Iterator[_Advice]:
    side = comparison.compiled
    if side.step and (total := side.modelled_seconds()):
        idle = side.step.cost.idle_seconds / total
        if idle >= _WORTH_SAYING:
            finding = f"The device waits for launches during {idle:.0%} of the modelled step."
            yield _Advice(idle, f"{finding} A larger batch would give each launch more work.")
