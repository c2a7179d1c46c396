"""Turns an attention's mask into the fused operator's operands, once for all its layers.

Wherever one look can serve a whole step, the mask is read at run time and the operator gets the
best mode for each batch. Any other mask is put in CANN's form by the graph itself, with no wait.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from ...graph import Context, match
from ...graph.nodes import fake_value, shape_of, size_of
from ...graph.scopes import Scopes, is_sliced, readers
from ...ops.attention import dense
from ...ops.attention.dense import Size
from ...ops.attention.facts import EVERYTHING, Band, EmptyRows, Facts, Form
from ...ops.attention.masks import Request, attention_plan
from ...ops.attention.verification import Checks
from .recipes import Recipe, recipe_of

Term = tuple[Node, bool]  # A boolean tensor, and the truth value in it that means "visible".
_Terms = Sequence[tuple[Tensor, bool]]


@dataclass(frozen=True)
class Masking:
    """How eager masks the scores. A key is visible if every term says so."""

    band: Band = EVERYTHING  # Only where there are neither terms nor addends.
    terms: Sequence[Term] = ()
    empty_rows: EmptyRows = EmptyRows.ZERO
    addends: Sequence[Node] = ()  # With these, a term makes a hidden score -inf.
    sum_type: torch.dtype = torch.float32  # The narrowest type that holds the scores once added to.


@dataclass(frozen=True)
class Scores:
    """What a mask must fit."""

    call: Node  # The attention's result.
    shape: Sequence[Size]  # Batch, heads, queries, keys.
    has_heads: bool  # Whether eager's scores have that axis.
    may_pack: bool


@dataclass(frozen=True)
class MaskOperands:
    description: str
    facts: Facts  # Those that are known beforehand.
    plan: Sequence[Node | None] = (None, None, None, None)  # As in a `Plan`.


def checks_in(context: Context) -> Checks:
    return Checks(context.options.verify or "first", context.options.strict)


def operands_for(
    masking: Masking, scores: Scores, scopes: Scopes, context: Context
) -> MaskOperands | None:
    """None, with the graph unchanged, if the operator cannot mask as eager does."""
    if not (masking.terms or masking.addends):
        return MaskOperands(masking.band.name, Facts(band=masking.band))
    builder = _Builder(masking, scores, scopes, context)
    device = fake_value(scores.call).device
    if any(x.requires_grad or x.device != device for x in map(fake_value, builder.parts)):
        return None
    if recipe := builder.recipe_to_read():
        return builder.read_at_run_time(recipe)
    return builder.bias() if masking.addends else builder.dense_mask()


class _Builder:
    """Adds a mask to the graph in one of three ways: read at run time, dense, or as a bias."""

    def __init__(self, masking: Masking, scores: Scores, scopes: Scopes, context: Context) -> None:
        self._masking = masking
        self._scores = scores
        self._scopes = scopes
        self._context = context
        self._dtype = fake_value(scores.call).dtype
        self._terms = [(self._unwrapped(node), visible) for node, visible in masking.terms]
        self._addends = [self._unwrapped(node) for node in masking.addends]
        self.parts = [*(node for node, _ in self._terms), *self._addends]
        self._values = [_with_heads(fake_value(node), scores.has_heads) for node in self.parts]
        self._mask = self._terms, self._addends, scores.has_heads

    def _unwrapped(self, node: Node) -> Node:
        """The tensor that `node` only copies or broadcasts."""
        if not self._scopes.is_settled(node):
            return node
        node = self._scopes.outer(node)
        source = node.args[0] if node.args else None
        if not (isinstance(source, Node) and self._scopes.is_settled(source)):
            return node
        is_whole_slice = is_sliced(node) and shape_of(node) == shape_of(source)
        is_wrapper = is_whole_slice or match.kind(node) in ("cast", "bool", "copy", "expand")
        keeps_type = fake_value(node).dtype == fake_value(source).dtype
        keeps_device = fake_value(node).device == fake_value(source).device
        return self._unwrapped(source) if is_wrapper and keeps_type and keeps_device else node

    def recipe_to_read(self) -> Recipe | None:
        """The mask's recipe, if to read it at run time is worth the wait for the device."""
        options = self._context.options
        if size_of(self._scores.shape[2]) == 1:
            return None
        recipe = recipe_of(self.parts, self._scopes)
        if recipe is None or not recipe.sources:
            return recipe
        # A replay cannot wait for each batch, and what differs by head is a bias and no mere mask.
        is_bias = self._addends and not dense.is_broadcast(self._values, 1)
        return None if options.replay or is_bias else recipe

    def read_at_run_time(self, recipe: Recipe) -> MaskOperands:
        spelling = [visible for _, visible in self._terms], self._scores.has_heads
        request = Request(
            recipe=f"{recipe.digest} {spelling}",
            empty_rows=self._masking.empty_rows,
            may_pack=self._scores.may_pack,
            checks=checks_in(self._context),
            operand_type=str(self._dtype).removeprefix("torch."),
            sum_type=str(self._masking.sum_type).removeprefix("torch."),
        )
        given = self._scores.shape, recipe.sources, recipe.numbers, request.encoded()
        plan = self._scopes.shared(self._scores.call, _plan, self._mask, *given)
        return MaskOperands("the mode that each batch's mask allows", Facts(), plan)

    def dense_mask(self) -> MaskOperands:
        shape = dense.mask_shape(self._scores.shape, self._values)
        empty_rows = None
        if self._masking.empty_rows is EmptyRows.ZERO:
            (mask,) = self._scopes.shared(self._scores.call, _hidden, self._mask, shape)
        else:
            mask, empty_rows = self._scopes.shared(self._scores.call, _opened, self._mask, shape)
        return MaskOperands("a dense mask", Facts(Form.DENSE), (None, mask, empty_rows, None))

    def bias(self) -> MaskOperands | None:
        # float16 has no number so low that a score is lost beside it, as it is in eager's sum.
        dtypes = {fake_value(node).dtype for node in self._addends}
        if self._dtype == torch.float16 or dtypes != {self._dtype}:
            return None
        # One for each layer, all made in advance, would take more memory than eager needs.
        is_shared = all(len(readers(node)) > 1 for node in self.parts)
        build = self._scopes.shared if is_shared else self._scopes.local
        shape = dense.bias_shape(self._scores.shape, self._values)
        types = self._dtype, self._masking.sum_type
        (bias,) = build(self._scores.call, _bias, self._mask, shape, *types)
        return MaskOperands("an added mask", Facts(Form.BIAS), (None, bias, None, None))


