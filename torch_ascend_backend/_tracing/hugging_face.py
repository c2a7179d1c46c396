"""Lets Dynamo trace those habits of Hugging Face's libraries that would cut the graph.

Nothing here imports those libraries or changes what they do in eager. Where a later release has
moved one of these, the graph breaks there again, and `explain` says so.
"""

import functools
import gc
import logging
import sys
import types
from collections.abc import Callable

import torch
from torch import Tensor

from .._torch_private import dynamo_hooks, real_tensors

_CAPTURING = "transformers.utils.output_capturing"
_HOOK_MAKERS = ("transformers.modeling_utils", "peft.peft_model", "peft.utils.other", _CAPTURING)
_ONLY_THAT = ("requires_grad_",)
_substituted: set[types.FunctionType] = set()
_entry_for = functools.cache(dynamo_hooks.LoggedWhileTracing)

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
    for name in ("warning_once", "info_once"):
        if method := getattr(logging.Logger, name, None):
            _entry_for(method).register()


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


def substitute_hooks() -> None:
    """These hooks are new closures each time, so they are found as users of a module's globals."""
    scopes = [vars(sys.modules[name]) for name in _HOOK_MAKERS if name in sys.modules]
    for found in gc.get_referrers(*scopes) if scopes else ():
        if type(found) is not types.FunctionType or found in _substituted:
            continue
        code = found.__code__
        if code.co_name.startswith("make_inputs_require_grad") and code.co_names == _ONLY_THAT:
            _substitute(found, _require_grad)
        elif code.co_name == "output_capturing_hook":
            # It appends to a list that is closed after the forward, so eager does not repeat it.
            _substitute(found, dynamo_hooks.allowed_inside_checkpoints(found))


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
