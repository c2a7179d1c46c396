"""The nodes that rewrites for a chip add to the kernel IR, and the steps that those rewrites share.

A rewrite never changes a value, since the same kernel is planned again for other sizes. It makes
new values, moves the writes onto them, and has `rebuilt_nest` work out the loops afresh.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ... import ir
from ...ir import Axis, LoopNest, Reduce, Size, Store, Value, Write
from ...ir.ops import FLOAT32_MAX
from ...ir.walk import reachable
from ...schedule.nests import nest_of

Statement = Value | Write
# Two or four strided accesses, such as `x[0::2]` and `x[1::2]`, can move as one dense run.
STRAND_COUNTS = (2, 4)


class RowPiece(Axis):
    """A stretch of an unrolled row, with loops of its own. See `long_rows`."""


class PartAxis(Axis):
    """Numbers the programs that share one row. See `shared_rows`."""


@dataclass(eq=False)
class SharedLoop(ir.ReductionLoop):
    """A loop whose blocks along `shared_axis` go to each program of `part` in turn."""

    part: PartAxis
    shared_axis: Axis


@dataclass(eq=False)
class RunningMax(Value):
    """What the maximum `total` has reached, over the blocks seen so far. It is `made_finite`."""

    total: Reduce


@dataclass(eq=False)
class RescaledSum(Reduce):
    """A sum of terms with the factor `exp(-peak)`, which is rescaled whenever `peak` rises."""

    peak: Reduce


@dataclass(eq=False)
class PickedLoad(ir.Load):
    """A load of one element, at `at + step * operand`. See `picks`."""

    step: Size


@dataclass(eq=False)
class PatchStore(Store):
    """Overwrites one element that a loop has stored, at `at + step * position`. See `picks`."""

    position: Value
    step: Size


def constant(number: float, dtype: str) -> Value:
    return ir.Constant(dtype, frozenset(), (), number)


def applied(op: str, first: Value, *rest: Value | float) -> Value:
    """An operator whose result has the type of its first operand."""
    others = [x if isinstance(x, Value) else constant(x, first.dtype) for x in rest]
    operands = (first, *others)
    return ir.Apply(first.dtype, ir.axes_of(operands), operands, op)


def made_finite(peak: Value) -> Value:
    """The maximum with its infinities clamped, so that the difference of two is never NaN."""
    return applied("minimum", applied("maximum", peak, -FLOAT32_MAX), FLOAT32_MAX)


def values_written_by(nest: LoopNest) -> list[Value]:
    """All that the nest's writes depend on, operands first."""
    return reachable(write.value for write in nest.all_writes())


def with_operands(value: Value, operands: Sequence[Value]) -> Value:
    """`value` itself if these are its operands already, and else a copy on them."""
    if tuple(operands) == value.operands:
        return value
    axes = ir.axes_of(operands)
    if isinstance(value, Reduce):
        axes -= value.over
    elif isinstance(value, ir.Load):
        axes |= value.at.axes
    return dataclasses.replace(value, axes=axes, operands=tuple(operands))


def on_new_operands(value: Value, new: dict[Value, Value]) -> Value:
    """`value`, with each operand replaced by its entry in `new`."""
    return with_operands(value, [new[operand] for operand in value.operands])


def rewritten(roots: Iterable[Value], rule: Callable[[Value], Value | None]) -> dict[Value, Value]:
    """A copy of each value under `roots`: what `rule` gives for it, or it on its new operands."""
    new: dict[Value, Value] = {}
    for value in reachable(roots):
        copy = rule(value) or on_new_operands(value, new)
        new[value] = copy
        # These two name a maximum that is no operand of theirs.
        if copy is not value and isinstance(copy, RunningMax):
            copy.total = new.get(copy.total, copy.total)  # type: ignore[assignment]
        elif copy is not value and isinstance(copy, RescaledSum):
            copy.peak = new.get(copy.peak, copy.peak)  # type: ignore[assignment]
    return new


def writes_of_new_values(writes: Iterable[Write], new: dict[Value, Value]) -> list[Write]:
    """The same writes, of the `new` values."""
    copies = []
    for write in writes:
        if isinstance(write, PatchStore):
            write = dataclasses.replace(write, position=new[write.position])
        copies.append(dataclasses.replace(write, value=new[write.value]))
    return copies


def rebuilt_nest(
    like: LoopNest, rows: Sequence[Axis], writes: list[Write], lane: Axis | None
) -> LoopNest:
    """The nest over `rows` that makes `writes`, with its loops' axes ordered as in `like`."""
    loaded = {load.buffer for load in like.loads()}
    nest = nest_of(frozenset(rows), writes, loaded)
    orders = {frozenset(loop.axes): loop.axes for loop in like.reduction_loops}
    for loop in nest.reduction_loops:
        loop.axes = orders.get(frozenset(loop.axes), loop.axes)
    return dataclasses.replace(nest, axes=tuple(rows), lane=lane, workers=like.workers)


def ordered_statements(
    nest: LoopNest, values: Sequence[Value], ends: Sequence[Write | Reduce]
) -> list[Statement]:
    """`values`, with each of `ends` just after its operand if it can be, which frees that block."""
    loaded = {load.buffer for load in nest.loads()}
    after: dict[Value, list[Statement]] = {value: [] for value in values}
    last: list[Statement] = []
    for end in ends:
        operand = operands_of(end)[0]
        if operand in after and not _must_wait(end, loaded):
            after[operand].append(end)
        else:
            last.append(end)

    ordered: list[Statement] = []
    for value in values:
        ordered += [value, *after[value]]
    return ordered + last


def _must_wait(end: Write | Reduce, loaded: set[ir.Buffer]) -> bool:
    """An update waits for the old value's loads, and a strand for the other strands."""
    if not isinstance(end, Store):
        return False
    return end.buffer in loaded or any(stride in STRAND_COUNTS for _, stride in end.at.terms)


def operands_of(statement: Statement) -> tuple[Value, ...]:
    return statement.operands if isinstance(statement, Value) else (statement.value,)
