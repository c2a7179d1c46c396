"""Follows the axis of the classes through the operators that treat each class on its own.

    logits = hidden @ weight.T             # [rows, classes]: axis 1
    logits = logits.view(2, -1, classes)   # axis 2
    scores = logits[:, :-1] / 0.7          # axis 2

Some classes of `scores` can be had from the same classes of `logits`, and those from some rows of
`weight`. All that is connected in this way is one *region*.
"""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ...kernels.ir import Size
from ...kernels.ir.sizes import Shapes, product
from ..graph import Builder, kind, nodes
from ..graph.nodes import argument, aten, fake_value, packet_of, size_of
from ..lowering import rules
from ..ops.class_scores import CENTRED, MOMENTS, PICK, PLACE

SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
SOFTMAX_GRADIENTS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
NLL = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
NLL_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
SUMS = (aten.sum.default, aten.sum.dim_IntList)
PRODUCTS = (aten.mm.default, aten.addmm.default)

_RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
_TAKES_SIZES = (
    aten.view,
    aten._unsafe_view,
    aten.expand,
    aten.slice_backward,
    aten.select_backward,
)
# For each operator that cuts or joins along one dimension, where that is among its arguments.
_DIM_AT = {
    aten.slice: 1,
    aten.select: 1,
    aten.cat: 1,
    aten.stack: 1,
    aten.unbind: 1,
    aten.split: 2,
    aten.split_with_sizes: 2,
    aten.slice_backward: 2,
    aten.select_backward: 2,
}
# They rearrange elements, and compute nothing.
MOVES = frozenset([*_DIM_AT, *(op.overloadpacket for op in _RESHAPES), *nodes.PERMUTES])

_WORTH_SLICING = 2**25  # Bytes of scores.
_LIKELY_ROWS = 1024  # When their number is dynamic, the first batch may be far from the largest.


@dataclass
class Region:
    """Connected tensors that have an axis of classes."""

    axes: dict[Node, int] = field(default_factory=dict)  # Of its tensors and their operands.
    members: dict[Node, None] = field(default_factory=dict)  # Those that can be made in slices.
    is_sample: bool = False  # A shrunken head is treated as the real one is, whatever its size.

    def grow(self, seed: Node, axis: int) -> None:
        """Take in `seed`, which has its classes along `axis`, and all that is connected to it."""
        pending = [(seed, axis)]
        while pending:
            node, axis = pending.pop()
            if node in self.axes:
                continue
            self.axes[node] = axis
            if node is not seed and product(shape(node)) == shape(node)[axis]:
                continue  # A bias, or the classes' weights.
            operands = operand_axes(node, axis)
            if operands is not None or self._is_head(node, axis):
                self.members[node] = None
            if operands:
                pending += operands.items()
            pending += followers(node, axis)

    def readers(self) -> Iterator[tuple[Node, Node]]:
        """Each node that reads a member other than class by class, with that member."""
        for member in self.members:
            for user in member.users:
                is_by_class = user in self.members and _keeps_classes(
                    user, self.axes[user], member, self.axes[member]
                )
                if not is_by_class:
                    yield user, member

    def is_large(self, node: Node, shapes: Shapes) -> bool:
        """Whether it is worth slicing, and has a fixed number of classes to slice."""
        axis = self.axes[node]
        if not isinstance(shape(node)[axis], int):
            return False
        return self.is_sample or likely_bytes(node, axis, shapes) >= _WORTH_SLICING

    def is_gradient_product(self, user: Node, node: Node) -> bool:
        """Whether `user` is a matmul of `node` with something narrow, as a head's gradients are."""
        if user.target is not aten.mm.default or user.args[0] is user.args[1]:
            return False
        features = shape(user)[1 if user.args[0] is node else 0]
        return self._is_far_wider(shape(node)[self.axes[node]], features)

    def _is_head(self, node: Node, axis: int) -> bool:
        """Whether it is a matmul that gives far more classes than it is given features."""
        if node.target not in PRODUCTS or axis != 1:
            return False
        features, classes = shape(argument(node, -1))
        return self._is_far_wider(classes, features)

    def _is_far_wider(self, classes: Size, features: Size) -> bool:
        if not (isinstance(classes, int) and isinstance(features, int)):
            return False
        return self.is_sample or classes >= 2 * features


