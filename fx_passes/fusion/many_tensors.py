"""Finds the same work done on each of many tensors, and makes one kernel for all of them.

A *row* is the work on one tensor: elementwise operators on inputs of the graph, which end in
updates of those inputs or in a norm. Rows that differ only in shape form a *table*. Its kernel is
made once, for vectors of any length.
"""

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ..._torch_private import shapes_of, tree_map_only
from ..._torch_private.layers import stand_ins
from ...kernels.ascend.table import NpuTableTarget
from ...kernels.ascend.target import NpuTarget
from ...kernels.ir.sizes import is_dense
from ...kernels.schedule.build import Built, Scratch
from ..graph import EAGER_REASON, Context, nodes
from ..graph.builder import Builder
from ..graph.nodes import add_valued, aten, is_tensor, shape_of, storage_root, traced
from ..lowering import rules
from ..ops.optimizer_steps import FORMULAS
from .gain import FEWEST_ROWS
from .groups import MAX_UNITS, Dataflow, FusedCall, Group, Table
from .outline import fused_call

_OWN_READERS = 4  # A number that more operators read is taken to be shared by rows.


@dataclass
class _Row:
    operators: list[Node]  # In the graph's order. The last is an update, or the norm.
    inputs: dict[Node, bool]  # Whether each has the row's shape. If not, it is one number.

    @property
    def updates(self) -> list[Node]:
        return [node for node in self.operators if node.target is aten.copy_.default]

    @property
    def is_step(self) -> bool:
        """Even a few of an optimizer's rows are a table, so that all its steps run alike."""
        return any(node.target in FORMULAS for node in self.operators)

    def signature(self) -> Hashable:
        numbers = {node: f"%{n}" for n, node in enumerate([*self.inputs, *self.operators])}
        calls = [(n.target, map_arg((n.args, n.kwargs), numbers.get)) for n in self.operators]
        values = [traced(node) for node in numbers]
        types = [(getattr(x, "dtype", None), getattr(x, "device", None)) for x in values]
        return repr(calls), tuple(types), tuple(self.inputs.values())


def run(graph: Graph, context: Context) -> Graph:
    if context.phase != "forward":  # No guard vouches for the layouts of a backward's inputs.
        return graph
    norms = graph.find_nodes(op="call_function", target=aten.linalg_vector_norm.default)
    if len(norms) >= FEWEST_ROWS:
        _gather_norms(graph, [node for node in norms if not traced(node).dim()], context)
    if updates := graph.find_nodes(op="call_function", target=aten.copy_.default):
        _gather_updates(graph, updates, context)
    return graph


# Rows


def _cone(end: Node) -> tuple[set[Node], dict[Node, bool]] | None:
    """The elementwise work that leads to `end` and its inputs; None unless it could be a row."""
    model = end.all_input_nodes[0]
    if not is_tensor(model) or not traced(model).is_floating_point() or not _is_packed(model):
        return None
    layout, inner, inputs, pending = nodes.layout_of(model), {end}, {}, [end]
    dtype = traced(model).dtype
    while pending:
        for node in pending.pop().all_input_nodes:
            value = traced(node)
            tensors = list(node.users) if isinstance(value, list) else [node]
            is_flat = all(is_tensor(own) and nodes.layout_of(own) == layout for own in tensors)
            if is_flat and not layout[0]:  # Settings have the shape of a row of one number.
                is_flat = len(node.users) <= _OWN_READERS and traced(tensors[0]).dtype == dtype
            if is_flat and node.op == "placeholder":
                inputs[node] = True
            elif is_flat and _is_elementwise(node):
                pending += [node] * (node not in inner)
                inner.add(node)
            elif isinstance(value, torch.SymFloat) or (is_tensor(node) and not value.dim()):
                inputs[node] = False
            else:
                return None
        if len(inner) > MAX_UNITS:
            return None
    return inner, inputs


