"""The order in which autograd's engine runs the nodes of a backward.

Of the nodes that are ready, it runs the one with the highest sequence number, which is the one that
the forward made last. A weight's *accumulator* is the node that stores its gradient and calls its
hooks. All accumulators have the highest number that there is.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .features import Feature

Node = Any  # Of autograd's graph.

GRADIENT_ORDER = Feature("under ZeRO, all ranks must compile the same code")
next_node_number = GRADIENT_ORDER.needs("torch.autograd:_get_sequence_nr")
_Accumulator = GRADIENT_ORDER.needs("torch._C:_functions.AccumulateGrad")

_HIGHEST_NUMBER = 2**64 - 1


@dataclass(order=True)
class _Task:
    """`heapq` breaks a tie as the engine's `std::priority_queue` does."""

    lateness: int
    node: Node = field(compare=False)


def weight_of(node: Node) -> torch.Tensor | None:
    return node.variable if isinstance(node, _Accumulator) else None


@GRADIENT_ORDER.or_else(list)
def in_running_order(values: Iterable[object]) -> list[Node]:
    """The nodes of a backward that starts at these tensors. Nothing is computed."""
    nodes = nodes_behind(values, lambda _: True)
    waits_for = Counter(earlier for node in nodes for earlier in fed_by(node))
    ready: list[_Task] = []

    def push_if_ready(node: Node) -> None:
        if not waits_for[node]:
            heapq.heappush(ready, _Task(-_number_in_eager(node), node))

    for node in nodes:
        push_if_ready(node)
    order = []
    while ready:
        order.append(heapq.heappop(ready).node)
        for earlier in fed_by(order[-1]):
            waits_for[earlier] -= 1
            push_if_ready(earlier)
    return order


def _number_in_eager(node: Node) -> int:
    """A fake input's history is one `Error` node, made at its first use. The real one is older."""
    return -1 if type(node).__name__ == "Error" else node._sequence_nr()


@GRADIENT_ORDER.or_else(list)
def nodes_made_since(number: int, values: Iterable[object]) -> list[Node]:
    """Those behind these tensors that were made after `next_node_number` gave `number`."""
    numbers = range(number, next_node_number())
    return nodes_behind(values, lambda node: node._sequence_nr() in numbers)


def nodes_behind(values: Iterable[object], is_wanted: Callable[[Node], bool]) -> list[Node]:
    last = (getattr(value, "grad_fn", None) for value in values)
    found = [node for node in dict.fromkeys(last) if node is not None and is_wanted(node)]
    seen = set(found)
    for node in found:
        for earlier in filter(is_wanted, fed_by(node)):
            if earlier not in seen:
                seen.add(earlier)
                found.append(earlier)
    return found


def fed_by(node: Node) -> Iterator[Node]:
    """The nodes to which it passes gradients."""
    return (earlier for earlier, _ in node.next_functions if earlier is not None)


@GRADIENT_ORDER.or_else(lambda: None)
def break_tie(accumulators: Sequence[Node]) -> None:
    """Have them run in this order if they become ready together, and still before other nodes."""
    for position, accumulator in enumerate(accumulators):
        accumulator._set_sequence_nr(_HIGHEST_NUMBER - position)