def regions_of(graph: Graph, is_sample: bool = False) -> list[Region]:
    """The tensors around each rewritten softmax, if they can be computed at another time."""
    regions: list[Region] = []
    for node in graph.nodes:
        axis = _class_axis_read_by(node)
        if axis is None:
            continue
        scores = node.all_input_nodes[0]
        if not any(scores in region.axes for region in regions):
            regions.append(Region(is_sample=is_sample))
            regions[-1].grow(scores, axis)
    changed = nodes.written_in(graph) if regions else set()

    def reads_what_changes(region: Region) -> bool:
        operands = (x for member in region.members for x in member.all_input_nodes)
        return any(nodes.storage_root(operand) in changed for operand in operands)

    return [region for region in regions if not reads_what_changes(region)]


def _class_axis_read_by(node: Node) -> int | None:
    """Where its operand has the classes, if it is an operator of a rewritten softmax."""
    if node.target in (MOMENTS, PICK):
        return reduced_dims(node)[0]
    if node.target is CENTRED:
        scores, peak = node.all_input_nodes
        for dim, (size, peak_size) in enumerate(zip(shape(scores), shape(peak))):
            if size != peak_size:
                return dim
    return None


def tensor_of(node: Node) -> Tensor | None:
    """Its fake value; for a `split`, the first."""
    value = fake_value(node)
    if isinstance(value, list | tuple) and value:
        value = value[0]
    return value if isinstance(value, Tensor) and value.layout == torch.strided else None


def shape(node: Node) -> tuple[Size, ...]:
    value = tensor_of(node)
    return () if value is None else tuple(map(size_of, value.shape))


def likely_bytes(node: Node, axis: int, shapes: Shapes) -> int:
    """The size of a tensor that has its classes along `axis`, in a typical batch."""
    rows = product(size for dim, size in enumerate(shape(node)) if dim != axis)
    likely_rows = rows if isinstance(rows, int) else max(shapes.hint(rows), _LIKELY_ROWS)
    return likely_rows * shapes.hint(shape(node)[axis]) * int(fake_value(node).element_size())


def followers(node: Node, axis: int) -> Iterator[tuple[Node, int]]:
    """The users that keep the classes apart, each with where it has them."""
    classes = shape(node)[axis]
    for user in node.users:
        for dim, size in enumerate(shape(user)):
            if size == classes and _keeps_classes(user, dim, node, axis):
                yield user, dim


def _keeps_classes(node: Node, axis: int, operand: Node, operand_axis: int) -> bool:
    """Whether a slice of `node` along `axis` needs only that of `operand` along `operand_axis`."""
    operands = operand_axes(node, axis)
    return operands is not None and operands.get(operand) == operand_axis


def operand_axes(node: Node, axis: int) -> dict[Node, int] | None:
    """Where the classes are in the operands that have them, given where they are in the result.

    None unless a slice of the result can be had from the same slice of those operands.
    """
    if tensor_of(node) is None or not nodes.is_pure(node) or node.op != "call_function":
        return None
    if node.target is PLACE:
        return {} if node.args[2] == axis else None
    if node.target is operator.getitem:
        several = node.all_input_nodes[0]
        return {several: axis} if packet_of(several) in _DIM_AT else None
    if node.target in _RESHAPES:
        return _through_reshape(node, axis)
    if packet_of(node) in nodes.PERMUTES:
        return {node.all_input_nodes[0]: nodes.order_of(node)[axis]}
    if packet_of(node) in _DIM_AT:
        return _through_cut_or_join(node, axis)
    return _through_broadcast(node, axis) if _is_pointwise(node) else None


def _through_reshape(node: Node, axis: int) -> dict[Node, int] | None:
    """The operand's axis is the one of the same size, with as many elements after it."""
    operand = node.all_input_nodes[0]
    elements_after = product(shape(node)[axis + 1 :])
    for dim, size in enumerate(shape(operand)):
        if size == shape(node)[axis] and product(shape(operand)[dim + 1 :]) == elements_after:
            return {operand: dim}
    return None


