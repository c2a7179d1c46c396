"""A backward for when some outputs get no gradient, as a model's logits and cache seldom do."""

import operator

from torch.fx import Graph, GraphModule, Node

from ...kernels.ir.sizes import product
from ..graph import Builder, Context, modules, nodes
from ..graph.match import is_cast, kind
from ..graph.nodes import aten, is_tensor, shape_of, tangents_of, traced
from ..graph.symbols import exposed_by, symbols_of

_MISSING = "ascend_missing"  # Set in the `meta` of a tangent that will be None.
# A second backward takes time to compile, which a few zeros do not repay in a large graph.
_FEW_NODES, _FEW_ELEMENTS = 256, 2**18
# Zero if all the gradients among their operands are.
_LINEAR = ("cast", "copy", "reshape", "mul", "neg", "sum", "mm", "bmm", "matmul")


def likely_missing(backward: Graph) -> list[Node]:
    """Beside a scalar loss, all larger outputs. Otherwise those that the graph itself reads too."""
    tangents = tangents_of(backward)
    others = (n for n in backward.find_nodes(op="placeholder") if n not in tangents)
    known = {symbol for node in others for symbol in exposed_by(node)}
    if not all(is_tensor(x) and symbols_of(x) <= known for x in tangents):
        return []
    missing = [x for x in tangents if shape_of(x)]
    if len(missing) == len(tangents):
        missing = [x for x in tangents if x.users and _is_only_added(x)]
    size = sum(product(shape_of(x)) for x in missing)
    is_cheap = isinstance(size, int) and size < _FEW_ELEMENTS and len(backward.nodes) > _FEW_NODES
    return [] if is_cheap or len(missing) == len(tangents) else missing


def marked(backward: GraphModule) -> GraphModule:
    """A copy in which those are marked as missing."""
    graph = modules.copy_of(backward.graph)
    for tangent in likely_missing(graph):
        tangent.meta[_MISSING] = True
    return modules.rebuilt(backward, graph, modules.attributes_of(backward))


def _is_only_added(x: Node) -> bool:
    views = {user for user in x.users if nodes.is_alias(user) or is_cast(user)}
    return all(_is_only_added(user) if user in views else kind(user) == "add" for user in x.users)


def run(graph: Graph, context: Context) -> Graph:
    """Takes the tangents that are marked as missing to be zero, and reads them no more."""
    gradients = set(tangents_of(graph))
    if not (zeros := {x: None for x in tangents_of(graph) if x.meta.get(_MISSING)}):
        return graph
    context.record(f"left out the work for {len(zeros)} output(s) with no gradient")
    for node in list(graph.nodes):
        if own := gradients.intersection(node.all_input_nodes):
            gradients.add(node)
            if own <= zeros.keys() and _stays_zero(node, own):
                zeros[node] = None
            elif (other := _other_term(node, zeros)) is not None:
                gradients.add(other)
                nodes.replace(node, other)
    for node in reversed(zeros):
        for user in list(node.users):  # Just before each, so that it is not held for long.
            value, build = traced(node), Builder(user, node)
            where = {"dtype": value.dtype, "device": value.device}
            zero = build(aten.full.default, build.sizes(value.shape), 0, **where)
            user.replace_input_with(node, build.like(node, zero))
        if node.op == "placeholder":
            node.meta["val"] = None
        else:
            nodes.remove_unused(graph, [node])
    return graph


def _stays_zero(node: Node, gradients: set[Node]) -> bool:
    is_unpacked = all(is_tensor(x) and x.target is operator.getitem for x in node.users)
    if not nodes.is_pure(node) or not (is_tensor(node) or is_unpacked):
        return False
    if kind(node) in ("add", "sub"):
        return gradients.issuperset(node.args[:2])
    if kind(node) == "div" or "_backward" in nodes.op_name(node):
        return gradients == {node.all_input_nodes[0]} and node.args[0] in gradients
    return node.target is operator.getitem or nodes.is_alias(node) or kind(node) in _LINEAR


def _other_term(node: Node, zeros: dict[Node, None]) -> Node | None:
    """What a sum comes to, if one of its terms is zero and the other has its type and shape."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    terms = [term for term in node.all_input_nodes if term not in zeros]
    if len(terms) != 1 or len(node.all_input_nodes) != 2 or not is_tensor(terms[0]):
        return None
    if (traced(terms[0]).dtype, shape_of(terms[0])) != (traced(node).dtype, shape_of(node)):
        return None
    return Builder(node).like(node, terms[0])
