"""Makes the one kernel that does a row's work for every row of a table.

The row is copied into a graph of its own, over vectors of one symbolic length, and that graph
becomes a single kernel. `many_tensors` finds rows in a user's graph, and an optimizer's step
brings its own.
"""

import dataclasses
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ..._torch_private import shapes_of, tree_map_only
from ..._torch_private.layers import stand_ins
from ...kernels.ascend.table import NpuTableTarget
from ...kernels.ascend.target import NpuTarget
from ...kernels.schedule.build import BuiltKernel, Scratch
from ..graph import Context
from ..graph.nodes import add_valued, aten, fake_value
from .groups import Dataflow, FusedCall, Group, Table
from .outline import fused_call


@dataclass
class TableRow:
    """The work on one of many tensors. See `many_tensors`."""

    operators: list[Node]  # In the graph's order. The last is an update, or the norm.
    inputs: dict[Node, bool]  # Whether each has the row's shape. If not, it is one number.

    @property
    def updates(self) -> list[Node]:
        return [node for node in self.operators if node.target is aten.copy_.default]

    def signature(self) -> Hashable:
        """Equal for rows that differ only in shape."""
        members = [*self.inputs, *self.operators]
        names = {node: f"%{number}" for number, node in enumerate(members)}
        calls = []
        for node in self.operators:
            arguments = map_arg((node.args, node.kwargs), names.get)
            calls.append((node.target, arguments))
        values = [fake_value(node) for node in names]
        types = [(getattr(x, "dtype", None), getattr(x, "device", None)) for x in values]
        return repr(calls), tuple(types), tuple(self.inputs.values())


def add_table_call(before: Node, rows: list[TableRow], context: Context) -> Node | None:
    """Add one node that does the work of all the rows, or give None if they can have no kernel.

    Its arguments are the first row's, as for any kernel. Its keyword `columns` has those of all.
    """
    made = _kernel_for(rows[0], context)
    if made is None:
        return None
    call, taken = made
    all_columns = list(zip(*(row.inputs for row in rows)))
    columns = []
    for position in taken:
        column = all_columns[position]
        is_shared = len(set(column)) == 1
        columns.append([column[0]] if is_shared else list(column))
    value = None
    if not rows[0].updates:
        value = (fake_value(rows[0].operators[-1]).new_empty(len(rows)),)
    node = add_valued(value, before, call, *(column[0] for column in columns))
    node.kwargs = {"columns": columns}
    context.record(f"{call.built.kernel.name} does the same for each of {len(rows)} tensors")
    return node


def table_of_whole_graph(graph: Graph, context: Context) -> list[int] | None:
    """Turn a graph that is one row into a call of a table's kernel.

    Gives the positions of the inputs that the kernel takes, or None if there can be no kernel.
    """
    inputs = graph.find_nodes(op="placeholder")
    operators = [node for node in graph.nodes if node.op == "call_function"]
    row = TableRow(operators, {node: fake_value(node).dim() > 0 for node in inputs})
    output = graph.output_node()
    call = add_table_call(output, [row], context)
    if call is None:
        return None
    results = []
    for position, value in enumerate(fake_value(call) or ()):
        results.append(add_valued(value, output, operator.getitem, call, position))
    output.args = (results,)
    for node in reversed(operators):
        graph.erase_node(node)
    return [inputs.index(node) for node in call.args]


def _kernel_for(row: TableRow, context: Context) -> tuple[FusedCall, list[int]] | None:
    """The kernel, and which of the row's inputs it takes."""
    template, inputs = _over_vectors(row)
    shapes = shapes_of(GraphModule({}, template))
    flow = Dataflow(template, dataclasses.replace(context, shapes=shapes))
    units = flow.lowered.units
    if any(node not in units for node in template.nodes if node.op == "call_function"):
        return None
    group = Group(dict.fromkeys(units.values()), flow)
    if not isinstance(group.kernel, BuiltKernel) or len(group.kernel.sizes) != 1:
        return None

    call = fused_call(group, f"each_{len(context.rewrites)}")
    built = call.built
    positions: dict[Hashable, int] = {node: number for number, node in enumerate(call.inputs)}
    # A table on the device holds addresses, lengths and float32 numbers, and nothing else.
    has_only_floats = all(scalar.dtype == "float32" for scalar in built.kernel.scalars)
    has_bools = any(buffer.dtype == "bool" for buffer in built.kernel.buffers)
    if has_bools or not has_only_floats or not set(built.scalars) <= positions.keys():
        return None

    taken = [inputs.index(node) for node in group.inputs]
    is_vector = list(row.inputs.values())
    call.table = Table(
        flat=[number for number, position in enumerate(taken) if is_vector[position]],
        buffers=[key if isinstance(key, Scratch) else positions.get(key) for key in built.buffers],
        scalars=[positions[key] for key in built.scalars],
        results=[fake_value(result).dtype for result in group.results],
    )
    call.ends_because = ["it runs for each of many tensors"]
    if isinstance(call.target, NpuTarget):
        call.target = NpuTableTarget(call.target.chip)
    return call, taken


def _over_vectors(row: TableRow) -> tuple[Graph, list[Node]]:
    """The row as a graph of its own over vectors, and that graph's inputs."""
    template = Graph()
    stand_in = stand_ins()
    copies: dict[Node, Node] = {}
    is_vector = dict(row.inputs)
    for node in row.inputs:
        copies[node] = template.placeholder(node.name)
    for node in row.operators:
        copy = template.node_copy(node, copies.__getitem__)
        copies[node] = copy
        is_vector[node] = any(is_vector[operand] for operand in node.all_input_nodes)
        if node.target is aten.linalg_vector_norm.default:  # Over the one dimension that is left.
            is_vector[node] = False
            copy.args = copy.args[:2]
            copy.kwargs = {name: x for name, x in copy.kwargs.items() if name == "dtype"}
    for node, copy in copies.items():
        like = partial(stand_in, is_vector[node])
        copy.meta["val"] = tree_map_only(torch.Tensor, like, fake_value(node))
    template.output([] if row.updates else [copies[row.operators[-1]]])
    return template, [copies[node] for node in row.inputs]
