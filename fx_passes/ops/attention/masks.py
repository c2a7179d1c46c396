"""`ascend::attention_plan`, which turns a dense mask into a plan, and reads it once a step.

The mask is a function of its `sources` and `numbers`, which the request's recipe names. So what was
read is remembered by those, and holds even where each layer makes its own copy of the mask.
"""

import functools
import json
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import define
from . import dense, reading, vendor
from .facts import EmptyRows, Facts, Form, Plan, plan_of, traced_plan
from .memo import Memo
from .reading import Reading
from .verification import Checks, mismatch_in_reading

_readings = Memo[Reading](1024)  # A mask that depends on sizes alone is read once for each.
_plans = Memo[Plan](8)  # These may hold a dense mask.


class Request(NamedTuple):
    """All that is known of a mask when it is traced. The operator is given it as JSON."""

    recipe: str
    empty_rows: EmptyRows
    may_pack: bool
    checks: Checks
    # For a mask that is added to the scores:
    operand_type: str = ""
    sum_type: str = ""

    def encoded(self) -> str:
        return json.dumps(self)


@functools.lru_cache(256)
def _decoded(text: str) -> Request:
    recipe, empty_rows, may_pack, checks, *types = json.loads(text)
    return Request(recipe, EmptyRows(empty_rows), may_pack, Checks(*checks), *types)


class _Mask:
    """A boolean mask, true where a key is visible, or one that is added to the scores."""

    def __init__(self, mask: Tensor, scores: Sequence[int], request: Request) -> None:
        self._mask = mask
        self._scores = scores
        self._request = request
        self._shape = dense.mask_shape(scores, [mask])
        self._is_added = mask.dtype != torch.bool

    @functools.cached_property
    def _visible(self) -> Tensor:
        visible = self._mask == 0 if self._is_added else self._mask
        return visible.expand(self._shape)

    def unread(self) -> Reading:
        """What holds for any mask, and so needs no look at this one."""
        return Reading(Facts(Form.BIAS if self._is_added else Form.DENSE), has_empty_rows=True)

    def read(self) -> Reading:
        request = self._request
        if 0 in self._scores or (self._is_added and not self._only_hides):
            return self.unread()
        found = reading.read(self._visible, self._scores[0], request.empty_rows, request.may_pack)
        # The weights of a row that is all low depend on how low.
        return self.unread() if self._is_added and found.has_empty_rows else found

    def is_as_read(self, facts: Facts) -> bool:
        """Whether some of its rows agree with the facts, if a check is due."""
        if facts == self.unread().facts:
            return True

        def mismatch() -> str | None:
            return mismatch_in_reading(facts, self._visible, self._scores[0])

        key = "reading", self._mask.device, facts.name
        return self._request.checks.passes(key, f"attention with {facts.name}", mismatch)

    @functools.cached_property
    def _only_hides(self) -> bool:
        """Whether an added mask leaves each score as it is, or else takes away all its weight."""
        return bool(((self._mask == 0) | (self._mask <= dense.HIDING)).all())

    def plan(self, found: Reading) -> Plan:
        facts = found.facts
        device = self._mask.device
        if facts.form is Form.BIAS:
            return plan_of(facts, device, self._bias())
        if facts.form is Form.DENSE:
            if found.has_empty_rows and self._request.empty_rows is not EmptyRows.ZERO:
                hidden, empty_rows = dense.with_empty_rows_open(self._visible, self._shape)
                return plan_of(facts, device, hidden, empty_rows)
            return plan_of(facts, device, dense.hidden_keys(self._visible, self._shape))
        if found.has_empty_rows:
            return plan_of(facts, device, empty_rows=~self._visible.any(-1, keepdim=True))
        return plan_of(facts, device)

    def _bias(self) -> Tensor:
        """In the operands' type if that loses nothing, and else in float32."""
        dtype = getattr(torch, self._request.operand_type)
        if not (dtype == torch.bfloat16 and self._fits_in_bfloat16()):
            dtype = torch.float32
        shape = dense.bias_shape(self._scores, [self._mask])
        summed_in = getattr(torch, self._request.sum_type)
        return dense.bias_of(self._mask, shape, dtype, summed_in)

    def _fits_in_bfloat16(self) -> bool:
        if self._mask.dtype == torch.bfloat16:
            return True
        return not vendor.is_capturing() and self._only_hides  # A capture cannot read the mask.


def _plan(
    given: Tensor,
    scores: Sequence[int],
    sources: Sequence[Tensor],
    numbers: Sequence[int],
    text: str,
) -> Plan:
    request = _decoded(text)
    mask = _Mask(given, scores, request)
    question: Hashable = text, tuple(scores), tuple(numbers), given.device
    if vendor.is_capturing():
        # A capture cannot wait, and is replayed on other values of the sources.
        known = None if sources else _readings.find(question, ())
        return mask.plan(known if known and mask.is_as_read(known.facts) else mask.unread())

    found = _readings.get(question, sources, mask.read)
    if not mask.is_as_read(found.facts):
        found = mask.unread()
    # A plan may hold a dense mask. If its sources are small, such as a preloaded batch that lives
    # for long, it is forgotten as soon as the mask itself is freed.
    has_large_source = any(source.numel() >= given.numel() for source in sources)
    holders = () if has_large_source else (given,)
    return _plans.get((question, found), sources, lambda: mask.plan(found), holders)


attention_plan = define(
    "attention_plan(Tensor mask, SymInt[] scores, Tensor[] sources, SymInt[] numbers, str request)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: tuple(x.detach() for x in _plan(*arguments)),
    lambda given, *_: tuple(traced_plan(given)),
)
