"""Reaches the autograd node that AOTAutograd makes for one call of a compiled graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch._dynamo.compiled_autograd


def leave_missing_gradients(outputs: Sequence[object], inputs: Sequence[object]) -> None:
    """Have the backward given None, and not zeros, for an output that gets no gradient."""
    if torch._dynamo.compiled_autograd.compiled_autograd_enabled:
        return  # It traces the backward as AOTAutograd made it.
    for output in outputs:
        node = getattr(output, "grad_fn", None)
        is_compiled = type(node).__name__ == "CompiledFunctionBackward"
        if node and is_compiled and not any(output is x for x in inputs):
            # A subclass's gradient is several tensors, which one None cannot stand for.
            node.set_materialize_grads(node._forward_cls.maybe_subclass_metadata is not None)
            return
