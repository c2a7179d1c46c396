"""A group of units, and the one kernel that computes it."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from ...kernels.notices import report_fault
from ...kernels.schedule.affine import Unfusable
from ...kernels.schedule.build import Built, Scratch, build_kernel
from ...kernels.target import Target
from ..graph import Context, nodes
from ..graph.nodes import argument, storage_root
from ..lowering.graph import LoweredGraph, Unit

MAX_UNITS = 96


class Dataflow:
    """Who reads each tensor, looking through free nodes."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.lowered = lowered = LoweredGraph(graph, context)
        self.shapes, self.strict = context.shapes, context.options.strict
        self.position = nodes.positions_in(graph)
        self.bytes_of = functools.partial(nodes.bytes_of, shapes=context.shapes)
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.storage_readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            unit = lowered.units.get(node)
            if node not in lowered.free and (unit is None or unit.node is node):
                for read in lowered.reads(node):
                    self.readers[read].append(node)
                    self.storage_readers[storage_root(read)].append(node)


class Group:
    def __init__(self, units: Iterable[Unit], flow: Dataflow) -> None:
        self.units = sorted(units, key=lambda unit: flow.position[unit.node])
        self.flow = flow
        fresh = (node for unit in self.units for node in unit.outputs if not unit.updates)
        self.computed = dict.fromkeys(fresh)

    @functools.cached_property
    def inputs(self) -> list[Node]:
        reads = (read for unit in self.units for read in unit.reads if read not in self.computed)
        return list(dict.fromkeys(reads))

    @functools.cached_property
    def results(self) -> list[Node]:
        """The new tensors that something outside the group reads."""
        inside = {unit.node for unit in self.units}
        return [node for node in self.computed if not inside.issuperset(self.flow.readers[node])]

    @functools.cached_property
    def kernel(self) -> Built | str:
        """The kernel, or why there can be none."""
        first = self.units[0]
        if len(self.units) > MAX_UNITS:
            return "the kernel would be too large"
        if any(unit.device != first.device for unit in self.units):
            return "they run on different devices"
        updated = {unit.updates for unit in self.units}
        if any(storage_root(read) in updated and read not in updated for read in self.inputs):
            return "an input that is updated in place is also read through another view"
        inner = self.computed.keys() - self.results
        outputs = [own for u in self.units for node, own in u.outputs.items() if node not in inner]
        try:
            built = build_kernel(outputs, self.computed, first.target, self.flow.shapes)
        except Unfusable as reason:
            return str(reason)
        except Exception as error:
            if self.flow.strict:
                raise
            return report_fault(error, "scheduling a kernel", "its operators are not fused")
        if any(key in self.computed for key in built.scalars if isinstance(key, Node)):
            return "one of its results is needed on the host before the launch"
        return built


@dataclass(frozen=True)
class Table:
    """How to run a kernel over vectors for many tensors. Numbers are positions of its inputs."""

    flat: list[int]  # The vectors. Each other input is one number.
    buffers: list[int | Scratch | None]  # None is its next result.
    scalars: list[int]
    results: list[torch.dtype]  # Each is one number for each tensor.


@dataclass(eq=False)
class FusedCall:
    """The target of a fused node. It takes the group's inputs and gives a tuple of new tensors."""

    original: Graph  # The same computation in eager: the kernel's fallback and its reference.
    built: Built  # Its buffers and scalars name nodes of `original`.
    target: Target
    operators: list[Node]
    updated: list[Node]
    ends_because: list[str] = field(default_factory=list)
    table: Table | None = None

    def __post_init__(self) -> None:
        self.__name__ = self.built.kernel.name  # FX names the node after it.
        self.inputs = self.original.find_nodes(op="placeholder")
        self.results = self.original.output_node().all_input_nodes

    def __call__(self, *_: object, **__: object) -> object:
        raise NotImplementedError("a fused node runs only as part of a generated function")


def written_by(node: Node) -> list[Node]:
    """The arguments that an operator or a kernel changes in place."""
    if not isinstance(call := node.target, FusedCall):
        return nodes.written_by(node)
    if call.table:
        return node.all_input_nodes if call.updated else []
    return [argument(node, call.inputs.index(inner)) for inner in call.updated]
