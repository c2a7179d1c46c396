"""The passes of each stage, in the order in which they run."""

from collections.abc import Callable, Iterator

from torch.fx import Graph

from .._torch_private import features
from .fusion import early_stop, fuse, many_tensors, recompute, unroll_foreach
from .graph import Context
from .graph.modules import copy_of
from .joint import head_and_loss, inner_copies, weight_gradients
from .npu import grouped_matmul, place, vendor_ops
from .pre_autograd import adapters, inline_regions, repeated_layers
from .pre_autograd.attention import attention, written_out_attention
from .pre_autograd.padding import padding
from .simplify import (
    check_labels,
    fold_constants,
    head_slices,
    missing_gradients,
    softmax_backward,
    split_concats,
    tidy_views,
    zero_size,
)
from .valid_shapes import valid_shapes

Stage = dict[str, Callable[[Graph, Context], Graph]]

# On Dynamo's graph, whose nodes are the user's own calls. What is added here needs a gradient,
# and is kept only if the pass records a rewrite.
PRE_AUTOGRAD: Stage = {
    "inline_regions": inline_regions.run,
    "adapters": adapters.run,  # Before padding, whose new nodes do not tell what depends on what.
    "padding": padding.run,
    "attention": attention.run,
    "written_out_attention": written_out_attention.run,
    "repeated_layers": repeated_layers.run,  # Last: it leaves only calls of pieces.
}
# On the forward and the backward together, in ATen, before the partitioner splits them.
JOINT: Stage = {
    "head_and_loss": head_and_loss.run,
    "weight_gradients": weight_gradients.run,
    "inner_copies": inner_copies.run,
}
# On each forward and each backward.
PER_GRAPH: Stage = {
    "missing_gradients": missing_gradients.run,
    "unroll_foreach": unroll_foreach.run,
    "tidy_views": tidy_views.run,
    "valid_shapes": valid_shapes.run,  # Before zero_size, which would drop its checks.
    "zero_size": zero_size.run,
    "fold_constants": fold_constants.run,
    "head_slices": head_slices.run,
    "check_labels": check_labels.run,
    "softmax_backward": softmax_backward.run,
    "grouped_matmul": grouped_matmul.run,
    "place": place.run,
    "vendor_ops": vendor_ops.run,
    "many_tensors": many_tensors.run,
    "split_concats": split_concats.run,  # After many_tensors, which wants a stack of norms whole.
    "recompute": recompute.run,
    "fuse": fuse.run,
    "early_stop": early_stop.run,  # Last: it only reorders kernels and operators.
}
PASSES: Stage = PRE_AUTOGRAD | JOINT | PER_GRAPH
# Disabling the second of a pair disables the first.
_PART_OF = {
    "inner_copies": "tidy_views",
    "head_slices": "head_and_loss",
    "many_tensors": "fuse",
    "recompute": "fuse",
}
# These are left out if torch has moved a private name that they use.
_NEEDS = {
    "padding": features.PADDING,
    "repeated_layers": features.REPEATED_LAYERS,
    "many_tensors": features.MANY_TENSORS,
}


def run_passes(captured: Graph, context: Context, stage: Stage) -> Iterator[tuple[str, Graph]]:
    """The graph as captured, then after each pass. `captured` itself is left as it was."""
    graph = copy_of(captured)
    disable = context.options.disable
    yield "captured", graph
    for name, run in stage.items():
        if name in _NEEDS and not _NEEDS[name].is_available:
            continue
        if name not in disable and _PART_OF.get(name) not in disable:
            context.pass_name = name
            graph = run(graph, context)
            yield name, graph
