"""Turns the graph that the passes leave into a Program.

Its source is a module with the functions of each kernel (see `kernel_functions`), and then:

    def graph(args):
        (primals_1, primals_2) = args
        args.clear()
        mm = op_0_mm(primals_1, primals_2)
        del primals_1, primals_2
        (_softmax,) = kernel_0(mm)
        del mm
        return (_softmax,)
"""

from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ..fx_passes.fusion.groups import FusedCall
from ..fx_passes.graph import Context, nodes
from ..fx_passes.graph.nodes import fake_value, is_tensor
from ..fx_passes.npu import vendor_ops
from ..fx_passes.partition import reusable
from . import dead_products
from .eager_ops import eager_ops_of
from .kernel_functions import KernelFunctions, device_of
from .program import KernelPlan, Program
from .python_source import FunctionBody, Namespace, tuple_text, variable
from .replay_plan import plan_replay


def generate(graph: Graph, context: Context) -> Program:
    _remove_unread_kernels(graph)
    namespace = Namespace(context.attributes)
    namespace.reusable = reusable.results_of(graph, context)
    dead_products.offer_to_kernels(graph, context, kept=namespace.reusable)
    functions: list[str] = []
    plans: list[KernelPlan] = []
    call_texts: dict[Node, str] = {}
    for node in graph.nodes:
        call = node.target
        if not isinstance(call, FusedCall):
            continue
        number = len(plans)
        kernel = KernelFunctions(call, number, namespace)
        functions.append(kernel.in_eager(f"original_{number}", call.original))
        with_vendor, vendor = vendor_ops.alternative_to(call.original)
        if vendor:
            functions.append(kernel.in_eager(f"original_{number}_vendor", with_vendor))
        functions.append(kernel.launch(context.phase))
        call_texts[node] = _call_text(node, call, number, kernel.symbols)
        plans.append(_plan(call, number, vendor, is_dynamic=bool(kernel.symbols)))
    functions.append(_graph_function(graph, namespace, call_texts))

    # The header is last to be made, since it names what the functions use.
    source = "\n\n".join([namespace.header(), *functions])
    eager_ops = eager_ops_of(graph, context)
    program = Program(context.phase, source, namespace.objects, plans, eager_ops, context.rewrites)
    if plans or eager_ops:
        program.replay = plan_replay(graph, context.phase)
    if program.replay and namespace.reusable:
        program.replay.obstacle = "activation_memory decides at each call what is computed again"
    return program


def _remove_unread_kernels(graph: Graph) -> None:
    """Remove the kernels whose results nothing reads, as when only their sizes were needed."""
    for node in reversed(graph.nodes):
        if not isinstance(node.target, FusedCall) or node.target.updated:
            continue
        if not any(result.users for result in node.users):
            for dead in (*node.users, node):
                graph.erase_node(dead)


def _graph_function(graph: Graph, namespace: Namespace, call_texts: dict[Node, str]) -> str:
    inputs = tuple_text(map(variable, graph.find_nodes(op="placeholder")))
    # Emptying the caller's list lets each input be freed after its last use.
    opening = [f"{inputs} = args", "args.clear()"]
    body = FunctionBody(graph, namespace, calls=call_texts)
    return f"def graph(args):\n{body.text(opening)}"


def _call_text(node: Node, call: FusedCall, number: int, symbols: list[sympy.Symbol]) -> str:
    """How the graph's function calls a kernel."""
    if call.table:
        columns: Any = node.kwargs["columns"]
        tuples = [tuple_text(map(variable, column)) for column in columns]
        return f"kernel_{number}_table({', '.join(tuples)})"
    arguments = [*map(variable, node.args), *map(str, symbols)]  # type: ignore[arg-type]
    return f"kernel_{number}({', '.join(arguments)})"


def _plan(call: FusedCall, number: int, vendor: str | None, is_dynamic: bool) -> KernelPlan:
    return KernelPlan(
        number=number,
        kernel=call.built.kernel,
        target=call.target,
        device=device_of(call),
        operators=[(nodes.op_name(op), nodes.source_line(op)) for op in call.operators],
        updated=[call.inputs.index(tensor) for tensor in call.updated],
        ends_because=call.ends_because,
        vendor=vendor,
        is_dynamic=is_dynamic,
        coarsest=_coarsest_type(call.original),
        table=call.table,
    )


def _coarsest_type(graph: Graph) -> torch.dtype:
    """The least precise floating type among the results of the graph's operators."""
    dtypes = {fake_value(node).dtype for node in graph.nodes if is_tensor(node) and node.args}
    for dtype in (torch.bfloat16, torch.float16):
        if dtype in dtypes:
            return dtype
    return torch.float32
