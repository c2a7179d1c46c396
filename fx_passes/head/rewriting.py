"""Rewrites a softmax over many classes, with what reads it, in terms of each row's statistics.

Cross-entropy, a token's log-probability and an entropy all become picks and sums of the scores, and
their gradients become pointwise in the scores:

    y = log_softmax(x)                      peak, total, _ = softmax_moments(x)
    loss = gather(y, label)                 loss = pick(x, label) - peak - log(total)
    dy = scatter_add(zeros, label, g)       dy = place(g, label)
    dx = log_softmax_backward(dy, y)        dx = dy - exp(x - peak) * (g / total)
"""

from torch.fx import Graph, Node

from ...kernels.ir import expr as ex
from ..graph import Builder, Context, nodes
from ..graph.match import is_cast, kind, source
from ..graph.nodes import argument, aten, fake_value, is_tensor, packet_of
from ..npu import matmuls
from ..ops.class_scores import COUNTED, PLACE
from . import picks
from .algebra import FLOAT, Algebra, Softmax, keepdim_shape, unwrapped
from .region import (
    NLL,
    SOFTMAX_GRADIENTS,
    SOFTMAXES,
    SUMS,
    Region,
    followers,
    is_product,
    reduced_dims,
    shape,
)

Softmaxes = dict[Node, int]  # Each softmax, log_softmax or logsumexp, with its axis.

MANY_CLASSES = 512
_NORMALISERS = (*SOFTMAXES, aten.logsumexp.default)
_SIZE_QUERIES = (aten.sym_size, aten.sym_numel)


def find_softmaxes(graph: Graph, context: Context) -> Softmaxes:
    """Those over many classes that the forward only sums or picks from."""
    candidates = [node for node in graph.nodes if node.target in _NORMALISERS]
    if not candidates:
        return {}
    backward = nodes.backward_of(graph)
    softmaxes = {}
    for node in candidates:
        axis = None if node in backward else _class_axis(node, context)
        if axis is not None and _is_part_of_a_loss(node, axis, backward):
            softmaxes[node] = axis
    # A region has one axis of classes. Sinkhorn's scores, or CLIP's, are normalised along two.
    axes = region_around(softmaxes).axes
    has_one_axis = all(axes[node.all_input_nodes[0]] == axis for node, axis in softmaxes.items())
    return softmaxes if has_one_axis else {}


def region_around(softmaxes: Softmaxes) -> Region:
    """The tensors with an axis of classes on both sides of each, and of its gradient."""
    region = Region()
    for node, axis in softmaxes.items():
        region.grow(node.all_input_nodes[0], axis)
        if node.target in SOFTMAXES:
            region.grow(node, axis)
    for x, axis in list(region.axes.items()):
        for user in x.users:
            if _is_softmax_gradient(user, axis):
                region.grow(user, axis)
                region.grow(user.all_input_nodes[0], axis)
    return region


def rewrite(graph: Graph, softmaxes: Softmaxes) -> None:
    existing = set(graph.nodes)
    rewriter = _Rewriter(graph, softmaxes)
    rewriter.run()
    added = [node for node in graph.nodes if node not in existing]
    nodes.remove_unused(graph, [*rewriter.replaced, *added])


def _class_axis(node: Node, context: Context) -> int | None:
    """The axis that the node normalises, if it has enough classes to be worth rewriting."""
    scores = node.all_input_nodes[0]
    dims = reduced_dims(node)
    if len(dims) != 1 or len(shape(scores)) < 2 or 0 in shape(scores):
        return None
    if context.shapes.hint(shape(scores)[dims[0]]) < MANY_CLASSES:
        return None
    value = fake_value(scores)
    # Without kernels, torch's fused operators are better than ours.
    return dims[0] if value.dtype in picks.TYPES and context.has_kernels(value.device) else None


def _is_part_of_a_loss(node: Node, axis: int, backward: set[Node]) -> bool:
    if node.target in SOFTMAXES:
        return _is_only_reduced(node, axis, backward)
    # A `logsumexp` is, if its scores come from a head or are picked from.
    region = Region()
    region.grow(node.all_input_nodes[0], axis)
    is_picked = any(user.target is aten.gather.default for x in region.axes for user in x.users)
    return is_picked or any(map(is_product, region.axes))


