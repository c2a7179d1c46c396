"""Dynamo's graph and its checkpoints' bodies as one program, in which layers can share work.

A checkpoint is a call of a body, which is a graph of its own. `Scopes` lists the nodes of all of
them in the order in which they run, follows a value across a body's edge, and knows which tensors
are written to. `add` traces new work into any of them.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from ..._torch_private import StorageWeakRef, layers, tree_leaves, tree_map_only
from . import match
from .nodes import fake_value, is_tensor, size_of

_NOTES = ("stack_trace", "nn_module_stack", "custom")
# What a rewrite may leave unread, and may then remove.
_PURE = {
    *("size", "getitem", "getattr", "reshape", "expand", "copy", "cast", "transpose", "permute"),
    *("mT", "numpy_T"),
    *("repeat_interleave", "mul", "div", "add", "matmul", "bmm", "einsum", "softmax"),
    *("masked_fill", "where", "and_", "or_", "invert", "logical_not", "logical_and"),
    *("eq", "ne", "le", "lt", "ge", "gt"),
}
# These change a tensor's shape, strides or history in place, and so those of its traced value.
_IN_PLACE_VIEWS = {
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("as_strided_", "resize_", "resize_as_", "set_", "detach_"),
}

Build = Callable[..., object]  # Tensor code to trace. It gives a tensor or several.


class Scopes:
    def __init__(self, graph: Graph, attributes: Mapping[str, object]) -> None:
        self._callers: dict[Graph, Node] = {}  # For each body, its checkpoint.
        self.nodes = list(self._walk(graph, attributes))  # As they run.
        self._positions: dict[object, int] = {node: at for at, node in enumerate(self.nodes)}
        self._shared: dict[Hashable, list[Node]] = {}
        self._writers: dict[Hashable, list[Node]] = {}  # By storage.
        self._returned: set[Hashable] = set()
        for node in self.nodes:
            if match.is_in_place(node):
                written = tree_leaves(node.kwargs.get("out") or node.args[:1])
                for x in filter(is_plain, written):
                    self._writers.setdefault(storage_of(x), []).append(node)
            elif node.op == "output":
                self._returned |= {storage_of(x) for x in node.all_input_nodes if is_plain(x)}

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
        """Whether nothing writes to the tensor's memory: ever, or if given, from `since` on."""
        if not is_plain(node) or self.has_hidden_writer(node):
            return False
        start = self._positions.get(since, 0)
        return all(self._positions[writer] < start for writer in self.writers(node))

    def stays_equal(self, node: Node, source: Node) -> bool:
        """Whether neither is written to once `node` has been made from `source`."""
        return self.is_settled(node, since=node) and self.is_settled(source, since=node)

    def stands_for(self, node: Node, source: Node) -> bool:
        """Whether a view or a copy stays equal to its `source`, and passes gradients on to it.

        `requires_grad` does not tell: a view that was taken under `no_grad` keeps its source's.
        """
        if not self.stays_equal(node, source):
            return False
        return not (self.is_in_no_grad_region(node) and fake_value(source).requires_grad)

    def keeps_traced_shape(self, node: Node) -> bool:
        """Whether its traced shape holds throughout. After `t_()` it is only the last."""
        return not any(match.kind(writer) in _IN_PLACE_VIEWS for writer in self.writers(node))

    def has_hidden_writer(self, node: Node) -> bool:
        """Whether its version counts more writes than `writers` finds, such as a custom op's."""
        return layers.times_changed(fake_value(node)) > len(self.writers(node))

    def writers(self, node: Node) -> list[Node]:
        """The nodes that write to the tensor's memory."""
        return self._writers.get(storage_of(node), [])

    def is_checkpoint(self, node: Node) -> bool:
        """Whether it calls a body whose nodes are listed here."""
        return node in self._callers.values()

    def is_returned(self, node: Node) -> bool:
        """Whether the tensor's memory leaves the graph, or a body."""
        return storage_of(node) in self._returned

    def is_exposed(self, node: Node) -> bool:
        """Whether the graph or its caller may write to it."""
        return self.is_returned(node) or not self.is_settled(node)

    def is_seen_twice(self, node: Node) -> bool:
        """Whether the caller holds its memory in two tensors, among the inputs and the results."""
        return is_plain(node) and self._holders[storage_of(node)] > 1

    @functools.cached_property
    def _holders(self) -> Counter[Hashable]:
        output = self.nodes[-1]
        held = {*output.all_input_nodes, *_inputs(output.graph)}
        return Counter(storage_of(x) for x in held if is_plain(x))

    def is_in_no_grad_region(self, node: Node) -> bool:
        """Whether gradients are off where it runs, although they are on elsewhere."""
        return bool(self._with_grad) and node not in self._with_grad

    @functools.cached_property
    def _with_grad(self) -> set[Node]:
        found = set()
        modes = [torch.is_grad_enabled()]  # With one more inside each `inference_mode`.
        for node in self.nodes:
            if node.target is layers.SET_GRAD:
                modes[-1] = bool(node.args[0])
            elif node.target is layers.ENTER_INFERENCE:
                modes.append(not node.args[0])
            elif node.target is layers.EXIT_INFERENCE:
                modes.pop()
            if modes[-1]:
                found.add(node)
        return found

    def is_in_inference_region(self, node: Node) -> bool:
        """Whether the graph has entered `inference_mode` where it runs.

        No view may be added there, until AOTAutograd can trace one of a tensor from outside.
        """
        return node in self._in_inference

    @functools.cached_property
    def _in_inference(self) -> set[Node]:
        found = set()
        modes = [False]
        for node in self.nodes:
            if node.target is layers.ENTER_INFERENCE:
                modes.append(bool(node.args[0]))
            elif node.target is layers.EXIT_INFERENCE:
                modes.pop()
            if modes[-1]:
                found.add(node)
        return found

    def caller_of(self, body: Graph) -> Node:
        return self._callers[body]

    def argument_for(self, node: Node) -> Node | None:
        """What the checkpoint is given for it, if it is a body's input."""
        if node.op != "placeholder" or node.graph not in self._callers:
            return None
        given = self._callers[node.graph].args[_position_in_call(node)]
        return given if isinstance(given, Node) else None

    def result_of(self, item: Node) -> Node | None:
        """What the body returns for `item`, which takes one result of a checkpoint."""
        call, position = item.args
        (body,) = (graph for graph, caller in self._callers.items() if caller is call)
        result = tree_leaves(body.output_node().args)[position]
        return result if isinstance(result, Node) else None

    def outer(self, node: Node) -> Node:
        """What a body's input is outside that body."""
        while given := self.argument_for(node):
            node = given
        return node

    def inside(self, node: Node, graph: Graph) -> Node:
        """What an outer node is inside a body. It becomes an input if it is none yet."""
        if node.graph is graph:
            return node
        caller = self._callers[graph]
        node = self.inside(node, caller.graph)
        if node not in caller.args:
            with graph.inserting_before(_first_step(graph)):
                added = graph.placeholder(node.name)
            added.meta["example_value"] = fake_value(node)
            added.target = added.name  # The first name may be taken in here.
            caller.args = (*caller.args, node)
        return _inputs(graph)[caller.args.index(node) - 1]

    def local(self, user: Node, build: Build, *args: object) -> list[Node]:
        """The results of `build(*args)`, made just before `user`.

        Arguments are nodes without gradients, symbolic sizes and constants.
        """
        return add(user, user, build, *self._readable_by(user, args))

    def shared(self, user: Node, build: Build, *args: object) -> list[Node]:
        """Like `local`, but made once for all users, and as far out as can be."""
        if not all(self.is_settled(x) for x in tree_leaves(args) if isinstance(x, Node)):
            return self.local(user, build, *args)
        args = tree_map_only(Node, self.outer, args)
        leaves = tree_leaves(args)
        anchor = self._outermost(user, leaves)
        hashable = (size_of(x) if isinstance(x, torch.SymInt) else x for x in leaves)
        key = anchor.graph, build, *hashable
        if key not in self._shared:
            args = self._readable_by(anchor, args)
            # Ahead of the first layer, which must stay like the others.
            after_arguments = [x.next for x in tree_leaves(args) if isinstance(x, Node)]
            place = max([_first_step(anchor.graph), *after_arguments])
            self._shared[key] = add(place, user, build, *args)
        return [self.inside(node, user.graph) for node in self._shared[key]]

    def _outermost(self, user: Node, arguments: list[object]) -> Node:
        """`user`, or the outermost checkpoint around it before which all the arguments exist."""
        homes = {x.graph for x in arguments if isinstance(x, Node)}
        sizes = [x for x in arguments if isinstance(x, torch.SymInt)]
        anchor = user
        while anchor.graph not in homes and (caller := self._callers.get(anchor.graph)):
            if not all(_holder(caller, size) for size in sizes):
                break
            anchor = caller
        return anchor

    def _readable_by(self, anchor: Node, args: tuple[object, ...]) -> tuple[object, ...]:
        """`args`, with each node and size as a node that `anchor` could read."""
        args = tree_map_only(Node, lambda node: self.inside(node, anchor.graph), args)
        args = tree_map_only(torch.SymInt, lambda size: self._size_for(anchor, size), args)
        return tuple(args)

    def _size_for(self, anchor: Node, size: torch.SymInt) -> Node | int:
        """The size as a number, or as a node that `anchor` could read."""
        if isinstance(plain := size_of(size), int):
            return plain
        if (holder := _holder(anchor, size)) is None:
            outside = self._size_for(self._callers[anchor.graph], size)
            assert isinstance(outside, Node)
            return self.inside(outside, anchor.graph)
        node, axis = holder
        if axis is None:
            return node
        with node.graph.inserting_before(max(node.next, _first_step(node.graph))):
            found = node.graph.call_method("size", (node, axis))
        found.meta["example_value"] = size
        return found

    def remove(self, node: Node) -> None:
        """Erase a node that nothing reads, and then whatever was computed for it alone."""
        sources = self._drop_argument(node) if node.op == "placeholder" else node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            is_input = source.op == "placeholder" and source.graph in self._callers
            is_pure = match.kind(source) in _PURE and not match.is_in_place(source)
            if (is_input or is_pure) and is_tensor(source) and not source._erased:
                _drop_unread_sizes(source)
                if not source.users:
                    self.remove(source)

    def drop_input(self, body_input: Node) -> None:
        """Take an input that nothing reads from a body, and its argument from the checkpoint."""
        self._drop_argument(body_input)
        body_input.graph.erase_node(body_input)

    def _drop_argument(self, body_input: Node) -> list[Node]:
        """Takes the input's argument from the checkpoint's call, and gives it if it is a node."""
        caller = self._callers[body_input.graph]
        arguments = list(caller.args)
        dropped = arguments.pop(_position_in_call(body_input))
        caller.args = tuple(arguments)
        return [dropped] if isinstance(dropped, Node) else []


