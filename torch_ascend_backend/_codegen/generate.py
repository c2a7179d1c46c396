"""Turns the graph that the passes leave into a Program."""

import itertools
import operator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ..fx_passes.fusion.groups import FusedCall
from ..fx_passes.graph import EAGER_REASON, Context, nodes
from ..fx_passes.graph.nodes import is_tensor, shape_of, traced
from ..fx_passes.graph.symbols import symbols_in, symbols_of
from ..fx_passes.npu import quirks, vendor_ops
from ..kernels.notices import Cause
from ..kernels.schedule.build import Scratch
from . import python_source as source
from .program import EagerOp, KernelPlan, Program
from .python_source import FunctionBody, Namespace, layout_text, size_text, tuple_text, variable
from .replay_plan import plan_replay

_CONVERSIONS = {"float32": "float", "bool": "bool"}


def generate(graph: Graph, context: Context) -> Program:
    _remove_unread_kernels(graph)
    namespace = Namespace(context.attributes)
    functions, plans, calls = list[str](), list[KernelPlan](), dict[Node, str]()
    for node in graph.nodes:
        if isinstance(call := node.target, FusedCall):
            number, symbols = len(plans), _symbols_used_by(call)
            parameters = ", ".join([*map(variable, call.inputs), *map(str, symbols)])
            bodies = {f"original_{number}": _eager_body(call.original, namespace, symbols)}
            with_vendor, vendor = vendor_ops.alternative_to(call.original)
            if vendor:
                bodies[f"original_{number}_vendor"] = _eager_body(with_vendor, namespace, symbols)
            gate = _gate(call, namespace, context.phase, f"original_{number}({parameters})")
            bodies[f"launch_{number}"] = source.indented([*gate, *_launch(call, number)])
            functions += [f"def {name}({parameters}):\n{body}" for name, body in bodies.items()]
            arguments = [*map(variable, node.args), *map(str, symbols)]
            calls[node] = f"kernel_{number}({', '.join(arguments)})"
            if call.table:
                columns = (tuple_text(map(variable, own)) for own in node.kwargs["columns"])  # type: ignore[arg-type, union-attr]
                calls[node] = f"kernel_{number}_table({', '.join(columns)})"
            plans.append(_plan(call, number, vendor, is_dynamic=bool(symbols)))
    names = tuple_text(map(variable, graph.find_nodes(op="placeholder")))
    body = FunctionBody(graph, namespace, calls=calls).text([f"{names} = args", "args.clear()"])
    text = "\n\n".join([namespace.header(), *functions, f"def graph(args):\n{body}"])
    eager = [node for node in graph.nodes if _drawn_by(node) or _does_work_in_eager(node)]
    eager_ops = [_described(node, context) for node in eager]
    program = Program(context.phase, text, namespace.objects, plans, eager_ops, context.rewrites)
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
    dtypes = {traced(n).dtype for n in call.original.nodes if is_tensor(n) and n.args}
    coarsest = next((x for x in (torch.bfloat16, torch.float16) if x in dtypes), torch.float32)
    operators = [(nodes.op_name(op), nodes.source_line(op)) for op in call.operators]
    updated = [call.inputs.index(tensor) for tensor in call.updated]
    kernel = number, call.built.kernel, call.target, _device_of(call), operators, updated
    return KernelPlan(*kernel, call.ends_because, vendor, is_dynamic, coarsest, call.table)


def _eager_body(graph: Graph, namespace: Namespace, symbols: list[sympy.Symbol]) -> str:
    """It gives results of the types and shapes that the kernel would."""
    body = FunctionBody(graph, namespace, symbols)
    for x in itertools.filterfalse(quirks.is_untraced, graph.output_node().all_input_nodes):
        name, shape, dtype = variable(x), source.sizes_text(shape_of(x)), traced(x).dtype
        differs = f"{name}.dtype is not {dtype} or {name}.shape != {shape}"
        mend = f"{name} = runtime.as_traced({name}, {layout_text(x)}, {dtype})"
        body.lines.insert(-1, f"if {differs}: {mend}")
    return body.text()


