"""Sums and picks over the classes, in terms of statistics that one walk of the scores gives.

As written, an entropy or a softmax's gradient sums something that needs the softmax's own sum. That
is a second walk, and so a second matmul. Expanded into products, such sums often have closed forms.
With `p` the softmax of `scores`, and `mean = sum(p * (scores - peak))`:

    sum(p)                = 1
    sum(p * log(p))       = mean - log_total
    sum(p * scores)       = mean + peak
    sum(one_hot(label) * x) = x[label]

Only these are used, since each is as precise as the sum that it replaces. Any other sum takes the
second walk. In particular a difference that the program takes before it sums, as a KL divergence
does, is never expanded: the two sums could be far larger than what is left of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ..graph import Builder
from ..graph.match import is_cast, is_same_values, is_scaling, kind
from ..graph.nodes import aten, fake_value, is_tensor, packet_of
from ..ops.class_scores import CENTRED, MOMENTS, PICK, PLACE
from .region import MOVES, keeps_an_input, operand_axes, resized, shape

FLOAT = torch.float32
_MOST_TERMS = 32
_INVERSES: dict[object, Any] = {aten.mul.Tensor: aten.div.Tensor, aten.div.Tensor: aten.mul.Tensor}


@dataclass(frozen=True)
class Softmax:
    """The softmax of `scores` along `axis`, or its logarithm, by the statistics of each row."""

    scores: Node
    axis: int
    peak: Node
    log_total: Node  # Of `exp(scores - peak)`.
    mean: Node  # Of `scores - peak`, weighted by the softmax.
    is_log: bool = True


_Factor = Node | Softmax


@dataclass(frozen=True)
class _Term:
    """A product. Scalings are the same for every class, and are applied with their operator."""

    factors: tuple[_Factor, ...] = ()
    scalings: tuple[tuple[Callable[..., object], object], ...] = ()

    @property
    def has_softmax(self) -> bool:
        return any(isinstance(factor, Softmax) for factor in self.factors)

    def __mul__(self, other: _Term) -> _Term:
        return _Term(self.factors + other.factors, self.scalings + other.scalings)


def _scaling(by: object) -> _Term:
    return _Term(scalings=((aten.mul.Tensor, by),))


class Algebra:
    """Remembers which nodes are softmaxes. `backward` has the nodes that compute gradients."""

    def __init__(self, backward: set[Node]) -> None:
        self._backward = backward
        self._statistics: dict[tuple[Node, int], Softmax] = {}
        self._softmaxes: dict[Node, Softmax] = {}
        # What `scaled_probabilities` has made, whose operators do not show that they are a softmax.
        self._products: dict[tuple[Node, int], _Term] = {}

    def statistics(self, build: Builder, scores: Node, axis: int) -> Softmax:
        """The log-softmax of `scores`. Each row's statistics are computed once for all callers."""
        scores = unwrapped(scores)
        if (scores, axis) not in self._statistics:
            moments = build(MOMENTS, scores, axis)
            peak = build.item(moments, 0)
            total = build.item(moments, 1)
            moment = build.item(moments, 2)
            log_total = build(aten.log.default, total)
            mean = build(aten.div.Tensor, moment, total)
            self._statistics[scores, axis] = Softmax(scores, axis, peak, log_total, mean)
        return self._statistics[scores, axis]

    def log_softmax(self, build: Builder, scores: Node, axis: int) -> Softmax:
        """As `statistics`, but scores that are a log-softmax already are not normalised again."""
        known = self._as_softmax(build, unwrapped(scores), axis)
        return known if known and known.is_log else self.statistics(build, scores, axis)

    def log_probabilities(self, build: Builder, softmax: Softmax) -> Node:
        """The whole log-softmax. The peak goes first, or a large one would swallow `log_total`."""
        centred = build(CENTRED, softmax.scores, softmax.peak)
        result = build(aten.sub.Tensor, centred, softmax.log_total)
        self._softmaxes[result] = softmax
        return result

    def scaled_probabilities(self, build: Builder, y: Node, scale: Node, axis: int) -> Node | None:
        """`exp(y) * scale` if `y` is a log-softmax, with one step fewer for each class."""
        softmax = self._as_softmax(build, unwrapped(y), axis)
        if softmax is None or not softmax.is_log:
            return None
        weights = build(aten.exp.default, build(CENTRED, softmax.scores, softmax.peak))
        share = build(aten.div.Tensor, scale, build(aten.exp.default, softmax.log_total))
        result = build(aten.mul.Tensor, weights, share)
        self._products[result, axis] = _Term((replace(softmax, is_log=False),)) * _scaling(scale)
        return result

    def pick(self, build: Builder, x: Node, label: Node, axis: int) -> Node:
        """Each row of `x` at its label, in float32."""
        terms = self._terms(build, x, axis - len(shape(x)), is_picked=True)
        if not any(term.has_softmax for term in terms):
            terms = [_Term((unwrapped(x),))]
        picks = []
        for term in terms:
            picks.append([_picked(build, factor, label, x, axis) for factor in term.factors])
        return _total_of(build, x, axis, terms, picks)

    def sum(self, build: Builder, x: Node, axis: int) -> Node:
        """The sum of each row of `x`, in float32, with the axis kept."""
        return self.closed_sum(build, x, axis) or _summed(build, x, axis)

    def closed_sum(self, build: Builder, x: Node, axis: int) -> Node | None:
        """The same, if it can be had without walking a softmax."""
        terms = self._terms(build, x, axis - len(shape(x)), is_picked=False)
        sums = []
        for term in terms:
            factors = self._sum_of(build, list(term.factors), x, axis)
            if factors is None:
                return None
            sums.append(factors)
        return _total_of(build, x, axis, terms, sums)

    def _as_softmax(self, build: Builder, x: Node, axis: int) -> Softmax | None:
        """What `x` is, if it is a softmax along `axis` or some rows of one."""
        if known := self._softmaxes.get(x):
            return known if known.axis == axis else None
        is_move = packet_of(x) in MOVES and "backward" not in str(x.target) and is_tensor(x)
        if not (is_move or is_cast(x) or kind(x) in ("copy", "detach", "exp")):
            return None
        operands = operand_axes(x, axis) or {}
        if len(operands) != 1 or x.args[0] not in operands:
            return None
        ((operand, operand_axis),) = operands.items()
        inner = self._as_softmax(build, operand, operand_axis)
        if inner is None:
            return None
        if kind(x) == "exp":
            return replace(inner, is_log=False) if inner.is_log else None
        if not is_move:
            return inner

        # Move the scores and their statistics as `x` moves the softmax.
        def moved(tensor: Node, classes: Any = 1) -> Node:
            return resized(build, x, axis, {operand: tensor}, 0, classes)

        peak = moved(inner.peak)
        log_total = moved(inner.log_total)
        mean = moved(inner.mean)
        scores = moved(inner.scores, build.extent(x, axis))
        self._softmaxes[x] = Softmax(scores, axis, peak, log_total, mean, inner.is_log)
        return self._softmaxes[x]

    def _terms(self, build: Builder, x: object, axis: int, is_picked: bool) -> list[_Term]:
        """`x` as a sum of products. `axis` counts from the end, so that operands may broadcast."""
        if not isinstance(x, Node) or len(shape(x)) < -axis or shape(x)[axis] == 1:
            return [_scaling(x)]
        if softmax := self._as_softmax(build, x, axis % len(shape(x))):
            return [_Term((softmax,))]
        if product := self._products.get((x, axis % len(shape(x)))):
            return [product]
        if any(unwrapped(x) is scores for scores, _ in self._statistics):
            return [_Term((unwrapped(x),))]
        expanded = self._expanded(build, x, axis, is_picked)
        return expanded if expanded and len(expanded) <= _MOST_TERMS else [_Term((x,))]

    def _expanded(self, build: Builder, x: Node, axis: int, is_picked: bool) -> list[_Term] | None:
        """The terms of `x` from those of its operands. None if its operator cannot be expanded."""

        def terms(position: int) -> list[_Term]:
            return self._terms(build, x.args[position], axis, is_picked)

        if is_cast(x) or kind(x) in ("copy", "detach", "expand"):
            return terms(0)
        if not is_tensor(x) or not fake_value(x).is_floating_point():
            return None  # Integers wrap round, and the sum of two bools is their union.
        if kind(x) == "neg":
            return [term * _scaling(-1) for term in terms(0)]
        if kind(x) in ("add", "sub") and len(x.args) == 2 and not x.kwargs:
            # For one class nothing is reordered. In a gradient, each term is from another loss.
            if not (is_picked or x in self._backward):
                return None
            sign = _scaling(-1) if kind(x) == "sub" else _Term()
            return terms(0) + [term * sign for term in terms(1)]
        if not is_scaling(x):
            return None
        left = terms(0)
        right = terms(1)
        if kind(x) == "mul":
            return [a * b for b in right for a in left]
        if len(right) > 1 or right[0].factors:  # The divisor differs from class to class.
            return None
        inverses = tuple((_INVERSES[op], by) for op, by in right[0].scalings)
        return [term * _Term(scalings=inverses) for term in left]

    def _sum_of(
        self, build: Builder, factors: list[_Factor], like: Node, axis: int
    ) -> list[Node] | None:
        """The factors of the sum of a product, if that has a closed form."""
        others = [x for x in factors if isinstance(x, Node)]
        softmaxes = [x for x in factors if isinstance(x, Softmax)]
        softmaxes.sort(key=lambda softmax: softmax.is_log)
        for other in others:  # With a one-hot factor, the sum is a pick of the others.
            if other.target is PLACE and other.args[2] == axis and shape(other) == shape(like):
                value, label = other.all_input_nodes[:2]
                factors.remove(other)
                return [value, *(_picked(build, x, label, like, axis) for x in factors)]
        if not softmaxes:
            return [self._plain_sum(build, others, like, axis)]
        p = softmaxes[0]
        sizes = shape(like)
        has_every_row = shape(p.peak) == (*sizes[:axis], 1, *sizes[axis + 1 :])
        if p.is_log or len(factors) > 2 or not has_every_row:
            return None
        if len(factors) == 1:  # sum(p) is 1, but is computed so as to be NaN if the softmax is.
            zero = build(aten.sub.Tensor, p.peak, p.peak)
            return [build(aten.exp.default, build(aten.mul.Tensor, zero, p.log_total))]
        if others == [p.scores]:  # sum(p * scores)
            return [build(aten.add.Tensor, p.mean, p.peak)]
        if softmaxes[1:] == [replace(p, is_log=True)]:  # sum(p * log(p))
            return [build(aten.sub.Tensor, p.mean, p.log_total)]
        return None

    def _plain_sum(self, build: Builder, factors: list[Node], like: Node, axis: int) -> Node:
        """The sum of a product with no softmax factor. One may still lie behind a view or a cat."""
        if not factors:
            return _filled(build, like, build.extent(like, axis))
        x = combined_by(build, aten.mul.Tensor, factors) if len(factors) > 1 else factors[0]
        axis += len(shape(x)) - len(shape(like))
        if packet_of(x) in MOVES and (operands := operand_axes(x, axis)):
            sums = {operand: self.sum(build, operand, dim) for operand, dim in operands.items()}
            return resized(build, x, axis, sums, 0, 1)
        return _summed(build, x, axis)


