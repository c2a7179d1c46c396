"""Puts a function of ours in the place of one module's `forward`.

The replacement is an ordinary bound method on the instance, and holds no reference to the module.
So `deepcopy` binds it to the copy, and a pickle holds the class's own `forward`: it loads as a
plain model, with or without this package, just as after `Module.compile`.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from .compiler import Function

# Given the function that it replaces, the module and the call's arguments.
Runner = Callable[[Function, nn.Module, tuple[Any, ...], dict[str, Any]], Any]

_REPLACED = "_ascend_replaced"  # On our function: the instance's earlier one, or None.


def replace(module: nn.Module, run: Runner) -> bool:
    """Have `run` serve the module's calls. False if something wraps it that cannot be entered."""
    name = _innermost_name(module)
    present = vars(module).get(name)
    if present is not None and not _is_method_of(module, present):
        return False
    earlier = None
    if present is not None and present.__func__ is not type(module).forward:
        earlier = present.__func__.__dict__[_REPLACED] if _is_ours(present) else present.__func__

    @functools.wraps(earlier or type(module).forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The class is asked at each call, since FSDP2 changes it and frameworks patch it.
        return run(earlier or type(self).forward, self, args, kwargs)

    forward.__name__ = "forward"  # By which pickle finds a method.
    setattr(forward, _REPLACED, earlier)
    setattr(module, name, types.MethodType(forward, module))
    return True


def is_replaced(module: nn.Module) -> bool:
    return any(_is_method_of(module, x) and _is_ours(x) for x in vars(module).values())


def _innermost_name(module: nn.Module) -> str:
    """Libraries that wrap an instance's `forward` keep the one before it under another name."""
    for name, value in vars(module).items():
        if name == "forward" or not _is_method_of(module, value):
            continue
        is_forward = _is_ours(value) or value.__func__ is type(module).forward
        # accelerate keeps `_original_forward` only to put it back, and never calls it.
        if is_forward and name != "_original_forward":
            return name
    return "forward"


def _is_method_of(module: nn.Module, value: object) -> bool:
    return isinstance(value, types.MethodType) and value.__self__ is module


def _is_ours(method: Any) -> bool:
    """`functools.wraps` copies attributes, so the mark may be on someone's wrapper of ours."""
    code = getattr(method.__func__, "__code__", None)
    return code is not None and code.co_filename == replace.__code__.co_filename
