"""Writes a schedule out as a graph in which each group that pays is one node."""

import itertools
import operator
from collections.abc import Hashable, Iterable
from dataclasses import replace

from torch.fx import Graph, Node

from ...kernels.notices import Cause
from ...kernels.schedule.build import Built
from ..graph import EAGER_REASON, nodes
from ..lowering.graph import LoweredGraph, Unit
from . import gain
from .groups import FusedCall, Group

Reasons = dict[Unit, list[str]]  # Why a kernel ends there.
_NAME_LENGTH = 30  # Ascend keeps only the end of a long name.


class _Copier:
    """Copies nodes into a new graph, and the free nodes that they need along with them."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}

    def copy_units(self, units: Iterable[Unit]) -> None:
        for node in (node for unit in units for node in (unit.node, *unit.outputs)):
            self.copy(node)

    def copy(self, node: Node) -> Node:
        pending = [node]
        while pending:  # Not by recursion, since a chain of views may be long.
            if (last := pending[-1]) in self.copies:
                pending.pop()
            elif missing := [arg for arg in last.all_input_nodes if arg not in self.copies]:
                pending += missing
            else:
                self.copies[last] = self.graph.node_copy(last, self.copies.__getitem__)
        return self.copies[node]


def outline(order: list[Node | Group], lowered: LoweredGraph, reasons: Reasons) -> Graph:
    main, count = _Copier(), 0
    for step in order:
        if isinstance(step, Node):
            main.copy(step)
        elif reason := gain.why_no_kernel(step):
            for unit in step.units:
                unit.node.meta[EAGER_REASON] = reason
            main.copy_units(step.units)
        else:
            call = fused_call(step, count)
            call.ends_because = _boundaries(step, lowered, reasons)
            fused = main.graph.call_function(call, tuple(map(main.copy, step.inputs)))
            for position, result in enumerate(step.results):
                taking = "call_function", operator.getitem, (fused, position)
                item = main.graph.create_node(*taking, name=result.name)
                item.meta["val"], main.copies[result] = nodes.traced(result), item
            main.copies |= {u.node: main.copies[u.updates] for u in step.units if u.updates}
            count += 1
    fill = Cause.BOOKKEEPING.because("it only fills a tensor for eager to use")
    for node in lowered.free & main.copies.keys():
        main.copies[node].meta.setdefault(EAGER_REASON, fill)
    return main.graph


def fused_call(group: Group, number: int | str) -> FusedCall:
    inner = _Copier()
    for node in group.inputs:
        inner.copies[node] = inner.graph.placeholder(node.name)
        inner.copies[node].meta["val"] = nodes.traced(node)
    inner.copy_units(group.units)

    def renamed(key: Hashable) -> Hashable:
        return inner.copy(key) if isinstance(key, Node) else key

    built = group.kernel
    assert isinstance(built, Built)
    words = dict.fromkeys(nodes.op_name(u.node).rpartition(".")[2].strip("_") for u in group.units)
    first, *longer = itertools.accumulate(words, "{}_{}".format)
    name = [first, *(name for name in longer if len(name) <= _NAME_LENGTH)][-1]
    lines = dict.fromkeys(filter(None, (nodes.source_line(unit.node) for unit in group.units)))
    kernel = replace(built.kernel, name=f"fused_{name}_{number}", comments=tuple(lines))
    buffers, scalars = (list(map(renamed, keys)) for keys in (built.buffers, built.scalars))
    built = replace(built, kernel=kernel, buffers=buffers, scalars=scalars)
    inner.graph.output(tuple(inner.copies[result] for result in group.results))
    operators = [inner.copies[unit.node] for unit in group.units]
    updated = [inner.copies[unit.updates] for unit in group.units if unit.updates]
    return FusedCall(inner.graph, built, group.units[0].target, operators, updated)


def _boundaries(group: Group, lowered: LoweredGraph, reasons: Reasons) -> list[str]:
    """Why each of the group's results is stored, instead of being used in the same kernel."""
    found = [reason for unit in group.units for reason in reasons.get(unit, ())]
    explained, inside = bool(found), {unit.node for unit in group.units}
    for reader in (r for result in group.results for r in group.flow.readers[result]):
        if reader.op == "output":
            found.append("its result leaves the graph")
        elif reader not in lowered.units or EAGER_REASON in reader.meta:
            found.append(f"{nodes.op_name(reader)} reads its result in eager")
        elif reader not in inside and not explained:
            found.append(f"{nodes.op_name(reader)} runs only after this result was needed")
    found += ["it updates an input in place" for unit in group.units if unit.updates]
    return list(dict.fromkeys(found))
