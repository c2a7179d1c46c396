"""Runs TRL's head as one compiled function of a few thousand rows at a time.

Like TRL's own, it saves no logits and computes them again in the backward. It cuts the rows and not
the vocabulary, so the gradient of a hidden state is one matmul, summed in float32.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._libraries import trl
from .compiler import Compiler
from .losses import outside_the_search

_LOGITS_AT_ONCE = 2**28  # Half a GiB in a half type.
_compilers: weakref.WeakKeyDictionary[nn.Module, Compiler] = weakref.WeakKeyDictionary()


def serve(model: nn.Module, compiler: Compiler) -> None:
    """Take the calls for this model's head. Other models keep TRL's."""
    if hasattr(model, "get_output_embeddings"):
        _compilers[model] = compiler
        trl.intercept_head(_apply)


@torch.compiler.disable
def _apply(call: trl.HeadCall, theirs: Callable[..., Any]) -> Any:
    compiler = _compiler_for(call)
    if compiler is None or not call.is_covered:
        return theirs(*call)

    hidden = call.hidden
    if torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    settings = call.temperature, call.final_logit_softcapping, call.logit_scale, call.outputs
    fixed = (*call.lasting_weights, settings)
    # Equal parts, so that none is a single row, which would need a graph of its own.
    count = -(-hidden.size(0) * call.weight.size(0) // _LOGITS_AT_ONCE)
    with outside_the_search():
        if count <= 1:
            return compiler.call(_recomputed_statistics, fixed, hidden, call.targets)
        parts = zip(hidden.chunk(count), call.targets.chunk(count))
        results = [compiler.call(_recomputed_statistics, fixed, *part) for part in parts]
    return tuple(None if part[0] is None else torch.cat(part) for part in zip(*results))


def _recomputed_statistics(*arguments: Any) -> tuple[Tensor | None, ...]:
    return checkpoint(trl.statistics, *arguments, use_reentrant=False)


def _compiler_for(call: trl.HeadCall) -> Compiler | None:
    for model, compiler in _compilers.items():
        head = model.get_output_embeddings()  # type: ignore[operator]
        if call.is_for(getattr(head, "weight", None)):
            return compiler
    return None
