"""Operators that torch defines or lists in private modules, and their kernels while tracing."""

from collections.abc import Callable

import torch

from . import OpOverload
from .features import COMPILING, DECOMPOSITIONS, NPU_TRACING, RANDOM_DRAWS

DECOMPOSITIONS.needs("torch._inductor.inductor_prims:")  # Defines the next operator.
fma = DECOMPOSITIONS.needs("torch:ops.prims.fma")
_is_known = COMPILING.needs("torch._C:_dispatch_has_kernel")
_has_kernel_for = COMPILING.needs("torch._C:_dispatch_has_kernel_for_dispatch_key")
_random_operators = RANDOM_DRAWS.needs("torch._functorch.compile_utils:rand_ops")
_run_with_rng_state = RANDOM_DRAWS.needs("torch._prims.rng_prims:run_with_rng_state")
_DataDependent = NPU_TRACING.needs("torch._subclasses.fake_tensor:DataDependentOutputException")
_KEY = NPU_TRACING.needs("torch._C:DispatchKey.AutogradPrivateUse1")
NPU_TRACING.needs("torch._ops:OpOverload.py_impl")
_META = NPU_TRACING.needs("torch._C:DispatchKey.Meta")
_NPU = RANDOM_DRAWS.needs("torch._C:DispatchKey.PrivateUse1")


def has_kernel(op: OpOverload, *keys: str) -> bool:
    name = op.name()
    return _is_known(name) and any(_has_kernel_for(name, key) for key in keys)


def never_merge(operator: OpOverload) -> None:
    """Keep the partitioner from taking two like calls for one.

    It goes by a list of random operators. This can go when it goes by their tag.
    """
    if not RANDOM_DRAWS.is_available:
        RANDOM_DRAWS.refuse()
    if operator.overloadpacket not in _random_operators:
        _random_operators.append(operator.overloadpacket)


def replace_fake_kernel(operator: OpOverload, kernel: Callable[..., object]) -> None:
    """Used only while tracing. `register_fake` refuses an operator that has one already."""
    operator.py_kernels.pop(_META, None)
    operator.py_impl(_META)(kernel)


def fix_traced_division() -> None:
    """A short cut for symbolic sizes makes an integer of `int / int`. torch 2.13 retires this."""
    if torch.__version__ < "2.13":
        fake_impls = torch._subclasses.fake_impls
        fake_impls.get_fast_op_impls().pop(torch.ops.aten.div.Tensor, None)


def can_draw_again_on_npu() -> bool:
    """Whether torch_npu has taught checkpointing to save and restore its generator."""
    return _NPU in _run_with_rng_state.py_kernels


def while_tracing(op: OpOverload, kernel: Callable[..., object]) -> None:
    """Trace `kernel` in place of the device's own, unless another has taken that place."""
    if _KEY not in op.py_kernels:
        op.py_impl(_KEY)(kernel)


def device_kernel(op: OpOverload, *args: object, **kwargs: object) -> object:
    """Call the kernel that `while_tracing` stands in for."""
    return op._op_dk(_KEY, *args, **kwargs)


def end_graph_before(op: OpOverload) -> None:
    """Have Dynamo end its graph before this call."""
    raise _DataDependent(op)


def by_name(op: OpOverload, *args: object, **kwargs: object) -> dict[str, object]:
    """The arguments of a call, without those that were left at their defaults."""
    defaults = {formal.name: formal.default_value for formal in op._schema.arguments}
    given = dict(zip(defaults, args)) | kwargs
    return {
        name: value
        for name, value in given.items()
        if isinstance(value, torch.Tensor) or value != defaults[name]
    }
