"""The fake tensors that Dynamo leaves on its graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node, map_arg

__all__ = ["FakeTensor"]


def was_written(value: torch.Tensor) -> bool:
    """Whether anything that Dynamo traced changed this tensor, or a view of it, in place."""
    return not value.is_inference() and value._version > 0


def result_of(node: Node, value_of: Callable[[Node], object], like: FakeTensor) -> object:
    """What a new node gives, computed under the modes in which `like` was made."""
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    with like.fake_mode, torch.set_grad_enabled(like.requires_grad), torch._C._DisableAutocast():
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)
