"""Splits each `_foreach_*` operator into one operator a tensor, so that an optimizer step fuses.

`_foreach_mul([a, b], [2, 3])` becomes `mul(a, 2)` and `mul(b, 3)`.
"""

import functools
import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._torch_private import OpOverload, OpOverloadPacket
from ..graph import Context, nodes
from ..graph.nodes import add_valued, argument, aten, fake_value, is_tensor
from ..lowering import rules
from . import gain

_PREFIX = "aten._foreach_"
# Those whose form for one tensor has another name.
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}
# `addcmul(x, a, b)` is `x + mul(a, b)`.
_INNER = {aten.addcmul.default: aten.mul.Tensor, aten.addcdiv.default: aten.div.Tensor}
_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class _SingleCall(NamedTuple):
    target: OpOverload
    args: list[object]
    kwargs: dict[str, object]


_Plan = dict[
    Node, _SingleCall
]  # For each result of a `_foreach_*` operator, the call that gives it.


def run(graph: Graph, context: Context) -> Graph:
    plans: dict[Node, _Plan] = {}
    for node in graph.nodes:
        if plan := _plan(node):
            plans[node] = plan
    split = [node for node in plans if _pays(node, plans, context)]
    singles: dict[Node, Node] = {}
    for node in split:
        context.record(f"{nodes.op_name(node)} is split by tensor")
        for item, call in plans[node].items():
            singles[item] = _add_call(call, fake_value(item), before=node)
    for node in split:
        node.args = ()  # So that its long lists are not walked again.
    nodes.replace_all(singles)
    for node in (*singles, *split):
        graph.erase_node(node)
    return graph


def _add_call(call: _SingleCall, value: object, before: Node) -> Node:
    if call.target in _INNER and len({fake_value(x).device for x in call.args}) > 1:
        # Dynamo's optimizers pass numbers on the CPU, which torch_npu refuses here.
        base, *operands = call.args
        inner = add_valued(value, before, _INNER[call.target], *operands)
        alpha = call.kwargs.get("value", 1)
        return add_valued(value, before, aten.add.Tensor, base, inner, alpha=alpha)
    return add_valued(value, before, call.target, *call.args, **call.kwargs)


def _plan(node: Node) -> _Plan:
    """Empty unless the node is a `_foreach_*` operator all of whose parts can be lowered."""
    name = nodes.op_name(node)
    if not name.startswith(_PREFIX) or not nodes.is_pure(node):
        return {}
    plan: _Plan = {}
    for item in node.users:
        call = _call_for(item, node, name.removeprefix(_PREFIX))
        if call is None:
            return {}
        plan[item] = call
    return plan


def _call_for(item: Node, node: Node, name: str) -> _SingleCall | None:
    """The call that gives one result of `node`, which is `_foreach_{name}`."""
    packet = getattr(aten, _RENAMED.get(name, name), None)
    if packet is None or item.target is not operator.getitem or not is_tensor(item):
        return None
    position = argument(item, 1)
    args: list[object] = [
        arg[position] if isinstance(arg, list | tuple) else arg for arg in node.args
    ]
    kwargs: dict[str, object] = dict(node.kwargs)
    # The form for one tensor takes these only by name.
    if name in ("addcmul", "addcdiv") and len(args) == 4:
        kwargs["value"] = args.pop()
    if name == "norm" and len(args) == 3:
        kwargs["dtype"] = args.pop()

    dtype = fake_value(item).dtype
    if dtype not in _TYPES or any(map(is_tensor, kwargs.values())):
        return None
    # Mixed types are traced with the first operand's type, which need not be eager's.
    operands = [fake_value(arg) for arg in args if is_tensor(arg)]
    if any(operand.dim() and operand.dtype != dtype for operand in operands):
        return None
    target = _overload(packet, tuple(map(_schema_type, args)))
    return _SingleCall(target, args, kwargs) if target else None


def _schema_type(arg: object) -> str:
    if is_tensor(arg):
        return "Tensor"
    return "bool" if type(arg) is bool else "number"


@functools.cache
def _overload(packet: OpOverloadPacket, given: tuple[str, ...]) -> OpOverload | None:
    """The overload that has a lowering, and takes positional arguments of these types."""
    for name in packet.overloads():
        overload = getattr(packet, name)
        formals = [formal for formal in overload._schema.arguments if not formal.kwarg_only]
        fits = tuple(str(formal.type) for formal in formals[: len(given)]) == given
        needs_no_more = all(formal.has_default_value() for formal in formals[len(given) :])
        if fits and needs_no_more and not overload._schema.is_mutable and rules.rule_for(overload):
            return overload
    return None


def _pays(node: Node, plans: dict[Node, _Plan], context: Context) -> bool:
    """Whether splitting this operator gains anything. `plans` has all those that could be split."""
    first_result = next(iter(node.users))
    target = context.target_for(fake_value(first_result).device)
    if isinstance(target, str):
        return False
    producers = [x.all_input_nodes[0] for x in node.all_input_nodes if x.target is operator.getitem]
    readers = [reader for item in node.users for reader in item.users]
    is_chained = any(
        neighbour in plans or neighbour.target is aten.copy_.default
        for neighbour in producers + readers
    )
    norms = len(node.users) if nodes.packet_of(node) is aten._foreach_norm else 0
    return gain.split_pays(target, is_chained, norms)
