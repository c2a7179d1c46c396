"""Remembers what was read from a batch's tensors, so that every layer of a step shares one wait.

An entry is found by the tensors' memory, layout and version, so a `detach()` or an equal view finds
it too. It lasts while the tensor that it was first read from is alive. A write through `.data`, or
by a collective, changes no version, so an entry also ends with its step: at the first look after a
backward, or when a layer is called for a second time.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...._torch_private import tensors as private

Value = TypeVar("Value")

_endings = 0  # Grows whenever a step may have ended.
_layers_called: set[tuple[int, int]] = set()  # In this step: each graph, with its first weight.


def end_step() -> None:
    global _endings
    _endings += 1
    _layers_called.clear()


def note_forward(graph: object, inputs: Sequence[object]) -> None:
    """Before each call of a graph that reads a mask. One graph may serve many layers."""
    if private.is_in_backward():
        return
    weight = next((x for x in inputs if isinstance(x, torch.nn.Parameter)), None)
    if weight is None and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return  # Its layers cannot be told apart, but a backward will end the step.
    layer = id(graph), id(weight)
    if layer in _layers_called:
        end_step()
    _layers_called.add(layer)


class Memo(Generic[Value]):
    """Answers, by a question and the tensors that it is asked of. The oldest go first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Each value with its weak references.
        self._entries: dict[Hashable, tuple[Value, list[Any]]] = {}
        self._endings_seen = 0

    def find(self, question: Hashable, tensors: Sequence[Tensor]) -> Value | None:
        if self._endings_seen != _endings and not private.is_in_backward():
            self._endings_seen = _endings
            self._forget_step()
        entry = self._entries.get(_key(question, tensors))
        return entry[0] if entry else None

    def get(
        self,
        question: Hashable,
        tensors: Sequence[Tensor],
        answer: Callable[[], Value],
        holders: Sequence[Tensor] = (),
    ) -> Value:
        """`answer()` depends only on `question` and `tensors`. It is kept while `holders` live."""
        if (found := self.find(question, tensors)) is not None:
            return found
        value = answer()
        if (key := _key(question, tensors)) is None:
            return value

        def forget(_: object) -> None:
            self._entries.pop(key, None)

        references = [weakref.ref(private.base_of(x), forget) for x in (*tensors, *holders)]
        self._entries[key] = value, references
        for oldest in list(self._entries)[: -self._capacity]:
            self._entries.pop(oldest, None)
        return value

    def _forget_step(self) -> None:
        """An answer that was read from no tensor stays true."""
        for key, (_, references) in self._entries.copy().items():
            if references:
                self._entries.pop(key, None)


def _key(question: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """None if a change would go unseen: a tensor that was made in inference mode has no version."""
    if any(x.is_inference() for x in tensors):
        return None
    return question, torch.is_inference_mode_enabled(), *map(private.contents_key, tensors)
