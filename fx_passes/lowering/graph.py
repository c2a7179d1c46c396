"""Lowers the nodes of one graph, each once, into the units that the fuser groups.

Every node ends as one of three things:

- a *unit*, an operator that a kernel can compute;
- *free*: a view, a fill or arithmetic on sizes, of which each kernel that needs it has a copy;
- eager, with the reason in `node.meta`.

A unit reads each tensor as an `ex.Source`, which says both where that tensor lies in memory and,
if another unit makes it, how it is computed. Which of the two a kernel uses depends on the group
that the fuser chooses, so trying another group needs no second lowering.
"""

import dataclasses
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from ..._common.bugs import report_bug
from ..._common.notices import Cause, Reason
from ...kernels.ir import expr as ex, value_type
from ...kernels.ir.sizes import product, tidy
from ...kernels.schedule.indexing import Output
from ...kernels.target import Target
from ..graph import EAGER_REASON, Context, kind, leave_in_eager, nodes, storage
from ..graph.nodes import aten, fake_value, is_tensor, offset_of, shape_of, strides_of
from ..graph.symbols import exposed_by, symbols_in, symbols_of
from . import rules
from .rounding import must_round
from .rules import Call, Unsupported, is_listed, rule_for, type_name

_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)
# The type in which each kind of symbolic number is passed to a kernel.
_SCALAR_TYPES = {torch.SymFloat: "float32", torch.SymBool: "bool", torch.SymInt: "int64"}
# Eager's vector loop and its scalar tail disagree at NaN, so no kernel can match both.
_ERRATIC_ON_CPU = ("aten.elu_backward", "aten.hardswish_backward", "aten.hardtanh_backward")

# Words in the names of operators that have no rule. They only choose what `explain` says.
_MATMUL_WORDS = r"(add|badd|addb|b)?m[mv]|matmul|(bi)?linear|conv(olution|\dd)?|attention|v?dot"
_INDEXING_WORDS = ("index", "embedding", "gather", "scatter", "spread_rows")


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
        if self.node.target is aten.copy_.default:
            return nodes.argument(self.node, 0)
        return None


