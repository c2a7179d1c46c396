"""Finds the values that can be computed before the graph runs, and computes them.

These are the masks and labels: whatever is made from inputs that have no gradient, by operators
that are cheap, and give the same each time.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from ...._torch_private import tensors
from ....kernels.ir import Size
from ...graph import match, nodes
from ...graph.nodes import fake_value, shape_of, size_of
from ...graph.scopes import Scopes, is_plain, storage_of
from ..attention.recipes import REPEATABLE
from .axes import Grid
from .row_wise import kind_of

_OPERATORS = REPEATABLE | {
    *("size", "sum", "any", "all", "argmax", "max", "min", "amax", "amin", "minimum", "maximum"),
    *("clamp", "div", "rsub", "roll", "stack", "gather", "detach", "isin", "double"),
    *("setitem", "fill", "zero", "iand", "ior"),
}
_DEVICE_NAME = re.compile(r"(npu|cuda)(:\d+)?")
_HOST = torch.device("cpu")


class Known:
    """The nodes whose values follow from the inputs alone, and so can be computed beforehand."""

    def __init__(self, scopes: Scopes, grid: Grid) -> None:
        self.scopes = scopes
        self.grid = grid
        self._inputs = list(scopes.nodes[-1].graph.find_nodes(op="placeholder"))
        self.symbols = Symbols(self._inputs)
        self._number_of_node: dict[Node, int] = {}
        self._number_of_key: dict[Hashable, int] = {}
        self._nodes: set[Node] = set()
        self._unknown_writers: set[Node] = set()
        self._find_nodes()

    def _find_nodes(self) -> None:
        """A tensor that an unknown node writes to is unknown too, so this takes several rounds."""
        writers = {node for node in self.scopes.nodes if match.is_in_place(node)}
        while True:
            self._nodes = set()
            for node in self.scopes.nodes:
                if self._is_known(node):
                    self._nodes.add(node)
            if writers - self._nodes == self._unknown_writers:
                return
            self._unknown_writers = writers - self._nodes

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def has(self, value: Any, user: Node) -> bool:
        """Whether each node in `value` can be computed beforehand, just as `user` sees it."""
        for node in _nodes_in(value):
            is_changed_later = is_plain(node) and not self.scopes.is_settled(node, since=user)
            if node not in self._nodes or is_changed_later:
                return False
        return True

    def _is_known(self, node: Node) -> bool:
        value = fake_value(node)
        if _is_size(node):
            return self.symbols.can_evaluate(size_of(value))
        if (outer := self.scopes.outer(node)) is not node:
            return outer in self._nodes
        if node.op == "placeholder":
            return self._is_known_input(node)
        if not all(operand in self._nodes for operand in node.all_input_nodes):
            return False
        if isinstance(value, Tensor):
            if not is_plain(node) or value.requires_grad or self.scopes.has_hidden_writer(node):
                return False
            if not self._unknown_writers.isdisjoint(self.scopes.writers(node)):
                return False
        is_operator = not _OPERATORS.isdisjoint((match.kind(node), kind_of(node)))
        return is_operator and not node.meta.get("unbacked_bindings")

    def _is_known_input(self, node: Node) -> bool:
        if not self.scopes.is_settled(node) or fake_value(node).requires_grad:
            return False
        if not fake_value(node).is_floating_point():
            return True
        # A float may be a mask, but not if it looks like a hidden state or is a frozen weight.
        is_hidden_state = bool(shape_of(node) and self.grid.axes_of(shape_of(node)))
        return not (is_hidden_state or tensors.is_module_state(node))

    def value_number(self, node: Node) -> int:
        """Equal for nodes that are made alike, as a mask is that each layer makes for itself."""
        node = self.scopes.outer(node)
        if node not in self._number_of_node:
            key = self._key_of(node)
            number = self._number_of_key.setdefault(key, len(self._number_of_key))
            self._number_of_node[node] = number
        return self._number_of_node[node]

    def _key_of(self, node: Node) -> Hashable:
        if _is_size(node):
            return size_of(fake_value(node))
        is_written = is_plain(node) and self.scopes.writers(node)
        # An operand's number stands for its last value, and this node may have read an earlier one.
        if node.op == "placeholder" or is_written or not self.has(node.all_input_nodes, node):
            return node
        arguments = map_arg((node.args, node.kwargs), lambda x: f"%{self.value_number(x)}")
        return node.target, repr(arguments)

    def sources_of(self, values: Any) -> set[Node]:
        """All the nodes that it takes to compute those among `values`."""

        def earlier(node: Node) -> Iterable[Node]:
            if _is_size(node):
                return ()
            writers = self.scopes.writers(node) if is_plain(node) else ()
            return self.scopes.outer(node), *node.all_input_nodes, *writers

        return nodes.reached(_nodes_in(values), earlier)

    def depends_on_data(self, node: Node) -> bool:
        """Whether it differs between batches of one shape."""
        inputs = (x for x in self.sources_of(node) if x.op == "placeholder" and is_plain(x))
        return any(not tensors.is_module_state(self.scopes.outer(x)) for x in inputs)

    def prelude(self, values: Any, is_on_host: bool) -> "Prelude":
        """A function of the graph's inputs that gives `values`, with a value for each node."""
        needed = self.sources_of(values)
        graph = Graph()
        all_inputs = graph.placeholder("inputs")
        positions = []
        copies = {}
        for position, node in enumerate(self._inputs):
            if node in needed and is_plain(node):
                positions.append(position)
                copies[node] = graph.placeholder(f"input_{position}")

        def copy_of(node: Node) -> Node:
            return copies[node if _is_size(node) else self.scopes.outer(node)]

        for node in self.scopes.nodes:
            if node not in needed:
                continue
            if _is_size(node):
                evaluate = self.symbols.evaluator(size_of(fake_value(node)))
                copies[node] = graph.call_function(evaluate, (all_inputs,))
            elif node.op != "placeholder":
                arguments = map_arg((node.args, node.kwargs), copy_of)
                if is_on_host:
                    arguments = map_aggregate(arguments, _on_host)
                copies[node] = graph.create_node(node.op, node.target, *arguments)
                if is_on_host and _is_copy(node) and self.scopes.writers(node):
                    # On the host it may give its operand itself, and the write would change that.
                    copies[node] = graph.call_method("clone", (copies[node],))
        graph.output(map_arg(values, copy_of))
        return Prelude(GraphModule({}, graph), positions, is_on_host)


