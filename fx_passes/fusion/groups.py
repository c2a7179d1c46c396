"""A group of units, and the one kernel that computes it."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from ..._common.bugs import report_bug
from ...kernels.schedule.affine import Unfusable
from ...kernels.schedule.build import BuiltKernel, Scratch, build_kernel
from ...kernels.schedule.indexing import Output
from ...kernels.target import Target
from ..graph import Context, nodes
from ..graph.nodes import argument, storage_root
from ..lowering.graph import LoweredGraph, Unit

MAX_UNITS = 96  # Of one kernel.


class Dataflow:
    """A lowered graph, with who reads each tensor, looking through free nodes."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.lowered = LoweredGraph(graph, context)
        self.shapes = context.shapes
        self.strict = context.options.strict
        self.position = nodes.positions_in(graph)
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        # Of a tensor or of any view of it, in the graph's order.
        self.storage_readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            unit = self.lowered.units.get(node)
            is_item_of_unit = unit is not None and unit.node is not node
            if node in self.lowered.free or is_item_of_unit:
                continue
            for read in self.lowered.reads(node):
                self.readers[read].append(node)
                self.storage_readers[storage_root(read)].append(node)

    def bytes_of(self, tensors: Iterable[Node]) -> int:
        return nodes.bytes_of(tensors, self.shapes)


class Group:
    """Units that may become one kernel. A group never changes: a merge makes a new one."""

    def __init__(self, units: Iterable[Unit], flow: Dataflow) -> None:
        self.units = sorted(units, key=lambda unit: flow.position[unit.node])
        self.flow = flow
        self.computed: dict[Node, None] = {}  # The new tensors that it makes, as an ordered set.
        for unit in self.units:
            if not unit.updates:
                self.computed.update(dict.fromkeys(unit.outputs))

    @functools.cached_property
    def inputs(self) -> list[Node]:
        reads = (read for unit in self.units for read in unit.reads)
        return [read for read in dict.fromkeys(reads) if read not in self.computed]

    @functools.cached_property
    def results(self) -> list[Node]:
        """The new tensors that something outside the group reads."""
        inside = {unit.node for unit in self.units}
        return [node for node in self.computed if not inside.issuperset(self.flow.readers[node])]

    @functools.cached_property
    def kernel(self) -> BuiltKernel | str:
        """The kernel, or why there can be none."""
        first = self.units[0]
        if len(self.units) > MAX_UNITS:
            return "the kernel would be too large"
        if any(unit.device != first.device for unit in self.units):
            return "they run on different devices"
        updated = {unit.updates for unit in self.units}
        other_inputs = [read for read in self.inputs if read not in updated]
        if any(storage_root(read) in updated for read in other_inputs):
            return "an input that is updated in place is also read through another view"

        try:
            built = build_kernel(self._stored(), self.computed, first.target, self.flow.shapes)
        except Unfusable as reason:
            return str(reason)
        except Exception as error:
            if self.flow.strict:
                raise
            return report_bug(error, "scheduling a kernel", "its operators are not fused")
        if any(key in self.computed for key in built.scalars if isinstance(key, Node)):
            return "one of its results is needed on the host before the launch"
        return built

    def _stored(self) -> list[Output]:
        """Its results and its updates. What only the group reads never reaches memory."""
        internal = self.computed.keys() - self.results
        return [
            output
            for unit in self.units
            for node, output in unit.outputs.items()
            if node not in internal
        ]


@dataclass(frozen=True)
class Table:
    """How to run a kernel over vectors for many tensors. Numbers are positions of its inputs."""

    flat: list[int]  # The inputs that are vectors. Each other input is one number.
    buffers: list[int | Scratch | None]  # What each buffer is given. None is the next result.
    scalars: list[int]  # What each scalar is given.
    results: list[torch.dtype]  # Each is one number for each tensor.


@dataclass(eq=False)
class FusedCall:
    """The target of a fused node. It takes the group's inputs and gives a tuple of new tensors."""

    original: Graph  # The same computation in eager: the kernel's fallback and its reference.
    built: BuiltKernel  # Its buffers and scalars name nodes of `original`.
    target: Target
    operators: list[Node]  # The nodes of `original` that are not free.
    updated: list[Node]  # The inputs of `original` that it overwrites.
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
    call = node.target
    if not isinstance(call, FusedCall):
        return nodes.written_by(node)
    if call.table:
        return node.all_input_nodes if call.updated else []
    return [argument(node, call.inputs.index(inner)) for inner in call.updated]