class LoweredGraph:
    """Sorts nodes into units, free nodes and the rest."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.context = context
        self.units: dict[Node, Unit] = {}  # By the operator's node and by each of its results.
        self.free: set[Node] = set()
        self.new_symbols: set[Node] = set()  # The eager nodes that first give a size its value.
        self._known_symbols: set[sympy.Symbol] = set()
        # What a rule is given for each node: an expression, or a list of them for a split.
        self._operands: dict[Node, Any] = {}
        # For each free node, the nodes that are not free from which it is made.
        self._leaves: dict[Node, list[Node]] = {}
        self._rounded = must_round(graph)
        for node in list(graph.nodes):
            self._visit(node)

    def reads(self, node: Node) -> list[Node]:
        """The node's inputs, looking through free nodes."""
        found = []
        for arg in node.all_input_nodes:
            found += self._leaves.get(arg, [arg])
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
                node.meta[EAGER_REASON] = report_bug(error, place, "it runs in eager")

        if node not in self.units and node not in self.free:
            fresh = exposed_by(node).keys() - self._known_symbols
            if fresh:
                self._known_symbols |= fresh
                self.new_symbols.add(node)

    def _lower(self, node: Node) -> None:
        """Make the node a unit or free, if it can be either. Otherwise it stays in eager."""
        first = nodes.argument(node, 0, "self")
        if nodes.packet_of(node) in _SIZE_QUERIES:
            self._lower_size_query(node, first)
        elif _is_number(node) and not hasattr(node.target, "_schema"):
            if all(map(_is_number, node.all_input_nodes)):  # Arithmetic on sizes.
                self._set_free(node)
        elif node.target is operator.getitem:
            if first in self.free:  # One piece of a split.
                piece = self._operands[first][node.args[1]]
                self._set_view(node, first.args[0], piece)
        elif EAGER_REASON in node.meta:
            return
        elif not _has_usable_rule(node):
            raise Unsupported(_why_not_lowered(node))
        elif is_listed(node.target, rules.VIEWS):
            self._lower_view(node, first)
        elif is_listed(node.target, rules.GENERATORS):
            self._require_plain([node])
            self._operands[node] = _as_traced(self._apply_rule(node), fake_value(node))
            self._set_free(node)
        else:
            self._lower_unit(node)

    def _set_free(self, node: Node) -> None:
        self.free.add(node)
        self._leaves[node] = self.reads(node)

    def _lower_size_query(self, node: Node, tensor: Node) -> None:
        """Compute the size from symbols: asking for it must not force the tensor into memory."""
        if tensor in self.units or tensor in self.free:
            self._require_known(symbols_of(node))
            node.target = nodes.symbolic_size
            node.args = (str(fake_value(node)),)
            self._set_free(node)

    def _lower_view(self, node: Node, base: Node) -> None:
        is_split = _has_several_results(node)
        results = node.users if is_split else [node]
        self._require_plain([base, *results])

        # A view of stored memory needs only its strides. The rule is for when it is computed.
        source = self._operand(base)
        computed = source.computed if isinstance(source, ex.Source) else source
        viewed = None
        if computed is not None:
            if nodes.packet_of(node) is aten.expand:
                computed = self._with_literal_ones(computed, node)
            viewed = self._apply_rule(node, first=computed)

        if is_split:
            self._operands[node] = viewed or [None] * len(fake_value(node))
            self._set_free(node)
        else:
            self._set_view(node, base, viewed)

    def _set_view(self, node: Node, base: Node, viewed: ex.Expr | None) -> None:
        """`viewed` computes the view, unless `base` can only be loaded."""
        source = self._operand(base)
        if isinstance(source, ex.Source):
            offset = tidy(source.offset + offset_of(node) - offset_of(base))
            self._require_known(symbols_in([offset]))
            self._operands[node] = dataclasses.replace(
                source,
                shape=shape_of(node),
                strides=strides_of(node),
                offset=offset,
                computed=viewed,
            )
        else:
            self._operands[node] = viewed
        self._set_free(node)

    def _lower_unit(self, node: Node) -> None:
        results = _results_of(node)
        self._require_plain(results)
        device = fake_value(results[0]).device
        target = self.context.target_for(device)
        if isinstance(target, str):
            raise Unsupported(Cause.NO_TARGET.because(target))
        if target.name == "c" and nodes.op_name(node) in _ERRATIC_ON_CPU:
            why = "eager's result at NaN varies by element and CPU"
            raise Unsupported(Cause.LIBRARY.because(why))
        if storage.is_scatter(node) and storage.offset_matters(node):
            raise Unsupported("a view of its result depends on where it lies in its storage")

        lowered = self._apply_rule(node, device)
        outputs = {}
        for result in results:
            value = lowered if result is node else lowered[result.args[1]]
            value = _as_traced(value, fake_value(result))
            if result in self._rounded:
                value = rules.rounded(value, fake_value(result).dtype)
            if _is_update(node):
                destination = self._operand(nodes.argument(node, 0))
            else:
                destination = _source(result, value)
            outputs[result] = Output(destination, value)

        unit = Unit(node, outputs, self.reads(node), device, target)
        self.units[node] = unit
        for result, output in outputs.items():
            self.units[result] = unit
            self._operands[result] = output.destination

    def _apply_rule(
        self, node: Node, device: torch.device | None = None, first: ex.Expr | None = None
    ) -> Any:
        """What the node's rule gives. `first`, if given, stands for the first argument."""
        call = Call(fake_value(node), self.context.shapes)

        def convert(arg: Node) -> rules.Argument:
            value = fake_value(arg)
            if isinstance(value, torch.SymInt) and symbols_of(arg) <= self._known_symbols:
                return nodes.size_of(value)
            if isinstance(value, int | float):
                return value
            operand = self._as_scalar_argument(arg, device)
            if operand is None:
                operand = self._with_literal_ones(self._operand(arg), node)
            call.fake_values[operand] = value
            return operand

        given = node.args if first is None else (first, *node.args[1:])
        args, kwargs = map_arg((given, node.kwargs), convert)  # type: ignore[arg-type, type-var]
        rule = rule_for(node.target)
        assert rule is not None
        return rule(call, *args, **kwargs)

    def _with_literal_ones(self, x: ex.Expr, reader: Node) -> ex.Expr:
        """`x`, with a literal 1 for each dynamic size that is 1 and that `reader` broadcasts.

        A size such as `n // 2` may be 1, but expressions broadcast only a literal 1.
        """
        shapes = self.context.shapes
        broadcasts = is_listed(reader.target, rules.ELEMENTWISE) or kind(reader) == "expand"
        tensors = [arg for arg in reader.all_input_nodes if is_tensor(arg)]
        if not broadcasts and len(tensors) < 2:
            return x
        result_sizes: ex.Shape = ()  # Those of the result's that line up with the sizes of `x`.
        if broadcasts:
            result_shape = shape_of(reader)
            result_sizes = result_shape[len(result_shape) - len(x.shape) :]

        for dim, size in enumerate(x.shape):
            is_kept = dim < len(result_sizes) and result_sizes[dim] == size
            if isinstance(size, int) or is_kept or shapes.hint(size) != 1:
                continue
            if not broadcasts or not shapes.proves(sympy.Eq(size, 1)):
                raise Unsupported(f"its dynamic size {size} is 1, and so may broadcast")
            x = ex.narrow(x, dim, 0, 1)
        return x

    def _as_scalar_argument(self, arg: Node, device: torch.device | None) -> ex.Expr | None:
        """The operand as a number passed at launch, or None if it is a tensor to the kernel.

        Such a number is symbolic, or a CPU tensor with no dimensions.
        """
        value = fake_value(arg)
        if not isinstance(value, torch.Tensor):
            if type(value) not in _SCALAR_TYPES:
                raise Unsupported(f"it takes a {type(value).__name__}")
            return self._passed_at_launch(arg, _SCALAR_TYPES[type(value)])

        is_python_float = value.dtype == torch.float64 and not value.dim()  # As Dynamo spells one.
        if value.device == device and not is_python_float:
            return None
        if value.dim() or value.device.type != "cpu" or value.is_complex():
            raise Unsupported("it moves data between devices")
        if arg in self.free and not self._leaves[arg]:
            return None  # A constant.
        if value.is_floating_point():
            return self._passed_at_launch(arg, "float32")
        return self._passed_at_launch(arg, "bool" if value.dtype == torch.bool else "int64")

    def _passed_at_launch(self, number: Node, dtype: str) -> ex.Expr:
        if number in self.free:  # The launch needs its value, so the host computes it first.
            self.free.remove(number)
            del self._leaves[number]
            leave_in_eager(number, "a kernel takes its value as an argument")
        return ex.ScalarArgument((), dtype, number)

    def _operand(self, node: Node) -> Any:
        """What a rule is given for the node."""
        if node not in self._operands:  # An input or an eager result, which can only be loaded.
            self._require_plain([node])
            self._operands[node] = _source(node, None)
        return self._operands[node]

    def _require_plain(self, tensors: Iterable[Node]) -> None:
        """Raise Unsupported unless a kernel could read and write each of these."""
        for node in tensors:
            value = fake_value(node)
            if not is_tensor(node) or value.is_conj() or value.is_neg() or value._is_zerotensor():
                raise Unsupported("one of its tensors is not plain strided memory")
            type_name(value.dtype)  # Raises for a type that kernels lack.
            self._require_known(symbols_of(node))

    def _require_known(self, symbols: set[sympy.Symbol]) -> None:
        if not symbols <= self._known_symbols:
            raise Unsupported("its size is known only once it has run")