def _symbols_used_by(call: FusedCall) -> list[sympy.Symbol]:
    built = call.built
    sizes = [*built.sizes, *(key for key in built.scalars if not isinstance(key, Node))]
    sizes += [key.elements for key in built.buffers if isinstance(key, Scratch)]
    # A number that is an input may depend on symbols that only an earlier graph knew.
    named = (n for n in call.original.nodes if is_tensor(n) or n.target is nodes.symbolic_size)
    return sorted(symbols_in(sizes).union(*map(symbols_of, named)), key=str)


def _gate(call: FusedCall, namespace: Namespace, phase: str, fallback: str) -> list[str]:
    """No tensor is trusted: hooks, autograd and other graphs hand over what no guard has seen."""
    lines = []
    for x in (x for x in call.inputs if x in call.built.buffers):
        name, where = variable(x), f"{traced(x).dtype}, {namespace.device(traced(x).device)}"
        mode = ", is_written=True" * (x in call.updated)
        lines.append(f"    {name} = runtime.admit({name}, {layout_text(x)}, {where}{mode})")
    note = f"    runtime.note_unfit(error__, {call.built.kernel.name!r}, {phase!r})"
    otherwise = "except runtime.Unfit as error__:", note, f"    return {fallback}"
    return ["try:", *lines, *otherwise] if lines else []


def _launch(call: FusedCall, number: int) -> list[str]:
    built, device, results = call.built, _device_of(call), call.results

    def empty(layout: str, dtype: torch.dtype | str) -> str:
        if device.type == "cpu":
            return f"runtime.empty_on_cpu({layout}, {dtype})"
        return f"torch.empty_strided({layout}, dtype={dtype}, device={str(device)!r})"

    def buffer(key: Any) -> str:
        if isinstance(key, Scratch):
            return empty(f"{source.sizes_text([key.elements])}, (1,)", f"torch.{key.dtype}")
        return variable(key)

    lines = [f"{variable(x)} = {empty(layout_text(x), traced(x).dtype)}" for x in results]
    arguments = [*map(buffer, built.buffers), *map(size_text, built.sizes)]
    for key, scalar in zip(built.scalars, built.kernel.scalars):
        text = variable(key) if isinstance(key, Node) else size_text(key)
        text += ".item()" if is_tensor(key) else ""
        arguments.append(f"{_CONVERSIONS.get(scalar.dtype, 'int')}({text})")
    launch = f"run_{number}({', '.join(arguments)})"
    written = [*results, *call.updated]
    if not any(all(isinstance(n, int) and n for n in shape_of(x)) for x in written):
        launch = f"if {' or '.join(f'{variable(x)}.numel()' for x in written)}: {launch}"
    return [*lines, launch, f"return {tuple_text(map(variable, results))}"]


def _device_of(call: FusedCall) -> torch.device:
    return traced([*call.results, *call.updated][0]).device


def _does_work_in_eager(node: Node) -> bool:
    if not node.op.startswith("call") or isinstance(node.target, FusedCall):
        return False
    if node.target is operator.getitem or (nodes.is_alias(node) and not nodes.written_by(node)):
        return False
    value = traced(node)
    if is_tensor(node) and value.dtype == torch.float64 and value.is_cpu and not value.dim():
        # On single numbers, this is how Dynamo spells arithmetic on Python's floats.
        return any(is_tensor(x) and traced(x).dim() for x in node.all_input_nodes)
    is_allocation = nodes.op_name(node).startswith(("aten.empty", "aten.new_empty"))
    reads_data = nodes.op_name(node) == "aten._local_scalar_dense"
    return reads_data or (bool(nodes.tensors_of(node)) and not is_allocation)


def _drawn_by(node: Node) -> str | None:
    """The random operator that a checkpoint's wrapper runs. The wrapper has no traced value."""
    position = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}.get(nodes.op_name(node))
    return None if position is None else str(node.args[position]).rpartition(".")[0]


def _described(node: Node, context: Context) -> EagerOp:
    reason = node.meta.get(EAGER_REASON, Cause.DISABLED.because("the fuse pass is disabled"))
    if drawn := _drawn_by(node):
        reason = Cause.RANDOM.because("a checkpoint saves the generator's state to run it again")
    moved = nodes.bytes_of([node, *node.all_input_nodes], context.shapes)
    name = drawn or nodes.op_name(node)
    return EagerOp(name, context.phase, reason, nodes.source_line(node), moved)
