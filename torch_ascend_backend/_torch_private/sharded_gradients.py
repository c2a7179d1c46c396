"""Lets Dynamo trace a weight of FSDP whose gradient is laid out otherwise than the weight.

Dynamo copies every gradient onto its fake tensor, and raises in two cases:

- Between two backwards a flat parameter of FSDP1 keeps a shard of its gradient, also while it is
  gathered for a forward. This can go when Dynamo skips such a gradient.
- A short shard of FSDP2 is a view of a padded matrix, and its gradient a view of a flat buffer.
  torch 2.13 allows for that, so dropping the releases before it retires this.
"""

import torch

from .features import Feature

SHARDED_GRADIENTS = Feature("Dynamo may raise under FSDP on a weight that has a gradient")
_meta_utils = SHARDED_GRADIENTS.needs("torch._subclasses.meta_utils:")
_gradient_of = SHARDED_GRADIENTS.needs("torch._subclasses.meta_utils:safe_grad")


@SHARDED_GRADIENTS.or_else(lambda: None)
def leave_off_fake_tensors() -> None:
    _meta_utils.safe_grad = _gradient_unless_sharded


def _gradient_unless_sharded(x: torch.Tensor) -> torch.Tensor | None:
    gradient = _gradient_of(x)
    if gradient is None or _is_a_flat_shard(gradient, x) or _views_another_shape(gradient, x):
        return None
    return gradient


def _is_a_flat_shard(gradient: torch.Tensor, x: torch.Tensor) -> bool:
    is_flat = getattr(x, "_is_flat_param", False)
    return is_flat and (gradient.shape, gradient.dtype) != (x.shape, x.dtype)


def _views_another_shape(gradient: torch.Tensor, x: torch.Tensor) -> bool:
    if torch.__version__ >= "2.13":
        return False
    shards = [getattr(tensor, "_local_tensor", None) for tensor in (gradient, x)]
    bases = [shard._base for shard in shards if shard is not None]
    return len({base.dim() for base in bases if base is not None}) > 1
