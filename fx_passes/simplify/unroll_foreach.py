"""Splits each `_foreach_*` operator into one operator a tensor, so that an optimizer step fuses."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.context import Context
from ..graph.nodes import is_tensor, traced
from ..lowering import rules

aten = torch.ops.aten

_PREFIX = "aten._foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}
_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def run(graph: Graph, context: Context) -> Graph:
    plans = {node: calls for node in graph.nodes if (calls := _plan(node))}
    for node in [node for node in plans if _pays(node, plans, context)]:
        context.record(f"{nodes.op_name(node)} is split into {len(node.users)} operator(s)")
        calls = _plan(node)  # Again, since earlier splits have replaced its operands.
        for item in list(node.users):
            target, args, kwargs = calls[item]
            single = nodes.add_like(node, target, *args, **kwargs)
            single.meta["val"] = traced(item)
            item.replace_all_uses_with(single)
            graph.erase_node(item)
        graph.erase_node(node)
    return graph


def _plan(node: Node) -> dict[Node, Any]:
    """The call that gives each of the node's results; none, unless all of them can be lowered."""
    name = nodes.op_name(node)
    if not name.startswith(_PREFIX) or not nodes.is_pure(node):
        return {}
    name = name.removeprefix(_PREFIX)
    packet, calls = getattr(aten, _RENAMED.get(name, name), None), {}
    for item in node.users:
        if item.target is not operator.getitem or not is_tensor(item) or packet is None:
            return {}
        position: Any = item.args[1]
        args = [arg[position] if isinstance(arg, list | tuple) else arg for arg in node.args]
        kwargs = dict(node.kwargs)
        if name in ("addcmul", "addcdiv") and len(args) == 4:
            kwargs["value"] = args.pop()
        if name == "norm" and len(args) == 3:
            kwargs["dtype"] = args.pop()
        tensors = [item, *filter(is_tensor, args)]
        # Mixed types are traced with the first operand's type, which need not be eager's.
        if any(traced(x).dim() and traced(x).dtype != traced(item).dtype for x in tensors):
            return {}
        target = _overload(packet, args)
        if not target or traced(item).dtype not in _TYPES or any(map(is_tensor, kwargs.values())):
            return {}
        calls[item] = target, args, kwargs
    return calls


def _overload(packet: Any, args: list[Any]) -> Any:
    for overload in (getattr(packet, name) for name in packet.overloads()):
        formals = [formal for formal in overload._schema.arguments if not formal.kwarg_only]
        kinds = [str(formal.type) for formal in formals]
        fits = kinds[: len(args)] == [_kind(arg) for arg in args]
        complete = all(formal.has_default_value() for formal in formals[len(args) :])
        if fits and complete and not overload._schema.is_mutable and rules.rule_for(overload):
            return overload
    return None


def _kind(arg: Any) -> str:
    return "Tensor" if is_tensor(arg) else "bool" if isinstance(arg, bool) else "number"


def _pays(node: Node, plans: dict[Node, Any], context: Context) -> bool:
    target = context.target_for(traced(next(iter(node.users))).device)
    if isinstance(target, str):
        return False
    if not (target.stages_are_launches and context.fusion_must_pay):
        return True
    # One launch serves many tensors, so a split must at least save a pass over their memory.
    producers = [arg.args[0] for arg in node.all_input_nodes if arg.target is operator.getitem]
    consumers = [reader for item in node.users for reader in item.users]
    return any(other in plans for other in (*producers, *consumers))
