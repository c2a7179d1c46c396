"""A group of units, and the one kernel that computes it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from ...kernels.ir.sizes import Shapes, product
from ...kernels.notices import report_fault
from ...kernels.reasons import Cause, Reason
from ...kernels.schedule.affine import Unfusable
from ...kernels.schedule.build import Built, Scratch, build_kernel
from ...kernels.target import Target
from ..graph.nodes import is_tensor, shape_of, storage_root, traced
from ..lowering.graph import LoweredGraph, Unit

MAX_UNITS = 96


def declined(why: str) -> Reason:
    return why if isinstance(why, Reason) else Cause.DECLINED.because(why)


class Dataflow:
    """Who reads each tensor, looking through free nodes."""

    def __init__(
        self, graph: Graph, lowered: LoweredGraph, shapes: Shapes, strict: bool = False
    ) -> None:
        self.lowered, self.shapes, self.strict = lowered, shapes, strict
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.storage_readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            unit = lowered.units.get(node)
            if node not in lowered.free and (unit is None or unit.node is node):
                for read in lowered.reads(node):
                    self.readers[read].append(node)
                    self.storage_readers[storage_root(read)].append(node)

    def bytes_of(self, tensors: Iterable[Node]) -> int:
        return sum(
            self.shapes.hint(product(shape_of(node))) * traced(node).element_size()
            for node in tensors
            if is_tensor(node)
        )


class Group:
    def __init__(self, units: Iterable[Unit], flow: Dataflow) -> None:
        self.units = sorted(units, key=lambda unit: flow.position[unit.node])
        self.flow = flow
        self.computed = {node for unit in self.units for node in unit.outputs if not unit.updates}

    @functools.cached_property
    def inputs(self) -> list[Node]:
        reads = (read for unit in self.units for read in unit.reads if read not in self.computed)
        return list(dict.fromkeys(reads))

    @functools.cached_property
    def results(self) -> list[Node]:
        """The new tensors that something outside the group reads."""
        inside = {unit.node for unit in self.units}
        return [
            node
            for unit in self.units
            for node in unit.outputs
            if not unit.updates and not inside.issuperset(self.flow.readers[node])
        ]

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
        stored = set(self.results)
        outputs = [
            output
            for unit in self.units
            for node, output in unit.outputs.items()
            if unit.updates or node in stored
        ]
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

    def __call__(self, *_: object, **__: object) -> object:
        raise NotImplementedError("a fused node runs only as part of a generated function")
