"""Losses and gradients that the CPU composes from other operators, and torch_npu launches whole."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ascend_backend.simulator.references.table import reference, require

_MEAN = 1


def _per_element(grad: Tensor, input: Tensor, reduction: int) -> Tensor:
    return grad.float() / input.numel() if reduction == _MEAN else grad.float()


@reference("npu::l1_loss_backward")
def l1_backward(grad_output: Tensor, self: Tensor, target: Tensor, reduction: int) -> Tensor:
    direction = (self - target).sign()
    return _per_element(grad_output, direction, reduction) * direction


@reference("npu::kl_div_backward")
def kl_div_backward(
    grad_output: Tensor, self: Tensor, target: Tensor, reduction: int, log_target: bool
) -> Tensor:
    probability, _ = torch.broadcast_tensors(target.float().exp() if log_target else target, self)
    return -_per_element(grad_output, probability, reduction) * probability


@reference("npu::npu_binary_cross_entropy_with_logits_backward")
def binary_cross_entropy_with_logits_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight_opt: Tensor | None,
    pos_weight_opt: Tensor | None,
    reduction: int,
) -> Tensor:
    positive = target.float() if pos_weight_opt is None else target.float() * pos_weight_opt
    slope = (positive + 1 - target) * self.float().sigmoid() - positive
    weighted = slope if weight_opt is None else slope * weight_opt
    return _per_element(grad_output, self, reduction) * weighted


@reference("npu::kl_div_target_backward")
def kl_div_target_backward(
    grad_output: Tensor, self: Tensor, target: Tensor, reduction: int, log_target: bool
) -> Tensor:
    target = target.float()
    slope = target.exp() * (target + 1 - self) if log_target else target.log() + 1 - self
    return _per_element(grad_output, slope, reduction) * slope


@reference("npu::npu_cross_entropy_loss")
def cross_entropy(
    self: Tensor, target: Tensor, reduction: str, ignore_index: int
) -> tuple[Tensor | None, ...]:
    in_range = bool(((target >= 0) & (target < self.shape[-1])).all())
    require(in_range, "npu_cross_entropy_loss", "labels in range: a negative one is never ignored")
    log_probabilities = self.float().log_softmax(-1)
    loss = F.nll_loss(log_probabilities, target, ignore_index=ignore_index, reduction=reduction)
    return loss, log_probabilities, None, None
