"""What Dynamo sees: every registration with torch, made before the code that needs it is traced.

They hold for the whole process, so each must leave other backends' results right.
docs/training.md lists them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

from .._torch_private import dynamo_hooks
from ..fx_passes.npu import lowerings
from ..kernels.notices import report_fault
from . import attention, fake_kernels, hugging_face, optimizers

# Each is called once, as soon as torch_npu has been imported.
_WITH_TORCH_NPU: tuple[Callable[[], None], ...] = (
    attention.install,
    fake_kernels.install,
    lowerings.register,
    optimizers.with_torch_npu,
)


@functools.cache
def install() -> None:
    """Register now what can be, and the rest while Dynamo traces.

    A library may be imported, or a hook added, long after `torch.compile` was called.
    """
    optimizers.install()
    _catch_up()
    for package in ("torch", "transformers"):
        dynamo_hooks.whenever_dynamo_meets(package, _catch_up)


def _catch_up() -> None:
    """Runs thousands of times in a trace, so it does work only when something is new."""
    # torch_npu's own import meets Dynamo, and may do so before its operators exist.
    spec = getattr(sys.modules.get("torch_npu"), "__spec__", None)
    if spec is not None and not getattr(spec, "_initializing", False):
        _with_torch_npu()
    _after_imports(len(sys.modules))
    _after_hooks(dynamo_hooks.hooks_registered())
    hugging_face.log_once_while_tracing()


@functools.lru_cache(1)
def _after_imports(count: int) -> None:
    _attempt(hugging_face.allow_kernels_context)
    _attempt(hugging_face.install_collectors_while_tracing)


@functools.lru_cache(1)
def _after_hooks(count: int) -> None:
    _attempt(hugging_face.substitute_hooks)


@functools.cache
def _with_torch_npu() -> None:
    for register in _WITH_TORCH_NPU:
        _attempt(register)


def _attempt(register: Callable[[], None]) -> None:
    """A library that has changed must not stop every compile in the process."""
    try:
        register()
    except Exception as error:
        report_fault(error, f"{register.__module__}.{register.__name__}", "less may be compiled")
