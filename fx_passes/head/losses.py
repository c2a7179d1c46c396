"""Rewrites a softmax over many classes, with what reads it, so that only row statistics are saved.

Cross-entropy, a token's log-probability and an entropy all become picks and sums of the scores.
Their gradients become pointwise in the scores, which the backward is told to compute again.
"""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...kernels.ir import expr as ex
from ..graph import Builder, Context, nodes
from ..graph.match import is_cast, kind, source
from ..graph.nodes import argument, aten, is_tensor, packet_of, traced
from ..npu import matmuls
from ..ops.class_scores import CENTRED, COUNTED, MOMENTS, PICK, PLACE
from . import region
from .algebra import FLOAT, Algebra, Nodes, Softmax, narrow_shape, plain
from .region import NLL, NLL_GRADIENTS, SOFTMAX_GRADIENTS, SOFTMAXES, SUMS, Region, shape

_MANY_CLASSES = 512
_NONE, _MEAN = 0, 1  # ATen's codes for `reduction`.
_TYPES = (FLOAT, torch.float16, torch.bfloat16)
_SEEDS = (*SOFTMAXES, aten.logsumexp.default)
_RELABELS = ("reshape", "detach", "copy")
_SIZE_QUERIES = (aten.sym_size, aten.sym_numel)


def run(graph: Graph, context: Context) -> Graph:
    if not any(node.target in _SEEDS for node in graph.nodes):
        return graph
    backward, rewriter = _needing_tangents(graph), _Rewriter(graph)
    for node in graph.nodes:
        if node not in backward and (axis := _class_axis(node, backward, context)) is not None:
            rewriter.softmaxes[node] = axis
    if not rewriter.softmaxes:
        return graph
    existing = set(graph.nodes)
    rewriter.run()
    nodes.remove_unused(graph, [*rewriter.replaced, *(set(graph.nodes) - existing)])
    context.record(f"reduced {len(rewriter.softmaxes)} softmax(es) to statistics of each row")
    if context.phase == "joint":
        _choose_what_is_saved(graph, context)
    return graph


def _needing_tangents(graph: Graph) -> set[Node]:
    return region.descendants(nodes.tangents_of(graph)) - {graph.output_node()}


def _class_axis(node: Node, backward: set[Node], context: Context) -> int | None:
    """The axis of a softmax over many classes, if the forward only sums it or picks from it."""
    if node.target not in _SEEDS:
        return None
    scores, dims = node.all_input_nodes[0], region.reduced_dims(node)
    if len(dims) != 1 or len(shape(scores)) < 2 or 0 in shape(scores):
        return None
    # Without kernels, torch's fused operators are better than ours.
    value, is_many = traced(scores), context.shapes.hint(shape(scores)[dims[0]]) >= _MANY_CLASSES
    if not (is_many and value.dtype in _TYPES and context.has_kernels(value.device)):
        return None
    if node.target not in SOFTMAXES:
        around = Region()
        around.grow(scores, dims[0])
        is_picked = any(u.target is aten.gather.default for x in around.axes for u in x.users)
        return dims[0] if is_picked or any(map(_is_product, around.axes)) else None
    pending, seen = [(node, dims[0])], set[Node]()
    while pending:
        x, axis = pending.pop()
        following = dict(region.followers(x, axis))
        for user in x.users.keys() - backward - seen:
            if user in following:
                seen.add(user)
                pending.append((user, following[user]))
            elif not _consumes(user, x, axis):
                return None
    return dims[0]


def _is_product(node: Node) -> bool:
    is_linear = node.target is aten.matmul.default and len(shape(node.all_input_nodes[-1])) == 2
    return is_linear or node.target in region.PRODUCTS


def _consumes(user: Node, x: Node, axis: int) -> bool:
    if packet_of(user) in _SIZE_QUERIES:
        return True
    if user.target in SUMS:
        return axis in region.reduced_dims(user)
    return user.args[0] is x and _picks(user, axis)


