"""Valid extents as symbolic sizes: where the generated function gets each."""

import contextlib
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ...kernels.ir import Size
from ...kernels.ir.sizes import Shapes, tidy
from ..graph import leave_in_eager, nodes
from ..graph.nodes import fake_value
from ..graph.symbols import exposed_by, symbols_in
from ..ops import tile_algebra, tile_markers
from .bounds import Bounds

Number = Any  # An int or a SymInt.
Numbers = Sequence[Number]


def sizes_of(numbers: Iterable[Number]) -> tuple[Size, ...]:
    """Of numbers, or of the nodes that give them."""
    return tuple(nodes.size_of(fake_value(number)) for number in numbers)


class Extents:
    """Turns a graph's extent tensors into Python integers, which cost no operator and no launch."""

    def __init__(self, graph: Graph, shapes: Shapes, shape_env: Any) -> None:
        self.bounds = Bounds(shapes)
        self.numbers: dict[Node, Number] = {}  # By extent tensor.
        self._shapes = shapes
        self._shape_env = shape_env
        self._results: dict[Hashable, list[Number]] = {}  # Of each rule that has been called.
        # What can run first does, so that no new symbol comes between operators that could fuse.
        inputs = graph.find_nodes(op="placeholder")
        self._start = next(node for node in graph.nodes if node.op != "placeholder")
        self._known_at_start = {symbol for node in inputs for symbol in exposed_by(node)}

    def box(self, user: Node, extents: Sequence[Node | None], shape: Numbers) -> list[Number]:
        """The valid shape of a tile of `shape`, as numbers that `user` can take."""
        box = [
            size if extent is None else self._read(user, extent, size)
            for extent, size in zip(extents, shape)
        ]
        for extent, size in zip(sizes_of(box), sizes_of(shape)):
            self.bounds.limit(extent, size)
        return box

    def infer(self, node: Node) -> None:
        """Find the numbers that a `tile_infer` node's results stand for."""
        rule = nodes.argument(node, 0)
        shape = list(map(fake_value, nodes.argument(node, 2)))
        numbers = list(map(fake_value, nodes.argument(node, 3)))
        valid = self.box(node, nodes.argument(node, 1), shape)
        if rule == "intersect":
            results = self._intersection(node, valid, shape, numbers)
        else:
            results = self._inferred(node, rule, valid, shape, numbers)
        for item in node.users:
            self.numbers[item] = results[nodes.argument(item, 1)]

    def starts(
        self, user: Node, box: Numbers, shape: Numbers, whole: Numbers, at: Numbers
    ) -> list[Number]:
        """Where a box lies in a tensor of shape `whole`, once it has been checked to fit."""
        offsets = list(map(fake_value, at))
        last_starts = [tidy(size - extent) for size, extent in zip(sizes_of(whole), sizes_of(box))]
        surely_fits = [
            self.bounds.at_most(0, offset) and self.bounds.at_most(offset, last)
            for offset, last in zip(sizes_of(offsets), last_starts)
        ]
        if all(surely_fits):
            return offsets
        checked = self._apply(user, "fit", box, list(shape), [*whole, *offsets], limits=last_starts)
        return [
            offset if fits else start for offset, start, fits in zip(offsets, checked, surely_fits)
        ]

    def as_tensor(self, extent: Node) -> Node:
        """A node that makes the extent tensor again from its number."""
        number = nodes.add_size(extent, self.numbers[extent])
        tensor = nodes.add_like(extent, tile_markers.as_extent, number)
        return leave_in_eager(tensor, "it keeps a valid extent, on the host, for a later graph")

    def _inferred(
        self, user: Node, rule: str, valid: Numbers, shape: Numbers, numbers: Numbers
    ) -> list[Number]:
        limits = sizes_of(tile_algebra.RULES[rule].physical(shape, numbers))
        return self._apply(user, rule, valid, shape, numbers, limits=limits)

    def _intersection(
        self, user: Node, valid: Numbers, shape: Numbers, numbers: Numbers
    ) -> list[Number]:
        """The least of some extents, which needs no new symbol if one is known to be that."""
        sizes = sizes_of(valid)
        for extent, size in zip(valid, sizes):
            if all(self.bounds.at_most(size, other) for other in sizes):
                return [extent]
        valid = sorted(valid, key=str)  # So that the same extents in any order share a symbol.
        results = self._inferred(user, "intersect", valid, shape, numbers)
        for size in sizes_of(valid):
            self.bounds.limit(nodes.size_of(results[0]), size)
        return results

    def _read(self, user: Node, extent: Node, size: Number) -> Number:
        """The number in an extent tensor, which is read once."""
        if extent not in self.numbers:
            is_input = extent.op == "placeholder"
            number = self._new_symbol(self._shapes.hint(nodes.size_of(size)), is_input)
            nodes.add_valued(
                number, self._start if is_input else user, tile_markers.read_extent, extent
            )
            self.numbers[extent] = number
        return self.numbers[extent]

    def _apply(self, user: Node, rule: str, *operands: Numbers, limits: Numbers) -> list[Number]:
        """A rule's results: numbers if they are known now, and else symbols below `limits`.

        The operands are the rule's: valid extents, their physical sizes, and its numbers.
        """
        if rule == "product":  # A polynomial, so it works on symbols too.
            return tile_algebra.apply_rule(rule, *operands)
        arguments = tuple(map(sizes_of, operands))
        symbols = symbols_in(size for sizes in arguments for size in sizes)
        if not symbols:
            # An error is left to be raised by each call, as it is in eager.
            with contextlib.suppress(tile_algebra.ValidShapeError):
                return tile_algebra.apply_rule(rule, *arguments)
        if (rule, arguments) not in self._results:
            is_early = symbols <= self._known_at_start
            self._results[rule, arguments] = self._add_call(user, rule, operands, limits, is_early)
        return self._results[rule, arguments]

    def _add_call(
        self, user: Node, rule: str, operands: Sequence[Numbers], limits: Numbers, is_early: bool
    ) -> list[Number]:
        """Have the generated function call the rule, and give a new symbol to each result."""
        place = self._start if is_early else user
        given = [nodes.add_sizes(place, numbers) for numbers in operands]
        results: list[Number] = []
        call = nodes.add_valued(results, place, tile_algebra.apply_rule, rule, *given)
        for position, highest in enumerate(limits):
            # Plan for a full tile, at the origin.
            hint = 0 if rule == "fit" else self._shapes.hint(highest)
            symbol = self._new_symbol(hint, is_early)
            self.bounds.limit(nodes.size_of(symbol), highest)
            nodes.add_valued(symbol, place, operator.getitem, call, position)
            results.append(symbol)
        return results

    def _new_symbol(self, hint: int, is_early: bool) -> torch.SymInt:
        with self._shape_env.ignore_fresh_unbacked_symbols():
            number = self._shape_env.create_unbacked_symint()
        self.bounds.hints[nodes.size_of(number)] = hint
        if is_early:
            self._known_at_start.add(nodes.size_of(number))
        return number
