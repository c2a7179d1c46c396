"""Fixes for those of torch_npu's operators that some of its releases trace wrongly.

Each can go when the oldest supported torch_npu traces that operator as it runs, at symbolic sizes.
"""

import functools
import sys

import torch
from torch import Tensor

from .._torch_private import OpOverload, operators
from .._torch_private.operators import device_kernel, while_tracing

aten = torch.ops.aten


def apply_fixes() -> None:
    # torch_npu's wants arguments that the dispatcher leaves out, and returns two results for one.
    if hasattr(torch.ops.npu, "npu_geglu_grad"):
        gradient = torch.ops.npu.npu_geglu_grad.default
        operators.replace_fake_kernel(gradient, lambda grad, x, *_, **__: x.new_empty(x.shape))

    # The rest is for older releases, such as 2.7.1 and 2.9.0.
    theirs = sys.modules.get("torch_npu.op_plugin.meta._meta_registrations")
    if not hasattr(theirs, "_matmul_get_output_size"):
        operators.replace_fake_kernel(aten.matmul_backward.default, _matmul_backward)
        for op in (aten.to.device, aten.to.dtype_layout, aten.to.other):
            while_tracing(op, functools.partial(_to, op))
    operators.replace_fake_kernel(torch.ops.npu.npu_geglu.default, _geglu)
    while_tracing(aten.dropout.default, _dropout)


def _to(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Theirs fixes every size. It is kept for float64, of which it makes float32."""
    if any(getattr(x, "dtype", x) is torch.float64 for x in (*args, *kwargs.values())):
        return device_kernel(op, *args, **kwargs)
    return op.decompose(*args, **kwargs)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Theirs reads a concrete size, and so fails at a second length. This draws the same mask."""
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if p == 0 or not train:
        return x
    return x * 0 if p == 1 else torch.native_dropout(x, p, train)[0]


def _matmul_backward(grad: Tensor, a: Tensor, b: Tensor, _: object) -> tuple[Tensor, Tensor]:
    """A gradient is not summed over a batch that was broadcast, unless it is of a single matrix."""

    def gradient(operand: Tensor, other: Tensor) -> Tensor:
        is_summed = other.dim() <= 2 or all(size == 1 for size in operand.shape[:-2])
        batch = operand.shape[:-2] if is_summed else grad.shape[:-2]
        return operand.new_empty((*batch, *operand.shape[-2:]))

    left = a[None] if a.dim() == 1 and b.dim() <= 2 else a
    return gradient(left, b), gradient(b, a)


def _geglu(packed: Tensor, dim: int = -1, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    shape = list(packed.shape)
    shape[dim] //= 2
    return packed.new_empty(shape), packed.new_empty(shape)
