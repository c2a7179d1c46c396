"""Dynamo's graph and its checkpoints' bodies as one program, in which layers can share work."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from ...._torch_private import StorageWeakRef, layers, tree_leaves, tree_map_only
from ...graph import match
from ...graph.nodes import is_tensor, size_of, traced

_NOTES = ("stack_trace", "nn_module_stack", "custom")
# What a rewrite may leave unread, and may then remove.
_PURE = """
    size getitem getattr reshape expand copy cast transpose permute repeat_interleave mul div add
    matmul bmm einsum softmax masked_fill where and_ or_ invert logical_not logical_and eq ne le lt
    ge gt
""".split()  # noqa: SIM905


class Scopes:
    def __init__(self, graph: Graph, attributes: Mapping[str, object]) -> None:
        self._callers: dict[Graph, Node] = {}
        self.nodes = list(self._walk(graph, attributes))  # As they run.
        self._positions: dict[object, int] = {node: at for at, node in enumerate(self.nodes)}
        edits = filter(match.is_in_place, self.nodes)
        writes = ((n, x) for n in edits for x in tree_leaves(n.kwargs.get("out") or n.args[:1]))
        self._last_writes = {_storage(x): self._positions[n] for n, x in writes if is_plain(x)}
        self._shared: dict[Hashable, list[Node]] = {}

    def _walk(self, graph: Graph, attributes: Mapping[str, object]) -> Iterator[Node]:
        for node in graph.nodes:
            if node.target is layers.CHECKPOINT:
                name = node.all_input_nodes[0]
                body = attributes[str(name.target)]
                if isinstance(body, GraphModule) and len(name.users) == 1:
                    self._callers[body.graph] = node
                    yield from self._walk(body.graph, dict(body.named_children()))
            yield node

    def is_settled(self, node: Node, since: Node | None = None) -> bool:
        """Whether nothing writes to the tensor's memory, ever or from `since` on."""
        if not is_plain(node):
            return False
        unknown = math.inf if layers.was_changed(traced(node)) else -1
        return self._last_writes.get(_storage(node), unknown) < self._positions.get(since, 0)

    def outer(self, node: Node) -> Node:
        """What a body's input is outside that body."""
        while node.op == "placeholder" and node.graph in self._callers:
            given = self._callers[node.graph].args[1 + _inputs(node.graph).index(node)]
            if not isinstance(given, Node):
                break
            node = given
        return node

    def _inside(self, node: Node, graph: Graph) -> Node:
        if node.graph is graph:
            return node
        caller = self._callers[graph]
        if (node := self._inside(node, caller.graph)) not in caller.args:
            with graph.inserting_before(_first_step(graph)):
                graph.placeholder(node.name).meta["example_value"] = traced(node)
            caller.args = (*caller.args, node)
            added = _inputs(graph)[-1]
            added.target = added.name  # The first name may be taken in here.
        return _inputs(graph)[caller.args.index(node) - 1]

    def local(self, user: Node, build: Callable[..., object], *args: object) -> list[Node]:
        """The results of `build(*args)`, made just before `user`.

        Arguments are nodes without gradients, symbolic sizes and constants.
        """
        return add(user, user, build, *self._at(user, args))

    def shared(self, user: Node, build: Callable[..., object], *args: object) -> list[Node]:
        """Like `local`, but made once for all users, and as far out as can be."""
        if not all(self.is_settled(x) for x in tree_leaves(args) if isinstance(x, Node)):
            return self.local(user, build, *args)
        leaves = tree_leaves(args := tree_map_only(Node, self.outer, args))
        anchor, homes = user, {x.graph for x in leaves if isinstance(x, Node)}
        while anchor.graph not in homes and (caller := self._callers.get(anchor.graph)):
            if not all(_holder(caller, x) for x in leaves if isinstance(x, torch.SymInt)):
                break
            anchor = caller
        plain = (size_of(x) if isinstance(x, torch.SymInt) else x for x in leaves)
        key = anchor.graph, build, *plain
        if key not in self._shared:
            args = self._at(anchor, args)
            # Ahead of the first layer, which must stay like the others.
            read = [x.next for x in tree_leaves(args) if isinstance(x, Node)]
            self._shared[key] = add(max([_first_step(anchor.graph), *read]), user, build, *args)
        return [self._inside(node, user.graph) for node in self._shared[key]]

    def _at(self, anchor: Node, args: tuple[object, ...]) -> tuple[object, ...]:
        """`args`, with each node and size as a node that `anchor` could read."""
        args = tree_map_only(Node, lambda node: self._inside(node, anchor.graph), args)
        return tuple(tree_map_only(torch.SymInt, lambda size: _size_before(anchor, size), args))

    def remove(self, node: Node) -> None:
        """Erase a node that nothing reads, and then whatever was computed for it alone."""
        if node.op == "placeholder":
            caller, position = self._callers[node.graph], 1 + _inputs(node.graph).index(node)
            sources = [x for x in caller.args[position : position + 1] if isinstance(x, Node)]
            caller.args = caller.args[:position] + caller.args[position + 1 :]
        else:
            sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            is_input = source.op == "placeholder" and source.graph in self._callers
            is_pure = match.kind(source) in _PURE and not match.is_in_place(source)
            if (is_input or is_pure) and is_tensor(source) and not source._erased:
                _drop_unread_sizes(source)
                if not source.users:
                    self.remove(source)


