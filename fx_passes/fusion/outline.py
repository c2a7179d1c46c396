"""Writes a schedule out as a graph in which each group that pays is one node."""

import itertools
import operator
from collections.abc import Hashable, Iterable
from dataclasses import replace

from torch.fx import Graph, Node

from ..._common.notices import Cause
from ...kernels.schedule.build import BuiltKernel
from ..graph import EAGER_REASON, nodes
from ..lowering.graph import LoweredGraph, Unit
from . import gain
from .groups import FusedCall, Group

Reasons = dict[Unit, list[str]]  # Why a kernel ends there.
_NAME_LENGTH = 30  # Ascend keeps only the end of a long name.


class _GraphCopier:
    """Copies nodes into a new graph, and the free nodes that they need along with them."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}

    def copy_units(self, units: Iterable[Unit]) -> None:
        for unit in units:
            for node in (unit.node, *unit.outputs):
                self.copy(node)

    def copy(self, node: Node) -> Node:
        pending = [node]
        while pending:  # Not by recursion, since a chain of views may be long.
            last = pending[-1]
            if last in self.copies:
                pending.pop()
                continue
            missing = [arg for arg in last.all_input_nodes if arg not in self.copies]
            if missing:
                pending += missing
            else:
                self.copies[last] = self.graph.node_copy(last, self.copies.__getitem__)
        return self.copies[node]

    def add_call(self, call: FusedCall, group: Group) -> None:
        """Add one node for the whole group, and a `getitem` for each of its results."""
        fused = self.graph.call_function(call, tuple(map(self.copy, group.inputs)))
        for position, result in enumerate(group.results):
            item = self.graph.create_node(
                "call_function", operator.getitem, (fused, position), name=result.name
            )
            item.meta["val"] = nodes.fake_value(result)
            self.copies[result] = item
        for unit in group.units:
            if unit.updates:  # The result of `copy_` is the input itself.
                self.copies[unit.node] = self.copies[unit.updates]


def outline(order: list[Node | Group], lowered: LoweredGraph, reasons: Reasons) -> Graph:
    """A new graph with the steps in `order`. `reasons` are kept with each kernel, for `explain`."""
    main = _GraphCopier()
    kernel_numbers = itertools.count()
    for step in order:
        if isinstance(step, Node):
            main.copy(step)
        elif reason := gain.why_no_kernel(step):
            for unit in step.units:
                unit.node.meta[EAGER_REASON] = reason
            main.copy_units(step.units)
        else:
            call = fused_call(step, next(kernel_numbers))
            call.ends_because = _boundaries(step, lowered, reasons)
            main.add_call(call, step)
    # Of the free nodes that an eager operator needs, only fills do any work.
    fill = Cause.BOOKKEEPING.because("it only fills a tensor for eager to use")
    for node in lowered.free & main.copies.keys():
        main.copies[node].meta.setdefault(EAGER_REASON, fill)
    return main.graph


def fused_call(group: Group, number: int | str) -> FusedCall:
    """The group as a graph of its own, with its kernel. `number` ends the kernel's name."""
    inner = _GraphCopier()
    for node in group.inputs:
        placeholder = inner.graph.placeholder(node.name)
        placeholder.meta["val"] = nodes.fake_value(node)
        inner.copies[node] = placeholder
    inner.copy_units(group.units)

    def in_inner_graph(key: Hashable) -> Hashable:
        return inner.copy(key) if isinstance(key, Node) else key

    built = group.kernel
    assert isinstance(built, BuiltKernel)
    lines = dict.fromkeys(nodes.source_line(unit.node) for unit in group.units)
    name = f"fused_{_summary(group)}_{number}"
    built = replace(
        built,
        kernel=replace(built.kernel, name=name, comments=tuple(filter(None, lines))),
        buffers=[in_inner_graph(key) for key in built.buffers],
        scalars=[in_inner_graph(key) for key in built.scalars],
    )
    inner.graph.output(tuple(inner.copies[result] for result in group.results))
    return FusedCall(
        original=inner.graph,
        built=built,
        target=group.units[0].target,
        operators=[inner.copies[unit.node] for unit in group.units],
        updated=[inner.copies[unit.updates] for unit in group.units if unit.updates],
    )


def _summary(group: Group) -> str:
    """The names of its first few operators, as in `mul_add_softmax`."""
    names = (nodes.op_name(unit.node) for unit in group.units)
    words = (name.split(".")[-1].strip("_") for name in names)  # `aten._softmax` gives `softmax`.
    summary, *others = dict.fromkeys(words)
    for word in others:
        longer = f"{summary}_{word}"
        if len(longer) > _NAME_LENGTH:
            break
        summary = longer
    return summary


def _boundaries(group: Group, lowered: LoweredGraph, reasons: Reasons) -> list[str]:
    """Why each of the group's results is stored, instead of being used in the same kernel."""
    refusals = [reason for unit in group.units for reason in reasons.get(unit, ())]
    found = list(refusals)
    inside = {unit.node for unit in group.units}
    for result in group.results:
        for reader in group.flow.readers[result]:
            if reader.op == "output":
                found.append("its result leaves the graph")
            elif reader not in lowered.units or EAGER_REASON in reader.meta:
                found.append(f"{nodes.op_name(reader)} reads its result in eager")
            elif reader not in inside and not refusals:
                found.append(f"{nodes.op_name(reader)} runs only after this result was needed")
    if any(unit.updates for unit in group.units):
        found.append("it updates an input in place")
    return list(dict.fromkeys(found))
