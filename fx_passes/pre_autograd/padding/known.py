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
from ...graph.scopes import Scopes, is_plain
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
    def __init__(self, scopes: Scopes, grid: Grid) -> None:
        self.scopes = scopes
        self.grid = grid
        self._inputs = list(scopes.nodes[-1].graph.find_nodes(op="placeholder"))
        self.symbols = Symbols(self._inputs)
        self._writers = [node for node in scopes.nodes if match.is_in_place(node)]
        self._forms: dict[Node, int] = {}
        self._numbers: dict[Hashable, int] = {}
        # What an unknown operator writes to is unknown too, and so is all that is made from it.
        self._spoilt: set[Node] = set()
        while True:
            self._nodes: set[Node] = set()
            for node in scopes.nodes:
                if self._is_known(node):
                    self._nodes.add(node)
            spoilt = set(self._writers) - self._nodes
            if spoilt == self._spoilt:
                break
            self._spoilt = spoilt

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def has(self, value: Any, user: Node) -> bool:
        """Whether it can be computed beforehand, just as `user` sees it."""
        found: list[Node] = []
        map_arg(value, found.append)
        return all(
            node in self._nodes and (not is_plain(node) or self.scopes.is_settled(node, user))
            for node in found
        )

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
            if value.requires_grad or self.scopes.has_hidden_writer(node):
                return False
            if not self._spoilt.isdisjoint(self.scopes.writers(node)):
                return False
        is_operator = not _OPERATORS.isdisjoint((match.kind(node), kind_of(node)))
        return is_operator and not node.meta.get("unbacked_bindings")

    def _is_known_input(self, node: Node) -> bool:
        if not self.scopes.is_settled(node) or fake_value(node).requires_grad:
            return False
        is_float = fake_value(node).is_floating_point()
        is_activation = bool(shape_of(node) and self.grid.axes_of(shape_of(node)))
        return not (is_float and (is_activation or tensors.is_module_state(node)))

    def form_of(self, node: Node) -> int:
        """Equal for nodes that are made alike, as a mask is that each layer makes for itself."""
        node = self.scopes.outer(node)
        if node not in self._forms:
            form: Hashable = node
            is_written = is_plain(node) and self.scopes.writers(node)
            if _is_size(node):
                form = size_of(fake_value(node))
            elif node.op != "placeholder" and not is_written:
                arguments = map_arg((node.args, node.kwargs), lambda x: f"%{self.form_of(x)}")
                form = node.target, repr(arguments)
            self._forms[node] = self._numbers.setdefault(form, len(self._numbers))
        return self._forms[node]

    def sources_of(self, values: Any) -> set[Node]:
        """All the nodes that it takes to compute those among `values`."""

        def earlier(node: Node) -> Iterable[Node]:
            if _is_size(node):
                return ()
            writers = self.scopes.writers(node) if is_plain(node) else ()
            return self.scopes.outer(node), *node.all_input_nodes, *writers

        found: list[Node] = []
        map_arg(values, found.append)
        return nodes.reached(found, earlier)

    def depends_on_data(self, node: Node) -> bool:
        """Whether it differs between batches of one shape."""
        inputs = (x for x in self.sources_of(node) if x.op == "placeholder" and is_plain(x))
        return any(not tensors.is_module_state(self.scopes.outer(x)) for x in inputs)

    def prelude(self, values: Any, is_on_host: bool) -> "Prelude":
        """A function of the graph's inputs that gives `values`, with a value for each node."""
        needed = self.sources_of(values)
        graph = Graph()
        all_inputs = graph.placeholder("inputs")
        positions = [
            at for at, node in enumerate(self._inputs) if node in needed and is_plain(node)
        ]
        copies = {self._inputs[at]: graph.placeholder(f"input_{at}") for at in positions}

        def copy_of(node: Node) -> Node:
            return copies[node if _is_size(node) else self.scopes.outer(node)]

        for node in filter(needed.__contains__, self.scopes.nodes):
            if _is_size(node):
                evaluate = self.symbols.evaluator(size_of(fake_value(node)))
                copies[node] = graph.call_function(evaluate, (all_inputs,))
            elif node.op != "placeholder":
                arguments = map_arg((node.args, node.kwargs), copy_of)
                if is_on_host:
                    arguments = map_aggregate(arguments, _on_host)
                copies[node] = graph.create_node(node.op, node.target, *arguments)
        graph.output(map_arg(values, copy_of))
        return Prelude(GraphModule({}, graph), positions, is_on_host)


class Prelude:
    def __init__(self, module: GraphModule, positions: list[int], is_on_host: bool) -> None:
        self._module = module
        self._positions = positions
        self._is_on_host = is_on_host

    def tensors(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Those of the graph's inputs that it reads."""
        return [inputs[position] for position in self._positions]

    def __call__(self, inputs: Sequence[object]) -> Any:
        read = self.tensors(inputs)
        return self._module.forward(inputs, *(x.cpu() if self._is_on_host else x for x in read))


class Symbols:
    """Works out sizes from the symbols that the graph is given."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        sizes = {at: size_of(fake_value(node)) for at, node in enumerate(inputs) if _is_size(node)}
        self._positions = {size: at for at, size in sizes.items() if isinstance(size, sympy.Symbol)}

    def can_evaluate(self, size: Size) -> bool:
        return isinstance(size, int) or size.free_symbols <= self._positions.keys()

    def evaluator(self, size: Size) -> Callable[[Sequence[Any]], int]:
        def evaluate(inputs: Sequence[Any]) -> int:
            if isinstance(size, int):
                return size
            values = {x: sympy.Integer(inputs[self._positions[x]]) for x in size.free_symbols}
            return int(size.xreplace(values))

        return evaluate


def _is_size(node: Node) -> bool:
    return type(fake_value(node)) in (int, torch.SymInt)


def _on_host(argument: Any) -> Any:
    is_name = isinstance(argument, str) and _DEVICE_NAME.fullmatch(argument)
    return _HOST if is_name or isinstance(argument, torch.device) else argument
