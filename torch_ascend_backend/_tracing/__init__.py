"""What Dynamo sees: every registration with torch, made before the code that needs it is traced.

They hold for the whole process, so each must leave other backends' results right.
docs/training.md lists them.
"""

import functools
import sys
from collections.abc import Callable

from .._torch_private import dynamo_hooks, operators
from ..fx_passes import lowering
from ..kernels.notices import report_fault
from . import hugging_face, npu_operators, optimizers


@functools.cache
def install() -> None:
    """Register now what can be, and the rest while Dynamo traces.

    A library may be imported, or a hook added, long after `torch.compile` was called.
    """
    operators.mend_traced_division()
    optimizers.install()
    _catch_up()
    for package in ("torch", "transformers"):
        dynamo_hooks.whenever_dynamo_meets(package, _catch_up)


def _catch_up() -> None:
    """Runs thousands of times in a trace, so it does work only when something is new."""
    # torch_npu's own import meets Dynamo, and may do so before its operators exist.
    spec = getattr(sys.modules.get("torch_npu"), "__spec__", None)
    if spec is not None and not getattr(spec, "_initializing", False):
        _once(npu_operators.install_attention)
        _once(npu_operators.mend)
        _once(lowering.with_torch_npu)
        _once(dynamo_hooks.take_foreach_devices_as_constant)
    _once(hugging_face.allow_kernels_context, len(sys.modules))
    _once(hugging_face.install_collectors_while_tracing, len(sys.modules))
    _once(hugging_face.substitute_hooks, dynamo_hooks.hooks_registered())
    hugging_face.log_once_while_tracing()


@functools.cache
def _once(register: Callable[[], None], count: int = 0) -> None:
    """For each `count`. A library that has changed must not stop every compile in the process."""
    try:
        register()
    except Exception as error:
        report_fault(error, f"{register.__module__}.{register.__name__}", "less may be compiled")
