"""Compiles the loss that a model takes of its logits, while the forward around it is in eager."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._libraries import hugging_face
from .._torch_private import dynamo_settings
from ..fx_passes.head.rewriting import MANY_CLASSES
from . import forwards
from .compiler import Compiler, Function


def compile_loss(model: nn.Module, compiler: Compiler) -> None:
    """Through transformers' `loss_function` if it has one, else wherever it takes cross entropy."""
    if hugging_face.calls_loss_function(model):
        function: Any = model.loss_function
        if isinstance(function, CompiledLoss):
            function = function.function
        model.loss_function = CompiledLoss(function, compiler)  # type: ignore[arg-type, assignment]
        return

    def run(forward: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(module, *args, **kwargs)
        with _CompilingCrossEntropy(compiler):
            return forward(module, *args, **kwargs)

    forwards.replace(model, run)


class CompiledLoss:
    """A function of logits, compiled for any number of rows and a fixed number of classes."""

    def __init__(self, function: Function, compiler: Compiler, class_axis: int = -1) -> None:
        self.function = function
        self._compiler = compiler
        self._class_axis = class_axis

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        logits = args[0] if args else kwargs.get("logits")
        if torch.compiler.is_compiling() or not _has_many_classes(logits, self._class_axis):
            return self.function(*args, **kwargs)
        # Settings such as `ignore_index` are constants, unless Dynamo sees them change.
        settings = {name: x for name, x in kwargs.items() if not isinstance(x, Tensor)}
        tensors = {name: x for name, x in kwargs.items() if isinstance(x, Tensor)}
        fixed = (self.function, self._class_axis, settings)
        with outside_the_search():
            return self._compiler.call(_loss, fixed, *args, **tensors)

    def __deepcopy__(self, memo: object) -> "CompiledLoss":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled model is a plain one."""
        return operator.getitem, ((self.function,), 0)


def _loss(
    function: Function, class_axis: int, settings: dict[str, Any], /, *args: Any, **tensors: Tensor
) -> Any:
    logits = args[0] if args else tensors["logits"]
    operator.index(logits.size(class_axis))  # Makes it a constant of the graph.
    return function(*args, **tensors, **settings)


def _has_many_classes(logits: object, axis: int) -> bool:
    """With fewer, a loss is too small to repay a graph."""
    is_plain = type(logits) is Tensor and logits.dim() > 1
    return is_plain and logits.size(axis) >= MANY_CLASSES  # type: ignore[attr-defined]


class _CompilingCrossEntropy(TorchFunctionMode):
    def __init__(self, compiler: Compiler) -> None:
        super().__init__()
        self._loss = CompiledLoss(F.cross_entropy, compiler, class_axis=1)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is self._loss.function:
            function = self._loss
        return function(*args, **(kwargs or {}))


def outside_the_search() -> contextlib.AbstractContextManager[object]:
    """For a compiled call. Dynamo guards on the modes, and a checkpoint's second run has none."""
    return dynamo_settings.without_innermost_mode(_CompilingCrossEntropy)
