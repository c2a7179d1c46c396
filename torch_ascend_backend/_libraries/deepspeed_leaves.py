"""Makes a block a *leaf* of ZeRO-3, which gathers its weights at once and puts no hooks inside it.

ZeRO-3 takes a leaf's gradients in a full backward hook. torch calls that when the gradients of the
positional inputs are ready. If no such input needs one, as in the first block of a LoRA model, it
calls the hook before the block's backward, and ZeRO-3 would take zeros. Such a call is given an
*anchor*: one more input, which is empty and needs a gradient.

    hooks(x, anchor) -> forward(x) -> tie(result, anchor) -> hooks

The anchor is older than all that the block computes, so the backward comes to it last. It can go
when ZeRO-3 waits for the weights' own gradients. Tested with DeepSpeed 0.20.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._common.imports import after_import

_IS_LEAF = "_z3_leaf"  # The mark of `set_z3_leaf_module`, which may not have been imported yet.
_HAS_ANCHOR = "_ascend_has_anchor"  # On a block, from its hook until its forward begins.


def mark(block: nn.Module) -> None:
    """Its `forward` must then go through `call`."""
    vars(block)[_IS_LEAF] = True


def call(block: nn.Module, forward: Callable[[tuple[Any, ...]], Any], args: tuple[Any, ...]) -> Any:
    """`forward(args)`, without the anchor if there is one."""
    if _HAS_ANCHOR not in vars(block):  # ZeRO-3 does not train this block.
        return forward(args)
    has_anchor = vars(block).pop(_HAS_ANCHOR)
    result = forward(args[:-1] if has_anchor else args)
    if not isinstance(result, Tensor | tuple):
        raise RuntimeError(
            f"ascend backend: {type(block).__name__} returns a {type(result).__name__}, so ZeRO-3 "
            "would never see its backward end. Return a tensor or a tuple."
        )
    return _tied(result, args[-1]) if has_anchor else result


@functools.cache
def hook_under_zero3(is_ours: Callable[[nn.Module], bool]) -> None:
    """Hook each leaf whose `forward` goes through `call`, once an engine has taken its model.

    Until then a model holds nothing of ours, and so pickles as a plain one.
    """

    def wrap_constructor(deepspeed: ModuleType) -> None:
        original = deepspeed.DeepSpeedEngine.__init__

        @functools.wraps(original)
        def construct(engine: Any, *args: Any, **kwargs: Any) -> None:
            original(engine, *args, **kwargs)
            if engine.zero_optimization_stage() == 3:
                for module in engine.module.modules():
                    if vars(module).get(_IS_LEAF) and is_ours(module):
                        _hook(module, engine.device)

        deepspeed.DeepSpeedEngine.__init__ = construct

    after_import("deepspeed", wrap_constructor)


def _hook(block: nn.Module, device: torch.device) -> None:
    """Once, though a model may be given to several engines in turn."""
    present = [getattr(hook, "func", None) for hook in block._forward_pre_hooks.values()]
    if _add_anchor not in present:
        block.register_forward_pre_hook(functools.partial(_add_anchor, device), prepend=True)


@torch.compiler.disable
def _add_anchor(device: torch.device, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    is_trained = any(weight.requires_grad for weight in block.parameters())
    if not (is_trained and torch.is_grad_enabled()):
        return args
    needs_anchor = not any(map(_needs_gradient, args))
    vars(block)[_HAS_ANCHOR] = needs_anchor
    if not needs_anchor:
        return args
    return *args, torch.empty(0, device=device, requires_grad=True)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _tied(result: Any, anchor: Tensor) -> Any:
    if isinstance(result, Tensor):
        return _Tie.apply(result, anchor) if result.requires_grad else result
    parts = [_tied(x, anchor) if isinstance(x, Tensor) else x for x in result]
    is_named = hasattr(result, "_fields")
    return type(result)(*parts) if is_named else tuple(parts)


class _Tie(torch.autograd.Function):
    """The same values, whose backward also reaches the anchor."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
