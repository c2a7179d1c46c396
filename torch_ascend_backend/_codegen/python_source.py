"""Prints an FX graph as the body of a straight-line Python function."""

import keyword
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Graph, Node

from .._torch_private import OpOverload, python_text
from ..fx_passes.fusion.early_stop import pause
from ..fx_passes.fusion.groups import FusedCall, written_by
from ..fx_passes.graph import nodes
from ..fx_passes.graph.nodes import aten
from ..fx_passes.graph.symbols import exposed_by, symbols_in
from ..fx_passes.partition.reusable import Reusable
from ..kernels.ir import Size

# The names that a generated module uses itself. `[a-z]{1,2}\d+` is a symbol, such as `s0`.
_NUMBERED = r"[a-z]{1,2}\d+|(kernel|launch|original|run|op|object|device)_\d+.*"
_RESERVED = re.compile(f"args|math|torch|runtime|reuse|graph|{_NUMBERED}")
# The views that fail, or mean something else, if their operand has other strides.
_NEED_STRIDES = ("aten.view", "aten._unsafe_view", "aten._reshape_alias", "aten.as_strided")
_METHODS: dict[object, str] = {
    aten.view.default: "view",
    aten.permute.default: "permute",
    aten.t.default: "t",
    aten.transpose.int: "transpose",
}


class Namespace:
    """Gives names to the operators, devices and objects that the functions of a module share."""

    def __init__(self, attributes: dict[str, object]) -> None:
        self.attributes = attributes
        self.objects: dict[str, object] = {}
        self._operators: dict[object, str] = {}
        self._devices: dict[torch.device, str] = {}
        self.reusable: dict[Node, Reusable] = {}  # The nodes that ask a budget for their results.

    def header(self) -> str:
        """The imports, and a definition of each operator and device that has been named."""
        lines = [
            "import math",
            "import torch",
            "from torch_ascend_backend._runtime import support as runtime",
        ]
        if self.reusable:
            lines.append("from torch_ascend_backend._runtime.budget.calls import reuse")
        lines.append("")
        for op, name in self._operators.items():
            lines.append(f"{name} = torch.ops.{op}")
        for device, name in self._devices.items():
            lines.append(f"{name} = torch.device({str(device)!r})")
        return "\n".join(lines) + "\n"

    def device(self, device: torch.device) -> str:
        return self._devices.setdefault(device, f"device_{len(self._devices)}")

    def operator(self, target: object) -> str:
        """A name such as `op_0_add_Tensor`. What `torch.ops` cannot spell is an object."""
        is_spellable = isinstance(target, OpOverload) and all(map(_is_name, str(target).split(".")))
        if not is_spellable:
            return self.object(target)
        short = str(target).removeprefix("aten.").removesuffix(".default").replace(".", "_")
        return self._operators.setdefault(target, f"op_{len(self._operators)}_{short}")

    def object(self, value: object) -> str:
        """The name under which the loader puts `value` among the module's globals."""
        for name, known in self.objects.items():
            if known is value:
                return name
        name = f"object_{len(self.objects)}"
        self.objects[name] = value
        return name


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def variable(node: Node) -> str:
    """The node's name, changed if it would hide one of the module's."""
    return f"{node.name}__" if _RESERVED.fullmatch(node.name) else node.name


def size_text(size: Size) -> str:
    return str(size) if isinstance(size, int) else python_text(size)


def tuple_text(items: Iterable[str]) -> str:
    items = list(items)
    if len(items) == 1:
        return f"({items[0]},)"
    return f"({', '.join(items)})"


def sizes_text(sizes: Iterable[Size]) -> str:
    return tuple_text(map(size_text, sizes))


def layout_text(tensor: Node) -> str:
    """The traced shape and strides, as two arguments."""
    return f"{sizes_text(nodes.shape_of(tensor))}, {sizes_text(nodes.strides_of(tensor))}"


