"""The attention of `transformers`' vision towers, which loops over the images in Python.

Qwen-VL, GLM-4V and their relatives lay all patches end to end. Without flash attention, they read
the lengths with `tolist()`, split the patches by image or by window, and attend to each piece.
Dynamo unrolls that loop, so each number of pieces, and each mix of sizes, would need a new graph.
This module can go once `transformers` attends to all the pieces in one call.
"""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn

Function = Callable[..., Any]


def loops_over_images(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or not hasattr(module, "config"):
        return False
    return "cu_seqlens" in code.co_varnames and {"tolist", "split"} <= _names_in(code)


def attend(forward: Function, attention: nn.Module, args: Any, kwargs: Any) -> Any:
    """In eager, unless flash attention replaces the loop. That may be chosen after `optimize`."""
    if "flash" in (getattr(attention.config, "_attn_implementation", None) or ""):
        return forward(attention, *args, **kwargs)
    return _loop_over_images(forward, attention, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _loop_over_images(forward: Function, attention: nn.Module, args: Any, kwargs: Any) -> Any:
    return forward(attention, *args, **kwargs)


def _names_in(code: CodeType) -> set[str]:
    """Before Python 3.12, a comprehension has code of its own."""
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    return set(code.co_names).union(*inner)
