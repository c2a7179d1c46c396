"""What runs at each call of a block: it steps inside the wrappers, and calls the shared graph."""

import functools
from typing import Any

import torch
from torch import nn

from .._libraries import deepspeed, deepspeed_leaves, fsdp, hugging_face_blocks
from ..fx_passes.pre_autograd.padding import live_rows
from . import padding
from .compiler import Compiler, Function
from .losses import outside_the_search


class CompiledForward:
    """It is given the module at each call, and keeps none: a copy of the model shares it."""

    def __init__(
        self,
        module: nn.Module,
        compiler: Compiler,
        packing: Compiler,
        recorded: hugging_face_blocks.Recorded,
    ) -> None:
        """`packing` compiles for the calls in which padding is skipped."""
        self._compiler = compiler
        self._packing = packing
        self._block = hugging_face_blocks.Block(module, recorded)

    def __call__(self, forward: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        enter = functools.partial(self._enter, forward, module, kwargs=kwargs)
        return deepspeed_leaves.call(module, enter, args)

    def _enter(self, forward: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or deepspeed.gathers_part_by_part(module):
            kwargs.pop(padding.KEYWORD, None)
            return forward(module, *args, **kwargs)
        if hugging_face_blocks.checkpoints_itself(module, forward):
            with hugging_face_blocks.inside_the_checkpoint(module, self._run):
                return forward(module, *args, **kwargs)
        return self._run(forward, module, *args, **kwargs)

    def _run(self, forward: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Without gradients only the first block's input may require one, which is worth no graph.
        given = args if torch.is_grad_enabled() else tuple(map(_detached, args))
        step = kwargs.pop(padding.KEYWORD, None)
        if step and not (args and _is_hidden_state(args[0], step)):
            step.refusal = "a block is given something else than a hidden state for each position"
            step = None
        compiler = self._packing if step else self._compiler
        compiled = functools.partial(compiler.call, forward, (module,))
        call = functools.partial(self._block.call_alone, compiled, given, kwargs)
        with outside_the_search(), live_rows.during(step):
            result = fsdp.with_weights_gathered(module, call)
        return args[0] if args and result is given[0] else result


def _is_hidden_state(value: object, step: live_rows.Step) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:-1] == step.results.shape


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value