def _is_packed(node: Node) -> bool:
    """Whether its elements fill a run of memory, in any order."""
    dims = list(zip(nodes.strides_of(node), shape_of(node)))
    if all(isinstance(step, int) for step, _ in dims):
        dims.sort(key=lambda dim: -dim[0])
    return is_dense([size for _, size in dims], [step for step, _ in dims])


def _is_elementwise(node: Node) -> bool:
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target in FORMULAS
    is_listed = rules.is_listed(node.target, rules.ELEMENTWISE) and not nodes.written_by(node)
    return (is_listed or node.target in FORMULAS) and EAGER_REASON not in node.meta


def _row(inner: Iterable[Node], inputs: dict[Node, bool], position: dict[Node, int]) -> _Row:
    operators = sorted(inner, key=position.__getitem__)
    used = (arg for node in operators for arg in node.all_input_nodes if arg in inputs)
    return _Row(operators, {node: inputs[node] for node in used})


def _alike(rows: Iterable[_Row]) -> list[list[_Row]]:
    tables: dict[Hashable, list[_Row]] = defaultdict(list)
    for row in rows:
        tables[row.signature()].append(row)
    return [own for own in tables.values() if len(own) >= FEWEST_ROWS or own[0].is_step]


# Updates


def _gather_updates(graph: Graph, updates: list[Node], context: Context) -> None:
    """Every table runs just before the first update, so all else must have read by then."""
    position = nodes.positions_in(graph)
    written = {storage_root(update.all_input_nodes[0]) for update in updates}
    first, owner = min(map(position.__getitem__, updates)), dict[Node, int]()
    cones: dict[int, tuple[set[Node], dict[Node, bool]]] = {}
    for number, update in enumerate(updates):
        if update.all_input_nodes[0].op == "placeholder" and (cone := _cone(update)):
            for other in {owner[node] for node in cone[0] if node in owner}:
                inner, inputs = cones.pop(other)
                cone = cone[0] | inner, cone[1] | inputs
            cones[number] = cone
            owner.update(dict.fromkeys(cone[0], number))

    def is_independent(row: _Row) -> bool:
        own = {update.all_input_nodes[0] for update in row.updates}
        others = {user for node in own for user in node.users}.difference(row.operators)
        return (
            all(position[node] < first for node in row.inputs)
            and all(node in own or storage_root(node) not in written for node in row.inputs)
            and all(position[user] < first and not nodes.is_alias(user) for user in others)
        )

    rows = (_row(*cone, position) for cone in cones.values())
    tables = _alike(filter(is_independent, rows))
    start = min(updates, key=position.__getitem__)
    done = [row for table in tables if _add_call(start, table, context) for row in table]
    replaced = {update: update.all_input_nodes[0] for row in done for update in row.updates}
    nodes.replace_all(replaced)
    for update in replaced:
        graph.erase_node(update)
    nodes.remove_unused(graph, [node for row in done for node in row.operators])


# Norms


def _gather_norms(graph: Graph, norms: list[Node], context: Context) -> None:
    position = nodes.positions_in(graph)
    rows = (_row(*cone, position) for node in norms if node.users and (cone := _cone(node)))
    items: dict[Node, Node] = {}
    done: list[_Row] = []
    for table in _alike(rows):
        ends = [row.operators[-1] for row in table]
        start = min({user for end in ends for user in end.users}, key=position.__getitem__)
        is_ready = all(position[x] < position[start] for row in table for x in row.inputs)
        if is_ready and (call := _add_call(start, table, context)):
            vector = add_valued(norms_of := traced(call)[0], start, operator.getitem, call, 0)
            for index, end in enumerate(ends):
                items[end] = add_valued(norms_of[index], start, aten.select.int, vector, 0, index)
            done += table
    nodes.replace_all(items)
    nodes.remove_unused(graph, [node for row in done for node in row.operators])
    selections = set(items.values())
    for user in {user: None for item in items.values() for user in item.users}:
        if user.target is aten.stack.default:
            _stack_vectors(user, selections)


