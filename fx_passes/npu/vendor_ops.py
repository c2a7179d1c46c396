"""The table of torch_npu's fused operators that can stand in for plain ones.

For a kernel, they give an alternative that tuning times. As a pass, they serve where no kernel can
be generated for want of Triton.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._common.notices import Cause
from ..._torch_private import OpOverload
from ...kernels.ascend.chips import find_chip
from ..graph import Builder, Context, leave_in_eager, modules, nodes
from ..graph.nodes import aten, fake_value
from . import rms_norm_patterns
from .rms_norm_patterns import Backward, Forward

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def run(graph: Graph, context: Context) -> Graph:
    for name in _substitute(graph, lambda device: not context.has_kernels(device)):
        context.record(f"used {name}, as no kernel can be generated")
    return graph


def alternative_to(original: Graph) -> tuple[Graph, str | None]:
    """A copy of a kernel's operators that uses vendor operators, and their names, if any fit."""
    anchors = filter(nodes.is_on_npu, original.nodes)
    if not any(row.find(node) for node in anchors for row in TABLE.values()):
        return original, None
    graph = modules.copy_of(original)
    names = dict.fromkeys(_substitute(graph, lambda device: True))
    return graph, " and ".join(names) or None


def _substitute(graph: Graph, is_wanted_on: Callable[[torch.device], bool]) -> Iterator[str]:
    for node in [node for node in graph.nodes if nodes.is_on_npu(node)]:
        for name, (find, rewrite) in TABLE.items():
            match = None if node._erased else find(node)
            if match is None or not _is_within_limits(match):
                continue
            device = fake_value(node).device
            op = getattr(torch.ops.npu, name, None)
            chip = find_chip(torch.npu.get_device_name(device.index))  # type: ignore[attr-defined]
            if op and chip and is_wanted_on(device) and rewrite(op.default, match):
                yield name


def _is_within_limits(match: Forward | Backward) -> bool:
    """CANN's documented ones. `grouped_matmul.py` says why a call must not be left to find out."""
    x = fake_value(match.x)
    operands = [match.x, match.weight, match.rstd, match.result]
    if isinstance(match, Backward):
        operands.append(match.grad)
    for value in map(fake_value, operands):
        if value.dtype not in _FLOATS or value.device != x.device:
            return False
    return 2 <= x.dim() <= 8 and all(statically_known_true(size > 0) for size in x.shape)


def _rewrite_rms_norm(op: OpOverload, match: Forward) -> bool:
    if not _can_precede([match.weight], match.rstd):
        return False
    build = Builder(match.rstd)
    x, weight = _in_one_type(build, match.result, match.x, match.weight)
    if isinstance(epsilon := match.epsilon, Node):
        epsilon = nodes.add_valued(0.0, match.rstd, aten._local_scalar_dense.default, epsilon)
        leave_in_eager(epsilon, "it reads a number that is on the CPU")
    y, rstd = _call(build, op, (x, weight, epsilon), x, match.rstd)
    build.replace(match.rstd, rstd)
    Builder(match.result).replace(match.result, y)
    return True


def _rewrite_rms_norm_backward(op: OpOverload, match: Backward) -> bool:
    operands = [match.grad, match.x, match.weight]
    weight_grad = match.weight_grad
    first = min(match.result, weight_grad or match.result)
    if not _can_precede([*operands, match.rstd], first):
        first = match.result
        weight_grad = None  # It stays as it is.
    build = Builder(first)
    grad, x, weight = _in_one_type(build, match.result, *operands)
    rstd = build.cast(match.rstd, torch.float32)
    dx, dw = _call(build, op, (grad, x, weight, rstd), x, weight)
    build = Builder(match.result)
    for addend in match.addends:
        dx = build(aten.add.Tensor, build.cast(dx, fake_value(match.result).dtype), addend)
    if weight_grad:
        Builder(weight_grad).replace(weight_grad, dw)
    build.replace(match.result, dx)
    nodes.remove_unused(dw.graph, [dw])
    return True


def _can_precede(needed: Sequence[Node], place: Node) -> bool:
    """Move what computes `needed` to before `place`, unless it has effects or depends on it."""
    found = nodes.reached(needed, lambda node: () if node < place else node.all_input_nodes)
    late = sorted(node for node in found if not node < place)
    if place in late or not all(map(nodes.is_pure, late)):
        return False
    for node in late:
        place.prepend(node)
    return True


def _in_one_type(build: Builder, result: Node, *operands: Node) -> list[Node]:
    """The result's if all have it, or else fp32."""
    dtypes = {fake_value(node).dtype for node in (*operands, result)}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    return [build.cast(operand, dtype) for operand in operands]


def _call(build: Builder, op: OpOverload, args: Sequence[Any], x: Node, wide: Node) -> list[Node]:
    """Both operators give two results: one like `x`, and one like `wide` but in fp32."""
    values = (
        build.empty_value(x, fake_value(x).shape),
        build.empty_value(wide, fake_value(wide).shape, torch.float32),
    )
    node = nodes.add_valued(values, build.model, op, *args)
    leave_in_eager(node, "it is torch_npu's fused operator for several plain ones", Cause.LIBRARY)
    return [build.item(node, 0), build.item(node, 1)]


class _Row(NamedTuple):
    find: Callable[[Node], Forward | Backward | None]  # Its pattern, anchored at a node.
    rewrite: Callable[..., bool]  # Replaces the pattern, and says whether it could.


# By name in `torch.ops.npu`.
TABLE = {
    "npu_rms_norm": _Row(rms_norm_patterns.forward_at, _rewrite_rms_norm),
    "npu_rms_norm_backward": _Row(rms_norm_patterns.backward_at, _rewrite_rms_norm_backward),
}
