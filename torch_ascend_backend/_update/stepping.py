"""One step of Adam, AdamW or SGD. Weights that no kernel suits are stepped by torch itself."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from .._common.notices import Cause, Reason
from .._torch_private import optimizers as private
from . import clipping, formulas, memory
from .clipping import Clipping
from .tables import Kernels, Row, Table, host_number, note_eager, unfit_rows

Group = dict[str, Any]

_SMALLEST_BETA = 1e-30  # Stands for 0, which has no logarithm.


@dataclass(eq=False)
class _Weight:
    parameter: Tensor
    group: Group
    row: Row
    count: Tensor | None = None  # Adam's count of steps.
    first_velocity: Tensor | None = None  # SGD's, which enters the state only with its first step.


def knows(optimizer: Optimizer) -> bool:
    """Whether `step` can stand for torch's own step of this optimizer."""
    if not isinstance(optimizer, Adam | SGD) or optimizer.defaults["differentiable"]:
        return False
    return private.gathers_as_torch_does(optimizer)


def step(optimizer: Optimizer, kernels: Kernels, pending: Clipping | None = None) -> None:
    """Clip the `pending` gradients, and step.

    Every kernel is built and checked before anything is written. That can take minutes, and an
    interrupt meanwhile leaves the optimizer where it was.
    """
    if getattr(optimizer, "found_inf", None) is not None:
        if pending:
            clipping.scale(pending, kernels)
        reason = Cause.UNSUPPORTED.because("GradScaler leaves unscaling to torch's fused step")
        note_eager(_name_of(optimizer), [reason])
        private.plain_step(optimizer)
        return

    gather = _sgd_weights if isinstance(optimizer, SGD) else _adam_weights
    weights = list(gather(optimizer))
    refused = _unfit(weights)
    tables = _tables_that_clip(weights, pending, kernels) if pending and not refused else None
    if tables is None:
        fit = (weight.row for weight in weights if weight.row not in refused)
        tables, without_kernel = kernels.tables_for(fit)
        refused |= without_kernel
        if pending:
            clipping.scale(pending, kernels)

    for table in tables:
        table.launch()
    _record_step(optimizer, [weight for weight in weights if weight.row not in refused])
    if refused:
        note_eager(_name_of(optimizer), list(refused.values()))
        _step_in_eager(optimizer, [weight for weight in weights if weight.row in refused])


def make_state(optimizer: Optimizer) -> None:
    """Make now what a first step would, wherever starting from zeros gives the same."""
    if not isinstance(optimizer, SGD):
        private.make_adam_state(optimizer)
        return
    for group in optimizer.param_groups:
        # A weight that is listed twice starts from its gradient both times.
        is_distinct = len(set(group["params"])) == len(group["params"])
        if group["momentum"] and not group["dampening"] and is_distinct:
            for parameter, grad in _with_gradients(group):
                state = optimizer.state[parameter]
                if state.get("momentum_buffer") is None and not grad.is_sparse:
                    state["momentum_buffer"] = torch.zeros_like(grad)


def _name_of(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__name__}.step"


def _unfit(weights: list[_Weight]) -> dict[Row, Reason]:
    """The rows that are left to torch. So are tied weights, which it steps one after the other."""
    rows = [weight.row for weight in weights]
    found = unfit_rows(rows)
    touched = [x.row.parts if x.count is None else [*x.row.parts, x.count] for x in weights]
    for position in memory.sharing_memory(touched):
        found[rows[position]] = "share memory with other tensors"
    subject = "a weight, its gradient and its state"
    return {row: Cause.UNSUPPORTED.because(f"{subject} {why}") for row, why in found.items()}


def _tables_that_clip(
    weights: list[_Weight], pending: Clipping, kernels: Kernels
) -> list[Table] | None:
    """None unless kernels step every clipped gradient, and each is clipped once."""
    clipped = {id(grad) for grad in pending.grads}
    stepped = {id(weight.row.vectors[0]) for weight in weights}
    if len(clipped) != len(pending.grads) or not clipped <= stepped:
        return None

    def with_clipping(row: Row) -> Row:
        grad = row.vectors[0]
        if id(grad) not in clipped:
            return row
        assert isinstance(row.formula, formulas.Adam | formulas.Sgd)
        numbers = [*row.numbers, *pending.numbers(grad.device)]
        return Row(formulas.ClipFirst(row.formula), row.vectors, numbers)

    tables, refused = kernels.tables_for(with_clipping(weight.row) for weight in weights)
    return None if refused else tables


