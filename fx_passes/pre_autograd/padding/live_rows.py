"""Finds a batch's live rows, and makes from them the inputs that the packed graph is given.

It runs before each call. Masks and labels are small, so they are copied to the host and the work is
done there. Only a dense attention mask is made on the device, and is read as its rows' spans.
"""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...ops.attention.facts import Plan, positions
from .analysis import BODY, Analysis, Stage
from .attentions import Visibility
from .axes import Window, packed_rows_in_place, rows_first
from .conditions import Condition
from .known import Known
from .row_inputs import Count, Extent, Gathered, Index, PlanPart, RowInput, Subset
from .sequences import AttentionMask

_FEWEST_ROWS = 2  # The graph is traced for that many or more.
_MOST_ROUNDS = 64  # Of following attention from row to row, which a narrow window makes slow.


@dataclass(eq=False)
class Step:
    """What `optimize` knows of a batch, and the blocks that it compiles alone cannot see."""

    results: Tensor  # (batch, length), on the host: the rows of a block's result that are needed.
    packed_calls: int = 0
    refusal: str | None = None  # Why a block that was compiled for it could not be packed.
    found: dict[Hashable, "BatchInputs"] = field(default_factory=dict)  # Shared by the blocks.


class BatchInputs(NamedTuple):
    """What the packed graph is given for one batch, after its own inputs."""

    inputs: list[object]
    share: float  # Of the batch's rows, those that the earliest stage has.
    read: list[Tensor]  # Kept, so that no other tensor takes their addresses.


current_step: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


@contextlib.contextmanager
def during(step: Step | None) -> Iterator[None]:
    token = current_step.set(step)
    try:
        yield
    finally:
        current_step.reset(token)


class LiveRows:
    """Made while the graph is compiled, and asked before each call."""

    def __init__(self, analysis: Analysis, visibilities: Sequence[Visibility]) -> None:
        """It copies nodes, as `supply` does, so both must come before those are retired."""
        known = analysis.known
        grid = analysis.grid
        self.wanted: Mapping[RowInput, Node] = {}
        self.packs_body = analysis.packs_body
        self._sizes = [known.symbols.evaluator(size) for size in (grid.batch, grid.length)]
        stages = set(analysis.stages.values())
        self._conditions = {stage: analysis.conditions(stage) for stage in stages}
        self._all_conditions = analysis.conditions(BODY)
        self._windows = analysis.windows()
        self._bands = [x.band for x in visibilities]

        condition_values = [condition.values for condition in self._all_conditions]
        self._host_prelude = known.prelude((condition_values, self._windows), is_on_host=True)
        masks = [(x.mask, x.padding_mask) for x in visibilities]
        self._masks_prelude = known.prelude(masks, is_on_host=False)

    def supply(self, wanted: Mapping[RowInput, Node], known: Known) -> None:
        """Have `find` give these inputs."""
        self.wanted = wanted
        self._labels = [x.node for x in wanted if isinstance(x, Gathered)]
        self._labels_prelude = known.prelude(self._labels, is_on_host=True)

    def find(self, inputs: Sequence[object]) -> BatchInputs:
        step = current_step.get()
        preludes = self._host_prelude, self._masks_prelude, self._labels_prelude
        read = [x for prelude in preludes for x in prelude.tensors(inputs)]
        if step is None:
            return self._find(inputs, read, None)
        step.packed_calls += 1
        # Each block of a step is given the same masks, so only the first does the work.
        key = self, *((x.data_ptr(), x.shape, x.stride()) for x in read)
        if key not in step.found:
            step.found[key] = self._find(inputs, read, step.results)
        return step.found[key]

    def share_of(self, inputs: Sequence[object]) -> float:
        """How many of the batch's rows the narrowest stage has, from 0 to 1."""
        batch = self._batch(inputs, None)
        return min(_share(batch.rows(stage)) for stage in self._conditions)

    def _find(
        self, inputs: Sequence[object], read: list[Tensor], results: Tensor | None
    ) -> BatchInputs:
        batch = self._batch(inputs, results)
        batch.labels.update(zip(self._labels, self._labels_prelude(inputs)))
        share = max(_share(batch.rows(stage)) for stage in self._conditions)
        return BatchInputs(list(map(batch.value_of, self.wanted)), share, read)

    def _batch(self, inputs: Sequence[object], results: Tensor | None) -> "_Batch":
        shape = torch.Size([size(inputs) for size in self._sizes])
        values, bounds = self._host_prelude(inputs)
        masks = [
            AttentionMask(Visibility(band, *tensors), *shape)
            for band, tensors in zip(self._bands, self._masks_prelude(inputs))
        ]
        return _Batch(
            shape=shape,
            conditions=self._conditions,
            values=dict(zip(self._all_conditions, values)),
            bounds=dict(zip(self._windows, bounds)),
            masks=masks,
            results=results,
        )