class Prelude:
    """A small graph that runs before the real one, and is called with the same inputs."""

    def __init__(self, module: GraphModule, positions: list[int], is_on_host: bool) -> None:
        self._module = module
        self._positions = positions
        self._is_on_host = is_on_host

    def tensors(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Those of the graph's inputs that it reads."""
        return [inputs[position] for position in self._positions]

    def __call__(self, inputs: Sequence[object]) -> Any:
        read = self.tensors(inputs)
        if self._is_on_host:
            read = [x.cpu() for x in read]
        return self._module.forward(inputs, *read)


class Symbols:
    """Works out sizes from the symbols that the graph is given."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._positions: dict[sympy.Symbol, int] = {}  # Among the inputs.
        for position, node in enumerate(inputs):
            size = size_of(fake_value(node)) if _is_size(node) else None
            if isinstance(size, sympy.Symbol):
                self._positions[size] = position

    def can_evaluate(self, size: Size) -> bool:
        return isinstance(size, int) or size.free_symbols <= self._positions.keys()

    def evaluator(self, size: Size) -> Callable[[Sequence[Any]], int]:
        def evaluate(inputs: Sequence[Any]) -> int:
            if isinstance(size, int):
                return size
            values = {x: sympy.Integer(inputs[self._positions[x]]) for x in size.free_symbols}
            return int(size.xreplace(values))

        return evaluate


def _nodes_in(value: Any) -> list[Node]:
    """At any depth of lists, tuples and slices."""
    found: list[Node] = []
    map_arg(value, found.append)
    return found


def _is_size(node: Node) -> bool:
    return type(fake_value(node)) in (int, torch.SymInt)


def _is_copy(node: Node) -> bool:
    """Whether it has copied its operand, as `to`, `contiguous` and `reshape` do only at times."""
    if match.kind(node) not in ("cast", "copy", "reshape") or not is_plain(node):
        return False
    return storage_of(node) != storage_of(node.all_input_nodes[0])


def _on_host(argument: Any) -> Any:
    is_name = isinstance(argument, str) and _DEVICE_NAME.fullmatch(argument)
    return _HOST if is_name or isinstance(argument, torch.device) else argument
