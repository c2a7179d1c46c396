"""Lets a host kernel write a result over a matmul's, if nothing else will read that.

Attention's softmax can then take the place of its scores. They are still in the processor's cache,
whereas new memory has to be fetched, and often faulted in, only to be overwritten.

Only a matmul's result is taken, since that is known to be new memory which nobody else holds.
"""

from collections.abc import Container
from dataclasses import replace

from torch.fx import Graph, Node

from ..fx_passes.fusion.groups import FusedCall
from ..fx_passes.graph import Context, nodes
from ..fx_passes.graph.nodes import aten, shape_of
from ..kernels.ir import Buffer
from ..kernels.ir.sizes import product
from ..kernels.schedule.in_place import can_overwrite

_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_SMALLEST_BYTES = 1 << 18  # Less stays in the cache either way, and a view costs more than malloc.


def offer_to_kernels(graph: Graph, context: Context, kept: Container[Node]) -> None:
    """Note in each kernel what it may overwrite. A memory budget holds on to what is `kept`."""
    if context.options.verify not in (None, "off"):
        return  # A check runs the kernel again on the same inputs.
    position = nodes.positions_in(graph)

    def dies_in(kernel: Node, tensor: object) -> bool:
        """Whether `tensor` is a large result of a matmul, of which `kernel` makes the last use."""
        if not isinstance(tensor, Node) or tensor.target not in _MATMULS or tensor in kept:
            return False
        # An eager reader might keep a view of it, or return it.
        if not all(isinstance(user.target, FusedCall) for user in tensor.users):
            return False
        last_reader = max(tensor.users, key=position.__getitem__)
        if last_reader is not kernel or kernel.args.count(tensor) != 1:
            return False
        return nodes.bytes_of([tensor], context.shapes) >= _SMALLEST_BYTES

    for node in graph.nodes:
        call = node.target
        if isinstance(call, FusedCall) and call.target.name == "c" and not call.table:
            operands = zip(call.inputs, node.args, strict=True)
            dead = [inner for inner, outer in operands if dies_in(node, outer)]
            _pair_with_results(call, dead)


def _pair_with_results(call: FusedCall, dead: list[Node]) -> None:
    """Give each of the kernel's results the first of the `dead` inputs that it can overwrite."""
    kernel = call.built.kernel
    buffers = dict(zip(call.built.buffers, kernel.buffers))
    results = [result for result in call.results if result in buffers]
    unclaimed = [tensor for tensor in dead if tensor in buffers]
    overwrites: dict[Buffer, Buffer] = {}
    for result in results:
        for tensor in unclaimed:
            is_as_large = product(shape_of(tensor)) == product(shape_of(result))
            if is_as_large and can_overwrite(kernel, buffers[tensor], buffers[result]):
                overwrites[buffers[result]] = buffers[tensor]
                unclaimed.remove(tensor)
                break
    if overwrites:
        call.built = replace(call.built, kernel=replace(kernel, overwrites=overwrites))
