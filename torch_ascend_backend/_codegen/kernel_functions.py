"""Writes the Python functions that stand around one kernel.

def original_0(x, s0):    # The kernel's operators in eager: its fallback and its reference.
    ...

def launch_0(x, s0):
    try:
        x = runtime.admit(x, (s0, 8), (8, 1), torch.float32, device_0)
    except runtime.Unfit as error__:
        runtime.note_unfit(error__, 'fused_exp_0', 'forward')
        return original_0(x, s0)
    exp = runtime.empty_on_cpu((s0, 8), (8, 1), torch.float32)
    if exp.numel(): run_0(x, exp, 8*s0)
    return (exp,)
"""

from collections.abc import Hashable

import sympy
import torch
from torch.fx import Graph, Node

from ..fx_passes.fusion.groups import FusedCall
from ..fx_passes.graph import nodes
from ..fx_passes.graph.nodes import fake_value, is_tensor, shape_of
from ..fx_passes.graph.symbols import symbols_in, symbols_of
from ..fx_passes.npu import quirks
from ..kernels.ir import Scalar
from ..kernels.schedule.build import Scratch
from .python_source import (
    FunctionBody,
    Namespace,
    indented,
    layout_text,
    size_text,
    sizes_text,
    tuple_text,
    variable,
)

# The Python type in which a scalar of each type is passed. Any other is an int.
_CONVERSIONS = {"float32": "float", "bool": "bool"}


class KernelFunctions:
    """Each function takes the kernel's inputs and then its symbols, and gives its results."""

    def __init__(self, call: FusedCall, number: int, namespace: Namespace) -> None:
        self._call = call
        self._number = number
        self._namespace = namespace
        self.symbols = _symbols_used_by(call)
        self._parameters = ", ".join([*map(variable, call.inputs), *map(str, self.symbols)])

    def in_eager(self, name: str, graph: Graph) -> str:
        """A function that runs `graph`, and gives the types and shapes that the kernel would."""
        body = FunctionBody(graph, self._namespace, self.symbols)
        for result in graph.output_node().all_input_nodes:
            if not quirks.is_untraced(result):
                body.add_before_return(_as_traced(result))
        return f"def {name}({self._parameters}):\n{body.text()}"

    def launch(self, phase: str) -> str:
        """The function that checks the inputs, allocates the results and runs the kernel."""
        results = self._call.results
        lines = self._gate(phase)
        for result in results:
            lines.append(f"{variable(result)} = {self._memory_for(result)}")
        lines.append(self._run())
        lines.append(f"return {tuple_text(map(variable, results))}")
        return f"def launch_{self._number}({self._parameters}):\n{indented(lines)}"

    def _memory_for(self, result: Node) -> str:
        """An expression for the tensor that the kernel is to write `result` into."""
        built = self._call.built
        keys = dict(zip(built.kernel.buffers, built.buffers))
        for buffer, source in built.kernel.overwrites.items():
            if keys[buffer] is result:
                return f"runtime.in_place_of({self._buffer(keys[source])}, {layout_text(result)})"
        return self._empty(layout_text(result), fake_value(result).dtype)

    def _gate(self, phase: str) -> list[str]:
        """The lines that check each tensor's layout, and fall back on eager if one cannot be used.

        No tensor is trusted: hooks, autograd and other graphs hand over what no guard saw.
        """
        call = self._call
        tensors = [x for x in call.inputs if x in call.built.buffers]
        if not tensors:
            return []
        lines = ["try:"]
        for tensor in tensors:
            value = fake_value(tensor)
            name = variable(tensor)
            device = self._namespace.device(value.device)
            expected = f"{layout_text(tensor)}, {value.dtype}, {device}"
            mode = ", is_written=True" if tensor in call.updated else ""
            lines.append(f"    {name} = runtime.admit({name}, {expected}{mode})")
        return [
            *lines,
            "except runtime.Unfit as error__:",
            f"    runtime.note_unfit(error__, {call.built.kernel.name!r}, {phase!r})",
            f"    return original_{self._number}({self._parameters})",
        ]

    def _run(self) -> str:
        built = self._call.built
        arguments = [
            *map(self._buffer, built.buffers),
            *map(size_text, built.sizes),
            *map(_scalar, built.scalars, built.kernel.scalars),
        ]
        run = f"run_{self._number}({', '.join(arguments)})"
        written = [*self._call.results, *self._call.updated]
        if any(map(_is_never_empty, written)):
            return run
        has_work = " or ".join(f"{variable(x)}.numel()" for x in written)
        return f"if {has_work}: {run}"

    def _buffer(self, key: Hashable) -> str:
        if isinstance(key, Scratch):
            return self._empty(f"{sizes_text([key.elements])}, (1,)", f"torch.{key.dtype}")
        assert isinstance(key, Node)
        return variable(key)

    def _empty(self, layout: str, dtype: torch.dtype | str) -> str:
        device = device_of(self._call)
        if device.type == "cpu":
            return f"runtime.empty_on_cpu({layout}, {dtype})"
        return f"torch.empty_strided({layout}, dtype={dtype}, device={str(device)!r})"


def device_of(call: FusedCall) -> torch.device:
    written = [*call.results, *call.updated]
    return fake_value(written[0]).device


def _symbols_used_by(call: FusedCall) -> list[sympy.Symbol]:
    """The symbolic sizes that the kernel's functions take as parameters."""
    built = call.built
    symbols = symbols_in(built.sizes)
    symbols |= symbols_in(key for key in built.scalars if not isinstance(key, Node))
    symbols |= symbols_in(key.elements for key in built.buffers if isinstance(key, Scratch))
    for node in call.original.nodes:
        # Not a number that is an input: it may depend on symbols that only an earlier graph knew.
        if is_tensor(node) or node.target is nodes.symbolic_size:
            symbols |= symbols_of(node)
    return sorted(symbols, key=str)


def _as_traced(result: Node) -> str:
    """A statement that fixes an eager result whose type or shape is not the traced one."""
    name = variable(result)
    dtype = fake_value(result).dtype
    differs = f"{name}.dtype is not {dtype} or {name}.shape != {sizes_text(shape_of(result))}"
    return f"if {differs}: {name} = runtime.as_traced({name}, {layout_text(result)}, {dtype})"


def _scalar(key: Hashable, scalar: Scalar) -> str:
    """The argument for `scalar`, whose `key` is a node or a symbolic size."""
    text = variable(key) if isinstance(key, Node) else size_text(key)
    if is_tensor(key):
        text += ".item()"
    return f"{_CONVERSIONS.get(scalar.dtype, 'int')}({text})"


def _is_never_empty(tensor: Node) -> bool:
    return all(isinstance(size, int) and size != 0 for size in shape_of(tensor))