def _through_cut_or_join(node: Node, axis: int) -> dict[Node, int] | None:
    """Such an operator may drop the dimension that it works along, or add it."""
    operands = [x for x in node.all_input_nodes if tensor_of(x) is not None]
    rank = len(shape(node))
    operand_rank = len(shape(operands[0]))
    dim = argument(node, _DIM_AT[packet_of(node)], "dim", 0) % max(rank, operand_rank)
    may_keep_all = packet_of(node) in (aten.slice, aten.slice_backward)
    if dim == axis and rank >= operand_rank and not may_keep_all:
        return None
    operand_axis = axis + operand_rank - rank if dim <= axis else axis
    classes = (shape(node)[axis],)
    if all(shape(x)[operand_axis : operand_axis + 1] == classes for x in operands):
        return dict.fromkeys(operands, operand_axis)
    return None


def _through_broadcast(node: Node, axis: int) -> dict[Node, int]:
    axes = {}
    for operand in node.all_input_nodes:
        dim = axis - len(shape(node)) + len(shape(operand))
        if shape(operand) and dim >= 0 and shape(operand)[dim] == shape(node)[axis]:
            axes[operand] = dim
    return axes


def _is_pointwise(node: Node) -> bool:
    if keeps_an_input(node):
        return False
    if node.all_input_nodes and not are_narrow_on_one_device(node.all_input_nodes[0], node):
        return False
    is_copy = kind(node) in ("copy", "detach", "expand")
    return is_copy or node.target is CENTRED or rules.is_listed(node.target, rules.ELEMENTWISE)


def keeps_an_input(node: Node) -> bool:
    """Whether it is a copy of an input, which is how a graph saves one that it then changes."""
    return node.target is aten.clone.default and node.all_input_nodes[0].op == "placeholder"


def are_narrow_on_one_device(a: Node, b: Node) -> bool:
    """Whether float32 holds both without loss. A tensor of one number does not count."""
    values = [value for value in map(tensor_of, (a, b)) if value is not None and value.dim()]
    is_wide = any(value.dtype == torch.float64 or value.is_complex() for value in values)
    return not is_wide and len({value.device for value in values}) <= 1


def is_product(node: Node) -> bool:
    """Whether it is a linear layer's matmul, which torch_npu may trace whole."""
    is_linear = node.target is aten.matmul.default and len(shape(node.all_input_nodes[-1])) == 2
    return is_linear or node.target in PRODUCTS


def resized(
    build: Builder, node: Node, axis: int, operands: Mapping[Node, Node], start: int, width: Size
) -> Node:
    """`node` again, for `width` classes from `start` on, with new `operands` for some old ones."""
    args = list[object](map_arg(node.args, lambda x: operands.get(x, x)))
    kwargs = map_arg(node.kwargs, lambda x: operands.get(x, x))
    if node.target is PLACE:
        args[3:] = start, width
    elif packet_of(node) in _TAKES_SIZES:
        sizes = list(argument(node, 1, "size"))
        sizes[axis] = width
        if node.target in _RESHAPES:
            return build.view(operands[node.all_input_nodes[0]], sizes)
        args[1] = sizes
    return build(node.target, *args, **kwargs)  # type: ignore[arg-type]


def reduced_dims(node: Node) -> list[int]:
    """The dimensions of its first operand that a reduction or a loss works along, if it is one."""
    rank = len(shape(node.all_input_nodes[0])) if node.all_input_nodes else 0
    if node.target in (*SUMS, aten.logsumexp.default):
        dims = argument(node, 1, "dim") or range(rank)
    elif node.target in (MOMENTS, aten.gather.default, *SOFTMAXES):
        dims = [node.args[1]]
    elif node.target is PICK:
        dims = [node.args[2]]
    elif node.target in NLL:
        dims = [1]
    else:
        dims = []
    return sorted(dim % rank for dim in dims) if rank else []
