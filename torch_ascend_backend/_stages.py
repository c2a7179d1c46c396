"""Runs the passes of each stage on one captured graph, and contains their faults."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch.fx import Graph, GraphModule

from . import _targets
from . import _torch_private as private
from ._codegen.dump import Dump
from ._codegen.generate import generate
from ._codegen.program import Program
from ._options import Options
from .fx_passes import pipeline
from .fx_passes.graph import modules
from .fx_passes.graph.context import Context, Rewrite
from .fx_passes.joint.partition import partition


def before_autograd(captured: GraphModule, options: Options) -> tuple[GraphModule, list[Rewrite]]:
    """What autograd is to trace. `captured` is left as it was, to serve as the fallback."""
    context = _context_of(captured, "pre_autograd", options)
    context.attributes = modules.with_own_graphs(context.attributes)
    graph = _run(pipeline.PRE_AUTOGRAD, captured, context, options)
    if not context.rewrites:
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
    context.pass_name = "partition"
    halves = partition(
        modules.rebuilt(joint, graph, context.attributes), inputs, context, **settings
    )
    rewrites += context.rewrites
    return halves


def compile_graph(module: GraphModule, phase: str, options: Options) -> Program:
    context = _context_of(module, phase, options)
    dump = Dump(options.dump_dir, phase)
    program = generate(_run(pipeline.PER_GRAPH, module, context, options, dump), context)
    dump.program(program)
    return program


def _context_of(module: GraphModule, phase: str, options: Options) -> Context:
    return Context(
        phase,
        private.shapes_of(module),
        functools.cache(functools.partial(_targets.target_for, strict=options.strict)),
        modules.attributes_of(module),
        strict=options.strict,
        cpu_ops=frozenset(options.cpu_ops),
        fusion_must_pay=_targets.FUSION_MUST_PAY,
        activation_memory=options.activation_memory,
    )


def _run(
    stage: pipeline.Stage,
    module: GraphModule,
    context: Context,
    options: Options,
    dump: Dump | None = None,
) -> Graph:
    dump = dump or Dump(options.dump_dir, context.phase)
    for name, graph in pipeline.run_passes(module.graph, context, options.disable, stage):
        dump.graph(name, graph)
    return graph
