"""Follows the axis of the classes through the operators that treat each class on its own."""

import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ...kernels.ir import Size
from ...kernels.ir.sizes import Shapes, product
from ..graph import Builder, kind, nodes
from ..graph.nodes import argument, aten, packet_of, size_of, traced
from ..lowering import rules
from ..ops.class_scores import CENTRED, MOMENTS, PICK, PLACE

Swaps = Mapping[Node, Node]
SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
SOFTMAX_GRADIENTS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
NLL = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
NLL_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
SUMS = (aten.sum.default, aten.sum.dim_IntList)
PRODUCTS = (aten.mm.default, aten.addmm.default)

_SQUEEZES = (aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, *_SQUEEZES)
_TAKES_SIZES = ("view", "_unsafe_view", "expand", "slice_backward", "select_backward")
# For each operator that works along one dimension, where that is among its arguments.
_DIM_AT = dict.fromkeys((aten.slice, aten.select, aten.cat, aten.stack, aten.unbind), 1)
_DIM_AT |= dict.fromkeys((aten.split, aten.split_with_sizes), 2)
_DIM_AT |= dict.fromkeys((aten.slice_backward, aten.select_backward), 2)
MOVES = frozenset([*_DIM_AT, *(op.overloadpacket for op in _RESHAPES), *nodes.PERMUTES])

_WORTH_SLICING = 2**25  # Bytes of scores.
_LIKELY_ROWS = 1024  # When their number is dynamic, the first batch may be far from the largest.


def tensor_of(node: Node) -> Tensor | None:
    """Its traced value; for a `split`, the first."""
    value = traced(node)
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value if isinstance(value, Tensor) and value.layout == torch.strided else None


def shape(node: Node) -> tuple[Size, ...]:
    return () if (value := tensor_of(node)) is None else tuple(map(size_of, value.shape))


def operand_axes(node: Node, axis: int) -> dict[Node, int] | None:
    """Where the classes are in the operands that have them, given where they are in the result.

    None unless a slice of the result can be had from the same slice of those operands.
    """
    if tensor_of(node) is None or not nodes.is_pure(node) or node.op != "call_function":
        return None
    own, packet = shape(node), packet_of(node)
    first = node.all_input_nodes[0] if node.all_input_nodes else node
    if node.target is PLACE:
        return {} if node.args[2] == axis else None
    if node.target is operator.getitem:
        return {first: axis} if packet_of(first) in _DIM_AT else None
    if node.target in _RESHAPES:
        whole, after = shape(first), product(own[axis + 1 :])
        found = (n for n, size in enumerate(whole) if size == own[axis])
        return next(({first: n} for n in found if product(whole[n + 1 :]) == after), None)
    if packet in nodes.PERMUTES:
        return {first: nodes.order_of(node)[axis]}
    if packet in _DIM_AT:
        return _beside(node, axis)
    if not _is_pointwise(node):
        return None
    axes = {x: axis - len(own) + len(shape(x)) for x in node.all_input_nodes if shape(x)}
    return {x: n for x, n in axes.items() if n >= 0 and shape(x)[n] == own[axis]}


def _beside(node: Node, axis: int) -> dict[Node, int] | None:
    """For an operator that cuts or joins along a dimension, which it may drop or add."""
    operands = [x for x in node.all_input_nodes if tensor_of(x) is not None]
    rank, theirs = len(shape(node)), len(shape(operands[0]))
    dim = argument(node, _DIM_AT[packet_of(node)], "dim", 0) % max(rank, theirs)
    if dim == axis and rank >= theirs and packet_of(node) not in (aten.slice, aten.slice_backward):
        return None
    own = axis + (theirs - rank) * (dim <= axis)
    is_kept = all(shape(x)[own : own + 1] == (shape(node)[axis],) for x in operands)
    return dict.fromkeys(operands, own) if is_kept else None


def keeps_an_input(node: Node) -> bool:
    """Whether it is a copy of an input, which is how a graph saves one that it then changes."""
    return node.target is aten.clone.default and node.all_input_nodes[0].op == "placeholder"


def _is_pointwise(node: Node) -> bool:
    first = (x for x in node.all_input_nodes[:1] if tensor_of(x) is not None)
    if keeps_an_input(node) or not all(is_like(x, node) for x in first):
        return False
    is_copy = kind(node) in ("copy", "detach", "expand") or node.target is CENTRED
    return is_copy or rules.is_listed(node.target, rules.ELEMENTWISE)


def is_like(a: Node, b: Node) -> bool:
    """Whether they are on one device, and neither is in float64, which would lose precision."""
    values = [value for value in map(tensor_of, (a, b)) if value is not None and value.dim()]
    is_wide = any(value.dtype == torch.float64 or value.is_complex() for value in values)
    return not is_wide and len({value.device for value in values}) <= 1


