"""Orders a nest's axes as memory is ordered, and merges those that every access walks alike.

Axes `i < 4` and `j < 8` whose accesses are all at `8 * i + j` become one axis of 32. So a kernel on
contiguous tensors is one flat loop, whatever their shape, and however its axes were refined.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .. import ir
from ..ir import Access, Axis, Size
from ..ir.sizes import Shapes, tidy

T = TypeVar("T", ir.Value, ir.Reduce, ir.Write)
NameSize = Callable[[Size], Size]  # Gives the kernel's own argument for a symbolic size.


def _weight(access: Access, shapes: Shapes) -> int:
    """How much it matters that the access is dense. A scattered store is worse than a load."""
    return shapes.points(access.at.axes) * (3 if isinstance(access, ir.Store) else 2)


def densest(accesses: Sequence[Access], shapes: Shapes) -> Axis | None:
    """The axis along which the most data is closest together."""
    votes: Counter[Axis] = Counter()
    for access in accesses:
        if access.at.terms:
            axis, _ = min(access.at.terms, key=lambda term: abs(shapes.hint(term[1])))
            votes[axis] += _weight(access, shapes)
    return max(votes, key=lambda axis: votes[axis], default=None)


def transposed_axis(accesses: Iterable[Access], lane: Axis) -> Axis | None:
    """The dense axis of the first access that is strided along `lane`, as a transposed one is."""
    for access in accesses:
        if access.at.stride(lane) not in (0, 1):
            for axis, stride in access.at.terms:
                if stride == 1:
                    return axis
    return None


def memory_order(axes: Iterable[Axis], accesses: Sequence[Access], shapes: Shapes) -> list[Axis]:
    """Outermost first, by each axis's stride in the heaviest access that has it."""
    lane = densest(accesses, shapes)
    strides: dict[Axis, int] = {}
    for access in sorted(accesses, key=lambda access: -_weight(access, shapes)):
        for axis, stride in access.at.terms:
            strides.setdefault(axis, abs(shapes.hint(stride)))

    def depth(axis: Axis) -> tuple[bool, int, int]:
        """The lane goes last. Before it, longer strides go first, and numbers break ties."""
        return axis is lane, -strides.get(axis, 0), axis.number

    return sorted(axes, key=depth)


def lay_out(
    nest: ir.LoopNest, shapes: Shapes, name_size: NameSize, arguments: Mapping[Any, Any]
) -> ir.LoopNest:
    """A copy of `nest` with its final axes. `arguments` has the final buffers and scalars."""
    accesses = nest.accesses()
    outer_order = memory_order(nest.axes, accesses, shapes)
    inner_orders = {
        loop: memory_order(loop.axes, accesses, shapes) for loop in nest.reduction_loops
    }
    sizes = _merged_sizes([outer_order, *inner_orders.values()], _indices_in(nest))
    new_axes = {axis: Axis(number, name_size(sizes[axis])) for number, axis in enumerate(sizes)}

    copier = _NestCopier(new_axes, name_size, arguments)
    body: list[ir.Value | ir.ReductionLoop] = []
    for step in nest.body:
        if isinstance(step, ir.ReductionLoop):
            loop = ir.ReductionLoop(
                axes=copier.axes(inner_orders[step]),
                values=[copier.copy(value) for value in step.values],
                reductions=[copier.copy(total) for total in step.reductions],
                writes=[copier.copy(write) for write in step.writes],
            )
            body.append(loop)
        else:
            body.append(copier.copy(step))
    writes = [copier.copy(write) for write in nest.writes]
    old_lane = densest(accesses, shapes)
    lane = new_axes.get(old_lane) if old_lane else None
    return ir.LoopNest(copier.axes(outer_order), body, writes, lane, nest.workers)


def _indices_in(nest: ir.LoopNest) -> list[ir.Affine]:
    addresses = [access.at for access in nest.accesses()]
    positions = [value.at for value in nest.all_values() if isinstance(value, ir.Index)]
    return addresses + positions


def _merged_sizes(loops: list[list[Axis]], indices: list[ir.Affine]) -> dict[Axis, Size]:
    """The axes that are left after merging, in order, each with the size that it then has."""
    merged_into: dict[Axis, Axis] = {}
    neighbours = dict.fromkeys(pair for loop in loops for pair in itertools.pairwise(loop))
    for outer, inner in neighbours:
        always_together = all((outer in loop) == (inner in loop) for loop in loops)
        if always_together and all(_continues(at, outer, inner) for at in indices):
            merged_into[outer] = inner

    sizes = {axis: axis.size for loop in loops for axis in loop if axis not in merged_into}
    for outer in merged_into:
        innermost = outer
        while innermost in merged_into:
            innermost = merged_into[innermost]
        sizes[innermost] = tidy(sizes[innermost] * outer.size)
    return sizes


def _continues(at: ir.Affine, outer: Axis, inner: Axis) -> bool:
    """Whether a step along `outer` goes just where one more step along `inner` would."""
    return at.stride(outer) == tidy(at.stride(inner) * inner.size)


class _NestCopier:
    """Copies values and writes onto new axes. An axis that has no new one was merged away."""

    def __init__(
        self, new_axes: dict[Axis, Axis], name_size: NameSize, arguments: Mapping[Any, Any]
    ) -> None:
        self._new_axes = new_axes
        self._name_size = name_size
        self._copies = dict(arguments)

    def axes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(self._new_axes[axis] for axis in axes if axis in self._new_axes)

    def copy(self, item: T) -> T:
        """Whatever `item` refers to must have been copied already."""
        if item not in self._copies:
            fields = {name: self._field(name, old) for name, old in vars(item).items()}
            self._copies[item] = type(item)(**fields)
        return self._copies[item]

    def _field(self, name: str, old: Any) -> Any:
        """The new value of one dataclass field, of any kind of value or write."""
        match name:
            case "axes" | "over":
                return frozenset(self.axes(old))
            case "operands":
                return tuple(self._copies[operand] for operand in old)
            case "value" | "buffer":
                return self._copies[old]
            case "worker_stride":
                return self._name_size(old)
            case "at":
                return self._index(old)
        return old

    def _index(self, at: ir.Affine) -> ir.Affine:
        terms = [
            (self._new_axes[axis], self._name_size(stride))
            for axis, stride in at.terms
            if axis in self._new_axes
        ]
        terms.sort(key=lambda term: term[0].number)
        return ir.Affine(self._name_size(at.offset), tuple(terms))
