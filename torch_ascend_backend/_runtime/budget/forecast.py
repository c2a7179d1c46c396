"""Foresees how much memory a step may take between two calls of a graph, from earlier steps.

Kept results can be dropped only when a graph is called. So there must always be room for the
largest *rise* until the next call, whatever causes it: the graph, an eager head or an engine.

    an earlier step   sizes 1,000   rise 2 GiB
    this step         sizes 1,500   rise at most 2 * 1.5**2 GiB

The square is there since attention's scores and masks grow so. A step with a graph that no earlier
step had may do anything, and keeps nothing.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

Sizes = tuple[int, ...]  # Of a graph's inputs: each tensor's elements, and each integer.

_REMEMBERED = 32  # Steps.
_OLDEST = 4  # Of these, the one with the least rise is forgotten, so the worst cases stay.


@dataclass(eq=False)
class Usage:
    """What one step was given, and its largest rise. An allocator's counts give only bounds."""

    sizes: dict[Hashable, Sizes] = field(default_factory=dict)  # The largest, for each graph.
    least_rise: float = 0
    most_rise: float = 0

    def note_call(self, graph: Hashable, sizes: Sizes) -> bool:
        """Whether it is larger than the calls so far."""
        before = self.sizes.get(graph)
        self.sizes[graph] = sizes if before is None else tuple(map(max, before, sizes))
        return self.sizes[graph] != before

    def growth_since(self, earlier: "Usage") -> float:
        """Of the size that has grown most."""
        ratios = (
            now / then
            for graph, sizes in self.sizes.items()
            for now, then in zip(sizes, earlier.sizes[graph])
            if now > then
        )
        return max(ratios, default=1)


class History:
    def __init__(self) -> None:
        self._steps: list[Usage] = []

    def add(self, step: Usage) -> None:
        self._steps.append(step)
        if len(self._steps) > _REMEMBERED:
            self._steps.remove(min(self._steps[:_OLDEST], key=lambda old: old.least_rise))

    def rise_to_expect(self, step: Usage) -> float:
        alike = [old for old in self._steps if step.sizes.keys() <= old.sizes.keys()]
        if not alike:
            return math.inf
        by_sizes = min(old.most_rise * step.growth_since(old) ** 2 for old in alike)
        # Some of it depends on what no graph is told, such as how many logits are asked for.
        return max(by_sizes, *(old.least_rise for old in alike))
