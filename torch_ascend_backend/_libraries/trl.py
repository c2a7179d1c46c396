"""TRL's chunked head, which its SFT, DPO and GRPO trainers call in place of the model's own.

It is an `autograd.Function` with Python loops over rows and classes, which Dynamo would unroll for
each length. Tested with TRL 1.20. If its arguments change, it is left as it is.
"""

import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._common.notices import warn_once

_MODULE = "trl.trainer.utils"
_NAME = "_ChunkedLogProbFunction"


class HeadCall(NamedTuple):
    """The arguments of TRL's function, in its order."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None

    @property
    def is_covered(self) -> bool:
        return self.support_ids is None and self.score_ids is None

    @property
    def lasting_weights(self) -> tuple[Tensor | None, ...]:
        """The weight and the bias, in a form that keeps its values until the backward.

        ZeRO-3 empties them after this call, and only TRL's own backward gathers them again. A view
        keeps the gathered memory.
        """
        weights = self.weight, self.bias
        return tuple(x.view_as(x) if x is not None and hasattr(x, "ds_id") else x for x in weights)

    def is_for(self, head_weight: object) -> bool:
        """Under FSDP2, TRL gathers a head that is still sharded, and passes on the copy."""
        if isinstance(head_weight, Tensor) and hasattr(head_weight, "full_tensor"):
            return head_weight.shape == self.weight.shape
        return head_weight is self.weight


def intercept_head(apply: Callable[[HeadCall, Callable[..., Any]], Any]) -> None:
    """Have `apply` serve the calls. It is also given TRL's own.

    This replaces a name in TRL's module. A setting in TRL for the head's function would retire it.
    """
    module = sys.modules.get(_MODULE)
    theirs: Any = getattr(module, _NAME, None)
    if theirs is None or not issubclass(theirs, torch.autograd.Function):
        return
    _context, *parameters = inspect.signature(theirs.forward).parameters
    if tuple(parameters) != HeadCall._fields:
        warn_once("this release of TRL has another chunked head than 1.20, which runs in eager.")
        return

    class Intercepted:
        @staticmethod
        def apply(*arguments: Any) -> Any:
            if len(arguments) != len(HeadCall._fields):
                return theirs.apply(*arguments)
            return apply(HeadCall(*arguments), theirs.apply)

    setattr(module, _NAME, Intercepted)


def statistics(
    weight: Tensor,
    bias: Tensor | None,
    settings: tuple[float, float | None, float, tuple[str, ...]],
    hidden: Tensor,
    targets: Tensor,
) -> tuple[Tensor | None, ...]:
    """What TRL's function returns for these rows, in plain operators."""
    temperature, softcap, scale, wanted = settings
    operator.index(hidden.size(-1))  # Makes the width a constant of the graph.
    bias = None if bias is None else bias.to(hidden.dtype)
    logits = F.linear(hidden, weight.to(hidden.dtype), bias).float() * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits * (1 / temperature)

    classes = torch.arange(logits.size(-1), device=logits.device, dtype=torch.int32)
    targets = targets.to(torch.int32)[:, None]
    is_target = classes == targets
    peak = logits.detach().amax(-1, keepdim=True)
    centred = logits - peak
    weights = centred.exp()
    picked = torch.where(is_target, centred, 0).sum(-1)
    # With the target left out of the sum, a probability near 1 keeps its small loss.
    others = torch.where(is_target, 0, weights).sum(-1)
    total = weights.sum(-1)
    is_likely = picked.exp() > others
    odds_against = others * torch.where(is_likely, -picked, 0).exp()
    log_probs = torch.where(is_likely, -odds_against.log1p(), picked - total.log())

    entropy = log_sum_sq_probs = mean_logits = is_top1 = None
    if "entropy" in wanted:
        entropy = total.log() - (weights * centred).sum(-1) / total
    if "log_sum_sq_probs" in wanted:
        log_sum_sq_probs = (weights.square().sum(-1).log() - 2 * total.log()).detach()
    if "mean_logits" in wanted:
        mean_logits = logits.detach().mean(-1)
    if "is_top1" in wanted:  # As for argmax, an earlier class wins a tie.
        best_before = torch.where(classes < targets, centred, -torch.inf).amax(-1)
        is_top1 = (picked >= 0) & (picked > best_before)
    return log_probs, entropy, log_sum_sq_probs, mean_logits, is_top1, None
