"""Operators that torch defines or lists in private modules, and their kernels while tracing."""

from collections.abc import Callable

import torch._inductor.inductor_prims
from torch._C import DispatchKey
from torch._functorch import compile_utils
from torch._ops import OpOverload
from torch._prims import rng_prims
from torch._subclasses import fake_impls, fake_tensor

fma = torch.ops.prims.fma  # Defined by the import of inductor_prims.
_KEY = DispatchKey.AutogradPrivateUse1


def has_kernel(op: OpOverload, *keys: str) -> bool:
    name = op.name()
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and any(torch._C._dispatch_has_kernel_for_dispatch_key(name, k) for k in keys)


def never_merge(operator: OpOverload) -> None:
    """Keep the partitioner from taking two like calls for one. It goes by a list, not by tags."""
    if operator.overloadpacket not in compile_utils.rand_ops:
        compile_utils.rand_ops.append(operator.overloadpacket)


def replace_fake_kernel(operator: OpOverload, kernel: Callable[..., object]) -> None:
    """Used only while tracing. `register_fake` refuses an operator that has one already."""
    operator.py_kernels.pop(DispatchKey.Meta, None)
    operator.py_impl(DispatchKey.Meta)(kernel)


def mend_traced_division() -> None:
    """Older releases have a short cut for symbolic sizes, by which `int / int` is an integer."""
    if torch.__version__ < "2.13":
        fake_impls.get_fast_op_impls().pop(torch.ops.aten.div.Tensor, None)


def can_draw_again_on_npu() -> bool:
    """Whether torch_npu has taught checkpointing to save and restore its generator."""
    return DispatchKey.PrivateUse1 in rng_prims.run_with_rng_state.py_kernels


def while_tracing(op: OpOverload, kernel: Callable[..., object]) -> None:
    """Trace `kernel` in place of the device's own, unless another has taken that place."""
    if _KEY not in op.py_kernels:
        op.py_impl(_KEY)(kernel)


def device_kernel(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Call the kernel that `while_tracing` stands in for."""
    return op._op_dk(_KEY, *args, **kwargs)


def end_graph_before(op: OpOverload) -> None:
    """Have Dynamo end its graph before this call."""
    raise fake_tensor.DataDependentOutputException(op)


def by_name(op: OpOverload, *args: object, **kwargs: object) -> dict[str, object]:
    """The arguments of a call, without those that were left at their defaults."""
    formals = {formal.name: formal.default_value for formal in op._schema.arguments}
    given = dict(zip(formals, args)) | kwargs
    return {key: x for key, x in given.items() if isinstance(x, torch.Tensor) or x != formals[key]}
