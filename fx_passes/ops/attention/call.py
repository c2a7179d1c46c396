"""One attention as a call of torch_npu's operator, in the mode that its facts allow."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import dense, vendor
from .facts import EmptyRows, Facts, Form

_compressed_masks: dict[torch.device, Tensor] = {}


@dataclass(frozen=True)
class Call:
    """The operands are (batch, heads, length, width) in the order that the layout names."""

    query: Tensor
    key: Tensor
    value: Tensor
    arguments: vendor.Arguments  # The rest of torch_npu's, but for those that the facts decide.
    is_v3: bool  # Whether to call `npu_fusion_attention_v3`.
    facts: Facts
    empty_rows_give: EmptyRows = EmptyRows.ZERO
    # As in a `Plan`:
    mask: Tensor | None = None
    empty_rows: Tensor | None = None
    order: Tensor | None = None
    # Whether a band or packed sequences become a dense mask, since their mode failed its check.
    uses_dense_mask: bool = False

    @property
    def layout(self) -> str:
        return str(self.arguments["input_layout"])

    def length_of(self, x: Tensor) -> int:
        return x.size(self.layout.index("S"))

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        result, maxima, sums, state = vendor.forward(self.is_v3, self._vendor_arguments())
        result = self._from_vendor(result, self.query)
        if self.empty_rows_give is not EmptyRows.UNIFORM:
            filler = math.nan if self.empty_rows_give is EmptyRows.NAN else 0.0
            result = self._filled(result, filler)
        # Packed statistics are in an order that only the gradient knows. Only the shape is changed.
        rows = self.query.size(0), self.arguments["head_num"], self.length_of(self.query)
        shape = *rows, maxima.size(-1)
        return result.detach(), maxima.view(shape).detach(), sums.view(shape).detach(), state

    def gradient(self, upstream: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        result, maxima, sums, state = saved
        if self.empty_rows_give is not EmptyRows.UNIFORM:
            upstream = self._filled(upstream, 0.0)
        if self.empty_rows_give is EmptyRows.NAN:
            result = self._filled(result, 0.0)
        arguments = self._vendor_arguments()
        if self.facts.is_packed:
            heads = arguments["head_num"]
            rows = (1, heads, -1) if self.uses_dense_mask else (-1, heads)
            maxima, sums = (x.view(*rows, x.size(-1)) for x in (maxima, sums))

        saved = self._to_vendor(result), maxima, sums, state
        gradients = vendor.gradient(self.is_v3, arguments, self._to_vendor(upstream), saved)
        if self._scales_query:
            gradients = gradients[0] * self.arguments["scale"], *gradients[1:]
        operands = self.query, self.key, self.value
        query_grad, key_grad, value_grad = map(self._from_vendor, gradients, operands)
        if self.empty_rows_give is EmptyRows.UNIFORM:
            query_grad = self._filled(query_grad, 0.0)
        if self.empty_rows_give is EmptyRows.NAN and self.empty_rows is not None:
            value_grad = self._with_nan_weights(value_grad, self.empty_rows)
        return [x.detach() for x in (query_grad, key_grad, value_grad)]

    def _vendor_arguments(self) -> dict[str, Any]:
        query = self.query
        if self.empty_rows_give is not EmptyRows.ZERO:
            # An empty row is shown every key, and with a query of zeros it weighs them alike.
            query = self._filled(query, 0.0)
        operands = {"query": query, "key": self.key, "value": self.value}
        operands = {name: self._to_vendor(x) for name, x in operands.items()}
        arguments = {**self.arguments, **operands, **self._mode(operands["query"], operands["key"])}
        if self._scales_query:
            arguments |= {"query": operands["query"] * self.arguments["scale"], "scale": 1.0}
        return arguments

    @property
    def _scales_query(self) -> bool:
        """Whether the query is scaled first, since the operator would scale a bias too."""
        return self.facts.form is Form.BIAS and self.arguments["scale"] != 1

    def _mode(self, query: Tensor, key: Tensor) -> dict[str, Any]:
        """The arguments that say which keys are hidden."""
        facts = self.facts
        if facts.form is Form.BIAS:
            return {"pse": self.mask}
        if facts.form is Form.DENSE:
            mode: dict[str, Any] = {"atten_mask": self.mask}
            if self.empty_rows_give is EmptyRows.ZERO and self.length_of(query) != 1:
                mode["inner_precise"] = vendor.HIDDEN_ROWS
            if facts.band.is_causal and not self.uses_dense_mask:
                mode["next_tockens"] = 0  # The blocks above the diagonal are skipped.
            return mode
        if self.uses_dense_mask:
            lengths = self.length_of(query), self.length_of(key)
            return {"atten_mask": _as_dense_mask(facts, *lengths, query.device)}

        mode = dict(facts.band.arguments)
        if not facts.band.is_everything:
            mode["atten_mask"] = _compressed_mask(query.device)
        if facts.is_packed:
            mode["input_layout"] = "TND"
            mode["actual_seq_qlen"] = facts.query_ends
            mode["actual_seq_kvlen"] = facts.key_ends
        return mode

    def _to_vendor(self, x: Tensor) -> Tensor:
        """An operand or a result in the type and the layout that the mode takes."""
        if self.facts.form is Form.BIAS and self.mask is not None:
            return x.to(self.mask.dtype)  # float32, if no half type can hold the bias.
        if not self.facts.is_packed:
            return x
        tokens = x.flatten(0, 1)
        if self.order is not None:
            tokens = tokens.index_select(0, self.order[0])
        return tokens[None] if self.uses_dense_mask else tokens

    def _from_vendor(self, x: Tensor, like: Tensor) -> Tensor:
        if not self.facts.is_packed:
            return x.to(like.dtype)
        tokens = x[0] if self.uses_dense_mask else x
        if self.order is not None:
            tokens = tokens.index_select(0, self.order[1])
        return tokens.unflatten(0, like.shape[:2])

    def _filled(self, x: Tensor, filler: float) -> Tensor:
        """With `filler` in the empty rows."""
        if self.empty_rows is None:
            return x
        return x.masked_fill(self._in_layout(self.empty_rows), filler)

    def _with_nan_weights(self, value_grad: Tensor, empty_rows: Tensor) -> Tensor:
        """In eager an empty row's weights are NaN, and so is each value's gradient."""
        has_empty_row = empty_rows.any(2, keepdim=True)
        if has_empty_row.size(1) > 1:
            groups = value_grad.size(self.layout.index("N"))
            has_empty_row = has_empty_row.unflatten(1, (groups, -1)).any(2)
        return value_grad.masked_fill(self._in_layout(has_empty_row), math.nan)

    def _in_layout(self, x: Tensor) -> Tensor:
        """From BNSD."""
        return x.transpose(1, 2) if self.layout == "BSND" else x


def _compressed_mask(device: torch.device) -> Tensor:
    """One for each device. It is never freed, since a captured graph may go on reading it."""
    if device not in _compressed_masks:
        if vendor.is_capturing():
            return dense.compressed_mask(device)
        _compressed_masks[device] = dense.compressed_mask(torch.device("cpu")).to(device)
    return _compressed_masks[device]


def _as_dense_mask(facts: Facts, queries: int, keys: int, device: torch.device) -> Tensor:
    """During a capture the copy is refused, and the graph then runs launch by launch."""
    return _hidden_on_host(facts, queries, keys).to(device)


@functools.lru_cache(2)
def _hidden_on_host(facts: Facts, queries: int, keys: int) -> Tensor:
    return ~facts.visible(queries, keys)
