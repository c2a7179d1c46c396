"""The passes of each stage, in the order in which they run."""

from collections.abc import Callable, Iterator

from torch.fx import Graph

from .fusion import fuse, many_tensors, recompute, unroll_foreach
from .graph import Context
from .graph.modules import copy_of
from .head import losses, slices
from .joint import missing_gradients
from .npu import grouped_matmul, matmuls, place, vendor_ops
from .pre_autograd import adapters, repeated_layers
from .pre_autograd.attention import fused, written_out
from .simplify import fold_constants, softmax_backward, split_concats, tidy_views, zero_size
from .valid_shapes import bounds

Stage = dict[str, Callable[[Graph, Context], Graph]]

# On Dynamo's graph, whose nodes are the user's own calls. What is added here needs a gradient,
# and is kept only if the pass records a rewrite.
PRE_AUTOGRAD: Stage = {
    "attention": fused.run,
    "written_out_attention": written_out.run,
    "adapters": adapters.run,
    "repeated_layers": repeated_layers.run,  # Last: it leaves only calls of pieces.
}
# On the forward and the backward together, in ATen, before the partitioner splits them.
JOINT: Stage = {
    "head_and_loss": losses.run,
    "weight_gradients": matmuls.run,
    "inner_copies": tidy_views.remove_inner_copies,
}
# On each forward and each backward.
PER_GRAPH: Stage = {
    "missing_gradients": missing_gradients.run,
    "unroll_foreach": unroll_foreach.run,
    "tidy_views": tidy_views.run,
    "valid_shapes": bounds.run,  # Before zero_size, which would drop its checks.
    "zero_size": zero_size.run,
    "fold_constants": fold_constants.run,
    "head_slices": slices.run,
    "softmax_backward": softmax_backward.run,
    "grouped_matmul": grouped_matmul.run,
    "place": place.run,
    "vendor_ops": vendor_ops.run,
    "many_tensors": many_tensors.run,
    "split_concats": split_concats.run,  # After many_tensors, which wants a stack of norms whole.
    "recompute": recompute.run,
    "fuse": fuse.run,
}
PASSES: Stage = PRE_AUTOGRAD | JOINT | PER_GRAPH
# Disabling the second of a pair disables the first.
_PART_OF = {"inner_copies": "tidy_views", "head_slices": "head_and_loss"}
_PART_OF |= {"many_tensors": "fuse", "recompute": "fuse"}


def run_passes(captured: Graph, context: Context, stage: Stage) -> Iterator[tuple[str, Graph]]:
    """The graph as captured, then after each pass. `captured` itself is left as it was."""
    graph, disable = copy_of(captured), context.options.disable
    yield "captured", graph
    for name, run in stage.items():
        if name not in disable and _PART_OF.get(name) not in disable:
            context.pass_name = name
            graph = run(graph, context)
            yield name, graph
