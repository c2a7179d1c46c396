"""Lets Dynamo trace a weight of FSDP1 whose gradient is being accumulated.

Between two backwards a flat parameter keeps a shard of its gradient, also while it is gathered for
a forward. Dynamo copies every gradient onto its fake tensor, and raises since the sizes differ.
This can go when Dynamo skips such a gradient.
"""

import torch

from .features import Feature

SHARDED_GRADIENTS = Feature("Dynamo may raise under FSDP1 while gradients are accumulated")
_meta_utils = SHARDED_GRADIENTS.needs("torch._subclasses.meta_utils:")
_gradient_of = SHARDED_GRADIENTS.needs("torch._subclasses.meta_utils:safe_grad")


@SHARDED_GRADIENTS.or_else(lambda: None)
def leave_off_fake_tensors() -> None:
    _meta_utils.safe_grad = _gradient_unless_sharded


def _gradient_unless_sharded(x: torch.Tensor) -> torch.Tensor | None:
    gradient = _gradient_of(x)
    if gradient is None or not getattr(x, "_is_flat_param", False):
        return gradient
    return gradient if (gradient.shape, gradient.dtype) == (x.shape, x.dtype) else None