def resized(build: Builder, node: Node, axis: int, new: Swaps, start: int, width: Size) -> Node:
    """`node` again, for `width` classes from `start` on, with `new` operands."""
    args = list[object](map_arg(node.args, lambda x: new.get(x, x)))
    kwargs = map_arg(node.kwargs, lambda x: new.get(x, x))
    if node.target is PLACE:
        args[3:] = start, width
    elif nodes.op_name(node).removeprefix("aten.") in _TAKES_SIZES:
        sizes = argument(node, 1, "size")
        args[1] = sizes = [*sizes[:axis], width, *sizes[axis + 1 :]]
        if node.target in _RESHAPES:
            return build.view(new[node.all_input_nodes[0]], sizes)
    return build(node.target, *args, **kwargs)  # type: ignore[arg-type]


def reduced_dims(node: Node) -> list[int]:
    """The dimensions of its first operand that a reduction or a loss works along, if it is one."""
    rank = len(shape(node.all_input_nodes[0])) if node.all_input_nodes else 0
    if node.target in (*SUMS, aten.logsumexp.default):
        dims = argument(node, 1, "dim") or range(rank)
    elif node.target in (MOMENTS, aten.gather.default, *SOFTMAXES):
        dims = [node.args[1]]
    else:
        dims = [node.args[2]] if node.target is PICK else [1] if node.target in NLL else []
    return sorted(dim % rank for dim in dims) if rank else []


def is_head(node: Node, axis: int) -> bool:
    """Whether it is a matmul that gives far more classes than it is given features."""
    is_product = node.target in PRODUCTS and axis == 1
    return is_product and _is_far_wider(shape(node)[1], shape(argument(node, -1))[0])


def _is_far_wider(classes: Size, features: Size) -> bool:
    return isinstance(classes, int) and isinstance(features, int) and classes >= 2 * features


def bytes_of(node: Node, axis: int, shapes: Shapes) -> int:
    rows = product(size for dim, size in enumerate(shape(node)) if dim != axis)
    likely = rows if isinstance(rows, int) else max(shapes.hint(rows), _LIKELY_ROWS)
    return likely * shapes.hint(shape(node)[axis]) * int(traced(node).element_size())


def is_large(node: Node, axis: int, shapes: Shapes) -> bool:
    return isinstance(shape(node)[axis], int) and bytes_of(node, axis, shapes) >= _WORTH_SLICING


@dataclass
class Region:
    """Connected tensors that have an axis of classes, and whatever reads them."""

    axes: dict[Node, int] = field(default_factory=dict)  # Of its tensors and their operands.
    members: dict[Node, None] = field(default_factory=dict)  # Those that can be made in slices.

    def grow(self, seed: Node, axis: int) -> None:
        pending = [(seed, axis)]
        while pending:
            node, axis = pending.pop()
            if node in self.axes:
                continue
            self.axes[node] = axis
            if node is not seed and product(shape(node)) == shape(node)[axis]:
                continue  # A bias, or the classes' weights.
            if (operands := operand_axes(node, axis)) is not None or is_head(node, axis):
                self.members[node] = None
            pending += [*(operands or {}).items(), *followers(node, axis)]

    def readers(self) -> Iterator[tuple[Node, Node]]:
        """Each node outside that reads one of the tensors, with that tensor."""
        for user, node in ((user, x) for x in self.members for user in x.users):
            operands = operand_axes(user, self.axes[user]) if user in self.members else None
            if (operands or {}).get(node) != self.axes[node]:
                yield user, node


def followers(node: Node, axis: int) -> Iterator[tuple[Node, int]]:
    """The users that keep the classes apart, each with where it has them."""
    for user in node.users:
        for own, size in enumerate(shape(user)):
            if size == shape(node)[axis] and (operand_axes(user, own) or {}).get(node) == axis:
                yield user, own


def is_gradient_product(user: Node, node: Node, axis: int) -> bool:
    """Whether `user` is a matmul of `node` with something narrow, as the head's gradients are."""
    if user.target is not aten.mm.default or user.args[0] is user.args[1]:
        return False
    sizes = [*shape(user.all_input_nodes[0]), shape(user)[1]]
    return _is_far_wider(shape(node)[axis], sizes[2 if user.args[0] is node else 0])


def ancestors(start: Iterable[Node], within: Collection[Node]) -> set[Node]:
    """Those of `start`, and of what it is computed from, that can be reached `within`."""
    inside = functools.partial(filter, within.__contains__)
    return nodes.reached(inside(start), lambda node: inside(node.all_input_nodes))


def descendants(start: Iterable[Node]) -> set[Node]:
    return nodes.reached(start, lambda node: node.users)