def add(place: Node, model: Node, build: Build, *args: object) -> list[Node]:
    """Trace `build(*args)` into the graph just before `place`, as a part of `model`'s work."""
    graph = place.graph
    node = place.prev
    tracer = GraphAppendingTracer(graph)
    with graph.inserting_before(place):
        results = build(*tree_map_only(Node, lambda x: Proxy(x, tracer), args))
        made = [result.node for result in tree_leaves(results)]

    # Tracing gave the new nodes no fake values, so run each on those of its operands.
    like = fake_value(model)
    while (node := node.next) is not place:
        node.meta.update({key: model.meta[key] for key in _NOTES if key in model.meta})
        values, named = map_arg((node.args, node.kwargs), fake_value)
        call = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        with layers.calling_on_fakes(like), torch.set_grad_enabled(like.requires_grad):
            node.meta["example_value"] = call(*values, **named)
    return made


def is_plain(node: object) -> bool:
    """Whether it is a tensor, and not a subclass such as a sharded one."""
    return is_tensor(node) and layers.is_fake(fake_value(node))


def is_sliced(node: Node) -> bool:
    """Whether it indexes a tensor by slices and new axes alone."""
    if match.kind(node) != "getitem" or not is_tensor(node.args[0]):
        return False
    index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    return all(part is None or part is ... or isinstance(part, slice) for part in index)


