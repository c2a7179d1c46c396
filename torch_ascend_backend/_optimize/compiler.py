"""Calls `torch.compile` for functions that many modules share, at every length."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._options import parse_options
from .._torch_private import dynamo_settings

Function = Callable[..., Any]

# Training, evaluation, a reference pass and generation each make a few graphs of one block.
_GRAPHS_FOR_ALL_USES = 32
# The arguments of `_entry` whose sizes are symbolic from the first call, as Dynamo names them.
_VARYING = (r"L\['args'\].*", r"L\['kwargs'\].*")


class Compiler:
    """Compiles with one set of options, and with the settings that sharing a graph needs."""

    def __init__(self, options: Mapping[str, Any] | None, sharers: int = 0) -> None:
        """A graph has `sharers` modules. Each may hold a constant that needs a graph of its own."""
        self.options = dict(options or {})
        self._is_strict = parse_options(None, self.options).strict
        self._most_graphs = _GRAPHS_FOR_ALL_USES + sharers
        self._compiled: dict[Function, Function] = {}

    def call(self, function: Function, fixed: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        """`function(*fixed, *args, **kwargs)`, compiled. `fixed` holds a module, or weights."""
        if torch.compiler.is_compiling():  # The user compiles something larger.
            return function(*fixed, *args, **kwargs)
        if function not in self._compiled:
            self._compiled[function] = torch.compile(
                _entry_for(function), backend="ascend", options=self.options
            )
        with dynamo_settings.for_shared_graphs(self._most_graphs, _VARYING, self._is_strict):
            return self._compiled[function](function, fixed, args, kwargs)


def _entry(
    function: Function, fixed: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return function(*fixed, *args, **kwargs)


def _entry_for(function: Function) -> Function:
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return _entry_named(name)


@functools.cache
def _entry_named(name: str) -> Function:
    """Dynamo keeps graphs by code object, and a decorator's code is shared by unrelated classes."""
    names = {"co_name": name}
    if hasattr(_entry.__code__, "co_qualname"):  # From Python 3.11.
        names["co_qualname"] = name
    code = _entry.__code__.replace(**names)  # type: ignore[arg-type]
    return types.FunctionType(code, globals())