def _is_only_reduced(softmax: Node, axis: int, backward: set[Node]) -> bool:
    """Whether every path from it through the forward ends in a sum or a pick."""
    pending = [(softmax, axis)]
    seen = set[Node]()
    while pending:
        x, axis = pending.pop()
        next_axes = dict(followers(x, axis))
        for user in x.users.keys() - backward - seen:
            if user in next_axes:
                seen.add(user)
                pending.append((user, next_axes[user]))
            elif not _reduces(user, x, axis):
                return False
    return True


def _reduces(user: Node, x: Node, axis: int) -> bool:
    if packet_of(user) in _SIZE_QUERIES:
        return True
    if user.target in SUMS:
        return axis in reduced_dims(user)
    return user.args[0] is x and picks.is_pick(user, axis)


def _is_softmax_gradient(node: Node, axis: int) -> bool:
    return node.target in SOFTMAX_GRADIENTS and argument(node, 2, "dim") % len(shape(node)) == axis


class _Rewriter:
    def __init__(self, graph: Graph, softmaxes: Softmaxes) -> None:
        self.replaced: list[Node] = []
        self._graph = graph
        self._softmaxes = softmaxes
        self._algebra = Algebra(nodes.backward_of(graph))
        self._from_softmaxes = nodes.descendants(softmaxes)
        self._totals: dict[Node, Softmax] = {}  # By the node that stands in for a `logsumexp`.
        self._axes = region_around(softmaxes).axes
        self._has_probabilities = any(
            x.target in (aten._softmax.default, aten.exp.default) for x in self._axes
        )

    def run(self) -> None:
        axes = self._axes
        # Noted first, as rewriting changes the operands.
        operand_axes = {}
        for x, axis in axes.items():
            for user in x.users:
                if user.args and user.args[0] is x:
                    operand_axes[user] = axis
        for node in [node for node in self._graph.nodes if node in axes or node in operand_axes]:
            if node.op == "call_function" and not node._erased:
                self._visit(node, axes.get(node), operand_axes.get(node))

    def _visit(self, node: Node, axis: int | None, operand_axis: int | None) -> None:
        """The axes say where the classes are in its result and in its first operand, if at all."""
        build = Builder(node)
        if packet_of(node) in _SIZE_QUERIES:  # Asking must not force a tensor into memory.
            if isinstance(size := nodes.add_size(node, fake_value(node)), Node):
                nodes.replace(node, size)
        elif node in self._softmaxes:
            self._softmax(build, node, self._softmaxes[node])
        elif node.target is aten.matmul.default and is_product(node) and axis is not None:
            matmuls.flatten(node)
        elif node.target is aten.matmul_backward.default and operand_axis is not None:
            if len(shape(argument(node, 2))) == 2:
                matmuls.split_gradient(node)
        elif operand_axis is not None and picks.is_pick(node, operand_axis):
            self._pick(build, node, operand_axis)
        elif operand_axis is not None and node.target in SUMS:
            self._sum(build, node, operand_axis)
        elif axis is not None and (new := self._pointwise_form(build, node, axis)):
            self._replace(node, new)

    def _replace(self, old: Node, new: Node) -> None:
        """Nothing is erased yet: a statistic that is unused now may be wanted later."""
        old.replace_all_uses_with(Builder(old).like(old, new))
        self.replaced.append(old)

    def _softmax(self, build: Builder, node: Node, axis: int) -> None:
        scores = node.all_input_nodes[0]
        if node.target in SOFTMAXES:
            softmax = self._algebra.log_softmax(build, scores, axis)
            result = self._algebra.log_probabilities(build, softmax)
            if node.target is aten._softmax.default:
                result = build(aten.exp.default, result)
        else:
            softmax = self._algebra.statistics(build, scores, axis)
            result = build(aten.add.Tensor, softmax.peak, softmax.log_total)
            self._totals[result] = softmax
        self._replace(node, result)

    def _pick(self, build: Builder, node: Node, axis: int) -> None:
        x = node.all_input_nodes[0]
        if node.target in NLL:
            self._nll_loss(build, node, x)
            return
        if node.target is aten.gather.default:
            given = argument(node, 2, "index")
        else:
            given = picks.indexed_labels(build, node, x)
        # `gather` allows fewer labels than rows, so two dynamic lengths are not known to agree.
        label = build.fitted(given, keepdim_shape(x, axis))
        counted = build(COUNTED, label, build.extent(x, axis), None)
        picked = build(aten.mul.Tensor, self._algebra.pick(build, x, label, axis), counted)
        self._replace(node, build.fitted(picked, fake_value(given).shape))

    def _nll_loss(self, build: Builder, node: Node, x: Node) -> None:
        target, weights, reduction, ignored = (argument(node, at) for at in range(1, 5))
        rows = picks.nll_rows(build, x, target, weights, ignored)
        loss = rows.loss(build, self._algebra.pick(build, x, rows.label, 1))
        total_weight = build(aten.sum.default, rows.weight)
        if reduction == picks.NO_REDUCTION:
            total_weight = build(aten.zeros_like.default, total_weight)
        else:
            loss = build(aten.sum.default, loss)
        if reduction == picks.MEAN:
            loss = build(aten.div.Tensor, loss, total_weight)
        results = loss, total_weight
        for item in list(node.users):
            self._replace(item, results[argument(item, 1, "index")])

    def _sum(self, build: Builder, node: Node, axis: int) -> None:
        x = node.all_input_nodes[0]
        dims = reduced_dims(node)
        is_float = all(fake_value(value).dtype in picks.TYPES for value in (x, node))
        if node not in self._from_softmaxes or not is_float or axis not in dims:
            return
        if total := self._algebra.closed_sum(build, x, axis):
            if len(dims) > 1:
                total = build(aten.sum.dim_IntList, total, dims, True)
            self._replace(node, total)

    def _pointwise_form(self, build: Builder, node: Node, axis: int) -> Node | None:
        """The node again, in a form that treats each class alone. None if it needs no other."""
        if _is_softmax_gradient(node, axis):
            return self._softmax_gradient(build, node, axis)
        if softmax := self._normalised_by_hand(node, axis):
            return self._algebra.log_probabilities(build, softmax)
        if picks.is_one_hot(node, axis):
            value, label = picks.one_hot(build, node, axis)
            return build(PLACE, value, label, axis, 0, build.extent(node, axis))
        return None

    def _softmax_gradient(self, build: Builder, node: Node, axis: int) -> Node:
        grad = build.cast(argument(node, 0), FLOAT)
        y = build.cast(argument(node, 1), FLOAT)
        if node.target is aten._softmax_backward_data.default:
            total = self._algebra.sum(build, build(aten.mul.Tensor, grad, y), axis)
            return build(aten.mul.Tensor, y, build(aten.sub.Tensor, grad, total))
        total = self._algebra.sum(build, grad, axis)
        shares = None
        if not self._has_probabilities:  # If the graph has them, their exponential is shared.
            shares = self._algebra.scaled_probabilities(build, y, total, axis)
        if shares is None:
            shares = build(aten.mul.Tensor, build(aten.exp.default, y), total)
        return build(aten.sub.Tensor, grad, shares)

    def _normalised_by_hand(self, node: Node, axis: int) -> Softmax | None:
        """The softmax of `x`, if `node` is `x - x.logsumexp(axis, keepdim=True)`."""
        if node.target is not aten.sub.Tensor or node.kwargs or not all(map(is_tensor, node.args)):
            return None
        x = argument(node, 0)
        total = argument(node, 1)
        softmax = self._totals.get(source(total, _keeps_values))
        if softmax is None or unwrapped(x) is not softmax.scores or softmax.axis != axis:
            return None
        return softmax if shape(total) == ex.resized(shape(x), axis, 1) else None


def _keeps_values(node: Node) -> bool:
    return is_cast(node) or kind(node) in ("reshape", "detach", "copy")
