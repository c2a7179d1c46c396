"""Orders a nest's axes as memory is ordered, and merges those that every access walks alike."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import ir
from ..ir import Access, Axis, Size
from ..ir.sizes import Shapes, tidy

_Naming = Callable[[Size], Size]
_Pairs = Iterable[tuple[object, object]]


def _weight(access: Access, shapes: Shapes) -> int:
    return shapes.points(access.at.axes) * (3 if isinstance(access, ir.Store) else 2)


def densest(accesses: Sequence[Access], shapes: Shapes) -> ir.Axis | None:
    """The axis along which the most data is closest together."""
    votes: Counter[ir.Axis] = Counter()
    for access in accesses:
        if access.at.terms:
            axis, _ = min(access.at.terms, key=lambda term: abs(shapes.hint(term[1])))
            votes[axis] += _weight(access, shapes)
    return votes.most_common(1)[0][0] if votes else None


def memory_order(axes: Iterable[Axis], accesses: Sequence[Access], shapes: Shapes) -> list[Axis]:
    lane = densest(accesses, shapes)
    strides: dict[ir.Axis, int] = {}
    for access in sorted(accesses, key=lambda access: -_weight(access, shapes)):
        for axis, stride in access.at.terms:
            strides.setdefault(axis, abs(shapes.hint(stride)))
    return sorted(axes, key=lambda axis: (axis is lane, -strides.get(axis, 0), axis.number))


def lay_out(nest: ir.Nest, shapes: Shapes, name_size: _Naming, renamed: _Pairs) -> ir.Nest:
    """A copy of `nest` with its final axes, and with each pair of `renamed` arguments swapped."""
    accesses = nest.accesses()
    unordered = [nest.axes, *(sweep.axes for sweep in nest.sweeps)]
    loops = [memory_order(axes, accesses, shapes) for axes in unordered]
    indices = [access.at for access in accesses]
    indices += [value.at for value in nest.all_values() if isinstance(value, ir.Index)]
    merged_into = _mergeable(loops, indices)

    sizes = {axis: axis.size for loop in loops for axis in loop}
    for outer in merged_into:
        inner = outer
        while inner in merged_into:
            inner = merged_into[inner]
        sizes[inner] = tidy(sizes[inner] * outer.size)
    kept = [axis for axis in sizes if axis not in merged_into]
    new = {axis: ir.Axis(number, name_size(sizes[axis])) for number, axis in enumerate(kept)}
    copies: dict[Any, Any] = dict(renamed)

    def axes_of(axes: Iterable[ir.Axis]) -> list[ir.Axis]:
        return [new[axis] for axis in axes if axis in new]

    def copy(item: Any) -> Any:
        if item not in copies:
            copies[item] = type(item)(*[field(*pair) for pair in vars(item).items()])
        return copies[item]

    def field(name: str, old: Any) -> Any:
        match name:
            case "axes" | "over":
                return frozenset(axes_of(old))
            case "operands":
                return tuple(copies[operand] for operand in old)
            case "value" | "buffer":
                return copies[old]
            case "worker_stride":
                return name_size(old)
            case "at":
                terms = [(new[axis], name_size(step)) for axis, step in old.terms if axis in new]
                terms.sort(key=lambda term: term[0].number)
                return ir.Affine(name_size(old.offset), tuple(terms))
        return old

    sweep_axes = dict(zip(nest.sweeps, loops[1:]))
    body: list[ir.Value | ir.Sweep] = []
    for step in nest.body:
        if isinstance(step, ir.Sweep):
            parts = (step.values, step.reductions, step.writes)
            values, reductions, writes = ([copy(item) for item in part] for part in parts)
            body.append(ir.Sweep(tuple(axes_of(sweep_axes[step])), values, reductions, writes))
        else:
            body.append(copy(step))
    lane, writes = densest(accesses, shapes), [copy(write) for write in nest.writes]
    return ir.Nest(tuple(axes_of(loops[0])), body, writes, lane and new.get(lane), nest.workers)


def _mergeable(loops: list[list[ir.Axis]], indices: list[ir.Affine]) -> dict[ir.Axis, ir.Axis]:
    """Each axis that can become part of the next inner one."""
    merged = {}
    for outer, inner in dict.fromkeys(pair for loop in loops for pair in itertools.pairwise(loop)):
        together = all((outer in loop) == (inner in loop) for loop in loops)
        follows = (at.stride(outer) == tidy(at.stride(inner) * inner.size) for at in indices)
        if together and all(follows):
            merged[outer] = inner
    return merged
