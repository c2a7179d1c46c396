"""`skip_padding` for blocks that are compiled alone.

A block's result may be zeros at padded positions only if no later block reads those, and the loss
has no label there. No block can see that, so the model is asked:

- Each kind of call is first tried with every row live. If all the blocks turn out to be packed,
  and so keep their rows apart, later calls of that kind skip the padding.
- Which rows are needed is found once, and travels to the blocks as a keyword. A checkpoint keeps
  its keywords, so its second run has the rows of its first.
"""

import contextvars
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._common.notices import warn_once
from .._libraries import hugging_face_padding
from .._runtime import recordings
from ..fx_passes.pre_autograd.padding.live_rows import Step, with_predictors
from ..fx_passes.pre_autograd.padding.padding import REFUSAL
from . import forwards
from .compiler import Function

KEYWORD = "ascend_step"

# Each block gathers its rows and spreads them out again, which a few padded rows would not repay.
_MOST_LIVE = 0.95
_labelled: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("labelled", default=None)


def skip_in(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    decoder = hugging_face_padding.decoder_of(model)
    if decoder is None:
        _refuse("only transformers' causal language models are known to keep rows apart")
        return
    count = len(set(blocks) & set(decoder.modules()))
    if not (forwards.replace(model, _with_labels) and forwards.replace(decoder, _Decoder(count))):
        _refuse("the model's forward was replaced by a function that optimize cannot look into")


def _refuse(why: str) -> None:
    warn_once(f"skip_padding has no effect on this model's blocks, since {why}.")


def _with_labels(forward: Function, model: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(model, *args, **kwargs)
    token = _labelled.set(hugging_face_padding.labelled_positions(kwargs))
    try:
        return forward(model, *args, **kwargs)
    finally:
        _labelled.reset(token)


class _Decoder:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._refusals: dict[Hashable, str | None] = {}  # For each kind of call that was tried.

    def __call__(self, forward: Function, decoder: nn.Module, args: Any, kwargs: Any) -> Any:
        needed = None if torch.compiler.is_compiling() else _needed_rows(args, kwargs)
        if needed is None:
            return forward(decoder, *args, **kwargs)
        if needed.float().mean() > _MOST_LIVE:
            recordings.note_rewrite("padding", "this batch has too little padding to skip")
            return forward(decoder, *args, **kwargs)
        kind = _kind_of_call(decoder, kwargs)
        if refusal := self._refusals.get(kind):
            recordings.note_rewrite("padding", f"{REFUSAL} {refusal}")
            return forward(decoder, *args, **kwargs)

        is_trial = kind not in self._refusals
        step = Step(torch.ones_like(needed) if is_trial else needed)
        result = forward(decoder, *args, **kwargs, **{KEYWORD: step})
        if is_trial:
            self._refusals[kind] = self._verdict(step)
        return result

    def _verdict(self, step: Step) -> str | None:
        if step.packed_calls == self._blocks:
            return None
        refusal = step.refusal or "not every block could be packed"
        _refuse(refusal)
        return refusal


def _needed_rows(args: Any, kwargs: Any) -> Tensor | None:
    real = hugging_face_padding.real_positions(args, kwargs)
    labelled = _labelled.get()
    if real is None:
        return None
    if labelled is None:
        return with_predictors(real)
    return real | labelled if real.shape == labelled.shape else None


def _kind_of_call(decoder: nn.Module, kwargs: dict[str, Any]) -> Hashable:
    given = {name: x for name, x in kwargs.items() if x is not None}
    switches = frozenset((name, x if isinstance(x, bool) else None) for name, x in given.items())
    return decoder.training, torch.is_grad_enabled(), switches