def _is_number(node: Node) -> bool:
    return isinstance(fake_value(node), _SCALARS)


def _has_several_results(node: Node) -> bool:
    return isinstance(fake_value(node), list | tuple)


def _results_of(node: Node) -> list[Node]:
    """The node itself, or the `getitem` of each of its results that is used."""
    if not _has_several_results(node):
        return [node]
    if any(user.target is not operator.getitem for user in node.users):
        raise Unsupported("its results are used as one list")
    if not node.users or not all(map(is_tensor, node.users)):
        raise Unsupported("some of its results are not tensors")
    return list(node.users)


def _source(node: Node, computed: ex.Expr | None) -> ex.Source:
    stored_as = type_name(fake_value(node).dtype)
    return ex.Source(
        shape=shape_of(node),
        dtype=value_type(stored_as),
        key=node,
        stored_as=stored_as,
        strides=strides_of(node),
        offset=0,
        computed=computed,
    )


def _as_traced(x: ex.Expr, like: torch.Tensor) -> ex.Expr:
    """`x` with the traced type and shape: rules keep reduced dimensions, and may not broadcast."""
    shape = shape_of(like)
    dtype = rules.compute_type(like.dtype)
    if 0 in shape:
        return ex.full(shape, 0, dtype)
    x = ex.cast(x, dtype)
    if product(x.shape) == product(shape):
        return ex.reshape(x, shape)
    if len(x.shape) > len(shape):
        raise Unsupported("its dynamic sizes cannot be matched with its result's")
    return ex.expand(x, shape)


def _is_update(node: Node) -> bool:
    """Whether it is the `copy_` with which AOTAutograd writes an input's new value back."""
    return node.target is aten.copy_.default and nodes.argument(node, 0).op == "placeholder"


def _has_usable_rule(node: Node) -> bool:
    """An operator that writes in place is lowered only if it is the update of an input."""
    if rule_for(node.target) is None:
        return False
    return _is_update(node) or not nodes.written_by(node)


def _why_not_lowered(node: Node) -> Reason:
    name = nodes.op_name(node)
    if re.search(rf"(\b|_)({_MATMUL_WORDS})(\b|_)", name) and "upsample" not in name:
        why = "matmul, convolution and attention stay with the device's own library"
        return Cause.LIBRARY.because(why)
    if nodes.is_random(node):
        why = "random operators stay in eager, so that a seed gives the same numbers"
        return Cause.RANDOM.because(why)
    if any(word in name for word in _INDEXING_WORDS):
        why = "it indexes by data, which is scalar code in a generated kernel"
        return Cause.INDEXED.because(why)
    return Cause.NO_LOWERING.because("it has no lowering")