def readers(node: Node) -> list[Node]:
    """The users that look at more than the tensor's sizes."""
    return [user for user in node.users if reads_values(user)]


def reads_values(node: Node) -> bool:
    """Whether it looks at more than its first operand's shape and type."""
    kind = match.kind(node) or ""
    is_new = kind in ("new_empty", "new_zeros", "new_ones", "new_full") or kind.endswith("_like")
    return not is_new and kind != "size"


def _drop_unread_sizes(node: Node) -> None:
    for user in list(node.users):
        is_size = match.kind(user) == "size"
        if is_size or (match.kind(node) == "size" and user.target is operator.getitem):
            _drop_unread_sizes(user)
            if not user.users:
                user.graph.erase_node(user)


def storage_of(node: object) -> Hashable:
    """Equal for plain tensors that share memory."""
    return StorageWeakRef(fake_value(node).untyped_storage())


def _inputs(graph: Graph) -> list[Node]:
    return sorted(graph.find_nodes(op="placeholder"))


def _position_in_call(body_input: Node) -> int:
    """A checkpoint's first argument is its body."""
    return 1 + _inputs(body_input.graph).index(body_input)


def _first_step(graph: Graph) -> Node:
    """The first node after the inputs."""
    inputs = _inputs(graph)
    return inputs[-1].next if inputs else next(iter(graph.nodes))


def _holder(anchor: Node, size: torch.SymInt) -> tuple[Node, int | None] | None:
    """The first node before `anchor` that is this size, or that has it along some axis."""
    wanted = size_of(size)
    for node in anchor.graph.nodes:
        if node is anchor:
            break
        value = fake_value(node)
        if isinstance(value, torch.SymInt) and size_of(value) == wanted:
            return node, None
        for axis, extent in enumerate(value.shape if is_tensor(node) else ()):
            if size_of(extent) == wanted:
                return node, axis
    return None
