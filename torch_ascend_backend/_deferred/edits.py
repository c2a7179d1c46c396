"""Pointwise work on logits that needs no other tensor, and so can be done whenever they are made.

Deferred logits may meet such work in a graph that does not hold the loss, as in accelerate's
`logits.float()`. Or it is done in place, as in `logits.div_(0.7)`, and a later reader must see it.
Either way it is noted as a chain of calls, and stays deferred too.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

_POINTWISE = {"float", "to", "mul", "div", "tanh", operator.mul, operator.truediv, torch.tanh}
_IN_PLACE = {"mul_", "div_", "tanh_", operator.imul, operator.itruediv}


class Edit(NamedTuple):
    """A call whose first argument is the logits."""

    target: Any  # A function, or a method's name.
    constants: tuple[Any, ...]


def apply(edits: Sequence[Edit], logits: Any) -> Any:
    """To a tensor, or to a graph's proxy of one."""
    for target, constants in edits:
        if isinstance(target, str):
            logits = getattr(logits, target)(*constants)
        else:
            logits = target(logits, *constants)
    return logits


def leading_to(result: Node, logits: Node) -> list[Edit] | None:
    """Those that make `result` from `logits`, and leave `logits` as they are."""
    edits: list[Edit] = []
    node: Any = result
    while node is not logits:
        if not _is_an_edit(node, _POINTWISE):
            return None
        edits.insert(0, Edit(node.target, node.args[1:]))
        node = node.args[0]
    return edits


def made_in_place(logits: Node) -> list[Edit]:
    """Those that the graph makes to the whole of `logits`, in its order."""
    names = {logits}
    edits = []
    for node in logits.graph.nodes:
        if _is_an_edit(node, _IN_PLACE) and node.args[0] in names:
            names.add(node)
            edits.append(Edit(node.target, node.args[1:]))
    return edits


def _is_an_edit(node: Node, known: set[Any]) -> bool:
    if node.op not in ("call_function", "call_method") or node.target not in known or node.kwargs:
        return False
    first, *constants = node.args
    if node.target == "to":
        return all(isinstance(x, torch.dtype) and x.is_floating_point for x in constants)
    return isinstance(first, Node) and all(isinstance(x, int | float) for x in constants)
