"""What Dynamo sees: every registration with torch, made before the code that needs it is traced.

They hold for the whole process, so each must leave other backends' results right.
docs/training.md lists them.
"""

import functools
import sys
from collections.abc import Callable

from .._common.bugs import report_bug
from .._libraries import (
    hugging_face_flash_attention,
    hugging_face_tracing,
    npu_attention,
    npu_operators,
    npu_streams,
)
from .._torch_private import dynamo_hooks, features, operators, sharded_gradients
from ..fx_passes import lowering
from . import optimizers, zero_order


@functools.cache
def install() -> None:
    """Register now what can be, and the rest while Dynamo traces.

    A library may be imported, or a hook added, long after `torch.compile` was called.
    """
    if not features.COMPILING.is_available:
        return
    _once(operators.fix_traced_division)
    _once(dynamo_hooks.take_autocast_devices_as_constant)
    _once(sharded_gradients.leave_off_fake_tensors)
    if features.OPTIMIZER_STEPS.is_available:
        _once(optimizers.install)
    _once(zero_order.install)
    _once(hugging_face_tracing.log_once_while_tracing)
    _catch_up()
    for package in ("torch", "transformers"):
        dynamo_hooks.whenever_dynamo_meets(package, _catch_up)
    for package in hugging_face_tracing.PACKAGES:
        dynamo_hooks.whenever_dynamo_meets(package, hugging_face_tracing.substitute_what_is_met)


def _catch_up() -> None:
    """Runs thousands of times in a trace, so it does work only when something is new."""
    # torch_npu's own import meets Dynamo, and may do so before its operators exist.
    spec = getattr(sys.modules.get("torch_npu"), "__spec__", None)
    if spec is not None and not getattr(spec, "_initializing", False):
        if features.NPU_TRACING.is_available:
            _once(npu_attention.install)
            _once(npu_operators.apply_fixes)
            _once(npu_streams.leave_in_eager)
        _once(hugging_face_flash_attention.install, len(sys.modules))
        _once(lowering.with_torch_npu)
        _once(dynamo_hooks.take_foreach_devices_as_constant)
    _once(hugging_face_tracing.allow_kernels_context, len(sys.modules))
    _once(hugging_face_tracing.install_collectors_while_tracing, len(sys.modules))


@functools.cache
def _once(register: Callable[[], None], count: int = 0) -> None:
    """For each `count`. A library that has changed must not stop every compile in the process."""
    try:
        register()
    except Exception as error:
        report_bug(error, f"{register.__module__}.{register.__name__}", "less may be compiled")