def _picks(node: Node, axis: int) -> bool:
    """Whether it takes one class from each row of its first operand."""
    if getattr(traced(node.all_input_nodes[0]), "dtype", None) not in _TYPES:
        return False
    if node.target is aten.index.Tensor:
        return _indexes_rows(node, axis)
    if node.target not in (*NLL, aten.gather.default) or region.reduced_dims(node) != [axis]:
        return False
    if node.target in NLL:
        return isinstance(node.args[4], int) and len(shape(node.all_input_nodes[0])) > 1
    return shape(argument(node, 2, "index"))[axis : axis + 1] == (1,)


def _indexes_rows(node: Node, axis: int) -> bool:
    """Whether its indices are those of `x[torch.arange(len(x)), labels]`."""
    x, indices = shape(node.all_input_nodes[0]), argument(node, 1, "indices")
    if (len(x), len(indices), axis) != (2, 2, 1) or None in indices:
        return False
    is_range = indices[0].target is aten.arange.default
    return is_range and all((shape(n), traced(n).dtype) == (x[:1], torch.int64) for n in indices)


def _wrapped(build: Builder, node: Node, x: Node) -> Node:
    """The labels among such indices. A negative one counts from the end."""
    label = build(aten.unsqueeze.default, argument(node, 1, "indices")[1], 1)
    from_end = build(aten.add.Tensor, label, build.extent(x, 1))
    return build(aten.where.self, build(aten.lt.Scalar, label, 0), from_end, label)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.algebra, self.around = graph, Algebra(), Region()
        self.softmaxes: dict[Node, int] = {}
        self.totals: dict[Node, Softmax] = {}  # What stands in for each `logsumexp`.
        self.derived: set[Node] = set()
        self.replaced: list[Node] = []

    def run(self) -> None:
        for node, axis in self.softmaxes.items():
            self.around.grow(node.all_input_nodes[0], axis)
            if node.target in SOFTMAXES:
                self.around.grow(node, axis)
        axes = self.around.axes
        for x, axis in list(axes.items()):
            for user in (user for user in x.users if _is_softmax_gradient(user, axis)):
                self.around.grow(user, axis)
                self.around.grow(user.all_input_nodes[0], axis)
        # Noted first, as rewriting changes the operands.
        operand_axes = {user: axes[x] for x in axes for user in x.users if user.args[:1] == (x,)}
        self.derived = region.descendants(self.softmaxes)
        for node in [node for node in self.graph.nodes if node in axes or node in operand_axes]:
            self._visit(node, axes.get(node), operand_axes.get(node))

    def _visit(self, node: Node, axis: int | None, operand_axis: int | None) -> None:
        if node.op != "call_function" or node._erased:
            return
        build = Builder(node)
        if packet_of(node) in _SIZE_QUERIES:  # Asking must not force a tensor into memory.
            if isinstance(size := nodes.add_size(node, traced(node)), Node):
                nodes.replace(node, size)
        elif node in self.softmaxes:
            self._softmax(build, node, self.softmaxes[node])
        elif node.target is aten.matmul.default and _is_product(node) and axis is not None:
            matmuls.flatten(node)
        elif node.target is aten.matmul_backward.default and operand_axis is not None:
            if len(shape(argument(node, 2))) == 2:
                matmuls.split_gradient(node)
        elif operand_axis is not None and _picks(node, operand_axis):
            self._pick(build, node, operand_axis)
        elif operand_axis is not None and node.target in SUMS:
            self._sum(build, node, operand_axis)
        elif axis is not None and (new := self._wide(build, node, axis)):
            self._replace(node, new)

    def _replace(self, old: Node, new: Node) -> None:
        """Nothing is erased yet: a statistic that is unused now may be wanted later."""
        old.replace_all_uses_with(Builder(old).like(old, new))
        self.replaced.append(old)

    def _softmax(self, build: Builder, node: Node, axis: int) -> None:
        softmax = self.algebra.softmax(build, node.all_input_nodes[0], axis)
        if node.target in SOFTMAXES:
            result = self.algebra.values(build, softmax)
            is_log = node.target is aten._log_softmax.default
            result = result if is_log else build(aten.exp.default, result)
        else:
            result = build(aten.add.Tensor, softmax.peak, softmax.log_total)
            self.totals[result] = softmax
        self._replace(node, result)

    def _pick(self, build: Builder, node: Node, axis: int) -> None:
        x = node.all_input_nodes[0]
        if node.target not in NLL:
            is_gather = node.target is aten.gather.default
            given = argument(node, 2, "index") if is_gather else _wrapped(build, node, x)
            # `gather` allows fewer labels than rows, so two dynamic lengths are not known to agree.
            label = build.fitted(given, narrow_shape(x, axis))
            counted = build(COUNTED, label, build.extent(x, axis), None)
            picked = build(aten.mul.Tensor, self.algebra.pick(build, x, label, axis), counted)
            return self._replace(node, build.fitted(picked, traced(given).shape))
        target, weights, ignored = (argument(node, position) for position in (1, 2, 4))
        label, is_ignored, weight = _nll_rows(build, x, ignored, target, weights)
        losses = _weighted(build, self.algebra.pick(build, x, label, axis), is_ignored, weight)
        total = build(aten.sum.default, weight)
        if node.args[3] == _NONE:
            total = build(aten.zeros_like.default, total)
        else:
            losses = build(aten.sum.default, losses)
            losses = build(aten.div.Tensor, losses, total) if node.args[3] == _MEAN else losses
        for result in list(node.users):
            self._replace(result, (losses, total)[argument(result, 1, "index")])

    def _sum(self, build: Builder, node: Node, axis: int) -> None:
        x, dims = node.all_input_nodes[0], region.reduced_dims(node)
        is_known = node in self.derived and {traced(x).dtype, traced(node).dtype} <= set(_TYPES)
        if is_known and axis in dims and (rows := self.algebra.closed_sum(build, x, axis)):
            self._replace(node, build(aten.sum.dim_IntList, rows, dims, True) if dims[1:] else rows)

    def _wide(self, build: Builder, node: Node, axis: int) -> Node | None:
        """A pointwise form of a tensor with the classes along `axis`, if it needs one."""
        if _is_softmax_gradient(node, axis):
            grad, y = (build.cast(argument(node, n), FLOAT) for n in (0, 1))
            if node.target is aten._softmax_backward_data.default:
                pull = self.algebra.sum(build, build(aten.mul.Tensor, grad, y), axis)
                return build(aten.mul.Tensor, y, build(aten.sub.Tensor, grad, pull))
            pull = self.algebra.sum(build, grad, axis)
            spread = build(aten.mul.Tensor, build(aten.exp.default, y), pull)
            return build(aten.sub.Tensor, grad, spread)
        if node.target is aten.sub.Tensor and not node.kwargs and is_tensor(node.args[1]):
            x, total = argument(node, 0, "self"), argument(node, 1, "other")
            softmax = self.totals.get(source(total, lambda n: is_cast(n) or kind(n) in _RELABELS))
            is_own = softmax and is_tensor(x) and plain(x) is softmax.scores
            if softmax and is_own and shape(total) == ex.resized(shape(x), axis, 1):
                return self.algebra.values(build, softmax)
        found = _one_hot(build, node, axis)
        return found and build(PLACE, *found, axis, 0, build.extent(node, axis))