def unwrapped(x: Node) -> Node:
    """`x` before any copy or widening."""
    while (is_same_values(x) or kind(x) == "detach") and not keeps_an_input(x):
        x = x.all_input_nodes[0]
    return x


def keepdim_shape(x: Node, axis: int) -> list[int | torch.SymInt]:
    """That of `x.sum(axis, keepdim=True)`."""
    return [1 if dim == axis else size for dim, size in enumerate(fake_value(x).shape)]


def combined_by(build: Builder, op: Callable[..., object], operands: list[Node]) -> Node:
    """The operands in float32, joined by `op`."""
    result = build.cast(operands[0], FLOAT)
    for operand in operands[1:]:
        result = build(op, result, build.cast(operand, FLOAT))
    return result


def _picked(build: Builder, x: _Factor, label: Node, like: Node, axis: int) -> Node:
    """Each row of a factor at its label. The factor broadcasts to the shape of `like`."""
    if isinstance(x, Node):
        return build(PICK, build.expand(x, fake_value(like).shape), label, axis, 0)
    centred = build(aten.sub.Tensor, _picked(build, x.scores, label, like, axis), x.peak)
    result = build(aten.sub.Tensor, centred, x.log_total)
    if x.is_log:
        return result
    # An ignored label picks a score of 0, which may lie so far above the peak as to overflow.
    return build(aten.exp.default, build(aten.clamp_max.default, result, 0))


def _filled(build: Builder, like: Node, number: object) -> Node:
    return build(aten.full.default, [], number, dtype=FLOAT, device=fake_value(like).device)


def _summed(build: Builder, x: Node, axis: int) -> Node:
    return build(aten.sum.dim_IntList, build.cast(x, FLOAT), [axis], True)


def _total_of(
    build: Builder, x: Node, axis: int, terms: list[_Term], values: list[list[Node]]
) -> Node:
    """The sum of the terms, with these values in place of their factors."""
    parts = []
    for term, factors in zip(terms, values):
        part = combined_by(build, aten.mul.Tensor, factors or [_filled(build, x, 1)])
        for op, by in term.scalings:
            if isinstance(by, Node) and shape(by):  # One number may be on the host, and stays so.
                by = build.cast(by, FLOAT)
            part = build(op, part, by)
        parts.append(part)
    total = parts[0]
    for part in parts[1:]:
        total = build(aten.add.Tensor, total, part)
    return build.expand(total, keepdim_shape(x, axis))
