"""What a nest may hold, besides the kernel IR, once it is rewritten for a chip; and how to."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...ir import Apply, Axis, Constant, Load, Nest, Reduce, Size, Store, Sweep, Value, Write
from ...ir.ops import FLOAT32_MAX
from ...schedule.nests import nest_of, reachable

Step = Value | Write


class Piece(Axis):
    """A stretch of a row, with sweeps of its own. The pieces take turns with the same buffers."""


class Part(Axis):
    """Numbers the programs that share one row."""


@dataclass(eq=False)
class SharedSweep(Sweep):
    """Its blocks along `dealt` go to each `part` in turn."""

    part: Part
    dealt: Axis


@dataclass(eq=False)
class Peak(Value):
    """The maximum `total` of its operand over the blocks seen so far, `bounded`."""

    total: Reduce


@dataclass(eq=False)
class Rescaled(Reduce):
    """A sum of terms in `exp(-peak)`, which is rescaled whenever the peak rises."""

    peak: Reduce


@dataclass(eq=False)
class Picked(Load):
    """One cell, further on by `step` times its operand."""

    step: Size


@dataclass(eq=False)
class Patch(Store):
    """Overwrites one cell that a sweep has stored, further on by `step` times `position`."""

    position: Value
    step: Size


def constant(number: float, dtype: str) -> Value:
    return Constant(dtype, frozenset(), (), number)


def applied(op: str, first: Value, *rest: Value | float) -> Value:
    """An operator whose result has the type of its first operand."""
    values = [first, *(x if isinstance(x, Value) else constant(x, first.dtype) for x in rest)]
    return Apply(first.dtype, first.axes.union(*(x.axes for x in values)), tuple(values), op)


def bounded(peak: Value) -> Value:
    """Finite, so that the difference of two peaks is never NaN."""
    return applied("minimum", applied("maximum", peak, -FLOAT32_MAX), FLOAT32_MAX)


def with_operands(value: Value, operands: Sequence[Value]) -> Value:
    if tuple(operands) == value.operands:
        return value
    axes = frozenset[Axis]().union(*(operand.axes for operand in operands))
    if isinstance(value, Reduce):
        axes -= value.over
    elif isinstance(value, Load):
        axes |= value.at.axes
    return dataclasses.replace(value, axes=axes, operands=tuple(operands))


def rewritten(roots: Iterable[Value], rule: Callable[[Value], Value | None]) -> dict[Value, Value]:
    """A copy of each value under `roots`: what `rule` gives for it, or it on its new operands."""
    new: dict[Value, Value] = {}
    for value in reachable(roots):
        new[value] = rule(value) or with_operands(value, [new[x] for x in value.operands])
        # These name a maximum that is no operand of theirs.
        if isinstance(copy := new[value], Peak | Rescaled) and copy is not value:
            link = "total" if isinstance(copy, Peak) else "peak"
            setattr(copy, link, new.get(getattr(copy, link), getattr(copy, link)))
    return new


def moved(write: Write, new: dict[Value, Value]) -> Write:
    if isinstance(write, Patch):
        write = dataclasses.replace(write, position=new[write.position])
    return dataclasses.replace(write, value=new[write.value])


def renested(like: Nest, rows: Sequence[Axis], writes: list[Write], lane: Axis | None) -> Nest:
    """The nest over `rows` that makes `writes`, with its sweeps' axes ordered as in `like`."""
    nest = nest_of(frozenset(rows), writes, {load.buffer for load in like.loads()})
    orders = {frozenset(sweep.axes): sweep.axes for sweep in like.sweeps}
    for sweep in nest.sweeps:
        sweep.axes = orders.get(frozenset(sweep.axes), sweep.axes)
    return dataclasses.replace(nest, axes=tuple(rows), lane=lane, workers=like.workers)


def in_order(nest: Nest, values: Sequence[Value], ends: Sequence[Write | Reduce]) -> list[Step]:
    """Each write and reduction as early as it can be, so that its operand's block is free again."""
    loaded = {load.buffer for load in nest.loads()}
    after: dict[Value, list[Step]] = {value: [] for value in values}
    last: list[Step] = []
    for end in ends:
        # An update waits for the old value's loads, and a strand for its fellows.
        is_strand = isinstance(end, Store) and any(step in (2, 4) for _, step in end.at.terms)
        waits = is_strand or (isinstance(end, Store) and end.buffer in loaded)
        (last if waits else after.get(operands_of(end)[0], last)).append(end)
    return [step for value in values for step in (value, *after[value])] + last


def operands_of(step: Step) -> tuple[Value, ...]:
    return step.operands if isinstance(step, Value) else (step.value,)
