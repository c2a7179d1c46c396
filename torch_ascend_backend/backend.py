"""The entry point that `torch.compile(backend="ascend")` finds. Nothing here is public."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from torch.fx import GraphModule

from . import _pieces, _stages, _tracing
from ._autograd import compile_with_gradient
from ._codegen.program import Compiled, Program
from ._options import parse_options
from ._runtime import kernel_site
from ._tiles.tile import require_rules_were_applied
from ._torch_private import frames
from ._tracing import skipped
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
    rewritten, untold = _stages.before_autograd(captured, settings)
    ending = frames.graph_break_of(captured)

    def annotate(program: Program) -> None:
        program.graph_break, program.rewrites = ending, [*untold, *program.rewrites]
        untold.clear()

    compile_one = functools.partial(compile_with_gradient, options=settings, annotate=annotate)
    try:
        if hasattr(rewritten, "piece_0"):  # `repeated_layers` has cut it.
            return _pieces.compile_pieces(rewritten, compile_one)
        return compile_one(rewritten, example_inputs)
    except _pieces.SeamError:
        whole = dataclasses.replace(settings, disable=(*settings.disable, "repeated_layers"))
        return ascend(captured, example_inputs, options=dataclasses.asdict(whole))
    except Exception as error:
        if rewritten is captured or not _stages.is_ours_to_contain(error, settings):
            raise
        untold.clear()
        compiled = compile_one(captured, example_inputs)
        report_fault(error, "a rewrite before autograd", "the graph is compiled as it was written")
        return compiled


def _reset() -> None:
    kernel_site.verdicts.clear()
    skipped.forget()


ascend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.
