"""Small private names that are the same in every supported torch."""

from __future__ import annotations

import torch
from torch._dynamo import graph_break
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "HigherOrderOperator",
    "InstructionTranslator",
    "OpOverload",
    "OpOverloadPacket",
    "UnsupportedFakeTensorException",
    "graph_break",
    "skip_code",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

below_autograd = torch._C._AutoDispatchBelowAutograd
has_storage = torch._C._has_storage
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass


def has_kernel(op: OpOverload, *keys: str) -> bool:
    name = op.name()
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and any(torch._C._dispatch_has_kernel_for_dispatch_key(name, k) for k in keys)
