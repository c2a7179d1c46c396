"""Which half-type results a kernel rounds as eager does. It keeps the rest in float32.

Eager rounds after every operator. A kernel that does not is quicker and nearer to the true value,
but in some places the rounding is part of the meaning. After `y = x * 3` in bfloat16:

- `y == y.amax()` must find the maximum, even in a backward that computes `y` again. So all that
  leads to a comparison is rounded, and has eager's very bits. The same holds for any other
  discontinuous operator, such as `sign`, `sort` or a cast to an integer.
- `y - x` may be nothing but low bits, and a caller who is given `y` may subtract it later. So what
  is subtracted or returned is rounded, though what leads to it need not be.
"""

import operator

import torch
from torch.fx import Graph, Node

from ..graph.nodes import aten, is_alias, packet_of, tensors_of
from . import rules

_HALVES = (torch.float16, torch.bfloat16)
# These run in eager, and choose elements by their order, as `argmax` does.
_SELECTIONS = (
    aten.argsort,
    aten.bucketize,
    aten.cummax,
    aten.cummin,
    aten.kthvalue,
    aten.median,
    aten.mode,
    aten.searchsorted,
    aten.sort,
    aten.topk,
)
_IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ipow", "setitem")


def must_round(graph: Graph) -> set[Node]:
    """The nodes whose results are rounded to their type, even where they are not stored."""
    exact: set[Node] = set()  # These have eager's bits, so all that leads to them is rounded too.
    observed: set[Node] = set()  # These are rounded themselves, and no more.
    halves = {node for node in graph.nodes if _has_half_result(node)}
    for node in reversed(graph.nodes):
        operands = [arg for arg in node.all_input_nodes if arg in halves]
        is_lowered = rules.rule_for(node.target) or node.target is operator.getitem
        keeps_bits = is_alias(node) or packet_of(node) is aten.neg
        if _needs_exact_operands(node) or (node in exact and is_lowered):
            exact.update(operands)
        elif node.op == "output" or _subtracts(node) or (node in observed and keeps_bits):
            observed.update(operands)
        if _was_in_place(node):
            observed.add(node)
    return exact | observed


def _has_half_result(node: Node) -> bool:
    return any(x.dtype in _HALVES for x in tensors_of(node))


def _needs_exact_operands(node: Node) -> bool:
    # An update may be too small to survive the store, as a compensated sum expects.
    is_update = node.target is aten.copy_.default
    if is_update or rules.is_listed(node.target, rules.EXACT_OPERANDS):
        return True
    return packet_of(node) in _SELECTIONS or _gives_whole_numbers(node)


def _gives_whole_numbers(node: Node) -> bool:
    """Whether it is discontinuous only by its arguments, as a cast to an integer type is."""
    if not rules.rule_for(node.target):
        return False
    if node.kwargs.get("rounding_mode") is not None:
        return True
    return any(not result.is_floating_point() for result in tensors_of(node))


def _subtracts(node: Node) -> bool:
    if packet_of(node) is aten.add:
        return any(map(_is_negated, (*node.args, *node.kwargs.values())))
    return packet_of(node) in (aten.sub, aten.rsub)


def _is_negated(operand: object) -> bool:
    if isinstance(operand, int | float):
        return operand < 0
    return packet_of(operand) is aten.neg


def _was_in_place(node: Node) -> bool:
    """Whether the user wrote it as an update, which tracing has since made a new tensor."""
    stack = node.meta.get("source_fn_stack")
    if not stack:
        return False
    _, function = stack[-1]
    name = getattr(function, "__name__", str(function))
    name = name.removeprefix("__").removesuffix("__")
    return name.endswith("_") or name in _IN_PLACE_OPERATORS
