"""Rewrites the graph as the analysis has decided.

Each packed node gets a twin that works on packed operands, with a gather in front of any operand
that is not packed yet. The originals then go, last first. One that is still read by plain code
gives way to its twin's rows, spread out among zeros.
"""

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ...._torch_private import layers, tree_map_only
from ...graph import Context, match
from ...graph.nodes import fake_value, is_on_npu, memory_order, shape_of, tensors_of
from ...graph.scopes import add, is_sliced
from ...ops.attention import vendor
from ...ops.attention.facts import Facts
from ...ops.attention.operators import Operands, Settings, attend
from ...ops.rows import gather_rows, spread_rows
from ..attention import layouts, masks
from ..attention.layouts import BSND
from . import attentions, axes as rows
from .analysis import BODY, Analysis, Stage
from .axes import Axes, Dims, Window
from .conditions import has_one_value_a_row
from .row_inputs import Index, RowInputs, Subset
from .row_wise import MethodCall, dropout_rate, full_index, kind_of


class Packer:
    def __init__(
        self,
        analysis: Analysis,
        visibility_numbers: Mapping[Node, int],
        inputs: RowInputs,
        context: Context,
    ) -> None:
        self._analysis = analysis
        self._visibility_numbers = visibility_numbers  # For each attention, which mask it has.
        self._inputs = inputs
        self._scopes = analysis.scopes
        self._context = context
        self._twins: dict[Node, Node] = {}  # Packed nodes read these instead of the originals.
        self._twins_of_whole_losses: dict[Node, Node] = {}
        self._gathered: dict[Hashable, Node] = {}
        self._fakes: dict[Hashable, Tensor] = {}
        self._window_shapes = _shapes_inside_windows(analysis)

    def add_twins(self) -> None:
        for node in self._scopes.nodes:
            if node.op == "output" and node is not self._analysis.output:
                # A checkpoint's body hands its rows on packed.
                node.args = tree_map_only(Node, lambda x: self._twins.get(x, x), node.args)
            elif node in self._analysis.stages and (twin := self._twin_of(node)):
                if node in self._analysis.whole_losses:
                    self._twins_of_whole_losses[node] = twin
                else:
                    self._twins[node] = twin

    def retire_originals(self) -> None:
        for node in reversed(self._scopes.nodes):
            self._retire(node)

    # The twins

    def _twin_of(self, node: Node) -> Node | None:
        """The node's work on packed rows. None if it stays as it is, and reads unpacked ones."""
        analysis = self._analysis
        stage = analysis.stages[node]
        if node.op == "placeholder":
            call = self._scopes.caller_of(node.graph)
            packed = self._packed(analysis.origins[node], analysis.axes[node], stage, call)
            return self._scopes.inside(packed, node.graph)
        if node in analysis.origins:
            return self._copy(node, {}) if analysis.origins[node] in self._twins else None
        if node in analysis.attentions:
            return self._attention(analysis.attentions[node])

        rule = analysis.rules[node]
        operands = {x: self._packed(x, axes, stage, node) for x, axes in rule.operands.items()}
        if kind_of(node) == "dropout" and (rate := dropout_rate(node)):
            return self._dropout(node, operands[node.all_input_nodes[0]], rate)
        if match.is_in_place(node):  # What was a copy may now be a view of a saved tensor.
            target = node.all_input_nodes[0]
            (operands[target],) = add(node, target, lambda x: x.clone(), operands[target])
        return self._copy(node, operands, rule.packed_call)

    def _copy(
        self, node: Node, operands: Mapping[Node, Node], call: MethodCall | None = None
    ) -> Node:
        """The node again, or else `call`, with the packed `operands` for its own."""

        def packed(operand: Node) -> Node:
            return operands.get(operand) or self._twins.get(operand, operand)

        graph = node.graph
        with graph.inserting_before(node):
            if call is None:
                twin = graph.node_copy(node, packed)
            elif call.name == "__getitem__":
                twin = graph.call_function(operator.getitem, (*operands.values(), call.argument))
            else:
                twin = graph.call_method(call.name, (*operands.values(), call.argument))
        twin.meta = dict(node.meta)
        if node in self._analysis.axes:
            twin.meta["example_value"] = tree_map_only(
                Tensor, lambda x: self._packed_fake(x, node), fake_value(node)
            )
        return twin

    def _packed_fake(self, value: Tensor, node: Node) -> Tensor:
        """Only later passes read it. Tracing for autograd works out the real strides."""
        axes = self._analysis.axes[node]
        stage = self._analysis.stages[node]
        key = shape_of(value), value.dtype, value.device, value.requires_grad, axes.dims, stage
        if key not in self._fakes:
            shape: list[Any] = list(value.shape)
            for axis in axes.dims:
                shape[axis] = self._inputs.count(stage) if axis == axes.position else 1
            with layers.calling_on_fakes(value):
                self._fakes[key] = value.new_empty(shape).requires_grad_(value.requires_grad)
        return self._fakes[key]

    def _attention(self, found: attentions.Attention) -> Node | None:
        if not found.can_be_packed:
            return None
        node = found.node
        grid = self._analysis.grid
        value = fake_value(node)
        tensors = [
            self._packed(x.node, attentions.axes_of(x, grid), BODY, node) for x in found.operands
        ]
        plan = self._inputs.plan(self._visibility_numbers[node], value.device)
        query = found.operands[0]
        arguments = {"head_num": query.heads, "input_layout": "BSND", "scale": found.scale}
        is_v3 = is_on_npu(node) and not found.is_flash and vendor.has_third_version()
        settings = Settings(arguments, is_v3, Facts(), checks=masks.checks_in(self._context))

        def build(tensors: list[Tensor], plan: list[Tensor]) -> Tensor:
            in_bsnd = [
                x.permute([operand.order[axis] for axis in BSND]).to(value.dtype).contiguous()
                for x, operand in zip(tensors, found.operands)
            ]
            result = attend(Operands.with_plan(in_bsnd, plan), 1.0, settings)[0]
            in_bnsd = result.permute(BSND)
            return in_bnsd.permute(layouts.inverse(query.order))  # type: ignore[no-any-return]

        plan = [self._readable_by(node, part) for part in plan]
        return add(node, node, build, tensors, plan)[0]

    def _dropout(self, node: Node, packed: Node, rate: float) -> Node:
        """It draws at the padded shape, so that a seed gives eager's masks."""
        axes = self._analysis.axes[node]
        original = node.all_input_nodes[0]
        order = self._memory_order(original)
        index, extent = self._index_and_extent(axes, self._analysis.stages[node], node)

        def build(x: Tensor, index: Tensor, extent: Tensor) -> Tensor:
            batch = extent.size(0)
            length = extent.size(1)
            sizes = [x.size(axis) for axis in range(len(order))]
            sizes[axes.position] = batch * length if axes.batch is None else length
            if axes.batch is not None:
                sizes[axes.batch] = batch
            ones = x.new_ones([sizes[axis] for axis in order])
            is_kept = F.dropout(ones.permute(layouts.inverse(order)), rate) != 0
            is_kept = _gathered(is_kept, len(order), axes.dims, index, extent)
            return x * is_kept * (1 / (1 - rate))

        return add(node, node, build, packed, index, extent)[0]

    # Their operands

    def _packed(self, node: Node, axes: Axes, stage: Stage, user: Node) -> Node:
        """The stage's rows of `node`, for `user` to read."""
        twin = self._twins.get(node)
        if twin and self._analysis.stages[node] == stage:
            return twin
        # What is gathered with gradients off passes on none.
        key = node, axes, stage, self._scopes.is_in_no_grad_region(user)
        if key not in self._gathered:
            self._gathered[key] = self._gather(node, axes, stage, user)
        return self._gathered[key]

    def _gather(self, node: Node, axes: Axes, stage: Stage, user: Node) -> Node:
        value = fake_value(node)
        if node in self._twins:  # It is packed already, with the rows of an earlier stage.
            subset = self._inputs.index(Subset(stage, self._analysis.stages[node]))
            operands = self._twins[node], axes.dims, self._readable_by(user, subset)
            return add(user, node, _gathered_again, *operands)[0]
        is_label = not value.is_floating_point() and has_one_value_a_row(node, axes)
        if is_label and self._analysis.known.has(node, user):
            # Gathered in the graph, it would come between the kernels of the loss and part them.
            return self._readable_by(user, self._inputs.gathered(node, axes, stage))
        if found := _before_new_axes(node, axes):
            source, source_axes, new_axes = found
            if self._scopes.is_settled(source) and not fake_value(source).requires_grad:
                packed = self._packed(source, source_axes, stage, user)
                return add(user, node, operator.getitem, packed, new_axes)[0]

        given = node, value.dim(), axes.dims
        if value.requires_grad or not isinstance(fake_value(user), Tensor):
            return add(user, node, _gathered, *given, *self._index_and_extent(axes, stage, user))[0]
        # With no gradient, one gather can serve every layer.
        index = self._inputs.index(Index(stage, axes.window))
        return self._scopes.shared(user, _gathered, *given, index, self._extent(axes.window))[0]

    def _index_and_extent(self, axes: Axes, stage: Stage, user: Node) -> tuple[Node, Node]:
        index = self._inputs.index(Index(stage, axes.window))
        return self._readable_by(user, index), self._readable_by(user, self._extent(axes.window))

    def _extent(self, window: Window) -> Node:
        return self._inputs.extent(window, *self._window_shapes[window])

    def _readable_by(self, user: Node, graph_input: Node) -> Node:
        return self._scopes.inside(graph_input, user.graph)

    # The originals

    def _retire(self, node: Node) -> None:
        if node.op == "placeholder":
            if self._scopes.argument_for(node) and tensors_of(node) and not node.users:
                self._scopes.drop_input(node)
            return
        twin = self._twins.get(node) or self._twins_of_whole_losses.get(node)
        if twin and node.users:
            node.replace_all_uses_with(self._unpacked(node, twin))
        if not node.users and (twin or self._is_removable(node)):
            node.graph.erase_node(node)

    def _is_removable(self, node: Node) -> bool:
        """Among these are the repeated heads, the masks, and the sizes that reshapes were given."""
        if not node.op.startswith("call") or match.is_in_place(node) or kind_of(node) == "dropout":
            return False
        is_view = match.kind(node) in ("size", "reshape", "expand") or is_sliced(node)
        return is_view or node in self._analysis.rules or node in self._analysis.known

    def _unpacked(self, node: Node, twin: Node) -> Node:
        """The twin's rows among zeros, with the shape and the strides that `node` has."""
        axes = self._analysis.axes.get(node)
        if axes is None:  # A loss that is summed up.
            return twin
        order = self._memory_order(node)

        def build(packed: Tensor, index: Tensor, extent: Tensor) -> Tensor:
            batch = extent.size(0)
            length = extent.size(1)
            spread = spread_rows(rows.packed_rows_first(packed, axes.dims), index, batch * length)
            whole = rows.rows_in_place(spread, axes.dims, batch, length)
            return whole.permute(order).contiguous().permute(layouts.inverse(order))

        given = self._index_and_extent(axes, self._analysis.stages[node], node)
        return add(node, node, build, twin, *given)[0]

    def _memory_order(self, node: Node) -> list[int]:
        """That of a copy, in which an expanded axis keeps its place although its stride is 0."""
        value = fake_value(node)
        with layers.calling_on_fakes(value):
            return memory_order(torch.empty_like(value), self._context.shapes)


