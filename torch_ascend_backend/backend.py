"""The entry point that `torch.compile(backend="ascend")` finds. Nothing here is public."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from torch.fx import GraphModule

from . import _pieces, _stages, _tracing
from . import _torch_private as private
from ._autograd import Compiled, compile_with_gradient
from ._codegen.program import Program
from ._options import Options, parse_options
from ._runtime.kernel_site import forget_verdicts
from ._tiles.tile import require_rules_were_applied
from ._tracing import skipped
from .fx_passes.graph.context import Rewrite
from .kernels.notices import report_fault

_tracing.install()  # `torch.compile` imports this module before Dynamo starts on any frame.
skipped.install()


def ascend(
    captured: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Compiled:
    settings = parse_options(mode, options)
    require_rules_were_applied(captured.graph, example_inputs)
    rewritten, rewrites = _stages.before_autograd(captured, settings)
    try:
        return _compile(rewritten, rewrites, captured, example_inputs, settings)
    except _pieces.SeamError:
        whole = dataclasses.replace(settings, disable=(*settings.disable, "repeated_layers"))
        return ascend(captured, example_inputs, options=dataclasses.asdict(whole))
    except Exception as error:
        if rewritten is captured or not _stages.is_ours_to_contain(error, settings):
            raise
        compiled = _compile(captured, [], captured, example_inputs, settings)
        report_fault(error, "a rewrite before autograd", "the graph is compiled as it was written")
        return compiled


def _reset() -> None:
    forget_verdicts()
    skipped.forget()


ascend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.


def _compile(
    module: GraphModule,
    rewrites: list[Rewrite],
    captured: GraphModule,
    example_inputs: Sequence[object],
    options: Options,
) -> Compiled:
    ending = private.graph_break_of(captured)
    untold = list(rewrites)

    def annotate(program: Program) -> None:
        program.graph_break, program.rewrites = ending, [*untold, *program.rewrites]
        untold.clear()

    def compile_one(graph: GraphModule, inputs: Sequence[object]) -> Compiled:
        return compile_with_gradient(graph, inputs, options, annotate)

    if _pieces.is_cut(module):
        return _pieces.compile_pieces(module, compile_one)
    return compile_one(module, example_inputs)
