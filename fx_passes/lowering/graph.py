"""Lowers the nodes of one graph, each once, into the units that the fuser groups."""

import dataclasses
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ...kernels.ir import expr as ex, value_type
from ...kernels.ir.sizes import product, tidy
from ...kernels.notices import Cause, Reason, report_fault
from ...kernels.schedule.indexing import Output
from ...kernels.target import Target
from ..graph import EAGER_REASON, Context, kind, leave_in_eager, nodes, storage
from ..graph.nodes import aten, is_tensor, offset_of, shape_of, strides_of, traced
from ..graph.symbols import exposed_by, symbols_in, symbols_of
from . import rules
from .rounding import must_round
from .rules import Call, Unsupported, is_listed, rule_for, type_name

Device = torch.device | None
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
_PRODUCTS = r"(add|badd|addb|b)?m[mv]|matmul|(bi)?linear|conv(olution|\dd)?|attention|v?dot"
_ERRATIC_ON_CPU = r"aten\.(elu|hardswish|hardtanh)_backward"

_LIBRARY = "matmul, convolution and attention stay with the device's own library"
_RANDOM = "random operators stay in eager, so that a seed gives the same numbers"
_INDEXED = Cause.INDEXED.because("it indexes by data, which is scalar code in a generated kernel")


@dataclass(eq=False)
class Unit:
    """An operator that a kernel can compute."""

    node: Node
    outputs: dict[Node, Output]  # By the node itself, or by each `getitem` of it.
    reads: list[Node]  # Tensors and numbers, looking through views and size arithmetic.
    device: torch.device
    target: Target

    @property
    def updates(self) -> Node | None:
        """The input that it overwrites."""
        return self.node.args[0] if self.node.target is aten.copy_.default else None  # type: ignore