def _is_softmax_gradient(node: Node, axis: int) -> bool:
    return node.target in SOFTMAX_GRADIENTS and argument(node, 2, "dim") % len(shape(node)) == axis


def _nll_rows(build: Builder, x: Node, ignored: int, target: Node, weights: Node | None) -> Nodes:
    """For each row: its label, whether that is ignored, and its weight."""
    label = build.cast(build(aten.unsqueeze.default, target, 1), torch.int64)
    weight = build(COUNTED, label, build.extent(x, 1), ignored)
    is_ignored = build(aten.eq.Scalar, weight, 0)
    if weights is not None:
        last = build.sizes([traced(x).shape[1] - 1])[0]
        own = build(aten.index.Tensor, weights, [build(aten.clamp.default, label, 0, last)])
        weight = build(aten.mul.Tensor, weight, build.cast(own, FLOAT))
        weight = build(aten.masked_fill.Scalar, weight, is_ignored, 0)
    return [label, is_ignored, weight]


def _weighted(build: Builder, x: Node, is_ignored: Node, weight: Node) -> Node:
    product = build(aten.mul.Tensor, build(aten.neg.default, x), weight)
    return build(aten.masked_fill.Scalar, product, is_ignored, 0)


def _one_hot(build: Builder, node: Node, axis: int) -> tuple[Node, Node] | None:
    """The values and the labels, if `node` is the gradient of a pick."""
    args = [argument(node, n) for n in range(len(node.args))]
    if node.target in NLL_GRADIENTS and axis == 1 and isinstance(args[5], int):
        grad, x, target, weights, reduction, ignored, total = args
        label, is_ignored, weight = _nll_rows(build, x, ignored, target, weights)
        grad = build.cast(grad, FLOAT)
        if reduction == _NONE:
            grad = build(aten.unsqueeze.default, grad, 1)
        elif reduction == _MEAN:
            grad = build(aten.div.Tensor, grad, build.cast(total, FLOAT))
        return _weighted(build, grad, is_ignored, weight), label
    is_on_zeros = bool(args) and kind(args[0]) in ("new_zeros", "zeros")
    if node.target is aten.scatter_add.default and is_on_zeros:
        _, dim, label, grad = args
    elif node.target is aten.index_put.default and is_on_zeros and _indexes_rows(node, axis):
        dim, label = 1, _wrapped(build, node, node)
        grad = build(aten.unsqueeze.default, args[2], -1)
    elif kind(node) == "npu_gather_backward":
        grad, _, dim, label = args[:4]
    else:
        return None
    is_pick = dim % len(shape(node)) == axis and shape(grad) == shape(label)
    if not is_pick or shape(label)[axis] != 1 or not region.is_like(grad, node):
        return None
    rows = narrow_shape(node, axis)
    return build.fitted(build.cast(grad, FLOAT), rows), build.fitted(label, rows)


