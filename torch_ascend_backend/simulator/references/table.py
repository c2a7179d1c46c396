"""The table of references, and the check that they share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Reference:
    """`compute` takes the schema's arguments by name, and torch_npu's `outputs` if it asks.

    A call is refused if it sets an argument that is neither taken nor `ignored`.
    """

    compute: Callable[..., Any]
    parameters: frozenset[str]
    ignored: frozenset[str]
    is_random: bool


REFERENCES: dict[str, Reference] = {}


def reference(
    *operators: str, ignored: str = "", is_random: bool = False
) -> Callable[[_Function], _Function]:
    """Register a function for operators named as in `"aten::add.Tensor"`."""

    def register(compute: _Function) -> _Function:
        parameters = frozenset(inspect.signature(compute).parameters)
        entry = Reference(compute, parameters, frozenset(ignored.split()), is_random)
        REFERENCES.update(dict.fromkeys(operators, entry))
        return compute

    return register


def require(holds: bool, operator: str, limit: str) -> None:
    """Enforce a limit that CANN documents, and that torch_npu leaves to the device."""
    if not holds:
        raise RuntimeError(f"{operator}: CANN requires {limit}")
