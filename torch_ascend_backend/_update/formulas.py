"""What is done to one weight. Each formula is traced once, into a kernel for any number of weights.

`run` takes vectors of one length and tensors of one number. It computes in float32, and rounds once
as it stores. Numbers that the host knows are worked out there, so a schedule changes no kernel.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Updates = list[tuple[Tensor, Tensor]]  # Each tensor that changes, and its new value.


class Formula(Protocol):
    """Formulas that are equal share a kernel."""

    @property
    def name(self) -> str: ...

    def run(self, *row: Tensor) -> Tensor | Updates: ...


@dataclass(frozen=True)
class Norm:
    order: float
    name = "norm"

    def run(self, *row: Tensor) -> Tensor:
        (grad,) = row
        return torch.linalg.vector_norm(grad, self.order)


@dataclass(frozen=True)
class Clip:
    name = "clip"

    def run(self, *row: Tensor) -> Updates:
        grad, total_norm, max_norm = row
        return [(grad, _clipped(grad, total_norm, max_norm))]


@dataclass(frozen=True)
class ClipFirst:
    """Clips the gradient in the kernel that steps, which saves reading it twice."""

    step: "Adam | Sgd"

    @property
    def name(self) -> str:
        return f"clip_{self.step.name}"

    def run(self, *row: Tensor) -> Updates:
        grad, *others, total_norm, max_norm = row
        clipped = _clipped(grad, total_norm, max_norm)
        return [(grad, clipped), *self.step.run(clipped, *others)]


def _clipped(grad: Tensor, total_norm: Tensor, max_norm: Tensor) -> Tensor:
    """The factor is rounded where eager rounds it, since it scales every gradient."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(total_norm.dtype).float()

    inverse = rounded(rounded(total_norm.float() + 1e-6).reciprocal())
    factor = rounded(inverse * max_norm).clamp(max=1.0)
    return (grad.float() * factor).to(grad.dtype)


@dataclass(frozen=True)
class Adam:
    maximize: bool
    decays_gradient: bool  # As Adam does. AdamW shrinks the weight instead.
    counts_on_device: bool  # As `fused=True` has it. The host then cannot correct the bias.
    amsgrad: bool
    name = "adam_step"

    def run(self, *row: Tensor) -> Updates:
        grad, weight, exp_avg, exp_avg_sq, *rest = row
        max_exp_avg_sq = rest.pop(0) if self.amsgrad else None
        decay, one_minus_beta1, one_minus_beta2, beta2, eps, *corrections = rest
        if self.counts_on_device:
            corrections = _from_count(*corrections)
        step_size, inverse_root = corrections

        grad = -grad.float() if self.maximize else grad.float()
        new_weight = weight.float()
        if self.decays_gradient:
            grad = grad + new_weight * decay
        else:
            new_weight = new_weight * decay  # Here it is the part of the weight that is kept.

        old_avg = exp_avg.float()
        new_avg = old_avg + (grad - old_avg) * one_minus_beta1
        new_avg_sq = exp_avg_sq.float() * beta2 + grad * grad * one_minus_beta2
        updates = [(exp_avg, new_avg), (exp_avg_sq, new_avg_sq)]
        if max_exp_avg_sq is not None:
            new_avg_sq = torch.maximum(max_exp_avg_sq.float(), new_avg_sq)
            updates.append((max_exp_avg_sq, new_avg_sq))
        denominator = new_avg_sq.sqrt() * inverse_root + eps
        return [(weight, new_weight - new_avg * step_size / denominator), *updates]


def _from_count(*numbers: Tensor) -> list[Tensor]:
    """Adam's bias corrections. In float32, `1 - beta**count` would lose most of its digits."""
    steps_taken, rate, log_beta1, log_beta2 = numbers
    count = steps_taken.float() + 1
    correction1 = -torch.expm1(count * log_beta1)
    correction2 = -torch.expm1(count * log_beta2)
    return [correction1.reciprocal() * rate, correction2.sqrt().reciprocal()]


@dataclass(frozen=True)
class Sgd:
    maximize: bool
    decays_gradient: bool
    has_momentum: bool
    nesterov: bool
    name = "sgd_step"

    def run(self, *row: Tensor) -> Updates:
        grad, weight, *rest = row
        velocity = rest.pop(0) if self.has_momentum else None
        rate, decay, momentum, one_minus_dampening = rest

        grad = -grad.float() if self.maximize else grad.float()
        old_weight = weight.float()
        if self.decays_gradient:
            grad = grad + old_weight * decay
        if velocity is None:
            return [(weight, old_weight - grad * rate)]
        new_velocity = velocity.float() * momentum + grad * one_minus_dampening
        direction = grad + new_velocity * momentum if self.nesterov else new_velocity
        return [(weight, old_weight - direction * rate), (velocity, new_velocity)]
