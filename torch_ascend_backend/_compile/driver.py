"""Compiles one of Dynamo's graphs: the passes before autograd, and then each piece of it."""

import dataclasses
import functools
from collections.abc import Sequence

from torch.fx import GraphModule

from .._codegen.program import Compiled, Program
from .._common.bugs import report_bug
from .._common.notices import MovedName, log
from .._libraries import ms_swift
from .._torch_private import checkpoints, features, frames, layers, padding, unfreezing
from ..fx_passes.graph.context import Options
from . import packed, pieces, stages
from .autograd import compile_with_gradient


def compile_captured(captured: GraphModule, inputs: Sequence[object], options: Options) -> Compiled:
    if not features.COMPILING.is_available:
        return captured.forward
    unfreezing.guard_every_weight()
    if checkpoints.is_inside_one():
        checkpoints.try_oldest_graphs_first()
    try:
        # Passes run operators on fake tensors, which a checkpoint around this call must not get.
        with layers.without_saved_tensor_hooks(), ms_swift.with_torchs_checkpoint():
            return _rewrite_and_compile(captured, inputs, options)
    except MovedName:
        return captured.forward


def _rewrite_and_compile(
    captured: GraphModule, inputs: Sequence[object], options: Options
) -> Compiled:
    rewritten = stages.before_autograd(captured, inputs, options)
    graph_break = frames.graph_break_of(captured)
    unreported = list(rewritten.rewrites)

    def annotate(program: Program) -> None:
        """Of several pieces, only the first reports what was done to the whole."""
        program.graph_break = graph_break
        program.rewrites = [*unreported, *program.rewrites]
        unreported.clear()

    compile_one = functools.partial(compile_with_gradient, options=options, annotate=annotate)

    def compile_rewritten(given: Sequence[object]) -> Compiled:
        if rewritten.pieces:
            return pieces.compile_pieces(rewritten.module, rewritten.pieces, compile_one)
        return compile_one(rewritten.module, given)

    try:
        if rewritten.live_rows:
            return packed.compile_packed(captured, inputs, rewritten.live_rows, compile_rewritten)
        return compile_rewritten(inputs)
    except pieces.SeamError:
        return _rewrite_and_compile(captured, inputs, _without("repeated_layers", options))
    except padding.GuardedSize as guard:
        log.info("padding is computed, since skipping it would need the guard %s", guard)
        return _rewrite_and_compile(captured, inputs, _without("padding", options))
    except Exception as error:
        if rewritten.module is captured or not stages.is_ours_to_contain(error, options):
            raise
        unreported.clear()
        compiled = compile_one(captured, inputs)
        report_bug(error, "a rewrite before autograd", "the graph is compiled as it was written")
        return compiled


def _without(pass_name: str, options: Options) -> Options:
    return dataclasses.replace(options, disable=(*options.disable, pass_name))
