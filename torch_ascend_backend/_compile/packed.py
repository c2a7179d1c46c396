"""Compiles a graph that `padding` has packed, and calls it with each batch's live rows."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule

from .._codegen.program import Compiled
from .._runtime import recordings
from .._torch_private import layers, padding
from ..fx_passes.graph import nodes
from ..fx_passes.ops.attention import vendor
from ..fx_passes.pre_autograd.padding.live_rows import LiveRows


def compile_packed(
    captured: GraphModule,
    inputs: Sequence[object],
    live_rows: LiveRows,
    compile_for: Callable[[Sequence[object]], Compiled],
) -> Compiled:
    added = [layers.fresh_fake(nodes.fake_value(node)) for node in live_rows.wanted.values()]
    with padding.unguarded([x for x in added if isinstance(x, torch.SymInt)]):
        compiled = compile_for([*inputs, *added])
    will_get_fakes = any(map(layers.is_fake, inputs))  # From DDP's optimizer, as it compiles.
    is_on_npu = any(map(nodes.is_on_npu, captured.graph.nodes))

    def run(*args: object) -> Sequence[object]:
        is_fake = will_get_fakes and any(map(layers.is_fake, args))
        # The user's own capture cannot wait for the masks, and is replayed on other batches.
        if is_fake or (is_on_npu and vendor.is_capturing()):
            return captured(*args)  # type: ignore[no-any-return]
        found = live_rows.find(args)
        recordings.note_skipped_rows(1 - found.share, live_rows.packs_body)
        return compiled(*args, *found.inputs)

    return run
