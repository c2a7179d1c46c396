"""Runs the passes of each stage on one captured graph, and contains their faults."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Graph, GraphModule

from . import _targets
from . import _torch_private as private
from ._codegen.dump import Dump
from ._codegen.generate import generate
from ._codegen.program import EagerOp, Program
from ._options import Options
from ._torch_private import layers
from .fx_passes import pipeline
from .fx_passes.graph import modules
from .fx_passes.graph.context import EAGER_REASON, Context, Rewrite
from .fx_passes.joint import random_draws
from .fx_passes.joint.partition import partition
from .fx_passes.ops.tile_algebra import ValidShapeError
from .kernels.notices import report_fault
from .kernels.reasons import Reason


def before_autograd(captured: GraphModule, options: Options) -> tuple[GraphModule, list[Rewrite]]:
    """What autograd is to trace. `captured` is left as it was, to serve as the fallback."""
    context = _context_of(captured, "pre_autograd", options)
    context.attributes = modules.with_own_graphs(context.attributes)
    graph = _run(pipeline.PRE_AUTOGRAD, captured, context, options)
    if graph is None or not context.rewrites:
        return captured, []
    module = modules.rebuilt(captured, graph, context.attributes)
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            inner.recompile()
    return module, context.rewrites


def split(
    options: Options,
    rewrites: list[Rewrite],
    joint: GraphModule,
    inputs: Sequence[object],
    **settings: object,
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward. What the joint passes did is added to `rewrites`."""
    context = _context_of(joint, "joint", options)
    graph = _run(pipeline.JOINT, joint, context, options)

    def finish(half: GraphModule, phase: str) -> Graph:
        own = _context_of(half, phase, options)
        return _run(pipeline.PER_GRAPH, half, own, replace(options, dump_dir=None)) or half.graph

    def halves_of(graph: Graph | None, context: Context) -> tuple[GraphModule, GraphModule]:
        context.pass_name = "partition"
        # Not among the passes, since nothing may leave it out.
        graph = random_draws.run(modules.copy_of(joint.graph) if graph is None else graph, context)
        module = modules.rebuilt(joint, graph, context.attributes)
        return partition(module, inputs, context, finish, **settings)

    try:
        halves = halves_of(graph, context)
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        context = _context_of(joint, "joint", replace(options, activation_memory=None))
        halves = halves_of(None, context)
        report_fault(error, "partitioning", "the graph is split as it was traced, with no budget")
    rewrites += context.rewrites
    return halves


def compile_graph(module: GraphModule, phase: str, options: Options) -> Program:
    context = _context_of(module, phase, options)
    dump = Dump(options.dump_dir, phase)
    try:
        program = generate(_passes(pipeline.PER_GRAPH, module, context, options, dump), context)
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        reason = report_fault(error, _place(context), f"this {phase} graph runs in eager")
        program = _in_eager(module, phase, reason, options)
    dump.program(program)
    return program


def is_ours_to_contain(error: Exception, options: Options) -> bool:
    """Not the user's own mistakes, a warning made an error, or Dynamo asking to start again."""
    theirs = ValidShapeError, Warning, layers.RestartAnalysis
    is_dump = options.dump_dir and isinstance(error, OSError)
    return not (options.strict or is_dump or isinstance(error, theirs))


def _place(context: Context) -> str:
    return f"the {context.pass_name} pass" if context.pass_name else "code generation"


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
    return Context(
        phase,
        private.shapes_of(module),
        functools.cache(functools.partial(_targets.target_for, strict=options.strict)),
        modules.attributes_of(module),
        strict=options.strict,
        cpu_ops=frozenset(options.cpu_ops),
        activation_memory=options.activation_memory,
        replay=options.replay,
        # A budget is shared out over one graph, and a replay serves one set of addresses.
        may_split=options.activation_memory is None and not options.replay,
    )


def _run(
    stage: pipeline.Stage, module: GraphModule, context: Context, options: Options
) -> Graph | None:
    """None after a fault: the stage is then left out."""
    try:
        return _passes(stage, module, context, options, Dump(options.dump_dir, context.phase))
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        report_fault(error, _place(context), "the graph is compiled without that stage")
        context.rewrites.clear()
        return None


def _passes(
    stage: pipeline.Stage, module: GraphModule, context: Context, options: Options, dump: Dump
) -> Graph:
    for name, graph in pipeline.run_passes(module.graph, context, options.disable, stage):
        dump.graph(name, graph)
    context.pass_name = ""
    return graph
