"""Takes a kept result from the call that made it to the call that would make it again.

A call leaves its results, by name, on a *shelf*, which hangs on whatever will ask for them and is
freed with that:

    a checkpoint inside the graph    autograd's node for the call    the graph's backward asks
    a checkpoint around the graph    that checkpoint                 its second run asks

A checkpoint around the graph still runs its function again, with all of its hooks, gathered
weights and random numbers. Only the costly operators in it are spared.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch_private import checkpoints, tree_leaves
from ..._torch_private.tensors import is_in_backward
from ...fx_passes.partition.reusable import Reusable
from .forecast import Sizes
from .ledger import Budget, Kept, Ledger, ledger_of

Runner = Callable[[list[object]], object]
Shelf = dict[str, Kept]

_SHELVES = "_ascend_shelves"  # The attribute that holds one, or a checkpoint's several.


@dataclass
class _Call:
    ledger: Ledger
    source: Shelf | None = None
    for_backward: Shelf | None = None
    for_second_run: Shelf | None = None

    def take(self, result: Reusable) -> object:
        """None if it is not there."""
        kept = self.source.pop(result.name, None) if self.source else None
        value = kept and kept.value
        # A router that runs again may choose otherwise, and the rows kept after it would be stale.
        if value is None and result.is_routing and self.source:
            self.source.clear()
        return value

    def offer(self, result: Reusable, value: object) -> None:
        """Keep it for whichever of the second run and the backward will ask for it."""
        shelves = []
        if self.for_second_run is not None:
            shelves.append(self.for_second_run)
        if self.for_backward is not None and result.is_in_backward:
            shelves.append(self.for_backward)
        if not shelves:
            return
        tensors = [x for x in tree_leaves(value) if isinstance(x, Tensor)]
        if tensors[0].device == self.ledger.device:
            size = sum(x.numel() * x.itemsize for x in tensors)
            kept = self.ledger.keep(value, size, result.worth)
            for shelf in shelves:
                shelf[result.name] = kept

    def run(self, runner: Runner, args: list[object]) -> object:
        outer = _running.call
        _running.call = self
        try:
            return runner(args)
        finally:
            _running.call = outer


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()


def reuse(result: Reusable, operator: Callable[..., object], /, *args: Any, **kwargs: Any) -> Any:
    """What a generated function calls in place of a costly operator."""
    call = _running.call
    value = call and call.take(result)
    if value is None:
        value = operator(*args, **kwargs)
    if call:
        call.offer(result, value)
    return value


class Forward:
    """Called as AOTAutograd calls a compiled forward, with a list of inputs to empty."""

    def __init__(self, runner: Runner, budget: Budget, changes_inputs: bool) -> None:
        self._boxed_call = True
        self._runner = runner
        self._budget = budget
        self._changes_inputs = changes_inputs  # If so, a second run starts from other values.
        self._identity = object()  # A history holds this, and so no kernel or constant.

    def __call__(self, args: list[object]) -> object:
        if not checkpoints.BUDGET.is_available:
            return self._runner(args)
        call = _Call(_ledger_for(args))
        node = checkpoints.node_of_compiled_forward()
        if node is not None:
            call.for_backward = vars(node)[_SHELVES] = {}
        run = checkpoints.current_run(has_gradients=node is not None)
        if run and not self._changes_inputs:
            shelves = vars(run.checkpoint).setdefault(_SHELVES, _CheckpointShelves())
            if run.is_first:
                call.for_second_run = shelves.add(_signature(args))
            else:
                call.source = shelves.remove(_signature(args))

        if is_in_backward():
            call.ledger.during_backward(may_take=run is not None)
        else:
            owner = run.checkpoint if run else node
            if owner is not None:
                call.ledger.join_step(owner, self._budget, _activation_bytes(args))
            call.ledger.before_forward(self._identity, _sizes(args))
        return call.run(self._runner, args)


class Backward:
    def __init__(self, runner: Runner) -> None:
        self._boxed_call = True
        self._runner = runner

    def __call__(self, args: list[object]) -> object:
        if not is_in_backward():
            return self._runner(args)
        node = checkpoints.node_of_compiled_backward()
        source = None if node is None else vars(node).pop(_SHELVES, None)
        call = _Call(_ledger_for(args), source)
        call.ledger.during_backward(may_take=bool(source))
        return call.run(self._runner, args)


@dataclass
class _CheckpointShelves:
    """A checkpoint's function may call several graphs, which are told apart by their inputs."""

    by_signature: dict[Hashable, Shelf | None] = field(default_factory=dict)

    def add(self, signature: Hashable) -> Shelf | None:
        """Two calls that look alike could be mistaken for each other, so neither has one."""
        self.by_signature[signature] = None if signature in self.by_signature else {}
        return self.by_signature[signature]

    def remove(self, signature: Hashable) -> Shelf | None:
        return self.by_signature.pop(signature, None)


def _signature(args: Sequence[object]) -> Hashable:
    """Equal in both runs, unless a weight has changed. An engine may have moved its memory."""

    def form_of(x: Tensor) -> Hashable:
        is_weight = isinstance(x, nn.Parameter) and not x.is_inference()
        return (id(x), x._version) if is_weight else x.shape

    tensors = tuple(form_of(x) for x in args if isinstance(x, Tensor))
    # A set, since one of two traces may take a size more often than the other.
    numbers = frozenset(x for x in args if isinstance(x, int | float))
    return tensors, numbers


def _sizes(args: Sequence[object]) -> Sizes:
    sizes = (x.numel() if isinstance(x, Tensor) else x for x in args)
    return tuple(max(abs(size), 1) if isinstance(size, int) else 1 for size in sizes)


def _activation_bytes(args: Sequence[object]) -> int:
    """Of the inputs that the step has computed, as an embedding does before the first block."""
    tensors = (x for x in args if isinstance(x, Tensor))
    return sum(x.numel() * x.itemsize for x in tensors if x.requires_grad and not x.is_leaf)


def _ledger_for(args: Sequence[object]) -> Ledger:
    devices = (x.device for x in args if isinstance(x, Tensor) and not x.is_cpu)
    return ledger_of(next(devices, torch.device("cpu")))
