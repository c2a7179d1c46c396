"""`ascend::fusion_attention`: torch_npu's operator, with what a traced graph cannot tell that one.

Its mode and the ends of packed sequences are operands. So is dropout's seed, which the versions
before the third return as an int that tracing would fix at 0.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import Kernel, define, library
from . import memo, vendor, verification
from .call import Call
from .facts import EmptyRows, Facts, decoded
from .host import HostCall
from .spread_out import Attending, SpreadOut
from .verification import Checks


class Settings(NamedTuple):
    """All that is known of a call when it is traced."""

    arguments: vendor.Arguments  # Those of torch_npu's that are not tensors.
    is_v3: bool  # Whether to call `npu_fusion_attention_v3`.
    # Those that hold if there is no plan. None for a user's own call, which is passed on as it is.
    facts: Facts | None = None
    empty_rows: EmptyRows = EmptyRows.ZERO
    checks: Checks = Checks()

    def encoded(self) -> str:
        facts = self.facts.encoded() if self.facts else None
        return json.dumps([self.arguments, self.is_v3, facts, self.empty_rows, self.checks])


@functools.lru_cache(256)
def settings_in(text: str) -> Settings:
    arguments, is_v3, facts, empty_rows, checks = json.loads(text)
    facts = decoded(tuple(facts)) if facts else None
    return Settings(arguments, is_v3, facts, EmptyRows(empty_rows), Checks(*checks))


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    # Only a user's own call has these two.
    pse: Tensor | None = None
    sink: Tensor | None = None
    # A `Plan`, or the parts of one that the graph makes by itself.
    facts: Tensor | None = None
    mask: Tensor | None = None
    empty_rows: Tensor | None = None
    order: Tensor | None = None

    @classmethod
    def with_plan(cls, query_key_value: Sequence[Tensor], plan: Sequence[Any]) -> "Operands":
        query, key, value = query_key_value
        return cls(query, key, value, None, None, *plan)

    @property
    def differentiable(self) -> Sequence[Tensor | None]:
        return self.query, self.key, self.value, self.pse, self.sink


_TENSORS = len(Operands._fields)


def attend(operands: Operands, keep_prob: float, settings: Settings) -> Any:
    """The result, each row's maximum and sum, and dropout's state."""
    name = "fusion_attention" if keep_prob == 1 else "fusion_attention_dropout"
    return getattr(torch.ops.ascend, name).default(*operands, keep_prob, settings.encoded())


def _facts_in(operands: Operands) -> Facts | None:
    return None if operands.facts is None else decoded(tuple(operands.facts.tolist()))


def _unless_empty(x: Tensor | None) -> Tensor | None:
    return x if x is not None and x.numel() else None


def _call(operands: Operands, keep_prob: float, settings: Settings, known: Facts) -> Attending:
    """What attends on this device. The facts of the batch's plan go before those `known`."""
    facts = _facts_in(operands) or known
    mask = _unless_empty(operands.mask)
    empty_rows = _unless_empty(operands.empty_rows)
    order = _unless_empty(operands.order)
    is_spread_out = order is not None and not facts.is_packed

    def call_on(query: Tensor, key: Tensor, value: Tensor) -> Attending:
        if query.device.type == "cpu":
            scale = settings.arguments["scale"]
            return HostCall(query, key, value, scale, facts, mask, empty_rows)
        call = Call(
            query=query,
            key=key,
            value=value,
            arguments={**settings.arguments, "keep_prob": keep_prob},
            is_v3=settings.is_v3,
            facts=facts,
            empty_rows_give=settings.empty_rows,
            mask=mask,
            empty_rows=empty_rows,
            order=None if is_spread_out else order,
        )
        return verification.checked(call, settings.checks)

    given = operands.query, operands.key, operands.value
    if is_spread_out:
        assert mask is not None and order is not None
        return SpreadOut(call_on, given, order, mask.size(0), mask.size(2))
    return call_on(*given)


