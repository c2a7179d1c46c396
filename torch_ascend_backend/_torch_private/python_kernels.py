"""Kernels written in Python, which the dispatcher uses only while a graph is being traced."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException

__all__ = ["OpOverload"]

_KEY = torch._C.DispatchKey.AutogradPrivateUse1


def while_tracing(op: OpOverload, kernel: Callable[..., object]) -> None:
    """Trace `kernel` in place of the device's own, unless another has taken that place."""
    if _KEY not in op.py_kernels:
        op.py_impl(_KEY)(kernel)


def device_kernel(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Call the kernel that `while_tracing` stands in for."""
    return op._op_dk(_KEY, *args, **kwargs)


def leave_in_eager(op: OpOverload) -> None:
    """Have Dynamo end its graph before this call."""
    raise DataDependentOutputException(op)


def by_name(op: OpOverload, *args: object, **kwargs: object) -> dict[str, object]:
    """The arguments of a call, without those that were left at their defaults."""
    formals = {formal.name: formal.default_value for formal in op._schema.arguments}
    given = dict(zip(formals, args)) | kwargs
    return {
        name: x for name, x in given.items() if isinstance(x, torch.Tensor) or x != formals[name]
    }
