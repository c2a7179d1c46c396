"""Checks on the device that each mode of attention computes what the mask that it replaces says.

Before a mode is first used, a small sample goes through it, forward and backward, and is compared
with softmax written out on the host. The facts read from a mask are compared with some of its rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...._common.notices import VerificationError, warn_once
from ...._torch_private import real_tensors
from . import vendor
from .call import Call
from .facts import UNLIMITED, Band, EmptyRows, Facts, Form, positions

_BATCH = 2
_QUERIES = 12
_CACHED = 4  # More keys than queries, if the sampled call has other keys than queries.
_ENDS = (5, 6, 12, 21, 24)
_WIDEST = 128
_SAMPLED_ROWS = 16
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}

verdicts: dict[Hashable, str | None] = {}  # For each mode, what was wrong with it.


class Checks(NamedTuple):
    """The options `verify` and `strict`."""

    verify: str = "off"
    strict: bool = False

    def verdict(self, key: Hashable, mismatch: Callable[[], str | None]) -> str | None:
        """What is wrong with the mode that `key` names. It is looked for if a check is due."""
        is_due = key not in verdicts or (self.verify == "always" and verdicts[key] is None)
        if is_due and self.verify != "off" and not vendor.is_capturing():
            with real_tensors():
                verdicts[key] = mismatch()
        return verdicts.get(key)

    def passes(self, key: Hashable, what: str, mismatch: Callable[[], str | None]) -> bool:
        """Whether nothing is wrong. Otherwise the user is told that a dense mask is used."""
        found = self.verdict(key, mismatch)
        if found is None:
            return True
        if self.strict:
            raise VerificationError(f"ascend backend: {what} differs from eager: {found}")
        warn_once(f"{what} differs from eager, so it gets a dense mask: {found}.", topic=what)
        return False


def checked(call: Call, checks: Checks) -> Call:
    """`call`, or the same attention under a dense mask if the device gets its mode wrong."""
    if checks.verify == "off" or _is_as_in_eager(call.facts):
        return call
    what = f"attention with {call.facts.name}"
    mismatch = functools.partial(_mismatch_in_mode, call)
    if call.facts.form is Form.BIAS:  # No dense mask can stand in for it.
        if found := checks.verdict(_mode_of(call), mismatch):
            remedy = "Compile with options={'disable': ['written_out_attention']}."
            raise VerificationError(f"ascend backend: {what} differs from eager: {found}. {remedy}")
        return call
    if checks.passes(_mode_of(call), what, mismatch):
        return call
    return dataclasses.replace(call, uses_dense_mask=True)


def _is_as_in_eager(facts: Facts) -> bool:
    """A plain dense mask is what the other modes fall back on."""
    return facts.form is Form.DENSE and facts.band.is_everything


def _mode_of(call: Call) -> Hashable:
    """Equal for calls that one sample can check."""
    widths = call.query.size(3), call.value.size(3)
    operands = call.query.device, call.query.dtype, call.layout, _is_grouped(call), widths
    return operands, call.is_v3, _sample_facts(call.facts), _sample_keys(call)


def _is_grouped(call: Call) -> bool:
    heads = call.layout.index("N")
    return call.query.size(heads) != call.key.size(heads)


def _sample_facts(facts: Facts) -> Facts:
    """The same mode, with limits that bite at the sample's lengths."""
    before, after, is_from_end = facts.band
    before = before if before == UNLIMITED else 3
    after = after if after in (0, UNLIMITED) else 2
    ends = _ENDS if facts.is_packed else ()
    return Facts(facts.form, Band(before, after, is_from_end), ends, ends)


def _sample_keys(call: Call) -> int:
    is_square = call.length_of(call.query) == call.length_of(call.key)
    return _QUERIES if is_square or call.facts.is_packed else _QUERIES + _CACHED


