"""Leaves large weights unset on the CPU too, where scripts make, load and cast them first."""

import operator
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .. import dispatch
from ..hccl import rank_zero
from . import notices, values

# Higher than on the device, so that a data pipeline's own tensors keep their values.
_MOST_FLOATS = 1 << 19
_FILLING = ("normal_.default", "uniform_.default", "zero_.default", "fill_.Scalar", "copy_.default")
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    rank_zero.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are being replaced
        for name in _FILLING:
            _skip_when_large(operator.attrgetter(name)(torch.ops.aten))
    _skip_truncated_normal()


def _skip_truncated_normal() -> None:
    """It samples again until the values that it reads back are in bounds, which might be never."""
    real = torch.nn.init._no_grad_trunc_normal_

    def unless_large(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return tensor if _is_large(tensor) else real(tensor, *args, **kwargs)

    torch.nn.init._no_grad_trunc_normal_ = unless_large


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > _MOST_FLOATS and tensor.is_floating_point()


def _skip_when_large(op: OpOverload) -> None:
    real = dispatch.kernel_of(op, "CPU")
    is_copy = op is torch.ops.aten.copy_.default

    def kernel(keys: torch.DispatchKeySet, self: Tensor, *args: object, **kwargs: object) -> object:
        if _is_large(self) and not values.thread.is_computing:
            notices.note_skipped()
            return self
        if is_copy:
            args = (_as_tensor(args[0]), *args[1:])
        return real(keys, self, *args, **kwargs)

    dispatch.replace(_library, op, "CPU", torch._disable_dynamo(kernel))


def _as_tensor(source: object) -> Tensor:
    """The 2 of `x * 2` is a tensor in C++, but reaches a Python kernel as a number."""
    if isinstance(source, Tensor):
        return source
    exact = {float: torch.float64, complex: torch.complex128}.get(type(source))
    return torch.tensor(source, dtype=exact, device="cpu")