def _record_step(optimizer: Optimizer, weights: list[_Weight]) -> None:
    counts = [weight.count for weight in weights if weight.count is not None]
    for device in {count.device for count in counts}:
        torch._foreach_add_([count for count in counts if count.device == device], 1)
    for weight in weights:
        if weight.first_velocity is not None:
            optimizer.state[weight.parameter]["momentum_buffer"] = weight.first_velocity


def _step_in_eager(optimizer: Optimizer, weights: list[_Weight]) -> None:
    """Run torch's step on an optimizer that shares this one's state, but has only `weights`."""
    groups = []
    for group in optimizer.param_groups:
        groups.append(group | {"params": [x.parameter for x in weights if x.group is group]})
    narrowed = object.__new__(type(optimizer))
    vars(narrowed).update(vars(optimizer), param_groups=groups)
    private.plain_step(narrowed)


def _with_gradients(group: Group) -> Iterator[tuple[Tensor, Tensor]]:
    for parameter in group["params"]:
        if parameter.grad is not None:
            yield parameter, parameter.grad


def _adam_weights(optimizer: Optimizer) -> Iterator[_Weight]:
    for group in optimizer.param_groups:
        row_for = _adam_rows(group)
        names = ["exp_avg", "exp_avg_sq"]
        if group["amsgrad"]:
            names.append("max_exp_avg_sq")
        for parameter, grad in _with_gradients(group):
            state = optimizer.state[parameter]
            if not state:
                private.make_adam_state(optimizer)
            vectors = [grad, parameter, *(state[name] for name in names)]
            yield _Weight(parameter, group, row_for(vectors, state["step"]), count=state["step"])


def _adam_rows(group: Group) -> Callable[[list[Tensor], Tensor], Row]:
    """Reads the group's settings once, for all of its weights."""
    rate = float(group["lr"])
    decay = float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    decays_gradient = decay != 0 and not group["decoupled_weight_decay"]
    if not decays_gradient:
        decay = 1 - rate * decay
    settings = [decay, 1 - beta1, 1 - beta2, beta2, float(group["eps"])]
    shared = list(map(host_number, settings))
    logarithms = [math.log(max(beta, _SMALLEST_BETA)) for beta in (beta1, beta2)]
    on_host = formulas.Adam(
        maximize=group["maximize"],
        decays_gradient=decays_gradient,
        counts_on_device=False,
        amsgrad=group["amsgrad"],
    )
    on_device = dataclasses.replace(on_host, counts_on_device=True)
    for_device = list(map(host_number, (rate, *logarithms)))

    @functools.cache
    def numbers_at(count: float) -> list[Tensor]:
        step_size = rate / (1 - beta1**count)
        inverse_root = (1 - beta2**count) ** -0.5
        return [*shared, host_number(step_size), host_number(inverse_root)]

    def row_for(vectors: list[Tensor], count: Tensor) -> Row:
        if not count.is_cpu and count.device == vectors[0].device and not count.dim():
            return Row(on_device, vectors, [*shared, count, *for_device])
        return Row(on_host, vectors, numbers_at(count.item() + 1))

    return row_for


def _sgd_weights(optimizer: Optimizer) -> Iterator[_Weight]:
    for group in optimizer.param_groups:
        rate = float(group["lr"])
        decay = float(group["weight_decay"])
        momentum = float(group["momentum"])
        formula = formulas.Sgd(
            maximize=group["maximize"],
            decays_gradient=decay != 0,
            has_momentum=momentum != 0,
            nesterov=group["nesterov"],
        )
        settings = list(map(host_number, (rate, decay, momentum)))
        for parameter, grad in _with_gradients(group):
            vectors = [grad, parameter]
            one_minus_dampening = 1 - group["dampening"]
            first_velocity = None
            if momentum:
                velocity = optimizer.state[parameter].get("momentum_buffer")
                if velocity is None:  # torch starts from the gradient: an undamped step from zero.
                    velocity = first_velocity = torch.zeros_like(grad)
                    one_minus_dampening = 1
                vectors.append(velocity)
            row = Row(formula, vectors, [*settings, host_number(one_minus_dampening)])
            yield _Weight(parameter, group, row, first_velocity=first_velocity)
