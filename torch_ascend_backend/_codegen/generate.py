"""Turns the graph that the passes leave into a Program."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import sympy
import torch
from torch.fx import Graph, Node

from .._torch_private.basics import tree_leaves
from ..fx_passes.fusion.groups import FusedCall
from ..fx_passes.graph import nodes
from ..fx_passes.graph.context import EAGER_REASON, Context
from ..fx_passes.graph.symbols import symbols_in, symbols_of
from ..fx_passes.npu import quirks, vendor_ops
from ..kernels.ir import Size
from ..kernels.ir.sizes import product
from ..kernels.reasons import Cause
from ..kernels.schedule.build import Scratch
from .program import EagerOp, KernelPlan, Program
from .python_source import (
    FunctionBody,
    Namespace,
    indented,
    size_text,
    sizes_text,
    tuple_text,
    variable,
)
from .replay_plan import plan_replay

_CONVERSIONS = {"float32": "float", "bool": "bool"}


def generate(graph: Graph, context: Context) -> Program:
    _remove_unread_kernels(graph)
    namespace = Namespace(context.attributes)
    functions: list[str] = []
    plans: list[KernelPlan] = []
    calls: dict[Node, str] = {}
    for node in graph.nodes:
        if isinstance(call := node.target, FusedCall):
            number, symbols = len(plans), _symbols_used_by(call)
            inputs = call.original.find_nodes(op="placeholder")
            parameters = ", ".join([*map(variable, inputs), *map(str, symbols)])
            bodies = {f"original_{number}": _eager_body(call.original, namespace, symbols)}
            with_vendor, vendor = vendor_ops.alternative_to(call.original)
            if vendor:
                bodies[f"original_{number}_vendor"] = _eager_body(with_vendor, namespace, symbols)
            fallback = f"original_{number}({parameters})"
            gate = _gate(call, namespace, context.phase, fallback)
            bodies[f"launch_{number}"] = indented([*gate, *_launch(call, number)])
            functions += [f"def {name}({parameters}):\n{body}" for name, body in bodies.items()]
            arguments = [*map(variable, node.args), *map(str, symbols)]
            calls[node] = f"kernel_{number}({', '.join(arguments)})"
            if call.table:
                columns = (tuple_text(map(variable, own)) for own in node.kwargs["columns"])  # type: ignore[arg-type, union-attr]
                calls[node] = f"kernel_{number}_table({', '.join(columns)})"
            plans.append(_plan(call, number, vendor, is_dynamic=bool(symbols)))
    names = tuple_text(map(variable, graph.find_nodes(op="placeholder")))
    body = FunctionBody(graph, namespace, calls=calls).text([f"{names} = args", "args.clear()"])
    source = "\n\n".join([namespace.header(), *functions, f"def graph(args):\n{body}"])
    eager = [node for node in graph.nodes if _drawn_by(node) or _does_work_in_eager(node)]
    eager_ops = [_described(node, context) for node in eager]
    program = Program(context.phase, source, namespace.objects, plans, eager_ops, context.rewrites)
    program.replay = plan_replay(graph, context.phase) if plans or eager else None
    return program


def _remove_unread_kernels(graph: Graph) -> None:
    """Those of operators that were needed only for their sizes."""
    for node in reversed(graph.nodes):
        is_unread = isinstance(call := node.target, FusedCall) and not call.updated
        if is_unread and not any(result.users for result in node.users):
            for dead in (*node.users, node):
                graph.erase_node(dead)


def _plan(call: FusedCall, number: int, vendor: str | None, is_dynamic: bool) -> KernelPlan:
    inputs = call.original.find_nodes(op="placeholder")
    dtypes = {nodes.traced(n).dtype for n in call.original.nodes if nodes.is_tensor(n) and n.args}
    return KernelPlan(
        number,
        call.built.kernel,
        call.target,
        nodes.traced(_any_result(call)).device,
        [(nodes.op_name(op), nodes.source_line(op)) for op in call.operators],
        [inputs.index(tensor) for tensor in call.updated],
        call.ends_because,
        vendor,
        is_dynamic,
        next((half for half in (torch.bfloat16, torch.float16) if half in dtypes), torch.float32),
        table=call.table,
    )


def _eager_body(graph: Graph, namespace: Namespace, symbols: list[sympy.Symbol]) -> str:
    """It gives results of the types and shapes that the kernel would."""
    body = FunctionBody(graph, namespace, symbols)
    read = [x for x in graph.output_node().all_input_nodes if not _is_untraced(x)]
    body.lines[-1:-1] = map(_check_as_traced, read)
    return body.text()


def _is_untraced(result: Node) -> bool:
    """No kernel reads such a result, as torch_npu does not make it the way it was traced."""
    if result.target is not operator.getitem or not isinstance(maker := result.args[0], Node):
        return False
    return result.args[1] in quirks.of(maker).untraced_results


def _check_as_traced(tensor: Node) -> str:
    name, dtype = variable(tensor), nodes.traced(tensor).dtype
    shape, strides = sizes_text(nodes.shape_of(tensor)), sizes_text(nodes.strides_of(tensor))
    return (
        f"if {name}.dtype is not {dtype} or {name}.shape != {shape}: "
        f"{name} = runtime.as_traced({name}, {shape}, {strides}, {dtype})"
    )


def _symbols_used_by(call: FusedCall) -> list[sympy.Symbol]:
    built = call.built
    sizes = [*built.sizes, *(key for key in built.scalars if not isinstance(key, Node))]
    sizes += [key.elements for key in built.buffers if isinstance(key, Scratch)]
    # A number that is an input may depend on symbols that only an earlier graph knew.
    named = (
        n for n in call.original.nodes if nodes.is_tensor(n) or n.target is nodes.symbolic_size
    )
    return sorted(symbols_in(sizes).union(*map(symbols_of, named)), key=str)


def _gate(call: FusedCall, namespace: Namespace, phase: str, fallback: str) -> list[str]:
    """No tensor is trusted: hooks, autograd and other graphs hand over what no guard has seen."""
    lines = []
    for tensor in call.original.find_nodes(op="placeholder"):
        if tensor in call.built.buffers:
            name, value = variable(tensor), nodes.traced(tensor)
            layout = map(sizes_text, (nodes.shape_of(tensor), nodes.strides_of(tensor)))
            arguments = [name, *layout, str(value.dtype), namespace.device(value.device)]
            arguments += ["is_written=True"] if tensor in call.updated else []
            lines.append(f"    {name} = runtime.admit({', '.join(arguments)})")
    otherwise = [
        "except runtime.Unfit as error__:",
        f"    runtime.note_unfit(error__, {call.built.kernel.name!r}, {phase!r})",
        f"    return {fallback}",
    ]
    return ["try:", *lines, *otherwise] if lines else []


def _launch(call: FusedCall, number: int) -> list[str]:
    built, device = call.built, nodes.traced(_any_result(call)).device
    lines = []

    def allocation(shape: Iterable[Size], strides: Iterable[Size], dtype: torch.dtype | str) -> str:
        layout = f"{sizes_text(shape)}, {sizes_text(strides)}"
        if device.type == "cpu":
            return f"runtime.empty_on_cpu({layout}, {dtype})"
        return f"torch.empty_strided({layout}, dtype={dtype}, device={str(device)!r})"

    results = call.original.output_node().all_input_nodes
    for result in results:
        layout = nodes.shape_of(result), nodes.strides_of(result), nodes.traced(result).dtype
        lines.append(f"{variable(result)} = {allocation(*layout)}")
    arguments = [
        allocation([key.elements], [1], f"torch.{key.dtype}")
        if isinstance(key, Scratch)
        else variable(key)  # type: ignore[arg-type]
        for key in built.buffers
    ]
    arguments += map(size_text, built.sizes)
    for key, scalar in zip(built.scalars, built.kernel.scalars):
        text = _number_text(key) if isinstance(key, Node) else size_text(key)
        arguments.append(f"{_CONVERSIONS.get(scalar.dtype, 'int')}({text})")
    launch = f"run_{number}({', '.join(arguments)})"
    written = [*results, *call.updated]
    if not any(all(isinstance(n, int) and n for n in nodes.shape_of(x)) for x in written):
        launch = f"if {' or '.join(f'{variable(x)}.numel()' for x in written)}: {launch}"
    return [*lines, launch, f"return {tuple_text(map(variable, results))}"]


def _number_text(node: Node) -> str:
    return f"{variable(node)}.item()" if nodes.is_tensor(node) else variable(node)


def _any_result(call: FusedCall) -> Node:
    return [*call.original.output_node().all_input_nodes, *call.updated][0]


def _does_work_in_eager(node: Node) -> bool:
    if not node.op.startswith("call") or isinstance(node.target, FusedCall):
        return False
    if node.target is operator.getitem or (nodes.is_alias(node) and not nodes.written_by(node)):
        return False
    results = tree_leaves(nodes.traced(node))
    value = nodes.traced(node)
    if nodes.is_tensor(node) and value.dtype == torch.float64 and value.is_cpu and not value.dim():
        # On single numbers, this is how Dynamo spells arithmetic on Python's floats.
        return any(nodes.is_tensor(x) and nodes.traced(x).dim() for x in node.all_input_nodes)
    is_allocation = nodes.op_name(node).startswith(("aten.empty", "aten.new_empty"))
    reads_data = nodes.op_name(node) == "aten._local_scalar_dense"
    return reads_data or (any(isinstance(r, torch.Tensor) for r in results) and not is_allocation)


def _drawn_by(node: Node) -> str | None:
    """The random operator that a checkpoint's wrapper runs. The wrapper has no traced value."""
    position = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}.get(nodes.op_name(node))
    return None if position is None else str(node.args[position]).rpartition(".")[0]


def _described(node: Node, context: Context) -> EagerOp:
    reason = node.meta.get(EAGER_REASON, Cause.DISABLED.because("the fuse pass is disabled"))
    if drawn := _drawn_by(node):
        reason = Cause.RANDOM.because("a checkpoint saves the generator's state to run it again")
    moved = sum(
        context.shapes.hint(product(nodes.shape_of(x))) * nodes.traced(x).element_size()
        for x in (node, *node.all_input_nodes)
        if nodes.is_tensor(x)
    )
    name = drawn or nodes.op_name(node)
    return EagerOp(name, context.phase, reason, nodes.source_line(node), moved)
