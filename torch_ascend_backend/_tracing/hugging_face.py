"""Lets Dynamo trace three habits of Hugging Face's libraries, each of which would cut the graph.

Nothing here imports those libraries or changes what they do in eager. Where a later release has
moved one of these, the graph breaks there again, and `explain` says so.
"""

from __future__ import annotations

import functools
import gc
import logging
import sys
import types

import torch
from torch import Tensor

from .. import _torch_private as private
from .._torch_private import dynamo_hooks

_HOOK_MAKERS = ("transformers.modeling_utils", "peft.peft_model", "peft.utils.other")
_substituted: set[types.FunctionType] = set()

with private.real_tensors(), torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def allow_kernels_context() -> None:
    """Attention sets a context variable of the `kernels` package, and resets it before it returns.

    Dynamo refuses any write inside a checkpoint, since the backward would not repeat it. These two
    cancel, so nothing is lost. Other writes are still refused.
    """
    for name, module in list(sys.modules.items()):
        is_theirs = name.startswith("kernels.") and name.endswith(".layer")
        if is_theirs and (variable := vars(module).get("CompileableContextVar")):
            dynamo_hooks.allow_inside_checkpoints(variable)


def log_once_while_tracing() -> None:
    """A message that transformers gives once in a process can as well be given while tracing."""
    for name in ("warning_once", "info_once"):
        if method := getattr(logging.Logger, name, None):
            _entry_for(method).register()


_entry_for = functools.cache(dynamo_hooks.LoggedWhileTracing)


def substitute_input_hooks() -> None:
    """Checkpointing hooks `requires_grad_()` onto the embedding, which Dynamo cannot trace.

    The hook is a new closure each time, so it is found as a user of its module's globals.
    """
    scopes = [vars(sys.modules[name]) for name in _HOOK_MAKERS if name in sys.modules]
    for found in gc.get_referrers(*scopes) if scopes else ():
        if type(found) is types.FunctionType and _is_input_hook(found):
            _substituted.add(found)
            torch.compiler.substitute_in_graph(found, skip_signature_check=True)(_require_grad)


def _is_input_hook(function: types.FunctionType) -> bool:
    code = function.__code__
    return (
        code.co_name.startswith("make_inputs_require_grad")
        and code.co_names == ("requires_grad_",)
        and function not in _substituted
    )


class _JoinAutograd(torch.autograd.Function):
    """The same values, requiring a gradient because `anchor` does. That gradient is dropped."""

    @staticmethod
    def forward(ctx: object, values: Tensor, anchor: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> tuple[None, None]:
        return None, None


def _require_grad(module: torch.nn.Module, inputs: object, output: Tensor) -> Tensor | None:
    # Doing nothing would be wrong: after a graph break, a reentrant checkpoint may run in eager,
    # and it gives no gradients unless its input requires one.
    if output.requires_grad or not torch.is_grad_enabled():
        return None
    return _JoinAutograd.apply(output, _ANCHOR)  # type: ignore[no-any-return]