def _mismatch_in_mode(call: Call) -> str | None:
    generator = torch.Generator("cpu").manual_seed(0)
    device = call.query.device
    dtype = call.query.dtype

    def noise(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(dtype)

    facts = _sample_facts(call.facts)
    keys = _sample_keys(call)
    groups = 1 if _is_grouped(call) else 2
    width, value_width = (min(x.size(3), _WIDEST) for x in (call.query, call.value))
    query = noise(_BATCH, 2, _QUERIES, width)
    key = noise(_BATCH, groups, keys, width)
    value = noise(_BATCH, groups, keys, value_width)
    upstream = noise(_BATCH, 2, _QUERIES, value_width)
    scale = width**-0.5

    visible = _sample_mask(facts, keys)
    mask = None
    bias = torch.zeros_like(visible, dtype=torch.float32)
    if facts.form is Form.DENSE:
        at_random = noise(_BATCH, 1, _QUERIES, keys) > 0
        is_first_key = positions(keys) == 0  # So that no row is empty.
        visible = visible & (at_random | is_first_key)
        mask = (~visible).to(device)
    elif facts.form is Form.BIAS:
        bias = noise(_BATCH, 2, _QUERIES, keys)
        mask = bias.to(device)
    added = torch.where(visible, bias.float(), -math.inf)
    wanted = _written_out(query, key, value, upstream, scale, added)

    def in_layout(x: Tensor) -> Tensor:
        return x.transpose(1, 2).contiguous() if call.layout == "BSND" else x

    query, key, value, upstream = (in_layout(x).to(device) for x in (query, key, value, upstream))
    arguments = {"head_num": 2, "input_layout": call.layout, "scale": scale, "keep_prob": 1.0}
    sample = Call(query, key, value, arguments, call.is_v3, facts, EmptyRows.ZERO, mask)
    saved = sample.forward()
    results = saved[0], *sample.gradient(upstream, saved)

    names = ("result", "query's gradient", "key's gradient", "value's gradient")
    for name, got, want in zip(names, results, wanted):
        error = (in_layout(got.cpu()).float() - want).abs().max() / want.abs().max()
        if not error <= _TOLERANCES[dtype]:
            return f"on a sample, its {name} is off by {float(error):.1%} of the largest value"
    return None


def _sample_mask(facts: Facts, keys: int) -> Tensor:
    """As a model would spell it, and so with no help from the code that is being checked."""
    ahead = positions(keys) - positions(_QUERIES)[:, None]
    if facts.band.is_from_end:
        ahead -= keys - _QUERIES
    visible = (ahead <= facts.band.after) & (ahead >= -facts.band.before)
    if not facts.is_packed:
        return visible
    tokens = positions(_BATCH * _QUERIES).view(_BATCH, 1, _QUERIES, 1)
    sequence = sum(tokens >= end for end in facts.query_ends)
    return visible & (sequence == sequence.mT)  # type: ignore[union-attr]


def _written_out(
    query: Tensor, key: Tensor, value: Tensor, upstream: Tensor, scale: float, added: Tensor
) -> list[Tensor]:
    """The result and the three gradients. Autograd is not available inside an operator."""
    query, key, value, upstream = (x.float() for x in (query, key, value, upstream))
    weights = (query @ key.mT * scale + added).softmax(-1)
    weights_grad = upstream @ value.mT
    scores_grad = weights * (weights_grad - (weights * weights_grad).sum(-1, keepdim=True)) * scale
    key_grad = (scores_grad.mT @ query).sum_to_size(key.shape)
    value_grad = (weights.mT @ upstream).sum_to_size(value.shape)
    return [weights @ value, scores_grad @ key, key_grad, value_grad]


def mismatch_in_reading(facts: Facts, visible: Tensor, batch: int) -> str | None:
    """Says so if rows of the (1 or batch, 1 or heads, queries, keys) mask contradict the facts."""
    queries, keys = visible.shape[2:]
    step = max(1, queries // _SAMPLED_ROWS)
    rows = slice((queries - 1) % step, None, step)
    sampled = visible[:, :, rows].cpu()

    first, last = (x.view(-1, 1, queries, 1)[:, :, rows] for x in facts.spans(queries, keys))
    columns = positions(batch * keys if facts.is_packed else keys).view(-1, 1, 1, keys)
    implied = (columns >= first) & (columns <= last)
    if facts.form is Form.DENSE:
        is_wrong = sampled & ~implied
    else:
        is_wrong = sampled != implied
        if facts.is_packed:
            is_wrong &= sampled.any(-1, keepdim=True)  # An empty row's result is discarded.
    return f"the mask was read as {facts.name}, which it is not" if is_wrong.any() else None
