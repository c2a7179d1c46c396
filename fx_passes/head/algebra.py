"""Sums and picks over the classes, in terms of statistics that one walk of the scores gives.

As written, an entropy or a softmax's gradient sums something that needs the softmax's own sum. That
is a second walk, and so a second matmul. Expanded into products, such sums have closed forms.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..graph import Builder
from ..graph.match import is_cast, is_same_values, is_scaling, kind
from ..graph.nodes import aten, is_tensor, packet_of, traced
from ..ops.class_scores import CENTRED, MOMENTS, PICK, PLACE
from .region import MOVES, keeps_an_input, operand_axes, resized, shape

FLOAT = torch.float32
_MOST_TERMS = 32
_INVERSES: dict[object, Any] = {aten.mul.Tensor: aten.div.Tensor, aten.div.Tensor: aten.mul.Tensor}


@dataclass(frozen=True)
class Softmax:
    """The softmax of `scores`, or its logarithm, by the statistics of each row."""

    scores: Node
    peak: Node
    log_total: Node
    mean: Node  # Of `scores - peak`, weighted by the softmax.
    is_log: bool = True


@dataclass(frozen=True)
class _Term:
    """A product. Scalings are the same for every class, and are applied with their operator."""

    factors: tuple[Node | Softmax, ...] = ()
    scalings: tuple[tuple[Callable[..., object], object], ...] = ()

    def __mul__(self, other: _Term) -> _Term:
        return _Term(self.factors + other.factors, self.scalings + other.scalings)


Nodes = list[Node]
_Factors = list[Node | Softmax]
_MINUS = _Term((), ((aten.mul.Tensor, -1),))


def plain(x: Node) -> Node:
    """`x` before any copy or widening."""
    while (is_same_values(x) or kind(x) == "detach") and not keeps_an_input(x):
        x = x.all_input_nodes[0]
    return x


def narrow_shape(x: Node, axis: int) -> list[int | torch.SymInt]:
    return [1 if dim == axis else size for dim, size in enumerate(traced(x).shape)]


class Algebra:
    def __init__(self) -> None:
        self._of_scores: dict[tuple[Node, int], Softmax] = {}
        self._meanings: dict[Node, Softmax] = {}

    def softmax(self, build: Builder, scores: Node, axis: int) -> Softmax:
        scores = plain(scores)
        if (known := self._meaning(build, scores, axis)) and known.is_log:
            return known  # Normalising twice, as `Categorical` does, changes nothing.
        if (scores, axis) not in self._of_scores:
            moments = build(MOMENTS, scores, axis)
            peak, total, tilt = (build.item(moments, n) for n in range(3))
            log_total, mean = build(aten.log.default, total), build(aten.div.Tensor, tilt, total)
            self._of_scores[scores, axis] = Softmax(scores, peak, log_total, mean)
        return self._of_scores[scores, axis]

    def values(self, build: Builder, softmax: Softmax) -> Node:
        if traced(softmax.scores).dtype == FLOAT:
            centred = build(CENTRED, softmax.scores, softmax.peak)
            result = build(aten.sub.Tensor, centred, softmax.log_total)
        else:  # Rounding this sum is nothing beside the scores' own rounding.
            shift = build(aten.add.Tensor, softmax.peak, softmax.log_total)
            result = build(CENTRED, softmax.scores, shift)
        self._meanings[result] = replace(softmax, is_log=True)
        return result if softmax.is_log else build(aten.exp.default, result)

    def _meaning(self, build: Builder, x: Node, axis: int) -> Softmax | None:
        """What `x` is, if it is a softmax or some rows of one."""
        if x in self._meanings:
            return self._meanings[x]
        is_move = packet_of(x) in MOVES and "backward" not in str(x.target) and is_tensor(x)
        if not (is_move or is_cast(x) or kind(x) in ("copy", "detach", "exp")):
            return None
        operands = operand_axes(x, axis) or {}
        if len(operands) != 1 or x.args[0] not in operands:
            return None
        ((inner, own),) = operands.items()
        if (found := self._meaning(build, inner, own)) is None:
            return None
        if kind(x) == "exp":
            return replace(found, is_log=False) if found.is_log else None
        if is_move:
            rows = (found.peak, found.log_total, found.mean)
            peak, log_total, mean = (resized(build, x, axis, {inner: r}, 0, 1) for r in rows)
            scores = resized(build, x, axis, {inner: found.scores}, 0, build.extent(x, axis))
            self._meanings[x] = Softmax(scores, peak, log_total, mean, found.is_log)
        return self._meanings.get(x, found)

    def _terms(self, build: Builder, x: object, axis: int) -> list[_Term]:
        """`x` as a sum of products. `axis` counts from the end, so that operands may broadcast."""
        if not isinstance(x, Node) or shape(x)[axis:][:1] == (1,) or len(shape(x)) < -axis:
            return [_Term((), ((aten.mul.Tensor, x),))]
        if softmax := self._meaning(build, x, axis % len(shape(x))):
            return [_Term((softmax,))]
        if any(plain(x) is scores for scores, _ in self._of_scores):
            return [_Term((plain(x),))]
        terms = functools.partial(self._terms, build, axis=axis)
        if is_cast(x) or kind(x) in ("copy", "detach", "expand"):
            return terms(x.args[0])
        found = None
        if kind(x) == "neg":
            found = [term * _MINUS for term in terms(x.args[0])]
        elif kind(x) in ("add", "sub") and len(x.args) == 2 and not x.kwargs:
            sign = _MINUS if kind(x) == "sub" else _Term()
            found = terms(x.args[0]) + [term * sign for term in terms(x.args[1])]
        elif is_scaling(x) and kind(x) == "mul":
            found = [a * b for b in terms(x.args[1]) for a in terms(x.args[0])]
        elif is_scaling(x) and len(divisor := terms(x.args[1])) == 1 and not divisor[0].factors:
            inverse = _Term((), tuple((_INVERSES[op], by) for op, by in divisor[0].scalings))
            found = [term * inverse for term in terms(x.args[0])]
        return found if found and len(found) <= _MOST_TERMS else [_Term((x,))]

    def pick(self, build: Builder, x: Node, label: Node, axis: int) -> Node:
        """Each row of `x` at its label, in float32."""
        terms = self._terms(build, x, axis - len(shape(x)))
        if not any(isinstance(factor, Softmax) for term in terms for factor in term.factors):
            terms = [_Term((plain(x),))]
        picks = [[self._picked(build, f, label, x, axis) for f in term.factors] for term in terms]
        return _combined(build, x, axis, terms, picks)

    def _picked(self, build: Builder, x: Node | Softmax, label: Node, like: Node, dim: int) -> Node:
        if isinstance(x, Node):
            return build(PICK, build.expand(x, traced(like).shape), label, dim, 0)
        centred = build(aten.sub.Tensor, self._picked(build, x.scores, label, like, dim), x.peak)
        result = build(aten.sub.Tensor, centred, x.log_total)
        return result if x.is_log else build(aten.exp.default, result)

    def sum(self, build: Builder, x: Node, axis: int) -> Node:
        """The sum of each row of `x`, in float32, with the axis kept."""
        return self.closed_sum(build, x, axis) or _summed(build, x, axis)

    def closed_sum(self, build: Builder, x: Node, axis: int) -> Node | None:
        """The same, if it can be had without walking a softmax."""
        terms = self._terms(build, x, axis - len(shape(x)))
        sums = [self._sum_of(build, list(term.factors), x, axis) for term in terms]
        known = [own for own in sums if own is not None]
        return _combined(build, x, axis, terms, known) if len(known) == len(sums) else None

    def _sum_of(self, build: Builder, factors: _Factors, like: Node, axis: int) -> Nodes | None:
        """The factors of the sum of a product."""
        others = [x for x in factors if isinstance(x, Node)]
        softmaxes = sorted((x for x in factors if isinstance(x, Softmax)), key=lambda x: x.is_log)
        for hot in (x for x in others if x.target is PLACE and shape(x) == shape(like)):
            value, label = hot.all_input_nodes[:2]
            factors.remove(hot)
            return [value, *(self._picked(build, x, label, like, axis) for x in factors)]
        if not softmaxes:
            return [self._plain_sum(build, others, like, axis)]
        first = softmaxes[0]
        if shape(first.peak) != (*shape(like)[:axis], 1, *shape(like)[axis + 1 :]):
            return None
        if first.is_log and len(softmaxes) == 1:  # Label smoothing, or soft targets.
            weight = self._plain_sum(build, others, like, axis)
            total = _summed(build, folded(build, aten.mul.Tensor, [first.scores, *others]), axis)
            for shift in (first.peak, first.log_total):
                total = build(aten.sub.Tensor, total, build(aten.mul.Tensor, shift, weight))
            return [total]
        if first.is_log or len(factors) > 2:
            return None
        if len(factors) == 1:
            return []
        if others == [first.scores]:
            return [build(aten.add.Tensor, first.mean, first.peak)]
        if softmaxes[1:] == [replace(first, is_log=True)]:
            return [build(aten.sub.Tensor, first.mean, first.log_total)]
        return None

    def _plain_sum(self, build: Builder, factors: list[Node], like: Node, axis: int) -> Node:
        if not factors:
            return _filled(build, like, build.extent(like, axis))
        x = folded(build, aten.mul.Tensor, factors) if len(factors) > 1 else factors[0]
        axis += len(shape(x)) - len(shape(like))
        if packet_of(x) in MOVES and (operands := operand_axes(x, axis)):
            sums = {inner: self.sum(build, inner, own) for inner, own in operands.items()}
            return resized(build, x, axis, sums, 0, 1)
        return _summed(build, x, axis)


def _filled(build: Builder, like: Node, number: object) -> Node:
    return build(aten.full.default, [], number, dtype=FLOAT, device=traced(like).device)


def _summed(build: Builder, x: Node, axis: int) -> Node:
    return build(aten.sum.dim_IntList, build.cast(x, FLOAT), [axis], True)


def folded(build: Builder, op: Callable[..., object], operands: list[Node]) -> Node:
    return functools.reduce(functools.partial(build, op), (build.cast(x, FLOAT) for x in operands))


def _combined(build: Builder, x: Node, axis: int, terms: list[_Term], values: list[Nodes]) -> Node:
    """The sum of the terms, with these values in place of their factors."""
    parts = []
    for term, factors in zip(terms, values):
        part = folded(build, aten.mul.Tensor, factors or [_filled(build, x, 1)])
        for op, by in term.scalings:
            is_device_tensor = isinstance(by, Node) and shape(by)
            part = build(op, part, build.cast(by, FLOAT) if is_device_tensor else by)  # type: ignore[arg-type]
        parts.append(part)
    total = functools.reduce(functools.partial(build, aten.add.Tensor), parts)
    return build.expand(total, narrow_shape(x, axis))