@dataclass
class _Batch:
    """One batch's masks and labels. A set of rows is (batch, length) truth values, on the host."""

    shape: torch.Size
    conditions: Mapping[Stage, list[Condition]]
    values: Mapping[Condition, Sequence[Any]]
    bounds: Mapping[Window, Window]  # Each window, with numbers in place of its nodes.
    masks: list[AttentionMask]
    results: Tensor | None  # As in a `Step`, if the graph is a block.
    labels: dict[Node, Tensor] = field(default_factory=dict)
    _rows: dict[Stage, Tensor] = field(default_factory=dict)
    _plans: dict[Hashable, Plan] = field(default_factory=dict)

    def value_of(self, wanted: RowInput) -> object:
        match wanted:
            case Count(stage):
                return int(self.rows(stage).sum())
            case Extent(window):
                return self._inside(window, self._no_rows()).contiguous()
            case Index(stage, window):
                return _index(self._inside(window, self.rows(stage)))
            case Subset(stage, earlier):
                return _index(self.rows(stage)[self.rows(earlier)])
            case Gathered(node, axes, stage, device):
                live = self._inside(axes.window, self.rows(stage))
                labels = self.labels[node]
                rows = rows_first(labels, labels.dim(), axes.dims, *live.shape)[live.flatten()]
                packed = packed_rows_in_place(rows, axes.dims)
                return packed.clone(memory_format=torch.contiguous_format).to(device)
            case PlanPart(visibility, position, device):
                return self._plan(visibility, device)[position]

    def _plan(self, visibility: int, device: torch.device) -> Plan:
        key = visibility, device
        if key not in self._plans:
            self._plans[key] = self.masks[visibility].plan(self.rows(BODY), device)
        return self._plans[key]

    def rows(self, stage: Stage) -> Tensor:
        if stage not in self._rows:
            needed = _union(map(self._needed_by, self.conditions[stage]))
            self._rows[stage] = self._with_keys(needed) if stage is BODY else needed
        return self._rows[stage]

    def _needed_by(self, condition: Condition) -> Tensor:
        needed = self._no_rows()
        inside = self._inside(condition.axes.window, needed)
        if condition.test:
            inside.copy_(condition.test(condition.axes, inside.shape, *self.values[condition]))
        else:
            inside.copy_(self._inside(condition.axes.window, self._results()))
        if inside.sum() < _FEWEST_ROWS:
            # Any rows will do: to compute one that is not needed changes no result.
            inside |= (positions(inside.numel()) < _FEWEST_ROWS).view(inside.shape)
        return needed

    def _results(self) -> Tensor:
        """The rows at which the graph's outputs must be right."""
        if self.results is not None:
            return self.results
        real = self._real_rows()
        has_labels = any(condition.test for condition in self.values)
        return real if has_labels else with_predictors(real)

    def _real_rows(self) -> Tensor:
        """Those that some query sees. The rest is padding."""
        every_row = ~self._no_rows()
        return _union(mask.seen_by(every_row) for mask in self.masks)

    def _with_keys(self, needed: Tensor) -> Tensor:
        """These rows, those that they attend to, those that those attend to, and so on."""
        for _ in range(_MOST_ROUNDS):
            more = _union([needed, *(mask.seen_by(needed) for mask in self.masks)])
            if more.equal(needed):
                return needed
            needed = more
        return needed | self._real_rows()

    def _inside(self, window: Window, rows: Tensor) -> Tensor:
        """The view of `rows` that the window covers."""
        if not window:
            return rows
        for bounds in self.bounds[window]:
            rows = rows[:, slice(*bounds)]
        return rows

    def _no_rows(self) -> Tensor:
        return torch.zeros(self.shape, dtype=torch.bool, device="cpu")


def with_predictors(real: Tensor) -> Tensor:
    """Also the padding just before a real token, which a loss elsewhere may ask to predict it."""
    rows = real.clone()
    rows[:, :-1] |= real[:, 1:]
    return rows


def _union(rows: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, rows)


def _index(rows: Tensor) -> Tensor:
    return rows.flatten().nonzero().squeeze(1)


def _share(rows: Tensor) -> float:
    return int(rows.sum()) / rows.numel()