def regions_of(graph: Graph) -> list[Region]:
    """The tensors around each rewritten softmax, if they can be computed at another time."""
    found: list[Region] = []
    for node in graph.nodes:
        if node.target in (MOMENTS, PICK, CENTRED) and (axis := _axis_of(node)) is not None:
            scores = node.all_input_nodes[0]
            if not any(scores in own.axes for own in found):
                found.append(Region())
                found[-1].grow(scores, axis)
    changed = nodes.written_in(graph)
    reads = ({x for member in own.members for x in member.all_input_nodes} for own in found)
    return [own for own, xs in zip(found, reads) if changed.isdisjoint(map(nodes.storage_root, xs))]


def _axis_of(node: Node) -> int | None:
    if node.target is not CENTRED:
        return region.reduced_dims(node)[0]
    pairs = enumerate(zip(*map(shape, node.all_input_nodes)))
    return next((dim for dim, (size, own) in pairs if size != own), None)


def _choose_what_is_saved(joint: Graph, context: Context) -> None:
    """The scores if they exist anyway, or are small. Otherwise nothing with a classes' axis."""
    backward = _needing_tangents(joint)
    returned = set(joint.output_node().all_input_nodes)
    for around in regions_of(joint):
        forward = (pair for pair in around.readers() if backward.isdisjoint(pair))
        read = (x for user, x in forward if not region.reduced_dims(user))
        whole = region.ancestors(read, around.members)
        for node in around.members:
            if node in backward or (node in whole and node not in returned):
                continue
            if node in returned:
                # Saving the very tensor lets autograd notice if the caller changes it.
                if _is_product(nodes.storage_root(node)):
                    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            elif not _is_product(node) or region.is_large(node, 1, context.shapes):
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
