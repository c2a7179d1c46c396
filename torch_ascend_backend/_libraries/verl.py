"""verl. Tested with 0.9.1."""

from typing import Any

import torch
from torch import Tensor

from .losses import Loss


def log_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    """In place of CANN's cross entropy, which writes and saves a second tensor of that size."""
    return _LogProbabilities.apply(logits, labels.reshape(*logits.shape[:-1], 1))


class _LogProbabilities(torch.autograd.Function):
    """It saves the logits themselves, which verl does not change afterwards."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        log_total = logits.float().logsumexp(-1, keepdim=True)
        ctx.save_for_backward(logits, labels, log_total)
        return (logits.gather(-1, labels).float() - log_total).squeeze(-1).to(logits.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        logits, labels, log_total = ctx.saved_tensors
        classes = torch.arange(logits.size(-1), device=logits.device, dtype=torch.int32)
        is_label = classes == labels.to(torch.int32)
        slope = is_label.float() - (logits.float() - log_total).exp()
        return (grads[0].float().unsqueeze(-1) * slope).to(logits.dtype), None


LOSSES = (Loss("verl.utils.torch_functional", "logprobs_from_logits_torch_npu", log_probabilities),)
