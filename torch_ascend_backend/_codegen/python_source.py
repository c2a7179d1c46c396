"""Prints an FX graph as the body of a straight-line Python function."""

import keyword
import math
import operator
import re
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Graph, Node

from .._torch_private import OpOverload, python_text
from ..fx_passes.fusion.groups import FusedCall, written_by
from ..fx_passes.graph import nodes
from ..fx_passes.graph.symbols import exposed_by, symbols_in
from ..kernels.ir import Size

_NUMBERED = r"[a-z]{1,2}\d+|(kernel|launch|original|run|op|object|device)_\d+.*"
_RESERVED = re.compile(f"args|math|torch|runtime|graph|{_NUMBERED}")
_Calls = dict[Node, str] | None  # The text of each call of a kernel.
_NEED_STRIDES = ("aten.view", "aten._unsafe_view", "aten._reshape_alias", "aten.as_strided")


class Namespace:
    """The operators and objects that the functions of one module share."""

    def __init__(self, attributes: dict[str, object]) -> None:
        self.attributes = attributes
        self.objects: dict[str, object] = {}
        self._operators: dict[object, str] = {}
        self._devices: dict[torch.device, str] = {}

    def header(self) -> str:
        support = "from torch_ascend_backend._runtime import support as runtime"
        lines = ["import math", "import torch", support, ""]
        lines += [f"{name} = torch.ops.{op}" for op, name in self._operators.items()]
        lines += [f"{name} = torch.device({str(own)!r})" for own, name in self._devices.items()]
        return "\n".join(lines) + "\n"

    def device(self, device: torch.device) -> str:
        return self._devices.setdefault(device, f"device_{len(self._devices)}")

    def operator(self, target: object) -> str:
        if isinstance(target, OpOverload) and all(map(_is_name, str(target).split("."))):
            short = str(target).removeprefix("aten.").removesuffix(".default").replace(".", "_")
            return self._operators.setdefault(target, f"op_{len(self._operators)}_{short}")
        return self.object(target)

    def object(self, value: object) -> str:
        known = (name for name, other in self.objects.items() if other is value)
        name = next(known, f"object_{len(self.objects)}")
        self.objects[name] = value
        return name


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def variable(node: Node) -> str:
    return f"{node.name}__" if _RESERVED.fullmatch(node.name) else node.name


def size_text(size: Size) -> str:
    return str(size) if isinstance(size, int) else python_text(size)


def tuple_text(items: Iterable[str]) -> str:
    items = list(items)
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def sizes_text(sizes: Iterable[Size]) -> str:
    return tuple_text(map(size_text, sizes))


def layout_text(tensor: Node) -> str:
    return f"{sizes_text(nodes.shape_of(tensor))}, {sizes_text(nodes.strides_of(tensor))}"


def indented(lines: Iterable[str]) -> str:
    return "".join(f"    {line}\n" for line in lines)


class FunctionBody:
    """Frees each value after its last use, and gives eager results the strides that were traced."""

    def __init__(
        self, graph: Graph, namespace: Namespace, symbols: Iterable[Size] = (), calls: _Calls = None
    ) -> None:
        self.namespace, self.calls = namespace, calls or {}
        self.known, self.lines = set(symbols), list[str]()
        last_uses: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        last_user = {arg: node for node in graph.nodes for arg in (node, *node.all_input_nodes)}
        for value, user in last_user.items():
            if value.op != "output" and not isinstance(value.target, FusedCall):
                last_uses[user].append(value)
        inputs = graph.find_nodes(op="placeholder")
        written = {nodes.storage_root(x) for node in graph.nodes for x in written_by(node)}
        for node in graph.nodes:
            self._statement(node)
            if calls is not None and inputs and node is inputs[-1]:  # Every symbol is known now.
                for tensor in inputs:  # A saved-tensor hook may give back any layout.
                    if tensor not in written and _is_read_by_strides(tensor):
                        self._mend_strides(tensor)
            if node.op != "output" and last_uses[node]:
                self.lines.append(f"del {', '.join(map(variable, last_uses[node]))}")

    def text(self, first: Sequence[str] = ()) -> str:
        return indented([*first, *self.lines])

    def _statement(self, node: Node) -> None:
        name = variable(node)
        if node.op == "output":
            self.lines.append(f"return {self._literal(node.args[0])}")
        elif isinstance(node.target, FusedCall):
            results = sorted(node.users, key=lambda user: user.args[1])  # type: ignore[arg-type, return-value]
            assigned = f"{tuple_text(map(variable, results))} = " if results else ""
            self.lines.append(assigned + self.calls[node])
        elif self.calls.keys().isdisjoint(node.all_input_nodes):  # Not a kernel's result.
            if node.op != "placeholder":
                self.lines.append(f"{name} = {self._expression(node)}")
            for symbol, how in exposed_by(node).items():
                if symbol not in self.known:
                    self.known.add(symbol)
                    self.lines.append(f"{symbol} = {how.format(name)}")
            if node.op != "placeholder" and not nodes.is_alias(node):
                escapes = any(user.op == "output" or nodes.is_alias(user) for user in node.users)
                if escapes or _is_read_by_strides(node):
                    self._mend_strides(node)

    def _mend_strides(self, node: Node) -> None:
        if not nodes.is_tensor(node) or not nodes.traced(node).dim():
            return
        if symbols_in([*nodes.shape_of(node), *nodes.strides_of(node)]) <= self.known:
            name, strides = variable(node), sizes_text(nodes.strides_of(node))
            mend = f"{name} = runtime.with_strides({name}, {layout_text(node)})"
            self.lines.append(f"if {name} is not None and {name}.stride() != {strides}: {mend}")

    def _expression(self, node: Node) -> str:
        if node.op == "get_attr":
            return self.namespace.object(self.namespace.attributes[node.target])  # type: ignore[index]
        if node.target is nodes.symbolic_size:
            return size_text(nodes.size_of(nodes.traced(node)))
        arguments = [self._literal(arg) for arg in node.args]
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        if all(map(_is_name, node.kwargs)):
            arguments += [f"{key}={self._literal(value)}" for key, value in node.kwargs.items()]
        else:
            arguments.append(f"**{self._literal(node.kwargs)}")
        if node.op == "call_method":
            return f"getattr({arguments[0]}, {node.target!r})({', '.join(arguments[1:])})"
        target = self.namespace.attributes[node.target] if node.op == "call_module" else node.target  # type: ignore[index]
        return f"{self.namespace.operator(target)}({', '.join(arguments)})"

    def _literal(self, value: object) -> str:
        if isinstance(value, Node):
            return variable(value)
        if isinstance(value, tuple):
            return tuple_text(map(self._literal, value))
        if isinstance(value, list):
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, dict):
            pairs = (f"{self._literal(k)}: {self._literal(v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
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
        return self.namespace.operator(value)


def _is_read_by_strides(tensor: Node) -> bool:
    """Whether a kernel, or a view that only some layouts allow, is given this memory."""
    views = (user for user in tensor.users if nodes.is_alias(user))
    calls = (isinstance(user.target, FusedCall) for user in tensor.users)
    reshapes = (nodes.op_name(user).startswith(_NEED_STRIDES) for user in tensor.users)
    return any(calls) or any(reshapes) or any(map(_is_read_by_strides, views))