def add(place: Node, model: Node, build: Callable[..., object], *args: object) -> list[Node]:
    """Trace `build(*args)` into the graph just before `place`, as a part of `model`'s work.

    A device among the arguments becomes an empty tensor on it, from which to make others.
    """
    graph, last, like = place.graph, place.prev, traced(model)
    tracer = GraphAppendingTracer(graph)

    def empty_on(device: torch.device) -> Node:
        return graph.call_function(torch.empty, (0,), {"device": device})

    with graph.inserting_before(place):
        args = tree_map_only(torch.device, empty_on, args)
        results = build(*tree_map_only(Node, lambda node: Proxy(node, tracer), args))
        made = [result.node for result in tree_leaves(results)]
    while (last := last.next) is not place:
        last.meta.update({key: model.meta[key] for key in _NOTES if key in model.meta})
        values, named = map_arg((last.args, last.kwargs), traced)
        with layers.calling_on_fakes(like), torch.set_grad_enabled(like.requires_grad):
            call = getattr(Tensor, last.target) if isinstance(last.target, str) else last.target
            last.meta["example_value"] = call(*values, **named)
    return made


def is_plain(node: object) -> bool:
    """Whether it is a tensor, and not a subclass such as a sharded one."""
    return is_tensor(node) and layers.is_fake(traced(node))


def is_sliced(node: Node) -> bool:
    """Whether it indexes a tensor by slices and new axes alone."""
    if match.kind(node) != "getitem" or not is_tensor(node.args[0]):
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    return all(own is None or own is ... or isinstance(own, slice) for own in index)


def readers(node: Node) -> list[Node]:
    """The users that look at more than the tensor's sizes."""
    return [user for user in node.users if reads_values(user)]


def reads_values(node: Node) -> bool:
    kind = match.kind(node) or ""
    return kind not in ("size", "new_zeros", "new_ones", "new_full") and not kind.endswith("_like")


def _drop_unread_sizes(node: Node) -> None:
    for user in list(node.users):
        is_size = match.kind(user) == "size"
        if is_size or (match.kind(node) == "size" and user.target is operator.getitem):
            _drop_unread_sizes(user)
            if not user.users:
                user.graph.erase_node(user)


def _storage(node: object) -> Hashable:
    return StorageWeakRef(traced(node).untyped_storage())


def _inputs(graph: Graph) -> list[Node]:
    return sorted(graph.find_nodes(op="placeholder"))


def _first_step(graph: Graph) -> Node:
    inputs = _inputs(graph)
    return inputs[-1].next if inputs else next(iter(graph.nodes))


def _holder(anchor: Node, size: torch.SymInt) -> tuple[Node, int | None] | None:
    """The first node before `anchor` that is this size, or that has it along some axis."""
    for node in anchor.graph.nodes:
        if node is anchor:
            break
        value = traced(node)
        if isinstance(value, torch.SymInt) and size_of(value) == size_of(size):
            return node, None
        for axis, own in enumerate(value.shape if is_tensor(node) else ()):
            if size_of(own) == size_of(size):
                return node, axis
    return None


def _size_before(anchor: Node, size: torch.SymInt) -> Node | int:
    if isinstance(plain := size_of(size), int):
        return plain
    holder = _holder(anchor, size)
    assert holder is not None  # Attention's own operands have each size that it asks for.
    node, axis = holder
    if axis is None:
        return node
    with node.graph.inserting_before(max(node.next, _first_step(node.graph))):
        found = node.graph.call_method("size", (node, axis))
    found.meta["example_value"] = size
    return found
