"""Which half-type results a kernel rounds as eager does. It keeps the rest in float32."""

import operator

import torch
from torch.fx import Graph, Node

from ..graph.nodes import aten, is_alias, packet_of, tensors_of
from . import rules

_HALVES = (torch.float16, torch.bfloat16)
_AUGMENTED = ("iadd", "isub", "imul", "itruediv", "ipow", "setitem")


def must_round(graph: Graph) -> set[Node]:
    exact: set[Node] = set()  # These have eager's bits, so all that leads to them is rounded too.
    seen: set[Node] = set()
    halves = {node for node in graph.nodes if any(x.dtype in _HALVES for x in tensors_of(node))}
    for node in reversed(graph.nodes):
        operands = [arg for arg in node.all_input_nodes if arg in halves]
        passes_on = rules.rule_for(node.target) or node.target is operator.getitem
        keeps_bits = is_alias(node) or packet_of(node) is aten.neg
        # `x == x.amax()`, in a backward that computes `x` again, must find the maximum.
        jumps = rules.is_listed(node.target, rules.EXACT_OPERANDS)
        # An update may be too small to survive the store, as a compensated sum expects.
        if jumps or node.target is aten.copy_.default or (node in exact and passes_on):
            exact.update(operands)
        # A later reader gets what was stored, and a difference can be nothing but low bits.
        elif node.op == "output" or _subtracts(node) or (node in seen and keeps_bits):
            seen.update(operands)
        if _was_in_place(node):
            seen.add(node)
    return exact | seen


def _subtracts(node: Node) -> bool:
    if packet_of(node) is not aten.add:
        return packet_of(node) in (aten.sub, aten.rsub)
    operands = (*node.args, *node.kwargs.values())
    return any(x < 0 if isinstance(x, int | float) else packet_of(x) is aten.neg for x in operands)


def _was_in_place(node: Node) -> bool:
    """Whether the user wrote it as an update, which tracing has since made a new tensor."""
    _, function = (node.meta.get("source_fn_stack") or [("", "")])[-1]
    name = getattr(function, "__name__", str(function)).removeprefix("__").removesuffix("__")
    return name.endswith("_") or name in _AUGMENTED
