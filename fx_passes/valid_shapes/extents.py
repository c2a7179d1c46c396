"""Valid extents as symbolic sizes: where the generated function gets each, and what bounds it."""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ...kernels.ir import Size
from ...kernels.ir.sizes import Shapes, tidy
from ..graph import leave_in_eager, nodes
from ..graph.nodes import traced
from ..graph.symbols import exposed_by, symbols_in
from ..ops import tile_algebra, tile_markers

Number = Any  # An int or a SymInt.
Numbers = Sequence[Number]


def sizes_of(numbers: Iterable[Number]) -> tuple[Size, ...]:
    """Of numbers, or of the nodes that give them."""
    return tuple(nodes.size_of(traced(number)) for number in numbers)


class Bounds:
    """Extends what is known about sizes with the limits of extents, none of which is negative.

    A limit mentions only older symbols, so it holds wherever its own symbol has a value.
    """

    def __init__(self, base: Shapes) -> None:
        self._base = base
        self.hints: dict[sympy.Symbol, int] = {}  # Oldest first.
        self._limits: dict[sympy.Symbol, dict[Size, None]] = defaultdict(dict)

    def limit(self, extent: Size, highest: Size) -> None:
        if extent in self.hints:
            older = list(self.hints)[: list(self.hints).index(extent)]
            if symbols_in([highest]) & self.hints.keys() <= set(older):
                self._limits[extent][highest] = None

    def shapes(self) -> Shapes:
        return Shapes(functools.cache(self._proves), functools.cache(self._estimate))

    def at_most(self, low: Size, high: Size) -> bool:
        gap = tidy(high - low)
        if not (present := [symbol for symbol in self.hints if symbol in symbols_in([gap])]):
            return self._base.at_most(0, gap)
        newest = present[-1]
        rest = tidy(gap.subs(newest, 0))
        slope = tidy(gap.coeff(newest))
        if tidy(rest + slope * newest) != gap:
            return False
        if self.at_most(0, slope):
            return self.at_most(0, rest)
        ends = (rest + slope * highest for highest in self._limits[newest])
        return self.at_most(slope, 0) and any(self.at_most(0, end) for end in ends)

    def _proves(self, claim: sympy.Basic) -> bool:
        if isinstance(claim, sympy.Ge) and claim.free_symbols & self.hints.keys():
            return self.at_most(claim.rhs, claim.lhs)
        return self._base.proves(claim)

    def _estimate(self, size: sympy.Expr) -> int:
        if not size.free_symbols & self.hints.keys():
            return self._base.estimate(size)
        return max(1, self._base.hint(tidy(size.subs(self.hints))))


