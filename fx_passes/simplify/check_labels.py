"""Has the NPU itself refuse a class label that is out of range.

A generated kernel cannot raise there, so it makes that row's loss NaN, and training would go on to
ruin every weight. To read a flag back would make the host wait in each step. Instead the flags are
used as indices, of which a bad label's is out of range: CANN's gather checks its indices, and the
error comes with the next wait for the device, as any operator's does.
"""

import torch
from torch.fx import Graph, Node

from ..graph import Builder, Context, leave_in_eager, nodes
from ..graph.nodes import argument, aten, fake_value
from ..head.region import NLL
from ..ops.class_scores import COUNTED


def run(graph: Graph, context: Context) -> Graph:
    if context.phase != "forward":
        return graph
    losses = [node for node in graph.nodes if node.target in (COUNTED, *NLL)]
    checked = set()
    for loss in losses:
        device = nodes.tensors_of(loss)[0].device
        if device.type == "npu" and context.has_kernels(device):
            key = loss.args if loss.target is COUNTED else loss
            if key not in checked:
                checked.add(key)
                _add_check(loss)
    return graph


def _add_check(loss: Node) -> None:
    build = Builder(loss.next, *loss.all_input_nodes)  # There it joins the loss's kernel.
    counted = loss if loss.target is COUNTED else _counted(build, loss)
    classes = counted.args[1]
    is_bad = build.cast(build(aten.isnan.default, counted), torch.int32)
    # A bad label's index is the number of classes, which the device's message then shows.
    indices = build(aten.mul.Tensor, is_bad, classes)

    build = Builder(loss.graph.output_node(), indices)  # At the end, it splits no kernel in two.
    device = fake_value(indices).device
    table = build(aten.empty.memory_format, [classes], dtype=torch.float32, device=device)
    check = build(aten.index_select.default, table, 0, build.view(indices, [-1]))
    leave_in_eager(check, "it has the device check that the labels are in range")


def _counted(build: Builder, nll_loss: Node) -> Node:
    """For a loss that `head_and_loss` has left as it was."""
    scores = argument(nll_loss, 0)
    labels = argument(nll_loss, 1)
    ignore_index = argument(nll_loss, 4)
    class_dim = 1 if fake_value(scores).dim() > 1 else 0
    classes = build.extent(scores, class_dim)
    return build(COUNTED, build.cast(labels, torch.int64), classes, ignore_index)
