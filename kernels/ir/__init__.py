"""The kernel IR that both emitters read.

A kernel is one or two *stages*; a stage is a list of independent *nests*. A nest runs its body once
for each point of its axes, in any order and in parallel. A *sweep* in that body is an inner loop
over further axes: it is where reductions happen. Sweeps do not nest.

Every access is affine and in bounds wherever its axes are, so the only mask that an emitter needs
is `axis < size`. Concat, pad and valid extents leave no trace here: they cut an axis into pieces,
each of which starts at 0 and has stores of its own. No axis is known to have size 1; a symbolic
size may be anything from 0 up.

Values have the types bool, int32, int64 and float32. Half types exist only in buffers: a load
widens them and a store rounds to nearest even.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

# An int, or a sympy expression. In a finished kernel, an int or a symbol named in `Kernel.sizes`.
Size = Any

ITEM_BYTES = {"bool": 1, "int32": 4, "int64": 8, "float16": 2, "bfloat16": 2, "float32": 4}
HALF_TYPES = ("float16", "bfloat16")
SPARE_ELEMENTS = 1 << 15


def value_type(dtype: str) -> str:
    """The type in which the elements of a `dtype` buffer are computed."""
    return "float32" if dtype in HALF_TYPES else dtype


@dataclass(frozen=True, eq=False)
class Axis:
    number: int
    size: Size

    def __str__(self) -> str:
        return f"i{self.number}"


class Affine(NamedTuple):
    """`offset + sum(stride * axis)`, in elements. No stride is known to be 0."""

    offset: Size = 0
    terms: tuple[tuple[Axis, Size], ...] = ()

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for axis, _ in self.terms)

    def stride(self, axis: Axis) -> Size:
        return next((stride for own, stride in self.terms if own is axis), 0)

    def __str__(self) -> str:
        parts = [f"{axis}" if step == 1 else f"{step} * {axis}" for axis, step in self.terms]
        return " + ".join([*parts, str(self.offset)] if self.offset != 0 or not parts else parts)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A pointer argument. Two buffers that a kernel only reads may overlap; no others do."""

    name: str
    dtype: str


class Spare(Buffer):
    """`SPARE_ELEMENTS` that no nest uses, for an emitter that shares a row between cores."""


@dataclass(eq=False)
class Value:
    dtype: str
    axes: frozenset[Axis]  # Those along which it varies.
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Constant(Value):
    number: bool | int | float


@dataclass(eq=False)
class Scalar(Value):
    """A number passed at launch."""

    name: str


@dataclass(eq=False)
class Index(Value):
    """A position, as an int32 or int64 value."""

    at: Affine


@dataclass(eq=False)
class Load(Value):
    buffer: Buffer
    at: Affine


@dataclass(eq=False)
class Apply(Value):
    """A row of `ops.OPS`, applied to the operands."""

    op: str


@dataclass(eq=False)
class Reduce(Value):
    """A row of `ops.REDUCTIONS`, over all of its sweep. The operand may lack some of those axes."""

    op: str
    over: frozenset[Axis]


@dataclass(eq=False)
class Store:
    """`at` has every axis of the enclosing nest and sweep; the value may have fewer."""

    buffer: Buffer
    at: Affine
    value: Value


@dataclass(eq=False)
class Accumulate:
    """A reduction over the nest's own axes, left as one partial result for each worker.

    The nest's points are dealt to `Nest.workers` workers in a fixed way. Worker `w` combines its
    values and leaves the result at `w * worker_stride + at`: the identity, if it had no points.
    `at` has exactly the axes of the enclosing sweep, if any, and fills `worker_stride` densely.
    """

    buffer: Buffer
    at: Affine
    value: Value
    op: str
    worker_stride: Size


Write = Store | Accumulate
Access = Load | Store | Accumulate


@dataclass(eq=False)
class Sweep:
    """An inner loop. `values` lists all that vary inside it, those of earlier sweeps included."""

    axes: tuple[Axis, ...]  # Outermost in memory first.
    values: list[Value]
    reductions: list[Reduce]  # Known once the sweep has ended.
    writes: list[Write]  # After the values: a store may overwrite what they loaded.


@dataclass(eq=False)
class Nest:
    axes: tuple[Axis, ...]  # Outermost in memory first.
    body: list[Value | Sweep]  # In order of dependence.
    writes: list[Write]  # After the body.
    lane: Axis | None = None  # The axis, here or last in a sweep, along which memory is densest.
    workers: int = 0  # Set only if something is accumulated.

    @property
    def sweeps(self) -> list[Sweep]:
        return [step for step in self.body if isinstance(step, Sweep)]

    def all_values(self) -> list[Value]:
        """Each value once, operands first."""
        found: list[Value] = []
        for step in self.body:
            found += [*step.values, *step.reductions] if isinstance(step, Sweep) else [step]
        return list(dict.fromkeys(found))

    def all_writes(self) -> list[Write]:
        return [*(write for sweep in self.sweeps for write in sweep.writes), *self.writes]

    def accumulates(self) -> list[Accumulate]:
        return [write for write in self.all_writes() if isinstance(write, Accumulate)]

    def loads(self) -> list[Load]:
        return [value for value in self.all_values() if isinstance(value, Load)]

    def accesses(self) -> list[Access]:
        return [*self.all_writes(), *self.loads()]


@dataclass(eq=False)
class Kernel:
    """Called with its buffers, then its sizes, then its scalars."""

    name: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[str, ...]
    scalars: tuple[Scalar, ...]
    stages: list[list[Nest]]  # A second stage finishes what the first has accumulated.
    comments: tuple[str, ...] = ()  # The user's source lines: any text, to be escaped.
    is_rival: bool = False  # Tiled in the way that came a close second, for tuning to try.

    def nests(self) -> Iterator[Nest]:
        return (nest for stage in self.stages for nest in stage)

    def written(self) -> set[Buffer]:
        stored = {write.buffer for nest in self.nests() for write in nest.all_writes()}
        return stored | {buffer for buffer in self.buffers if isinstance(buffer, Spare)}


def comment_text(text: str) -> str:
    """`text` reduced to characters that can neither end nor continue a comment in C or Python."""
    plain = text.encode("unicode_escape").decode("ascii")
    return plain.replace("\\", "%").replace("??", "? ?")
