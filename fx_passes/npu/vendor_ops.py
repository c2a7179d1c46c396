"""The table of torch_npu's fused operators that can stand in for plain ones.

For a kernel, they give an alternative that tuning times. As a pass, they serve where no kernel can
be generated for want of Triton.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._torch_private.basics import OpOverload
from ...kernels.ascend.chips import find_chip
from ...kernels.reasons import Cause
from ..graph import nodes
from ..graph.context import EAGER_REASON, Context
from ..graph.nodes import traced
from . import rms_norm_patterns
from .rms_norm_patterns import Backward, Forward

aten = torch.ops.aten

_Match = TypeVar("_Match")
_Typed = Node | torch.dtype
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class VendorOp(Generic[_Match]):
    name: str  # In `torch.ops.npu`.
    match: Callable[[Node], _Match | None]  # None unless the pattern is anchored at the node.
    accepts: Callable[[_Match], bool]  # Whether it is within the operator's documented limits.
    rewrite: Callable[[OpOverload, _Match], bool]  # Whether it was replaced.


def run(graph: Graph, context: Context) -> Graph:
    for name in _substitute(graph, lambda device: isinstance(context.target_for(device), str)):
        context.record(f"used {name}, as no kernel can be generated")
    return graph


def alternative_to(original: Graph) -> tuple[Graph, str | None]:
    """A copy of a kernel's operators that uses vendor operators, and their names, if any fit."""
    if not any(_is_on_npu(node) and row.match(node) for node in original.nodes for row in TABLE):
        return original, None
    graph = Graph()
    graph.output(graph.graph_copy(original, {}))
    return graph, " and ".join(dict.fromkeys(_substitute(graph, lambda device: True))) or None


def _is_on_npu(node: Node) -> bool:
    return nodes.is_tensor(node) and traced(node).device.type == "npu"


def _substitute(graph: Graph, is_wanted_on: Callable[[torch.device], bool]) -> list[str]:
    used = []
    for node in filter(_is_on_npu, list(graph.nodes)):
        for row in TABLE:
            if node._erased or not (match := row.match(node)):
                continue
            device = traced(node).device
            op = getattr(torch.ops.npu, row.name, None)
            chip = find_chip(torch.npu.get_device_name(device.index))  # type: ignore[attr-defined]
            fits = op and chip and row.accepts(match) and is_wanted_on(device)
            if fits and row.rewrite(op.default, match):  # type: ignore[union-attr]
                used.append(row.name)
    return used


def _rms_norm_accepts(match: Forward | Backward) -> bool:
    x = traced(match.x)
    operands = [match.x, match.weight, match.rstd, match.result]
    operands += [match.grad] if isinstance(match, Backward) else []
    return (
        2 <= x.dim() <= 8
        and all(traced(own).dtype in _FLOATS and traced(own).device == x.device for own in operands)
        and all(statically_known_true(size > 0) for size in x.shape)
    )


def _rewrite_rms_norm(op: OpOverload, match: Forward) -> bool:
    if not _can_precede([match.weight], match.rstd):
        return False
    edit = _Edit(match.rstd, [match.x, match.weight], match.result)
    x, weight = edit.operands
    if isinstance(epsilon := match.epsilon, Node):
        epsilon = nodes.add_like(match.rstd, aten._local_scalar_dense.default, epsilon)
        epsilon.meta.update(
            {
                "val": 0.0,
                EAGER_REASON: Cause.BOOKKEEPING.because("it reads a number that is on the CPU"),
            }
        )
    y, rstd = edit.call(op, (x, weight, epsilon), (x, edit.dtype), (match.rstd, torch.float32))
    edit.finish({match.result: y, match.rstd: rstd})
    return True


def _rewrite_rms_norm_backward(op: OpOverload, match: Backward) -> bool:
    operands = [match.grad, match.x, match.weight]
    weight_grad = match.weight_grad
    first = min(match.result, weight_grad or match.result)
    if not _can_precede([*operands, match.rstd], first):
        first, weight_grad = match.result, None
    edit = _Edit(first, operands, match.result)
    grad, x, weight = edit.operands
    arguments = grad, x, weight, edit.cast(match.rstd, torch.float32)
    dx, dw = edit.call(op, arguments, (x, edit.dtype), (weight, torch.float32))
    replacements = {}
    if weight_grad:
        shape = [1] * (traced(weight_grad).dim() - 1) + [-1]
        replacements[weight_grad] = edit.add(aten.view.default, (dw, shape), weight_grad, dw)
    edit.before = match.result
    for addend in match.addends:
        dx = edit.add(aten.add.Tensor, (edit.cast(dx, match.result), addend), x, match.result)
    edit.finish({**replacements, match.result: dx})
    return True


def _can_precede(needed: Sequence[Node], place: Node) -> bool:
    """Move what computes `needed` to before `place`, unless it has effects or depends on it."""
    late, pending = set(), list(needed)
    while pending:
        if (node := pending.pop()) not in late and not node < place:
            if node is place or not nodes.is_pure(node) or nodes.written_by(node):
                return False
            late.add(node)
            pending += node.all_input_nodes
    for node in sorted(late):
        place.prepend(node)
    return True


class _Edit:
    """Adds nodes before one place. Operands get the result's type if all have it, or else fp32."""

    def __init__(self, before: Node, operands: Sequence[Node], result: Node) -> None:
        self.before = before
        dtypes = {traced(own).dtype for own in (*operands, result)}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        self.operands = [self.cast(own, self.dtype) for own in operands]

    def add(
        self,
        op: Callable[..., object],
        args: Sequence[object],
        shaped: Node,
        typed: _Typed,
        **kwargs: object,
    ) -> Node:
        node = nodes.add_like(self.before, op, *args, **kwargs)
        node.meta["val"] = traced(shaped).new_empty(traced(shaped).shape, dtype=_dtype(typed))
        return node

    def cast(self, node: Node, typed: _Typed) -> Node:
        if traced(node).dtype == (dtype := _dtype(typed)):
            return node
        return self.add(aten._to_copy.default, (node,), node, dtype, dtype=dtype)

    def call(
        self, op: OpOverload, args: Sequence[object], *results: tuple[Node, torch.dtype]
    ) -> list[Node]:
        node = nodes.add_like(self.before, op, *args)
        items = [self.add(operator.getitem, (node, n), *own) for n, own in enumerate(results)]
        node.meta["val"] = tuple(map(traced, items))
        node.meta[EAGER_REASON] = Cause.LIBRARY.because(
            "it is torch_npu's fused operator for several plain ones"
        )
        return items

    def finish(self, replacements: dict[Node, Node]) -> None:
        for old, new in replacements.items():
            self.before = old
            new = self.cast(new, old)
            new.meta["val"] = traced(old)  # Its readers rely on the traced strides.
            old.replace_all_uses_with(new)
            replacements[old] = new
        nodes.remove_unused(self.before.graph, [*replacements, *replacements.values()])


def _dtype(typed: _Typed) -> torch.dtype:
    return typed if isinstance(typed, torch.dtype) else traced(typed).dtype


TABLE: tuple[VendorOp, ...] = (
    VendorOp("npu_rms_norm", rms_norm_patterns.forward_at, _rms_norm_accepts, _rewrite_rms_norm),
    VendorOp(
        "npu_rms_norm_backward",
        rms_norm_patterns.backward_at,
        _rms_norm_accepts,
        _rewrite_rms_norm_backward,
    ),
)
