"""Logits that hold the operands of their head, and are computed only if something reads them.

One node of autograd hands out both the logits and those operands:

    logits, hidden, weight, bias = _Head.apply(hidden, weight, bias)

A graph of ours takes the operands, and their gradients pass straight through. Anything else reads
the logits, whose gradient is then the head's to multiply out. Either way the backward reaches this
node first, and so runs the hooks that an engine has put on the logits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._libraries import engine_outputs
from .._torch_private import subclasses, tree_leaves, without_autocast
from . import edits
from .edits import Edit

Operands = Sequence[Tensor]  # The hidden states, the weight and, if there is one, the bias.


def defer(operands: Operands, dtype: torch.dtype, noted: Sequence[Edit] = ()) -> "DeferredLogits":
    """`F.linear(*operands)`, and then the edits, which leave it in `dtype`.

    Nothing may change the operands afterwards.
    """
    logits, *passed = _Head.apply(dtype, list(noted), *operands)
    logits.operands = passed
    return logits


def _computed_first(method: Callable[..., Any]) -> Any:
    """For a method that reads memory by itself, and refuses a subclass."""

    @torch.compiler.disable
    @functools.wraps(method)
    def on_values(self: "DeferredLogits", *args: Any, **kwargs: Any) -> Any:
        plain = self.detach().requires_grad_(self.requires_grad)
        return getattr(plain, method.__name__)(*args, **kwargs)

    return on_values


class DeferredLogits(Tensor):
    operands: Operands | None  # None once the values exist.
    edits: list[Edit]  # The node of autograd shares this list.
    nothing: Tensor  # Dynamo wants a subclass to hold some tensor.

    __torch_function__ = subclasses.no_torch_function

    @staticmethod
    def __new__(cls, operands: Operands, dtype: torch.dtype, noted: list[Edit]) -> "DeferredLogits":
        hidden, weight = operands[:2]
        shape = (*hidden.shape[:-1], weight.size(0))
        self = subclasses.without_memory(cls, shape, dtype, hidden.device)
        self.operands = operands
        self.edits = noted
        self.nothing = hidden.new_empty(0, dtype=dtype)
        subclasses.keep_static(self, len(shape) - 1)  # Only a fixed vocabulary can be sliced.
        return self

    @torch.compiler.disable
    def compute(self) -> None:
        """From here on it is an ordinary tensor in all but its class."""
        if self.operands is None:
            return
        # It must stay of the kind that it was made as, since it may outlive inference mode.
        with torch.inference_mode(self.is_inference()), torch.no_grad(), without_autocast():
            values = edits.apply(self.edits, F.linear(*self.operands))
            with subclasses.without_dispatch():
                self.data = values
        self.operands = None

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, cls):
                value.compute()
        if any(kind is not cls for kind in types):
            return NotImplemented
        with subclasses.without_dispatch():
            return function(*args, **(kwargs or {}))

    @torch.compiler.disable
    def register_hook(self, hook: Callable[..., Any]) -> Any:
        if engine_outputs.scales_the_gradient(hook):
            # The head is linear, so the gradients of its operands can be scaled instead.
            for operand in self.operands or ():
                if operand.requires_grad:
                    operand.register_hook(hook)
        elif not engine_outputs.ignores_the_gradient(hook):
            self.compute()
        return super().register_hook(hook)

    @torch.compiler.disable
    def retain_grad(self) -> None:
        self.compute()
        super().retain_grad()

    data_ptr = _computed_first(Tensor.data_ptr)
    numpy = _computed_first(Tensor.numpy)
    tolist = _computed_first(Tensor.tolist)
    __dlpack__ = _computed_first(Tensor.__dlpack__)
    __reduce_ex__ = _computed_first(Tensor.__reduce_ex__)
    __deepcopy__ = _computed_first(Tensor.__deepcopy__)
    __repr__ = _computed_first(Tensor.__repr__)

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        """Dynamo calls this at each use, and guards on the second part."""
        if not subclasses.is_under("ascend"):  # Another backend would read its memory.
            self.compute()
        if self.operands is None:
            return ["nothing"], None
        weight = self.operands[1]
        trained = tuple(operand.requires_grad for operand in self.operands)
        return ["nothing"], (tuple(weight.shape), weight.dtype, trained, tuple(self.edits))

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: object, size: Any, stride: Any) -> Tensor:
        """It is traced as the plain tensor that it stands for."""
        return inner["nothing"].new_empty_strided(size, stride)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, noted: list[Edit], *operands: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.edits = noted
        passed = [operand.detach() for operand in operands]
        ctx.mark_non_differentiable(*(y for x, y in zip(operands, passed) if not x.requires_grad))
        return DeferredLogits(passed, dtype, noted), *passed

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        of_logits, *passed = grads
        if of_logits is not None:
            wanted = ctx.needs_input_grad[2:]
            through_logits = _gradients(ctx.saved_tensors, ctx.edits, of_logits, wanted)
            passed = list(map(_sum, passed, through_logits))
        return None, None, *passed


def _gradients(
    operands: Operands, noted: list[Edit], grad: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    if noted:
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast():
            logits = F.linear(*operands)
            edited = edits.apply(noted, logits.clone())
        (grad,) = torch.autograd.grad(edited, logits, grad, create_graph=is_differentiated)
    hidden, weight = operands[:2]
    rows = grad.reshape(-1, weight.size(0))
    formulas = (
        lambda: grad @ weight,
        lambda: rows.T @ hidden.reshape(-1, weight.size(1)),
        lambda: rows.sum(0),
    )
    return [formula() if is_wanted else None for formula, is_wanted in zip(formulas, wanted)]


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second