def _stack_vectors(stack: Node, selections: set[Node]) -> None:
    """Join whole vectors of norms, in place of picking them apart to stack them again."""

    def vector_of(item: Node) -> Node:
        return item.all_input_nodes[0] if item in selections else item

    items: list[Node] = list(nodes.argument(stack, 0))
    if all(user.target is aten.linalg_vector_norm.default for user in stack.users):
        items.sort(key=lambda item: vector_of(item).name)  # A norm does not mind the order.
    pieces = []
    for vector, run in itertools.groupby(items, vector_of):
        own = list(run)
        if own[0] in selections and [x.args[2] for x in own] == list(range(len(traced(vector)))):
            pieces.append(vector)
        else:
            pieces += [Builder(stack)(aten.unsqueeze.default, x, 0) for x in own]
    nodes.replace(stack, nodes.add_like(stack, aten.cat.default, pieces))


# The kernel


def _add_call(before: Node, rows: list[_Row], context: Context) -> Node | None:
    """Its arguments are the first row's, as for any kernel, and `columns` has those of all."""
    if not (made := _kernel_for(rows[0], context)):
        return None
    call, order = made
    every = list(zip(*(row.inputs for row in rows)))
    columns = [list(every[n]) if len(set(every[n])) > 1 else [every[n][0]] for n in order]
    end = rows[0].operators[-1]
    value = None if rows[0].updates else (traced(end).new_empty(len(rows)),)
    node = add_valued(value, before, call, *(column[0] for column in columns))
    node.kwargs = {"columns": columns}
    context.record(f"{call.built.kernel.name} does the same for each of {len(rows)} tensors")
    return node


def _kernel_for(row: _Row, context: Context) -> tuple[FusedCall, list[int]] | None:
    """The kernel, and which of the row's inputs it takes."""
    template, inputs = _template(row)
    shapes = shapes_of(GraphModule({}, template))
    flow = Dataflow(template, dataclasses.replace(context, shapes=shapes))
    units = flow.lowered.units
    if any(node not in units for node in template.nodes if node.op == "call_function"):
        return None
    group = Group(dict.fromkeys(units.values()), flow)
    if not isinstance(group.kernel, Built) or len(group.kernel.sizes) != 1:
        return None
    call = fused_call(group, f"each_{len(context.rewrites)}")
    positions: dict[Hashable, int] = {node: number for number, node in enumerate(call.inputs)}
    built, order = call.built, [inputs.index(node) for node in group.inputs]
    has_floats = all(own.dtype == "float32" for own in built.kernel.scalars)
    has_bools = any(own.dtype == "bool" for own in built.kernel.buffers)
    if has_bools or not has_floats or not set(built.scalars) <= positions.keys():
        return None
    call.table = Table(
        flat=[n for n, index in enumerate(order) if list(row.inputs.values())[index]],
        buffers=[key if isinstance(key, Scratch) else positions.get(key) for key in built.buffers],
        scalars=[positions[key] for key in built.scalars],
        results=[traced(result).dtype for result in group.results],
    )
    call.ends_because = ["it runs for each of many tensors"]
    if isinstance(call.target, NpuTarget):
        call.target = NpuTableTarget(call.target.chip)
    return call, order


def _template(row: _Row) -> tuple[Graph, list[Node]]:
    """The row as a graph of its own over vectors, and that graph's inputs."""
    template, like, copies = Graph(), stand_ins(), dict[Node, Node]()
    for node in (*row.inputs, *row.operators):
        if node in row.inputs:
            copy, is_flat = template.placeholder(node.name), row.inputs[node]
        else:
            copy, is_flat = template.node_copy(node, copies.__getitem__), True
        if node.target is aten.linalg_vector_norm.default and node not in row.inputs:
            copy.args, is_flat = copy.args[:2], False
            copy.kwargs = {name: x for name, x in copy.kwargs.items() if name == "dtype"}
        copy.meta["val"] = tree_map_only(torch.Tensor, partial(like, is_flat), traced(node))
        copies[node] = copy
    template.output([] if row.updates else [copies[row.operators[-1]]])
    return template, [copies[node] for node in row.inputs]
