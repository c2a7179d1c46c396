"""The passes, in the order in which they run on each forward and backward graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from torch.fx import Graph

from .fusion import fuse
from .graph.context import Context
from .npu import place, vendor_ops
from .simplify import fold_constants, softmax_backward, tidy_views, unroll_foreach, zero_size
from .valid_shapes import bounds

PASSES: dict[str, Callable[[Graph, Context], Graph]] = {
    "unroll_foreach": unroll_foreach.run,
    "tidy_views": tidy_views.run,
    "valid_shapes": bounds.run,  # Before zero_size, which would drop its checks.
    "zero_size": zero_size.run,
    "fold_constants": fold_constants.run,
    "softmax_backward": softmax_backward.run,
    "place": place.run,
    "vendor_ops": vendor_ops.run,
    "fuse": fuse.run,
}


def run_passes(
    captured: Graph, context: Context, disable: Collection[str] = ()
) -> Iterator[tuple[str, Graph]]:
    """The graph as captured, then after each pass. `captured` itself is left as it was."""
    graph = Graph()
    graph.output(graph.graph_copy(captured, {}))
    yield "captured", graph
    for name, run in PASSES.items():
        if name not in disable:
            context.pass_name = name
            graph = run(graph, context)
            yield name, graph
