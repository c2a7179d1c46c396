"""Runs a forward that pauses while autograd saves its tensors: see the pass `early_stop`."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from .._codegen.program import Compiled
from .._torch_private import without_autocast

Outputs = Sequence[Any]
Steps = Generator[Outputs, None, Outputs]


class _Paused(threading.local):
    steps: Steps | None = None
    early_outputs: Outputs = ()


_paused = _Paused()


def until_its_pause(graph: Callable[[list[object]], Steps]) -> Callable[[list[object]], Outputs]:
    """What autograd calls. Some of the outputs are placeholders until `finishing` fills them."""

    def run(args: list[object]) -> Outputs:
        steps = graph(args)
        early_outputs = next(steps)
        _paused.steps = steps
        _paused.early_outputs = tuple(early_outputs)
        return early_outputs

    return run


def finishing(compiled: Compiled) -> Compiled:
    """Around autograd's call. A checkpoint that is satisfied raises, and the rest is dropped."""

    def forward(*args: object) -> Sequence[object]:
        try:
            results = compiled(*args)
            steps = _paused.steps
            early_outputs = _paused.early_outputs
        finally:
            _paused.steps = None
            _paused.early_outputs = ()
        if steps is not None:
            _finish(steps, early_outputs, results)
        return results

    return forward


def _finish(steps: Steps, early_outputs: Outputs, results: Outputs) -> None:
    # As inside autograd's call: the operators are not recorded, and their types are decided.
    with torch.no_grad(), without_autocast():
        try:
            next(steps)
        except StopIteration as end:
            outputs = end.value
    # By memory, and not by identity: autograd hands out a new tensor for a result that is a view.
    handed_out = list(_plain_tensors(results))
    for early, final in zip(early_outputs, outputs):
        if early is not final and isinstance(early, torch.Tensor):
            placeholder = early.untyped_storage()
            aliases = [x for x in handed_out if x.untyped_storage() is placeholder]
            for tensor in (early, *aliases):
                tensor.data = final


def _plain_tensors(values: Outputs) -> Iterator[torch.Tensor]:
    """With those inside a subclass, such as a DTensor."""
    for value in values:
        if hasattr(value, "__tensor_flatten__"):
            names, _ = value.__tensor_flatten__()
            yield from _plain_tensors([getattr(value, name) for name in names])
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield value
