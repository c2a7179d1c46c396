"""Follows the rows through each of Dynamo's operators that treats every row on its own.

    q = linear(x, w)                 # (batch, length, 512):     axes -3 and -2
    q = q.view(batch, length, 4, -1) #                           axes -4 and -3
    q = q.transpose(1, 2)            # (batch, 4, length, 128):  axes -4 and -2

An operator with no rule here is taken to mix the rows. Rules read traced shapes, never values.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ....kernels.ir import Size
from ....kernels.ir.sizes import product
from ...graph import match
from ...graph.nodes import argument, fake_value, is_tensor, shape_of, tensors_of
from ...graph.scopes import reads_values
from .axes import Axes, Grid, size_at

POINTWISE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "reciprocal", "abs", "sign"),
    *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tanh", "erf"),
    *("sigmoid", "log_sigmoid", "silu", "gelu", "relu", "relu6", "leaky_relu", "elu", "selu"),
    *("softplus", "mish", "hardtanh", "hardswish", "hardsigmoid", "nan_to_num"),
    *("clamp", "clamp_min", "clamp_max", "clip", "minimum", "maximum", "lerp", "addcmul"),
    *("where", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "invert"),
    *("logical_and", "logical_or", "logical_not"),
    *("cast", "double", "long", "int", "bool", "copy", "detach", "dropout"),
}
LOSSES = ("cross_entropy", "nll_loss")
PRODUCTS = ("linear", "matmul", "mm", "addmm")
# For each operator that works along some dimensions: where `dim` is, and its default.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min", "argmax"), (1, None)),
    **dict.fromkeys(("var", "std", "logsumexp", "softmax", "log_softmax", "cumsum"), (1, None)),
    **dict.fromkeys(("narrow", "select", "gather"), (1, None)),
    **dict.fromkeys(("norm", "linalg_vector_norm", "repeat_interleave"), (2, None)),
    **dict.fromkeys(("unbind", "cat", "concat", "stack"), (1, 0)),
    **dict.fromkeys(("split", "chunk"), (2, 0)),
    **dict.fromkeys(("glu", "npu_swiglu"), (1, -1)),
    "take_along_dim": (2, None),
    "normalize": (2, 1),
}
_WHOLE = slice(None)


class MethodCall(NamedTuple):
    """Such as `.reshape([1, -1, 4, 128])`."""

    name: str
    argument: Any


@dataclass(frozen=True)
class RowWise:
    """How one node works on packed operands."""

    axes: Axes | None  # Of its result or results. None for a loss that is summed up.
    operands: Mapping[Node, Axes]  # Those that differ from row to row.
    # What to call on the packed operand instead, if the node's arguments name the batch's sizes.
    packed_call: MethodCall | None = None


def kind_of(node: Node) -> str:
    """`match.kind`, but the same for `mul_` as for `mul`."""
    kind = match.kind(node) or ""
    return kind if kind in POINTWISE else kind.removesuffix("_")


def value_operands(node: Node) -> list[Node]:
    """The tensors whose values it reads, and not those that give only a type or a shape."""
    if not reads_values(node):
        return []
    if match.kind(node) in ("cast", "reshape", "expand"):
        return node.all_input_nodes[:1]
    return [x for x in node.all_input_nodes if tensors_of(x)]


def rule_for(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    """`source` is an operand that has the rows at `axes`. None if the node may mix them."""
    kind = kind_of(node)
    values = [*tensors_of(node), *tensors_of(source)]
    if node.kwargs.get("out") is not None or len({x.device for x in values}) != 1:
        return None
    if kind not in _RULES or not is_tensor(source):
        return None
    rule = _RULES[kind](node, source, axes, grid)
    return rule if rule and _fits(rule, node, grid) else None


def _fits(rule: RowWise, node: Node, grid: Grid) -> bool:
    """Whether each result has all the rows, and each operand has or broadcasts them."""
    if rule.axes:
        for axis, size in rule.axes.sizes(grid).items():
            if any(size_at(shape_of(result), axis) != size for result in tensors_of(node)):
                return False
    for operand, axes in rule.operands.items():
        if not is_tensor(operand):
            return False
        for axis, size in axes.sizes(grid).items():
            if size_at(shape_of(operand), axis) not in (1, size):
                return False
    return True


def _varying(operands: Sequence[Node], axes: Axes) -> dict[Node, Axes]:
    """Those that differ from row to row. The others broadcast over packed rows as they are."""

    def varies(operand: Node) -> bool:
        return any(size_at(shape_of(operand), axis) != 1 for axis in axes.dims)

    return dict.fromkeys(filter(varies, operands), axes)


# The rules. Each is called as `rule_for` is.


def _pointwise(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    operands = value_operands(node)
    if not is_tensor(node) or not all(map(is_tensor, operands)):
        return None
    if kind_of(node) == "dropout" and dropout_rate(node) is None:
        return None
    return RowWise(axes, _varying(operands, axes))


def dropout_rate(node: Node) -> float | None:
    """0 outside training. None unless it is a constant below 1, and the result is a new tensor."""
    rate = argument(node, 1, "p", 0.5)
    is_training = argument(node, 2, "training", node.kwargs.get("train", True))
    if is_training is False:
        return 0.0
    if is_training is not True or match.is_in_place(node):
        return None
    return float(rate) if isinstance(rate, float | int) and rate < 1 else None


def _on_last_axes(node: Node, source: Node, axes: Axes, count: int) -> RowWise | None:
    """For an operator that mixes the last `count` axes of its first operand, and has weights."""
    others = [*node.args[1:], *node.kwargs.values()]
    if node.args[:1] == (source,) and source not in others and max(axes.dims) < -count:
        return RowWise(axes, {source: axes})
    return None


def _linear(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    bias = argument(node, 2, "bias")
    has_plain_bias = bias is None or len(shape_of(bias)) == 1
    if has_plain_bias and len(shape_of(argument(node, 1, "weight"))) == 2:
        return _on_last_axes(node, source, axes, 1)
    return None


def _norm(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    normalised = fake_value(argument(node, 1, "normalized_shape"))
    if isinstance(normalised, Tensor):  # torch_npu's takes the weight there.
        normalised = normalised.shape
    if isinstance(normalised, Sequence):
        return _on_last_axes(node, source, axes, len(normalised))
    return None


def _rotary(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    return _pointwise(node, source, axes, grid) if -1 not in axes.dims else None


def _matmul(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    operand_count = 3 if kind_of(node) == "addmm" else 2
    if len(node.args) != operand_count or match.is_in_place(node):
        return None
    *bias, left, right = node.args
    weight = right if source is left else left
    if source not in (left, right) or weight in (source, *bias):
        return None
    summed_axis = -1 if source is left else -2
    if summed_axis in axes.dims:
        return None
    if len(shape_of(weight)) != 2 or len(shape_of(source)) < 2:
        return None
    return RowWise(axes, {source: axes, **_varying(bias, axes)})  # type: ignore[arg-type]


def _along(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    """For an operator with a `dim`, which must be none of the axes of the rows."""
    kind = kind_of(node)
    position, default = _ALONG[kind]
    given = argument(node, position, "dim", node.kwargs.get("axis", default))
    if kind in ("max", "min") and is_tensor(given):
        return _pointwise(node, source, axes, grid)
    dims = list(given) if isinstance(given, list | tuple) else [given]
    if not dims or any(type(dim) is not int for dim in dims):
        return None

    # `cat` passes over an empty vector, with which a cache begins.
    operands = [x for x in value_operands(node) if shape_of(x) != (0,)]
    if kind == "cat" and shape_of(node) == shape_of(source) and operands == [source]:
        return RowWise(axes, {source: axes})

    rank = len(shape_of(source))
    result_rank = tensors_of(node)[0].dim()
    larger_rank = max(rank, result_rank)
    dims = [dim % larger_rank - larger_rank for dim in dims]
    if result_rank > rank:  # A stack. The axes before the new one lie further from the end.
        moved = axes.moved(lambda axis: axis - 1 if axis <= dims[0] else axis)
    elif set(dims) & set(axes.dims):
        return None
    elif result_rank < rank:
        moved = _after_dropping(axes, dims)
    else:
        moved = axes
    if any(len(shape_of(x)) != rank for x in operands):
        return None
    return RowWise(moved, _varying(operands, axes))


def _after_dropping(axes: Axes, dropped: Sequence[int]) -> Axes:
    """An axis comes one nearer the end for each later one that is dropped."""
    return axes.moved(lambda axis: axis + len([dim for dim in dropped if dim > axis]))


def _permuted(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    rank = len(shape_of(source))
    given: Any = node.args[1:]
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = given[0]
    if node.kwargs or any(type(dim) is not int for dim in given) or match.is_in_place(node):
        return None
    order = list(range(-rank, 0))
    if kind_of(node) == "permute":
        order = [order[dim] for dim in given]
    else:
        a, b = given or (0, -1)
        order[a], order[b] = order[b], order[a]
    return RowWise(axes.moved(lambda axis: order.index(axis) - rank), {source: axes})


def _reshaped(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    """An axis survives a reshape if the result has one of its size after the same outer size.

    The *outer size* is the product of the sizes before an axis. The batch and the positions may
    also merge into one axis, as in `flatten(0, 1)`, or come out of one.
    """
    if not match.is_reshape(node):
        return None
    before = shape_of(source)
    after = shape_of(node)
    outer_of_batch = product(before[: axes.dims[0]])
    outer_if_adjacent = product((outer_of_batch, grid.batch))
    if axes.batch is None:
        outer_of_positions = outer_if_adjacent
    else:
        outer_of_positions = product(before[: axes.position])

    # By its outer size and its own.
    result_axes = {(product(after[:axis]), after[axis]): axis for axis in range(-len(after), 0)}
    batch = result_axes.get((outer_of_batch, grid.batch))
    position = result_axes.get((outer_of_positions, axes.length))
    merged = result_axes.get((outer_of_batch, product((grid.batch, axes.length))))
    if grid.batch != 1 and batch and position:
        moved = axes._replace(batch=batch, position=position)
    elif merged and outer_of_positions == outer_if_adjacent:
        moved = axes._replace(batch=None, position=merged)
    else:
        return None
    return _with_sizes("reshape", after, moved, {source: axes})


def _expanded(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    return _with_sizes("expand", shape_of(node), axes, {source: axes})


def _with_sizes(
    method: str, shape: Sequence[Size], axes: Axes, operands: dict[Node, Axes]
) -> RowWise | None:
    """A call of `method` with the packed form of `shape`, whose other sizes must be fixed."""
    sizes = list(shape)
    for axis in axes.dims:
        sizes[axis] = -1 if axis == axes.position else 1
    if all(isinstance(size, int) and size != 0 for size in sizes):
        return RowWise(axes, operands, MethodCall(method, sizes))
    return None


def full_index(index: object, rank: int) -> list[Any] | None:
    """An index of numbers, slices and new axes, with an item for every axis. None for any other."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(x is None or x is ... or type(x) in (int, slice) for x in items):
        return None
    given = [x for x in items if x is not None and x is not ...]
    rest = [_WHOLE] * (rank - len(given))
    if ... not in items:
        return items + rest
    ellipsis = items.index(...)
    return items[:ellipsis] + rest + items[ellipsis + 1 :]