def _as_given(operands: Operands, keep_prob: float, settings: Settings) -> vendor.Arguments:
    """The arguments of a user's own call."""
    arguments = {**settings.arguments, "keep_prob": keep_prob, "atten_mask": operands.mask}
    arguments |= zip(Operands._fields, operands.differentiable)
    if facts := _facts_in(operands):
        arguments |= {"actual_seq_qlen": facts.query_ends, "actual_seq_kvlen": facts.key_ends}
    return arguments


def _forward(operands: Operands, keep_prob: float, settings: Settings) -> tuple[Tensor, ...]:
    if settings.facts is None:
        return vendor.forward(settings.is_v3, _as_given(operands, keep_prob, settings))
    return _call(operands, keep_prob, settings, settings.facts).forward()


def _traced_forward(operands: Operands, keep_prob: float, settings: Settings) -> tuple[Tensor, ...]:
    query = operands.query
    layout = settings.arguments["input_layout"].upper()
    width = operands.value.size(-1)
    if "H" in layout:  # The heads are merged into the last axis.
        width = query.size(-1) * width // operands.key.size(-1)
    result = query.new_empty(*query.shape[:-1], width)

    sizes = {"N": settings.arguments["head_num"]} | dict(zip(layout, query.shape))
    row_axes = "TN" if layout == "TND" else "BNS"
    rows = [sizes[axis] for axis in row_axes]
    maxima = query.new_empty(*rows, vendor.STATISTICS_WIDTH, dtype=torch.float32)
    state = query.new_empty(0)
    if keep_prob != 1:
        state = query.new_empty(2 if settings.is_v3 else 3, dtype=torch.int64, device="cpu")
    return result, maxima, torch.empty_like(maxima), state


def _gradient(
    operands: Operands, keep_prob: float, settings: Settings, upstream: Tensor, saved: list[Tensor]
) -> list[Tensor]:
    memo.end_step()
    if settings.facts is not None:
        return _call(operands, keep_prob, settings, settings.facts).gradient(upstream, saved)
    arguments = _as_given(operands, keep_prob, settings)
    gradients = vendor.gradient(settings.is_v3, arguments, upstream, saved)
    return [grad for grad, x in zip(gradients, operands.differentiable) if x is not None]


def _traced_gradient(operands: Operands, *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands.differentiable if x is not None]


def _save(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.constants = inputs[_TENSORS:]


def _backward(ctx: Any, upstream: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    operands = Operands(*tensors[:_TENSORS])
    saved = tensors[_TENSORS:]
    found = iter(torch.ops.ascend.fusion_attention_grad(*operands, *ctx.constants, upstream, saved))
    gradients = [None if x is None else next(found) for x in operands.differentiable]
    others = _TENSORS + len(ctx.constants) - len(gradients)
    return *gradients, *[None] * others


def _define(name: str, ending: str, compute: Kernel, fake: Kernel, *tags: torch.Tag) -> Any:
    """An operator whose schema has `Operands`, `keep_prob` and `settings`, and then `ending`."""

    def unpacking(kernel: Kernel) -> Kernel:
        def unpacked(*arguments: Any) -> object:
            keep_prob, text, *rest = arguments[_TENSORS:]
            return kernel(Operands(*arguments[:_TENSORS]), keep_prob, settings_in(text), *rest)

        return unpacked

    optional = ", ".join(f"Tensor? {name}" for name in Operands._field_defaults)
    inputs = f"Tensor query, Tensor key, Tensor value, {optional}, float keep_prob, str settings"
    return define(f"{name}({inputs}{ending}", unpacking(compute), unpacking(fake), *tags)


def _define_forward(name: str, *tags: torch.Tag) -> Any:
    results = ") -> (Tensor, Tensor, Tensor, Tensor)"
    operator = _define(name, results, _forward, _traced_forward, *tags)
    torch.library.register_autograd(f"ascend::{name}", _backward, setup_context=_save, lib=library)
    return operator


_define(
    "fusion_attention_grad",
    ", Tensor upstream, Tensor[] saved) -> Tensor[]",
    _gradient,
    _traced_gradient,
)
# There are two, since only a tag can tell torch that an operator is random.
fusion_attention = _define_forward("fusion_attention")
fusion_attention_dropout = _define_forward(
    "fusion_attention_dropout", torch.Tag.nondeterministic_seeded
)
