"""Turns a mask into the fused operator's arguments, built once for all the layers that use it."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from ...graph import Context, match
from ...graph.nodes import shape_of, size_of, traced
from ...ops import attention as ops
from . import formulas
from .formulas import AXES, KEY, QUERY, Formulas
from .scopes import is_sliced, readers

Term = tuple[Node, bool]  # A tensor, and the truth value in it that means "visible".
Sizes = list[ops.Length]
_Terms = list[tuple[Tensor, bool]]

_AHEAD = sympy.Symbol("ahead", integer=True)  # How far a key lies ahead of its query.


@dataclass
class Masking:
    """With two `ways`, the mask that is built at run time says which holds."""

    description: str
    ways: list[dict[str, int]]
    mask: Node | None = None
    bias: Node | None = None
    blind_rows: Node | None = None  # Queries that the mask left with no key, and now see them all.
    blind_query: float = 0.0  # What stands in for each of those.


class Masks:
    """For one call, whose scores are (batch, heads, rows, columns)."""

    def __init__(self, known: Formulas, context: Context, call: Node, sizes: Sizes) -> None:
        self._scopes, self._known, self._context = known.scopes, known, context
        self._call, self._sizes = call, tuple(sizes)
        self._rows, self._columns = map(size_of, sizes[2:])

    def of_band(self, band: ops.Band) -> Masking:
        if band.is_everything:
            return Masking(band.name, [{}])
        (mask,) = self._scopes.shared(self._call, ops.compressed_mask, traced(self._call).device)
        return Masking(band.name, [band.settings], mask)

    def of_booleans(self, given: list[Term], blind_rows_are_zero: bool) -> Masking:
        terms = [term for own in given for term in self._terms(*own)]
        band, rest = self._split(terms, self._known)
        if band and not rest:
            return self.of_band(band)
        if not blind_rows_are_zero:
            hidden, blind = self._scopes.shared(self._call, _opened, terms, self._shape(terms))
            return Masking("a dense mask", [{}], hidden, blind_rows=blind)
        dense = {} if self._rows == 1 else {"inner_precise": ops.HIDDEN_ROWS}
        if band and band.after == 0 and (self._rows == self._columns or not band.is_from_end):
            dense["next_tockens"] = 0  # Blocks above the diagonal are skipped.
        likely, _ = self._split(terms, self._known.guesses)
        if likely and self._is_worth_a_wait(likely, rest):
            read = rest if likely == band else terms
            settings = self._shape(read), *likely, likely != band
            (mask,) = self._scopes.shared(self._call, _as_needed, read, *settings)
            description = f"{likely.name}, or a dense mask if there is padding"
            return Masking(description, [dense, likely.settings], mask)
        (mask,) = self._scopes.shared(self._call, _hidden, terms, self._shape(terms))
        return Masking("a dense mask", [dense], mask)

    def of_sum(self, addends: list[Node], terms: list[Term], dtype: torch.dtype) -> Masking | None:
        """None if the operator cannot add these to the scores as eager does.

        `terms` make a score -inf.
        """
        values = [self._known.of(node) for node in addends]
        if not terms and all(value is not None for value in values):
            total = sympy.piecewise_fold(sympy.Add(*values))
            hides = all(own == 0 or own <= formulas.HIDING for own in formulas.cases(total))
            if hides and (band := self._band(formulas.compare(sympy.Eq, total, sympy.S.Zero))):
                return self.of_band(band)
        # float16 has no number so low that a score is lost beside it, as it is in eager's sum.
        if dtype == torch.float16 or any(traced(node).requires_grad for node in addends):
            return None
        if not all(traced(node).dtype == dtype or self._only_hides(node) for node in addends):
            return None
        # One for each layer, all made in advance, would take more memory than eager needs.
        sources = [*addends, *(node for node, _ in terms)]
        is_shared = all(any(len(readers(x)) > 1 for x in self._wrapped(own)) for own in sources)
        addends = [self._unwrapped(node) for node in addends]
        terms = [part for own in terms for part in self._terms(*own)]
        parts = [*map(traced, addends), *_values(terms)]
        batch, heads, rows, columns = self._sizes
        if ops.is_broadcast(parts, 2):
            rows = 1
        elif ops.is_broadcast(parts, 0):
            batch = 1
        shape = batch, heads, rows, columns  # CANN takes these three forms.
        build = self._scopes.shared if is_shared else self._scopes.local
        (bias,) = build(self._call, _bias, addends, terms, shape, dtype)
        return Masking("an added mask", [{}], bias=bias)

    def _only_hides(self, node: Node) -> bool:
        """Whether it loses nothing in a narrower type."""
        node = self._unwrapped(node)
        if match.kind(node) != "where" or len(node.args) != 3 or not self._scopes.is_settled(node):
            return False
        values = (self._known.constant(own) for own in formulas.selection(node)[1:])
        return all(own is not None and (own == 0 or own <= formulas.HIDING) for own in values)

    def _is_worth_a_wait(self, band: ops.Band, rest: list[Term]) -> bool:
        """Whether to ask the device if anything is padded, as transformers does in eager."""
        options = self._context.options  # A budget for memory needs the mask's size beforehand.
        if options.replay or options.activation_memory or self._rows == 1:
            return False
        return not band.is_everything or ops.is_broadcast(_values(rest), 2)

    def _shape(self, terms: list[Term]) -> Sizes:
        return ops.mask_shape(self._sizes, _values(terms))

    def _wrapped(self, node: Node) -> Iterator[Node]:
        """`node`, and then each tensor that it only copies or broadcasts."""
        yield (node := self._scopes.outer(node) if self._scopes.is_settled(node) else node)
        source = node.args[0] if node.args else None
        if isinstance(source, Node) and self._is_open(node, [source]):
            is_whole = is_sliced(node) and shape_of(node) == shape_of(source)
            if is_whole or match.kind(node) in ("cast", "bool", "copy", "expand"):
                yield from self._wrapped(source)

    def _unwrapped(self, node: Node) -> Node:
        return [*self._wrapped(node)][-1]

    def _is_open(self, node: Node, operands: Sequence[object]) -> bool:
        """Whether the operands may be read later in place of the node."""
        if not all(isinstance(x, Node) and self._scopes.is_settled(x) for x in (node, *operands)):
            return False
        return len({(traced(x).dtype, traced(x).device) for x in (node, *operands)}) == 1

    def _terms(self, node: Node, visible: bool) -> Iterator[Term]:
        """A key is visible if it is so in each of these."""
        node = self._unwrapped(node)
        kind = match.kind(node)
        joins = formulas.AND if visible else formulas.OR
        is_logic = kind in (*joins, *formulas.NOT) and not node.kwargs
        if kind == "bool" and all(map(self._scopes.is_settled, (node, *node.all_input_nodes))):
            yield self._scopes.outer(node.all_input_nodes[0]), visible
        elif is_logic and self._is_open(node, node.args):
            for operand in node.all_input_nodes:
                yield from self._terms(operand, visible == (kind in joins))
        else:
            yield node, visible

    def _split(self, terms: list[Term], known: Formulas) -> tuple[ops.Band | None, list[Term]]:
        """The band that some of the terms make, and the other terms."""
        bounds = {}
        for node, visible in terms:
            if (formula := known.of(node)) is not None:
                own = formulas.compare(sympy.Ne if visible else sympy.Eq, formula, sympy.S.Zero)
                if self._bounds(own) is not None:
                    bounds[node, visible] = own
        return self._band(sympy.And(*bounds.values())), [own for own in terms if own not in bounds]

    def _bounds(self, condition: sympy.Basic) -> list[sympy.Expr] | None:
        """How far before and after its query a key may lie, if the condition says only that."""
        limits, place = {1: [], -1: []}, _AHEAD if self._rows == 1 else QUERY + _AHEAD  # type: ignore[var-annotated]
        for own in sympy.And.make_args(sympy.to_nnf(condition, simplify=False)):
            if own is sympy.true:
                continue
            if not isinstance(own, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
                return None
            slack = own.gts - own.lts - int(isinstance(own, sympy.Lt | sympy.Gt))
            slack = sympy.expand(slack.xreplace({KEY: place}))
            limit, slope = slack.as_independent(_AHEAD, as_Add=True)
            if slope not in (_AHEAD, -_AHEAD) or limit.has(*AXES) or not limit.is_integer:
                return None
            furthest = (self._rows if slope == _AHEAD else self._columns) - 1
            if not self._context.shapes.proves(sympy.Ge(limit, furthest)):
                limits[slope / _AHEAD].append(limit)
        return [sympy.Min(*limits[side]) for side in (1, -1)]

    def _band(self, condition: sympy.Basic) -> ops.Band | None:
        """None unless the operator has a mode for it, in which every query sees a key."""
        if (bounds := self._bounds(condition)) is None:
            return None
        before, after = bounds
        if before == sympy.oo and after in (0, sympy.oo):
            return ops.Band(after=0) if after == 0 else ops.Band()
        cached = sympy.sympify(self._columns - self._rows)
        limits = [sympy.Min(own, ops.UNLIMITED) for own in (before + cached, after - cached)]
        is_plain = all(own.is_Integer and own >= 0 for own in limits)
        if not (is_plain and self._context.shapes.proves(cached >= 0)):
            return None
        return ops.Band(int(limits[0]), int(limits[1]), is_from_end=True)


def _values(terms: list[Term]) -> list[Tensor]:
    return [traced(node) for node, _ in terms]


# These are traced into the graph.


def _allowed(terms: _Terms) -> Tensor:
    return functools.reduce(operator.and_, (x.bool() if shows else ~x.bool() for x, shows in terms))


def _hidden(terms: _Terms, shape: Sequence[int]) -> Tensor:
    return (~_allowed(terms)).expand(shape).contiguous()


def _opened(terms: _Terms, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    hidden = _hidden(terms, shape)
    blind = hidden.all(-1, keepdim=True)
    return hidden & ~blind, blind


def _as_needed(terms: _Terms, shape: Sequence[int], *settings: int) -> object:
    return torch.ops.ascend.attention_mask.default(_allowed(terms), shape, *settings)


def _bias(addends: list[Tensor], terms: _Terms, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The operator sums in float32, and must meet no infinity."""
    total = functools.reduce(operator.add, addends).float()
    total = torch.where(_allowed(terms), total, -math.inf) if terms else total
    is_infinite = total == -math.inf
    # In eager's sum, scores are lost beside a mask 2**16 times smaller.
    if dtype == torch.bfloat16:
        total = torch.where(total <= -8192, total * 2**16, total)
    total = total.clamp(min=-1e30).masked_fill(is_infinite, -1e32)
    total = total.masked_fill(is_infinite.all(-1, keepdim=True), math.nan)
    return total.to(dtype).expand(shape).contiguous()