def _indexed(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    rank = len(shape_of(source))
    items = full_index(node.args[1], rank)
    if items is None or node.args[0] is not source:
        return None
    # For each axis of the source, and for each of the result, the position of its item.
    source_items = [position for position, item in enumerate(items) if item is not None]
    result_items = [position for position, item in enumerate(items) if type(item) is not int]
    if any(source_items[axis] not in result_items for axis in axes.dims):
        return None
    moved = axes.moved(lambda axis: result_items.index(source_items[axis]) - len(result_items))

    positions = items[source_items[axes.position]]
    length = shape_of(node)[moved.position]
    if length != shape_of(source)[axes.position]:
        is_merged = axes.batch is None and grid.batch != 1
        if is_merged or length in (0, 1):
            return None
        window = (*axes.window, (positions.start, positions.stop, positions.step))
        moved = moved._replace(length=length, window=window)
    for axis in axes.dims:
        items[source_items[axis]] = _WHOLE  # The gather has cut the window out already.
    return RowWise(moved, {source: axes}, MethodCall("__getitem__", tuple(items)))


def _loss(node: Node, source: Node, axes: Axes, grid: Grid) -> RowWise | None:
    labels = argument(node, 1, "target")
    rank = len(shape_of(source))
    classes = 1 - rank
    if argument(node, 0, "input") is not source or rank < 2 or classes in axes.dims:
        return None
    if not is_tensor(labels) or fake_value(labels).dtype != torch.int64:
        return None
    moved = _after_dropping(axes, [classes])
    return RowWise(moved if shape_of(node) else None, {source: axes, labels: moved})


def is_one_of_several(node: Node) -> bool:
    """Whether it takes one result of a call that has several."""
    return node.target is operator.getitem and isinstance(fake_value(node.args[0]), tuple | list)


_RULES: dict[str, Callable[[Node, Node, Axes, Grid], RowWise | None]] = {
    **dict.fromkeys(POINTWISE, _pointwise),
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys(("layer_norm", "rms_norm", "npu_rms_norm"), _norm),
    **dict.fromkeys(("matmul", "mm", "addmm"), _matmul),
    **dict.fromkeys(("transpose", "permute", "t"), _permuted),
    **dict.fromkeys(LOSSES, _loss),
    "linear": _linear,
    "npu_rotary_mul": _rotary,
    "reshape": _reshaped,
    "expand": _expanded,
    "getitem": _indexed,
}
