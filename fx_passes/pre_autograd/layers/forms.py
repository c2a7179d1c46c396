"""Gives code a *form*: a value that is equal for two lists of nodes if one graph can serve both.

Nodes are numbered as they are first met, so that names do not matter, and an operand from outside
counts only by its type and layout. With like `x`, `y`, `v` and `w`, these have one form:

    a = linear(x, w); b = a + x          c = linear(y, v); d = c + y

but `d = c + c` has another.
"""

from collections.abc import Hashable, Iterable, Mapping

import torch
from torch.fx import GraphModule, Node

from ...._torch_private import layers as marks
from ...graph import modules, nodes

_LITERALS = (torch.SymInt, torch.SymBool, int, float, str, torch.dtype, torch.device)


def form_of(code: Iterable[Node], attributes: Mapping[str, object]) -> Hashable:
    writer = _FormWriter(attributes)
    for node in code:
        writer.add(node)
    return tuple(writer.steps)


def compiled_form(node: object) -> Hashable:
    """All that compiling may assume of a value."""
    value = nodes.fake_value(node)
    if isinstance(value, torch.SymInt):
        return nodes.size_of(value)
    if not isinstance(value, torch.Tensor):
        return str(type(value))
    # ZeRO makes every weight a view of one buffer. Dynamo has no guard on where a view begins.
    offset = 0 if isinstance(value, torch.nn.Parameter) else nodes.offset_of(value)
    layout = nodes.shape_of(value), nodes.strides_of(value), offset
    return layout, value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg()


class _FormWriter:
    def __init__(self, attributes: Mapping[str, object]) -> None:
        self.steps: list[Hashable] = []
        self._attributes = attributes
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            self._number_of(node)
        elif node.target is not marks.LOG_USAGE:
            operands = self._argument(node.args), self._argument(node.kwargs)
            notes = nodes.source_line(node), marks.notes_on(node)  # Reports quote the line.
            self.steps.append((node.op, node.target, operands, notes))
            self._numbers[node] = len(self._numbers)

    def _argument(self, value: object) -> Hashable:
        if isinstance(value, Node):
            return self._number_of(value)
        if isinstance(value, list | tuple):
            return type(value), *map(self._argument, value)
        if isinstance(value, dict):
            return dict, *map(self._argument, value.items())
        if isinstance(value, slice):
            return slice, self._argument((value.start, value.stop, value.step))
        if isinstance(value, _LITERALS):
            return type(value).__name__, repr(value)
        return id(value)

    def _number_of(self, node: Node) -> int:
        if node not in self._numbers:  # It comes from outside.
            self._numbers[node] = len(self._numbers)
            is_attribute = node.op == "get_attr"
            self.steps.append(self._attribute(node) if is_attribute else compiled_form(node))
        return self._numbers[node]

    def _attribute(self, node: Node) -> Hashable:
        value = self._attributes[str(node.target)]
        if isinstance(value, GraphModule):  # Such as a checkpoint's body.
            return form_of(value.graph.nodes, modules.attributes_of(value)), marks.notes_on(value)
        return id(value)