def indented(lines: Iterable[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


class FunctionBody:
    """Frees each value after its last use, and gives eager results the strides that were traced.

    `symbols` are the function's parameters; any other is read off the first value that has it.
    `calls` has the text of each call of a kernel, and is given only for a whole graph's function.
    """

    def __init__(
        self,
        graph: Graph,
        namespace: Namespace,
        symbols: Iterable[Size] = (),
        calls: dict[Node, str] | None = None,
    ) -> None:
        self._namespace = namespace
        self._calls = calls or {}
        self._known_symbols = set(symbols)
        self._lines: list[str] = []

        inputs = graph.find_nodes(op="placeholder")
        freed_after = _last_uses(graph)
        for node in graph.nodes:
            self._add_statement(node)
            if calls is not None and inputs and node is inputs[-1]:  # Every symbol is known now.
                self._fix_input_strides(graph)
            if node.op != "output" and freed_after[node]:
                self._lines.append(f"del {', '.join(map(variable, freed_after[node]))}")

    def add_before_return(self, line: str) -> None:
        self._lines.insert(-1, line)

    def text(self, opening: Sequence[str] = ()) -> str:
        return indented([*opening, *self._lines])

    def _add_statement(self, node: Node) -> None:
        if node.op == "output":
            self._lines.append(f"return {self._literal(node.args[0])}")
        elif node.op == "placeholder":
            self._define_symbols(node)
        elif node.target is pause:
            self._lines.append(f"yield {self._literal(node.args[0])}")
        elif isinstance(node.target, FusedCall):
            self._add_kernel_call(node)
        elif any(arg in self._calls for arg in node.all_input_nodes):
            return  # A kernel's result, which the call has assigned.
        else:
            self._lines.append(f"{variable(node)} = {self._expression(node)}")
            self._define_symbols(node)
            if not nodes.is_alias(node) and (_escapes(node) or _is_read_by_strides(node)):
                self._fix_strides(node)

    def _add_kernel_call(self, node: Node) -> None:
        results = sorted(node.users, key=lambda item: nodes.argument(item, 1))
        if results:
            self._lines.append(f"{tuple_text(map(variable, results))} = {self._calls[node]}")
        else:
            self._lines.append(self._calls[node])

    def _define_symbols(self, node: Node) -> None:
        """Read each symbol that is still unknown off this node's value, as in `s0 = x.size(0)`."""
        for symbol, template in exposed_by(node).items():
            if symbol not in self._known_symbols:
                self._known_symbols.add(symbol)
                self._lines.append(f"{symbol} = {template.format(variable(node))}")

    def _fix_input_strides(self, graph: Graph) -> None:
        """Restore the inputs' traced strides, since a saved-tensor hook may give back any layout.

        An input that is updated is left alone: the update must not go into a copy.
        """
        written = {nodes.storage_root(x) for node in graph.nodes for x in written_by(node)}
        for tensor in graph.find_nodes(op="placeholder"):
            if tensor not in written and _is_read_by_strides(tensor):
                self._fix_strides(tensor)

    def _fix_strides(self, node: Node) -> None:
        """Add a line that copies the tensor if its strides are not those that were traced."""
        if not nodes.is_tensor(node) or not nodes.fake_value(node).dim():
            return
        strides = nodes.strides_of(node)
        if not symbols_in([*nodes.shape_of(node), *strides]) <= self._known_symbols:
            return
        name = variable(node)
        differs = f"{name} is not None and {name}.stride() != {sizes_text(strides)}"
        fix = f"{name} = runtime.with_strides({name}, {layout_text(node)})"
        self._lines.append(f"if {differs}: {fix}")

    def _expression(self, node: Node) -> str:
        namespace = self._namespace
        if node.op == "get_attr":
            return namespace.object(namespace.attributes[str(node.target)])
        if node.target is nodes.symbolic_size:
            return size_text(nodes.size_of(nodes.fake_value(node)))

        arguments = [self._literal(arg) for arg in node.args]
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        if method_call := self._as_method(node):
            return method_call
        if all(map(_is_name, node.kwargs)):
            for key, value in node.kwargs.items():
                arguments.append(f"{key}={self._literal(value)}")
        else:  # A schema may name an argument `from`.
            arguments.append(f"**{self._literal(node.kwargs)}")

        if node.op == "call_method":
            function = f"getattr({arguments.pop(0)}, {node.target!r})"
        elif node.op == "call_module":
            function = namespace.operator(namespace.attributes[str(node.target)])
        else:
            function = namespace.operator(node.target)
        if node in namespace.reusable:
            arguments = [namespace.object(namespace.reusable[node]), function, *arguments]
            function = "reuse"
        return f"{function}({', '.join(arguments)})"

    def _as_method(self, node: Node) -> str | None:
        """`x.view(4, 8)` takes half the time of a call through `torch.ops`, and views are many."""
        if node.target not in _METHODS or node.kwargs:
            return None
        tensor, *others = node.args
        # A list of sizes or dimensions is spread, unless it is empty.
        if others and isinstance(others[0], list | tuple) and others[0]:
            others = list(others[0])
        arguments = ", ".join(map(self._literal, others))
        return f"{self._literal(tensor)}.{_METHODS[node.target]}({arguments})"

    def _literal(self, value: object) -> str:
        if isinstance(value, Node):
            return variable(value)
        if isinstance(value, tuple):
            return tuple_text(map(self._literal, value))
        if isinstance(value, list):
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, dict):
            pairs = (f"{self._literal(key)}: {self._literal(item)}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
        if isinstance(value, torch.SymInt):
            return size_text(nodes.size_of(value))
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if type(value) in (bool, int, float, str, type(None)):
            return repr(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        return self._namespace.operator(value)


def _last_uses(graph: Graph) -> dict[Node, list[Node]]:
    """For each node, the variables that nothing needs after it."""
    last_user: dict[Node, Node] = {}
    for node in graph.nodes:
        for value in (node, *node.all_input_nodes):
            last_user[value] = node
    freed_after = defaultdict(list)
    for value, user in last_user.items():
        is_statement = value.op == "output" or value.target is pause
        if not is_statement and not isinstance(value.target, FusedCall):
            freed_after[user].append(value)
    return freed_after


def _escapes(tensor: Node) -> bool:
    """Whether the caller may come to see its strides."""
    return any(user.op == "output" or nodes.is_alias(user) for user in tensor.users)


def _is_read_by_strides(tensor: Node) -> bool:
    """Whether a kernel, or a view that only some layouts allow, is given this memory."""
    for user in tensor.users:
        if isinstance(user.target, FusedCall) or nodes.op_name(user).startswith(_NEED_STRIDES):
            return True
    return any(_is_read_by_strides(user) for user in tensor.users if nodes.is_alias(user))