class LoweredGraph:
    """Sorts nodes into units, *free* nodes that are copied to each of their uses, and the rest."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.context = context
        self.units: dict[Node, Unit] = {}  # By the operator's node and by each of its results.
        self.free: set[Node] = set()
        self.new_symbols: set[Node] = set()  # The eager nodes that first give a size its value.
        self._known: set[sympy.Symbol] = set()
        self._operands: dict[Node, Any] = {}
        self._leaves: dict[Node, list[Node]] = {}
        self._exact = must_round(graph)
        for node in list(graph.nodes):
            self._visit(node)

    def reads(self, node: Node) -> list[Node]:
        found = (leaf for arg in node.all_input_nodes for leaf in self._leaves.get(arg, [arg]))
        return list(dict.fromkeys(found))

    def _visit(self, node: Node) -> None:
        if node.op == "call_function" and node not in self.units:
            try:
                self._lower(node)
            except Unsupported as refusal:
                node.meta[EAGER_REASON] = Cause.UNSUPPORTED.because(refusal.args[0])
            except Exception as error:
                if self.context.options.strict:
                    raise
                place = f"lowering {nodes.op_name(node)}"
                node.meta[EAGER_REASON] = report_fault(error, place, "it runs in eager")
        is_eager = node not in self.units and node not in self.free
        if is_eager and (fresh := exposed_by(node).keys() - self._known):
            self._known |= fresh
            self.new_symbols.add(node)

    def _lower(self, node: Node) -> None:
        first = nodes.argument(node, 0, "self")
        if nodes.packet_of(node) in _SIZE_QUERIES:
            if first in self.units or first in self.free:  # Asking must not force it into memory.
                self._require_known(symbols_of(node))
                node.target, node.args = nodes.symbolic_size, (str(traced(node)),)
                self._set_free(node)
        elif isinstance(traced(node), _SCALARS) and not hasattr(node.target, "_schema"):
            if all(isinstance(traced(arg), _SCALARS) for arg in node.all_input_nodes):
                self._set_free(node)
        elif node.target is operator.getitem:
            if first in self.free:
                self._set_view(node, first.args[0], lambda: self._operands[first][node.args[1]])
        elif EAGER_REASON in node.meta:
            return
        elif rule_for(node.target) is None or (nodes.written_by(node) and not _is_update(node)):
            raise Unsupported(_why_not_lowered(node))
        elif is_listed(node.target, rules.VIEWS):
            self._lower_view(node, first)
        elif is_listed(node.target, rules.GENERATORS):
            self._require_plain([node])
            self._operands[node] = _fitted(self._apply_rule(node), traced(node))
            self._set_free(node)
        else:
            self._lower_unit(node)

    def _set_free(self, node: Node) -> None:
        self.free.add(node)
        self._leaves[node] = self.reads(node)

    def _lower_view(self, node: Node, base: Node) -> None:
        several = isinstance(traced(node), list | tuple)
        self._require_plain([base, *(node.users if several else [node])])
        source = self._operand(base)
        computed = source.computed if isinstance(source, ex.Source) else source
        if computed and nodes.packet_of(node) is aten.expand:
            computed = self._with_plain_ones(computed, node)
        viewed = computed and self._apply_rule(node, first=computed)
        if several:
            self._operands[node] = viewed or [None] * len(traced(node))
            self._set_free(node)
        else:
            self._set_view(node, base, lambda: viewed)

    def _set_view(self, node: Node, base: Node, viewed: Callable[[], ex.Expr | None]) -> None:
        if isinstance(source := self._operand(base), ex.Source):
            offset = tidy(source.offset + offset_of(node) - offset_of(base))
            self._require_known(symbols_in([offset]))
            layout = {"shape": shape_of(node), "strides": strides_of(node), "offset": offset}
            self._operands[node] = dataclasses.replace(source, computed=viewed(), **layout)
        else:
            self._operands[node] = viewed()
        self._set_free(node)

    def _lower_unit(self, node: Node) -> None:
        several = isinstance(traced(node), list | tuple)
        if several and any(user.target is not operator.getitem for user in node.users):
            raise Unsupported("its results are used as one list")
        results = [user for user in node.users if is_tensor(user)] if several else [node]
        if not results or len(results) < len(node.users) * several:
            raise Unsupported("some of its results are not tensors")
        self._require_plain(results)
        device = traced(results[0]).device
        if isinstance(target := self.context.target_for(device), str):
            raise Unsupported(Cause.NO_TARGET.because(target))
        if target.name == "c" and re.fullmatch(_ERRATIC_ON_CPU, nodes.op_name(node)):
            raise Unsupported(Cause.LIBRARY.because("eager's result at NaN varies by cell and CPU"))
        if storage.is_scatter(node) and storage.offset_matters(node):
            raise Unsupported("a view of its result depends on where it lies in its storage")

        lowered = self._apply_rule(node, device)
        outputs = {}
        for result in results:
            value = _fitted(lowered[result.args[1]] if several else lowered, traced(result))
            if result in self._exact:
                value = rules.rounded(value, traced(result).dtype)
            stored = self._operand(node.args[0]) if _is_update(node) else _source(result, value)  # type: ignore
            outputs[result] = Output(stored, value)
        unit = Unit(node, outputs, self.reads(node), device, target)
        self.units.update(dict.fromkeys([node, *results], unit))
        self._operands.update({result: output.destination for result, output in outputs.items()})

    def _apply_rule(self, node: Node, device: Device = None, first: ex.Expr | None = None) -> Any:
        call = Call(traced(node), self.context.shapes)

        def convert(arg: Node) -> rules.Argument:
            value = traced(arg)
            if isinstance(value, torch.SymInt) and symbols_of(arg) <= self._known:
                return nodes.size_of(value)
            if isinstance(value, int | float):
                return value
            operand = self._given(arg, device) or self._with_plain_ones(self._operand(arg), node)
            call.traced[operand] = value
            return operand

        args, kwargs = torch.fx.map_arg((node.args[first is not None :], node.kwargs), convert)  # type: ignore[arg-type]
        leading = () if first is None else (first,)
        return rule_for(node.target)(call, *leading, *args, **kwargs)  # type: ignore[misc]

    def _with_plain_ones(self, x: ex.Expr, reader: Node) -> ex.Expr:
        """`x`, with 1 for each size such as `n // 2` that has come to 1, so that it broadcasts."""
        shapes = self.context.shapes
        stretches = is_listed(reader.target, rules.ELEMENTWISE) or kind(reader) == "expand"
        result = shape_of(reader)[len(shape_of(reader)) - len(x.shape) :] if stretches else ()
        if not stretches and sum(map(is_tensor, reader.all_input_nodes)) < 2:
            return x
        for dim, size in enumerate(x.shape):
            if isinstance(size, int) or result[dim : dim + 1] == (size,) or shapes.hint(size) != 1:
                continue
            if not stretches or not shapes.proves(sympy.Eq(size, 1)):
                raise Unsupported(f"its dynamic size {size} is 1, and so may broadcast")
            x = ex.narrow(x, dim, 0, 1)
        return x

    def _given(self, arg: Node, device: Device) -> ex.Expr | None:
        """The operand as a number passed at launch, if that is what it is."""
        value = traced(arg)
        if not isinstance(value, torch.Tensor):
            kinds = {torch.SymFloat: "float32", torch.SymBool: "bool", torch.SymInt: "int64"}
            if type(value) not in kinds:
                raise Unsupported(f"it takes a {type(value).__name__}")
            return self._passed(arg, kinds[type(value)])
        if value.device == device and (value.dtype != torch.float64 or value.dim()):
            return None
        if value.dim() or value.device.type != "cpu" or value.is_complex():
            raise Unsupported("it moves data between devices")
        if arg in self.free and not self._leaves[arg]:
            return None  # A constant.
        whole = "bool" if value.dtype == torch.bool else "int64"
        return self._passed(arg, "float32" if value.is_floating_point() else whole)

    def _passed(self, number: Node, dtype: str) -> ex.Expr:
        if number in self.free:  # The launch needs its value, so the host computes it first.
            self.free.remove(number)
            del self._leaves[number]
            leave_in_eager(number, "a kernel takes its value as an argument")
        return ex.Given((), dtype, number)

    def _operand(self, node: Node) -> Any:
        if node not in self._operands:
            self._require_plain([node])
            self._operands[node] = _source(node, None)
        return self._operands[node]

    def _require_plain(self, tensors: Iterable[Node]) -> None:
        for node in tensors:
            value = traced(node)
            if not is_tensor(node) or value.is_conj() or value.is_neg() or value._is_zerotensor():
                raise Unsupported("one of its tensors is not plain strided memory")
            type_name(value.dtype)
            self._require_known(symbols_of(node))

    def _require_known(self, symbols: set[sympy.Symbol]) -> None:
        if not symbols <= self._known:
            raise Unsupported("its size is known only once it has run")


def _source(node: Node, computed: ex.Expr | None) -> ex.Source:
    stored, shape = type_name(traced(node).dtype), shape_of(node)
    return ex.Source(shape, value_type(stored), node, stored, strides_of(node), 0, computed)


def _fitted(x: ex.Expr, like: torch.Tensor) -> ex.Expr:
    """`x` with the traced type and shape: rules keep reduced dimensions, and may not broadcast."""
    shape, dtype = shape_of(like), value_type(type_name(like.dtype))
    if 0 in shape:
        return ex.full(shape, 0, dtype)
    x = ex.cast(x, dtype)
    if product(x.shape) == product(shape):
        return ex.reshape(x, shape)
    if len(x.shape) > len(shape):
        raise Unsupported("its dynamic sizes cannot be matched with its result's")
    return ex.expand(x, shape)


def _is_update(node: Node) -> bool:
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"  # type: ignore


def _why_not_lowered(node: Node) -> Reason:
    name = nodes.op_name(node)
    if re.search(rf"(\b|_)({_PRODUCTS})(\b|_)", name) and "upsample" not in name:
        return Cause.LIBRARY.because(_LIBRARY)
    if nodes.is_random(node):
        return Cause.RANDOM.because(_RANDOM)
    is_indexed = any(word in name for word in ("index", "embedding", "gather", "scatter"))
    return _INDEXED if is_indexed else Cause.NO_LOWERING.because("it has no lowering")
