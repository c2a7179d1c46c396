"""The inputs that a packed graph is given beside its own. Most are on the host."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...._torch_private import layers, padding as private
from ....kernels.ir.sizes import Shapes, product
from ...graph.nodes import fake_value
from ...ops.attention.facts import traced_plan
from .analysis import Stage
from .axes import Axes, Grid, Window

_LEAST_HINT = 16  # The graph is planned as if it had at least this many rows.


@dataclass(frozen=True)
class Count:
    """How many rows the stage has."""

    stage: Stage


@dataclass(frozen=True)
class Extent:
    """A tensor of which only the shape is used: the batch's, inside the window."""

    window: Window


@dataclass(frozen=True)
class Index:
    """Where the stage's rows lie among all those inside the window."""

    stage: Stage
    window: Window


@dataclass(frozen=True)
class Subset:
    """Where the stage's rows lie among those of an earlier stage."""

    stage: Stage
    earlier: Stage


@dataclass(frozen=True)
class Gathered:
    """The stage's rows of labels or of a mask, packed."""

    node: Node
    axes: Axes
    stage: Stage
    device: torch.device


@dataclass(frozen=True)
class PlanPart:
    """One tensor of the `Plan` that the attentions with one mask share."""

    visibility: int  # Which of the graph's distinct masks.
    position: int  # In the plan.
    device: torch.device


RowInput = Count | Extent | Index | Subset | Gathered | PlanPart


class RowInputs:
    """Adds each input to the graph when it is first asked for. `like` is any of its fake values."""

    def __init__(self, graph: Graph, grid: Grid, shapes: Shapes, like: Tensor) -> None:
        self.nodes: dict[RowInput, Node] = {}
        self._graph = graph
        self._like = like
        self._hint = max(shapes.hint(product((grid.batch, grid.length))), _LEAST_HINT)

    def count(self, stage: Stage) -> torch.SymInt:
        if Count(stage) not in self.nodes:
            # A hint that equalled another size's could be taken for the same size.
            number = sum(isinstance(x, Count) for x in self.nodes) + 1
            size = private.new_size(f"live_rows_{number}", self._hint - number, self._like)
            self.nodes[Count(stage)] = private.new_input(self._graph, "live_rows", size)
        return self.nodes[Count(stage)].meta["example_value"]  # type: ignore[no-any-return]

    def extent(self, window: Window, batch: object, length: object) -> Node:
        return self._tensor(Extent(window), "batch_extent", [batch, length], torch.bool, "cpu")

    def index(self, wanted: Index | Subset) -> Node:
        shape = [self.count(wanted.stage)]
        return self._tensor(wanted, "live_index", shape, torch.int64, "cpu")

    def gathered(self, node: Node, axes: Axes, stage: Stage) -> Node:
        value = fake_value(node)
        shape: list[object] = [1] * max(value.dim(), -min(axes.dims))
        shape[axes.position] = self.count(stage)
        wanted = Gathered(node, axes, stage, value.device)
        return self._tensor(wanted, "live_labels", shape, value.dtype, value.device)

    def plan(self, visibility: int, device: torch.device) -> list[Node]:
        with layers.calling_on_fakes(self._like):
            parts = traced_plan(torch.empty(0, device=device))
        inputs = []
        for position, x in enumerate(parts):
            wanted = PlanPart(visibility, position, device)
            inputs.append(self._tensor(wanted, "attention_plan", x.shape, x.dtype, x.device))
        return inputs

    def _tensor(
        self, wanted: RowInput, name: str, shape: object, dtype: torch.dtype, device: object
    ) -> Node:
        if wanted not in self.nodes:
            with layers.calling_on_fakes(self._like):
                value = torch.empty(shape, dtype=dtype, device=device)  # type: ignore[call-overload]
            self.nodes[wanted] = private.new_input(self._graph, name, value)
        return self.nodes[wanted]
