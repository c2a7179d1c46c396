"""Finds the same work done on each of many tensors, and makes one kernel for all of them.

A *row* is the work on one tensor: elementwise operators on inputs of the graph, which end in
updates of those inputs or in a norm. Rows that differ only in shape form a *table*. Its kernel is
made once, for vectors of any length. This loop is a table with a row for each weight:

    for mean, weight in zip(means, weights):
        mean.lerp_(weight, share)

Its *columns* are `means`, `weights`, and the one number `share`, which all rows read.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from ...kernels.ir.sizes import is_dense
from ..graph import EAGER_REASON, Context, nodes
from ..graph.builder import Builder
from ..graph.nodes import add_valued, aten, fake_value, is_tensor, shape_of, storage_root
from ..lowering import rules
from .gain import FEWEST_ROWS
from .groups import MAX_UNITS
from .table_kernel import TableRow, add_table_call

Positions = dict[Node, int]

_MOST_READERS_IN_A_ROW = 4  # A number that more operators read is taken to be shared by rows.


@dataclass
class _Cone:
    """A possible row: some updates, or a norm, with all the elementwise work that leads to them."""

    operators: set[Node]
    inputs: dict[Node, bool]  # Whether each has the row's shape. If not, it is one number.

    def as_row(self, position: Positions) -> TableRow:
        operators = sorted(self.operators, key=position.__getitem__)
        used = (arg for node in operators for arg in node.all_input_nodes if arg in self.inputs)
        return TableRow(operators, {node: self.inputs[node] for node in used})


def run(graph: Graph, context: Context) -> Graph:
    if context.phase != "forward":  # No guard vouches for the layouts of a backward's inputs.
        return graph
    norms = graph.find_nodes(op="call_function", target=aten.linalg_vector_norm.default)
    if len(norms) >= FEWEST_ROWS:
        _gather_norms(graph, [node for node in norms if not fake_value(node).dim()], context)
    if updates := graph.find_nodes(op="call_function", target=aten.copy_.default):
        _gather_updates(graph, updates, context)
    return graph


# Rows


def _cone_of(end: Node) -> _Cone | None:
    """None unless the work that leads to `end` could be a row."""
    tensor = end.all_input_nodes[0]  # What is updated, or what the norm is taken of.
    if not is_tensor(tensor) or not fake_value(tensor).is_floating_point():
        return None
    if not _is_packed(tensor):
        return None
    cone = _Cone({end}, {})
    pending = [end]
    while pending:
        for node in pending.pop().all_input_nodes:
            is_vector = _is_laid_out_like(node, tensor)
            if is_vector and node.op == "placeholder":
                cone.inputs[node] = True
            elif is_vector and _is_elementwise(node):
                if node not in cone.operators:
                    cone.operators.add(node)
                    pending.append(node)
            elif _is_one_number(node):
                cone.inputs[node] = False
            else:
                return None
        if len(cone.operators) > MAX_UNITS:
            return None
    return cone


def _is_laid_out_like(node: Node, tensor: Node) -> bool:
    if not is_tensor(node) or nodes.layout_of(node) != nodes.layout_of(tensor):
        return False
    if shape_of(tensor):
        return True
    # If the row's tensor has no dimensions, a number such as the learning rate looks just like it.
    is_shared = len(node.users) > _MOST_READERS_IN_A_ROW
    return not is_shared and fake_value(node).dtype == fake_value(tensor).dtype


def _is_one_number(node: Node) -> bool:
    value = fake_value(node)
    return isinstance(value, torch.SymFloat) or (is_tensor(node) and not value.dim())


def _is_packed(node: Node) -> bool:
    """Whether its elements fill a run of memory, in any order."""
    dims = list(zip(nodes.strides_of(node), shape_of(node)))
    if all(isinstance(stride, int) for stride, _ in dims):
        dims.sort(key=lambda dim: -dim[0])
    return is_dense([size for _, size in dims], [stride for stride, _ in dims])


def _is_elementwise(node: Node) -> bool:
    is_listed = rules.is_listed(node.target, rules.ELEMENTWISE)
    return is_listed and not nodes.written_by(node) and EAGER_REASON not in node.meta


def _tables_of(rows: Iterable[TableRow]) -> list[list[TableRow]]:
    alike: dict[Hashable, list[TableRow]] = defaultdict(list)
    for row in rows:
        alike[row.signature()].append(row)
    return [table for table in alike.values() if len(table) >= FEWEST_ROWS]


# Updates


def _gather_updates(graph: Graph, updates: list[Node], context: Context) -> None:
    """Replace the rows that end in updates by tables, which run just before the first update."""
    position = nodes.positions_in(graph)
    written = {storage_root(update.all_input_nodes[0]) for update in updates}
    start = min(updates, key=position.__getitem__)

    def is_early(node: Node) -> bool:
        return position[node] < position[start]

    def is_independent(row: TableRow) -> bool:
        """Whether the row can run at `start`, in any order with the other rows."""
        updated = {update.all_input_nodes[0] for update in row.updates}
        only_read = row.inputs.keys() - updated
        other_readers = {user for node in updated for user in node.users} - set(row.operators)
        if not all(map(is_early, row.inputs)):
            return False
        if any(storage_root(node) in written for node in only_read):
            return False
        # Whatever else reads an old value must have done so, and kept no view of it.
        return all(is_early(user) and not nodes.is_alias(user) for user in other_readers)

    rows = (cone.as_row(position) for cone in _cones_of_updates(updates))
    done: list[TableRow] = []
    for table in _tables_of(filter(is_independent, rows)):
        if add_table_call(start, table, context):
            done += table
    replaced = {update: update.all_input_nodes[0] for row in done for update in row.updates}
    nodes.replace_all(replaced)
    for update in replaced:
        graph.erase_node(update)
    nodes.remove_unused(graph, [node for row in done for node in row.operators])


def _cones_of_updates(updates: list[Node]) -> list[_Cone]:
    """Updates that share an operator, as those of a weight and its momentum do, share a cone."""
    cones: dict[Node, _Cone] = {}  # By the last update of each.
    owner: dict[Node, Node] = {}  # For each operator, the key of its cone.
    for update in updates:
        is_of_input = update.all_input_nodes[0].op == "placeholder"
        cone = _cone_of(update) if is_of_input else None
        if cone is None:
            continue
        for earlier in {owner[node] for node in cone.operators if node in owner}:
            joined = cones.pop(earlier)
            cone.operators |= joined.operators
            cone.inputs |= joined.inputs
        cones[update] = cone
        owner.update(dict.fromkeys(cone.operators, update))
    return list(cones.values())


# Norms


def _gather_norms(graph: Graph, norms: list[Node], context: Context) -> None:
    """Each table gives a vector of norms, and each norm becomes one of its elements."""
    position = nodes.positions_in(graph)
    cones = [_cone_of(node) for node in norms if node.users]
    rows = [cone.as_row(position) for cone in cones if cone is not None]
    elements: dict[Node, Node] = {}
    done: list[TableRow] = []
    for table in _tables_of(rows):
        ends = [row.operators[-1] for row in table]
        start = min({user for end in ends for user in end.users}, key=position.__getitem__)
        is_ready = all(position[x] < position[start] for row in table for x in row.inputs)
        if is_ready and (call := add_table_call(start, table, context)):
            (values,) = fake_value(call)
            vector = add_valued(values, start, operator.getitem, call, 0)
            for index, end in enumerate(ends):
                elements[end] = add_valued(values[index], start, aten.select.int, vector, 0, index)
            done += table
    nodes.replace_all(elements)
    nodes.remove_unused(graph, [node for row in done for node in row.operators])

    selections = set(elements.values())
    for user in dict.fromkeys(user for element in elements.values() for user in element.users):
        if user.target is aten.stack.default:
            _stack_vectors(user, selections)


def _stack_vectors(stack: Node, selections: set[Node]) -> None:
    """Join whole vectors of norms, in place of picking them apart to stack them again."""

    def vector_of(item: Node) -> Node:
        return item.all_input_nodes[0] if item in selections else item

    def is_all_of(vector: Node, run: list[Node]) -> bool:
        if run[0] not in selections:
            return False
        return [item.args[2] for item in run] == list(range(len(fake_value(vector))))

    items: list[Node] = list(nodes.argument(stack, 0))
    if all(user.target is aten.linalg_vector_norm.default for user in stack.users):
        items.sort(key=lambda item: vector_of(item).name)  # A norm does not mind the order.
    pieces = []
    for vector, group in itertools.groupby(items, vector_of):
        run = list(group)
        if is_all_of(vector, run):
            pieces.append(vector)
        else:
            pieces += [Builder(stack)(aten.unsqueeze.default, item, 0) for item in run]
    nodes.replace(stack, nodes.add_like(stack, aten.cat.default, pieces))
