"""The entry point that `torch.compile(backend="ascend")` finds. Nothing here is public."""

import functools
from collections.abc import Mapping, Sequence

from torch.fx import GraphModule

from . import _tracing
from ._codegen.program import Compiled
from ._compile import handover, stages
from ._compile.driver import compile_captured
from ._deferred import graphs as deferred_logits, heads
from ._options import parse_options
from ._runtime import kernel_site
from ._tiles.tile import require_rules_were_applied
from ._torch_private import buckets, features
from ._tracing import attempts, peers, skipped
from ._update import calls
from .fx_passes.ops.attention import verification as attention_verification

_tracing.install()  # `torch.compile` imports this module before Dynamo starts on any frame.
attempts.follow()
heads.install()


def ascend(
    captured: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Compiled:
    settings = parse_options(mode, options)
    features.warn_of_losses()
    if calls.are_in(captured):  # Clipping, or an optimizer's step.
        return calls.compile_around(captured, settings)
    require_rules_were_applied(captured.graph, example_inputs)
    turns = handover.mark_turns(captured)

    def compile_it() -> Compiled:
        compile_graph = functools.partial(compile_captured, options=settings)
        compiled = deferred_logits.compile_with_heads(captured, example_inputs, compile_graph)
        return handover.in_turn(heads.reaching_later_models(compiled), turns)

    return peers.compile_together(captured, compile_it)


def _needs_no_buckets(
    captured: GraphModule, mode: str | None = None, options: Mapping[str, object] | None = None
) -> bool:
    """Dynamo cuts at DDP's buckets so that gradients are sent while the backward goes on.

    Identical layers hand theirs over as early, and need one graph where each bucket needs its own.
    """
    if not features.COMPILING.is_available:
        return False
    return stages.has_identical_layers(captured, parse_options(mode, options))


def _reset() -> None:
    kernel_site.verdicts.clear()
    attention_verification.verdicts.clear()
    skipped.forget()


ascend.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it.
buckets.leave_whole_if("ascend", _needs_no_buckets)
