"""Operators that torch defines or lists in private modules."""

from __future__ import annotations

from collections.abc import Callable

import torch._inductor.inductor_prims
from torch._C import DispatchKey
from torch._functorch import compile_utils
from torch._ops import OpOverload
from torch._prims import rng_prims

fma = torch.ops.prims.fma  # Defined by the import of inductor_prims.


def never_merge(operator: OpOverload) -> None:
    """Keep the partitioner from taking two like calls for one. It goes by a list, not by tags."""
    if operator.overloadpacket not in compile_utils.rand_ops:
        compile_utils.rand_ops.append(operator.overloadpacket)


def replace_fake_kernel(operator: OpOverload, kernel: Callable[..., object]) -> None:
    """Used only while tracing. `register_fake` refuses an operator that has one already."""
    operator.py_kernels.pop(DispatchKey.Meta, None)
    operator.py_impl(DispatchKey.Meta)(kernel)


def can_draw_again_on_npu() -> bool:
    """Whether torch_npu has taught checkpointing to save and restore its generator."""
    return DispatchKey.PrivateUse1 in rng_prims.run_with_rng_state.py_kernels
