"""Runs the passes of each stage on one captured graph, and contains their faults."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

from torch.fx import Graph, GraphModule

from . import _targets
from ._codegen.dump import Dump
from ._codegen.generate import generate
from ._codegen.program import EagerOp, Program
from ._torch_private import layers, shapes_of
from .fx_passes import pipeline
from .fx_passes.graph import modules, storage
from .fx_passes.graph.context import EAGER_REASON, Context, Options, Rewrite
from .fx_passes.joint.partition import Halves, partition
from .fx_passes.ops.tile_algebra import ValidShapeError
from .fx_passes.pipeline import Stage
from .kernels.notices import Reason, report_fault


def before_autograd(captured: GraphModule, options: Options) -> tuple[GraphModule, list[Rewrite]]:
    """What autograd is to trace. `captured` is left as it was, to serve as the fallback."""
    context = _context_of(captured, "pre_autograd", options)
    context.attributes = modules.with_own_graphs(context.attributes)
    graph = _run(pipeline.PRE_AUTOGRAD, captured, context)
    if graph is None or not context.rewrites:
        return captured, []
    module = modules.rebuilt(captured, graph, context.attributes)
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            inner.recompile()
    return module, context.rewrites


def split(options: Options, done: list[Rewrite], joint: GraphModule, *xs: Any, **kw: Any) -> Halves:
    """The forward and the backward. What the joint passes did is added to `done`."""
    context = _context_of(joint, "joint", options)
    graph = _run(pipeline.JOINT, joint, context)

    def finish(half: GraphModule, phase: str) -> Graph:
        own = _context_of(half, phase, replace(options, dump_dir=None))
        return _run(pipeline.PER_GRAPH, half, own) or half.graph

    def halves_of(graph: Graph | None, context: Context) -> Halves:
        context.pass_name = "partition"
        graph = modules.copy_of(joint.graph) if graph is None else graph
        module = modules.rebuilt(joint, graph, context.attributes)
        return partition(module, context, finish, *xs, **kw)

    try:
        halves = halves_of(graph, context)
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        context = _context_of(joint, "joint", replace(options, activation_memory=None))
        halves = halves_of(None, context)
        report_fault(error, "partitioning", "the graph is split as it was traced, with no budget")
    done += context.rewrites
    return halves


def compile_graph(module: GraphModule, phase: str, options: Options) -> Program:
    context = _context_of(module, phase, options)
    dump = Dump(options.dump_dir, phase)
    try:
        program = generate(_passes(pipeline.PER_GRAPH, module, context, dump), context)
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        reason = report_fault(error, context.place, f"this {phase} graph runs in eager")
        program = _in_eager(module, phase, reason, options)
    dump.program(program)
    return program


def is_ours_to_contain(error: Exception, options: Options) -> bool:
    """Not the user's own mistakes, a warning made an error, or Dynamo asking to start again."""
    theirs = ValidShapeError, Warning, layers.RestartAnalysis
    is_dump = options.dump_dir and isinstance(error, OSError)
    return not (options.strict or is_dump or isinstance(error, theirs))


def _in_eager(module: GraphModule, phase: str, reason: Reason, options: Options) -> Program:
    context = _context_of(module, phase, options)
    graph = modules.copy_of(module.graph)
    for node in graph.nodes:
        node.meta[EAGER_REASON] = reason
    with contextlib.suppress(Exception):  # Generated code is better: it mends torch_npu's strides.
        return generate(graph, context)
    source = "def graph(args):\n    return module(*args)\n"
    whole = EagerOp("the whole graph", phase, reason, None)
    return Program(phase, source, {"module": module}, [], [whole])


def _context_of(module: GraphModule, phase: str, options: Options) -> Context:
    targets = functools.cache(functools.partial(_targets.target_for, strict=options.strict))
    return Context(phase, shapes_of(module), targets, modules.attributes_of(module), options)


def _run(stage: Stage, module: GraphModule, context: Context) -> Graph | None:
    """None after a fault: the stage is then left out."""
    try:
        return _passes(stage, module, context, Dump(context.options.dump_dir, context.phase))
    except Exception as error:
        if not is_ours_to_contain(error, context.options):
            raise
        report_fault(error, context.place, "the graph is compiled without that stage")
        context.rewrites.clear()
        return None


def _passes(stage: Stage, module: GraphModule, context: Context, dump: Dump) -> Graph:
    for name, graph in pipeline.run_passes(module.graph, context, stage):
        dump.graph(name, graph)
    context.pass_name = ""
    if context.phase in ("joint", "forward"):
        storage.detach_new_views(module.graph, graph)
    return graph