class Extents:
    """Turns a graph's extent tensors into Python integers, which cost no operator and no launch."""

    def __init__(self, graph: Graph, shapes: Shapes, shape_env: Any) -> None:
        self.bounds = Bounds(shapes)
        self._shapes, self._shape_env = shapes, shape_env
        self.numbers: dict[Node, Number] = {}  # By extent tensor.
        self._results: dict[Hashable, list[Number]] = {}
        # What can run first does, so that no new symbol comes between operators that could fuse.
        inputs = graph.find_nodes(op="placeholder")
        self._start = next(node for node in graph.nodes if node.op != "placeholder")
        self._known_at_start = {symbol for node in inputs for symbol in exposed_by(node)}

    def box(self, user: Node, extents: Numbers, shape: Numbers) -> list[Number]:
        box = [size if e is None else self._read(user, e, size) for e, size in zip(extents, shape)]
        for extent, size in zip(sizes_of(box), sizes_of(shape)):
            self.bounds.limit(extent, size)
        return box

    def infer(self, node: Node) -> None:
        rule, extents, shape, numbers = (nodes.argument(node, n) for n in range(4))
        shape, numbers = list(map(traced, shape)), list(map(traced, numbers))
        valid = self.box(node, extents, shape)
        if rule == "intersect":
            valid = self._smallest(valid)
        if rule == "intersect" and len(valid) == 1:
            results = valid
        else:
            limits = sizes_of(tile_algebra.RULES[rule].physical(shape, numbers))
            results = self._apply(node, rule, valid, shape, numbers, limits=limits)
            for size in sizes_of(valid) if rule == "intersect" else ():
                self.bounds.limit(nodes.size_of(results[0]), size)
        self.numbers.update({user: results[user.args[1]] for user in node.users})  # type: ignore[index]

    def starts(self, user: Node, box: Numbers, shape: Numbers, whole: Numbers, at: Numbers) -> Any:
        """Where a box lies in a tensor of shape `whole`, once it has been checked to fit."""
        offsets = list(map(traced, at))
        rooms = [tidy(size - extent) for size, extent in zip(sizes_of(whole), sizes_of(box))]
        at_most = self.bounds.at_most
        fits = [at_most(0, n) and at_most(n, room) for n, room in zip(sizes_of(offsets), rooms)]
        if all(fits):
            return offsets
        checked = self._apply(user, "fit", box, list(shape), [*whole, *offsets], limits=rooms)
        return [own if is_safe else start for own, start, is_safe in zip(offsets, checked, fits)]

    def as_tensor(self, extent: Node) -> Node:
        number = nodes.add_size(extent, self.numbers[extent])
        tensor = nodes.add_like(extent, tile_markers.as_extent, number)
        return leave_in_eager(tensor, "it keeps a valid extent, on the host, for a later graph")

    def _smallest(self, valid: Numbers) -> list[Number]:
        sizes, at_most = sizes_of(valid), self.bounds.at_most
        least = [x for x, own in zip(valid, sizes) if all(at_most(own, size) for size in sizes)]
        return least[:1] or sorted(valid, key=str)

    def _read(self, user: Node, extent: Node, size: Number) -> Number:
        if extent not in self.numbers:
            is_input = extent.op == "placeholder"
            self.numbers[extent] = self._symbol(self._shapes.hint(nodes.size_of(size)), is_input)
            place = self._start if is_input else user
            nodes.add_valued(self.numbers[extent], place, tile_markers.read_extent, extent)
        return self.numbers[extent]

    def _apply(self, user: Node, rule: str, *operands: Numbers, limits: Numbers) -> list[Number]:
        """The operands are the rule's: valid extents, their physical sizes, and its numbers."""
        if rule == "product":  # A polynomial, so it works on symbols too.
            return tile_algebra.apply_rule(rule, *operands)
        arguments = tuple(map(sizes_of, operands))
        if not (symbols := symbols_in(size for sizes in arguments for size in sizes)):
            # An error is left to be raised by each call, as it is in eager.
            with contextlib.suppress(tile_algebra.ValidShapeError):
                return tile_algebra.apply_rule(rule, *arguments)
        if (rule, arguments) not in self._results:
            is_early = symbols <= self._known_at_start
            place = self._start if is_early else user
            given = [nodes.add_sizes(place, own) for own in operands]
            results = self._results[rule, arguments] = []
            call = nodes.add_valued(results, place, tile_algebra.apply_rule, rule, *given)
            for position, highest in enumerate(limits):
                hint = 0 if rule == "fit" else self._shapes.hint(highest)  # A full tile.
                results.append(self._symbol(hint, is_early))
                self.bounds.limit(nodes.size_of(results[-1]), highest)
                nodes.add_valued(results[-1], place, operator.getitem, call, position)
        return self._results[rule, arguments]

    def _symbol(self, hint: int, is_early: bool) -> torch.SymInt:
        with self._shape_env.ignore_fresh_unbacked_symbols():
            number = self._shape_env.create_unbacked_symint()
        self.bounds.hints[nodes.size_of(number)] = hint
        if is_early:
            self._known_at_start.add(nodes.size_of(number))
        return number