def _shapes_inside_windows(analysis: Analysis) -> dict[Window, tuple[object, object]]:
    """The batch's shape inside each window, in sizes that a fake tensor can have."""
    found: dict[Window, tuple[object, object]] = {}
    for node, axes in analysis.axes.items():
        shape = tensors_of(node)[0].shape
        if axes.window not in found and (axes.batch is not None or analysis.grid.batch == 1):
            batch = 1 if axes.batch is None else shape[axes.batch]
            found[axes.window] = batch, shape[axes.position]
    return found


def _before_new_axes(node: Node, axes: Axes) -> tuple[Node, Axes, tuple[object, ...]] | None:
    """If `node` only adds axes to a tensor: that, where it has the rows, and the index to add them.

    Each layer adds an axis for the heads to the rotary angles, which can be gathered once for all.
    """
    rank = len(shape_of(node))
    items = _as_index(node)
    if not items or any(item not in (None, slice(None)) for item in items):
        return None
    kept = [axis - rank for axis, item in enumerate(items) if item is not None]
    if len(kept) == rank or not set(axes.dims) <= set(kept):
        return None
    moved = axes.moved(lambda axis: kept.index(axis) - len(kept))
    return node.all_input_nodes[0], moved, tuple(items)


def _as_index(node: Node) -> list[Any] | None:
    """The index that gives `node` from its operand, if it is an `unsqueeze` or plain indexing."""
    if node.target == "unsqueeze" and len(node.args) == 2 and type(node.args[1]) is int:
        items: list[Any] = [slice(None)] * len(shape_of(node))
        items[node.args[1]] = None
        return items
    if node.target is operator.getitem and isinstance(fake_value(node.args[0]), Tensor):
        return full_index(node.args[1], len(shape_of(node.args[0])))
    return None


# These are traced into the graph.


def _gathered(x: Tensor, rank: int, dims: Dims, index: Tensor, extent: Tensor) -> Tensor:
    whole = rows.rows_first(x, rank, dims, extent.size(0), extent.size(1))
    return rows.packed_rows_in_place(gather_rows(whole, index), dims)


def _gathered_again(packed: Tensor, dims: Dims, subset: Tensor) -> Tensor:
    fewer = gather_rows(rows.packed_rows_first(packed, dims), subset)
    return rows.packed_rows_in_place(fewer, dims)
