"""Lets Dynamo trace those habits of Hugging Face's libraries that would cut the graph.

Nothing here imports those libraries or changes what they do in eager. Where a later release has
moved one of these, the graph breaks there again, and `explain` says so. Each can go when the oldest
release that we support traces without it. Tested with transformers 5.6 to 5.27.
"""

import sys
import types
from collections.abc import Callable

import torch
from torch import Tensor

from .._torch_private import dynamo_hooks, real_tensors, substitutes
from . import hugging_face_models, peft_parameters

_CAPTURING = "transformers.utils.output_capturing"
PACKAGES = ("transformers", "peft")
_substituted: set[Callable[..., object]] = set()

# For `_JoinAutograd`. This module may be imported while tracing, or under `inference_mode`.
with real_tensors(), torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def allow_kernels_context() -> None:
    """Attention sets a context variable of the `kernels` package, and resets it before it returns.

    Dynamo refuses any write inside a checkpoint, since the backward would not repeat it. These two
    cancel, so nothing is lost. Other writes are still refused.
    """
    for name, module in list(sys.modules.items()):
        is_theirs = name.startswith("kernels.") and name.endswith(".layer")
        if is_theirs and (variable := vars(module).get("CompileableContextVar")):
            dynamo_hooks.allow_context_variable(variable)


def log_once_while_tracing() -> None:
    """A message that transformers gives once in a process can as well be given while tracing."""
    if dynamo_hooks.LOGGING.is_available:
        dynamo_hooks.log_while_tracing(("warning_once", "info_once"), substitutes.is_for_us)


def install_collectors_while_tracing() -> None:
    """The first call that asks for router logits or hidden states adds hooks, under a lock."""
    module = sys.modules.get(_CAPTURING)
    install = getattr(module, "maybe_install_capturing_hooks", None)
    if install is None or install in _substituted:
        return

    @torch.compiler.assume_constant_result
    def install_now(model: torch.nn.Module) -> bool:
        install(model)
        return True

    _substitute(install, lambda model: install_now(model))


def substitute_what_is_met() -> None:
    """Hooks are new closures each time, and each model has its own copy of a shared function."""
    peft_parameters.trace_without_parametrizations()
    hugging_face_models.skip_clearing_doras_empty_cache()
    found = dynamo_hooks.function_being_looked_up()
    if type(found) is not types.FunctionType or found in _substituted:
        return
    code = found.__code__
    does_nothing_else = code.co_names == ("requires_grad_",)
    if code.co_name.startswith("make_inputs_require_grad") and does_nothing_else:
        _substitute_for_us(found, _require_grad)
    elif code.co_name == "output_capturing_hook":
        # It appends to a list that is closed after the forward, so eager does not repeat it.
        _substitute_for_us(found, dynamo_hooks.allowed_inside_checkpoints(_original_code(found)))
    elif ours := hugging_face_models.spelling_for(found, _original_code):
        _substitute_for_us(found, ours)


def _substitute_for_us(original: types.FunctionType, ours: Callable[..., object]) -> None:
    """A substitute holds for every backend, so the others are handed the original code."""
    as_written = _original_code(original)

    def traced(*args: object, **kwargs: object) -> object:
        return ours(*args, **kwargs) if substitutes.is_for_us() else as_written(*args, **kwargs)

    _substitute(original, traced)


def _original_code(hook: types.FunctionType) -> Callable[..., object]:
    copy = substitutes.unsubstituted(hook)
    _substituted.add(copy)  # Or it would get a substitute in turn.
    return copy


def _substitute(original: types.FunctionType, traced: Callable[..., object]) -> None:
    _substituted.add(original)
    torch.compiler.substitute_in_graph(original, skip_signature_check=True)(traced)


class _JoinAutograd(torch.autograd.Function):
    """The same values, requiring a gradient because `anchor` does. That gradient is dropped."""

    @staticmethod
    def forward(ctx: object, values: Tensor, anchor: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> tuple[None, None]:
        return None, None


def _require_grad(module: torch.nn.Module, inputs: object, output: Tensor) -> Tensor | None:
    """For the embedding's hook, whose `output.requires_grad_()` Dynamo cannot trace."""
    # Doing nothing would be wrong: after a graph break, a reentrant checkpoint may run in eager,
    # and it gives no gradients unless its input requires one.
    if output.requires_grad or not torch.is_grad_enabled():
        return None
    return _JoinAutograd.apply(output, _ANCHOR)  # type: ignore[no-any-return]