def _with_heads(mask: Tensor, has_heads: bool) -> Tensor:
    return mask if has_heads or mask.dim() < 3 else mask.unsqueeze(1)


# These are traced into the graph.

_Mask = tuple[_Terms, Sequence[Tensor], bool]  # Terms, addends, and whether the scores have heads.


def _joined(mask: _Mask) -> Tensor:
    """One tensor that is true where a key is visible, or else one to add to the scores."""
    terms, addends, has_heads = mask
    visibles = [x if means_visible else ~x for x, means_visible in terms]
    if addends:
        joined = functools.reduce(operator.add, addends)
        for visible in visibles:
            joined = torch.where(visible, joined, -math.inf)
    else:
        joined = functools.reduce(operator.and_, visibles)
    if has_heads:
        return joined
    return torch.atleast_2d(joined).unsqueeze(-3)


def _plan(mask: _Mask, *given: object) -> list[Tensor]:
    plan = attention_plan(_joined(mask), *given)
    return [plan[position] for position in range(4)]


def _hidden(mask: _Mask, shape: Sequence[Size]) -> Tensor:
    return dense.hidden_keys(_joined(mask), shape)


def _opened(mask: _Mask, shape: Sequence[Size]) -> tuple[Tensor, Tensor]:
    return dense.with_empty_rows_open(_joined(mask), shape)


def _bias(mask: _Mask, shape: Sequence[Size], dtype: torch.dtype, sum_type: torch.dtype) -> Tensor:
    return dense.bias_of(_joined(mask), shape, dtype, sum_type)
