"""Runs the passes of each stage on one captured graph.

An exception in a pass must cost only speed. It is *contained*: the user is warned once, and the
stage is left out, or the graph runs in eager. With `strict` it is raised instead.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from .. import _targets
from .._codegen.dump import Dump
from .._codegen.generate import generate
from .._codegen.program import EagerOp, Program
from .._common.bugs import report_bug
from .._common.notices import Reason
from .._torch_private import frames, layers, shapes_of
from ..fx_passes import pipeline
from ..fx_passes.graph import modules, storage
from ..fx_passes.graph.context import EAGER_REASON, Context, Options, Rewrite
from ..fx_passes.ops.tile_algebra import ValidShapeError
from ..fx_passes.partition import reusable, saved_copies
from ..fx_passes.partition.split import Halves, partition
from ..fx_passes.pipeline import Stage
from ..fx_passes.pre_autograd.padding.live_rows import LiveRows


class Rewritten(NamedTuple):
    module: GraphModule
    rewrites: list[Rewrite]
    pieces: dict[str, GraphModule]  # If it was cut, all that `module` does is to call these.
    live_rows: LiveRows | None = None  # If it is packed, what finds its further inputs.


def before_autograd(captured: GraphModule, inputs: Sequence[object], options: Options) -> Rewritten:
    """What autograd is to trace. `captured` is left as it was, to serve as the fallback."""
    context = _context_of(captured, "pre_autograd", options)
    context.attributes = modules.with_copied_graphs(context.attributes)
    context.inputs = inputs
    context.is_whole = frames.is_whole_function(captured)
    graph = _run(pipeline.PRE_AUTOGRAD, captured, context)
    if graph is None or not context.rewrites:
        return Rewritten(captured, [], {})
    module = modules.rebuilt(captured, graph, context.attributes)
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            inner.recompile()
    pieces = {name: getattr(module, name) for name in context.pieces}
    return Rewritten(module, context.rewrites, pieces, context.live_rows)


def has_identical_layers(captured: GraphModule, options: Options) -> bool:
    """Whether `repeated_layers` would cut it into pieces."""
    context = _context_of(captured, "pre_autograd", replace(options, dump_dir=None))
    context.attributes = modules.with_copied_graphs(context.attributes)
    names = ("inline_regions", "repeated_layers")
    _run({name: pipeline.PRE_AUTOGRAD[name] for name in names}, captured, context)
    return bool(context.pieces)


def split(
    joint: GraphModule, options: Options, inputs: object, settings: Mapping[str, Any]
) -> tuple[Halves, list[Rewrite]]:
    """The forward and the backward, and what the joint passes did.

    `inputs` and `settings` are what AOTAutograd gives a partitioner.
    """

    def halves_of(graph: Graph | None, context: Context) -> Halves:
        """With no `graph`, of the joint graph as it was traced."""
        context.pass_name = "partition"
        module = modules.rebuilt(joint, graph or modules.copy_of(joint.graph), context.attributes)
        return partition(module, context, inputs, settings)

    saved_copies.mark_what_eager_saves(joint.graph, settings["num_fwd_outputs"])
    context = _context_of(joint, "joint", options)
    rewritten = _run(pipeline.JOINT, joint, context)
    try:
        halves = halves_of(rewritten, context)
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        context = _context_of(joint, "joint", replace(options, activation_memory=None))
        halves = halves_of(None, context)
        report_bug(error, "partitioning", "the graph is split as it was traced, with no budget")
    return halves, context.rewrites


def name_results(traced: GraphModule, returned: int, options: Options) -> None:
    """For a budget. The first `returned` outputs are the forward's."""
    try:
        reusable.name_results(traced.graph, returned, _context_of(traced, "joint", options))
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        report_bug(error, "naming results", "the budget keeps fewer of them")


def compile_graph(module: GraphModule, phase: str, options: Options) -> Program:
    context = _context_of(module, phase, options)
    dump = Dump(options.dump_dir, phase)
    try:
        graph = _passes(pipeline.PER_GRAPH, module, context, dump)
        program = generate(graph, context)
    except Exception as error:
        if not is_ours_to_contain(error, options):
            raise
        reason = report_bug(error, context.place, f"this {phase} graph runs in eager")
        program = _in_eager(module, phase, reason, options)
    dump.program(program)
    return program


def is_ours_to_contain(error: Exception, options: Options) -> bool:
    """Not the user's own mistakes, a warning made an error, or Dynamo asking to start again."""
    if options.strict or isinstance(error, ValidShapeError | Warning | layers.RestartAnalysis):
        return False
    cannot_write_dump = options.dump_dir and isinstance(error, OSError)
    return not cannot_write_dump


def _in_eager(module: GraphModule, phase: str, reason: Reason, options: Options) -> Program:
    context = _context_of(module, phase, options)
    graph = modules.copy_of(module.graph)
    for node in graph.nodes:
        node.meta[EAGER_REASON] = reason
    with contextlib.suppress(Exception):  # Generated code is better: it fixes torch_npu's strides.
        return generate(graph, context)
    source = "def graph(args):\n    return module(*args)\n"
    whole = EagerOp("the whole graph", phase, reason, None)
    return Program(phase, source, {"module": module}, [], [whole])


def _context_of(module: GraphModule, phase: str, options: Options) -> Context:
    targets = functools.cache(functools.partial(_targets.target_for, strict=options.strict))
    return Context(phase, shapes_of(module), targets, modules.attributes_of(module), options)


def _run(stage: Stage, module: GraphModule, context: Context) -> Graph | None:
    """None after an exception: the stage is then left out."""
    try:
        return _passes(stage, module, context, Dump(context.options.dump_dir, context.phase))
    except Exception as error:
        if not is_ours_to_contain(error, context.options):
            raise
        report_bug(error, context.place, "the graph is compiled without that stage")
        context.rewrites.clear()
        return None


def _passes(stage: Stage, module: GraphModule, context: Context, dump: Dump) -> Graph:
    for name, graph in pipeline.run_passes(module.graph, context, stage):
        dump.graph(name, graph)
    context.pass_name = ""
    if context.phase in ("joint", "forward"):
        storage.detach_new_views(module.graph, graph)
    return graph
