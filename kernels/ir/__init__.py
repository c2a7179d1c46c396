"""The kernel IR that both emitters read.

A kernel is one or two *stages*; a stage is a list of independent *loop nests*. A nest runs its body
once for each point of its axes, in any order and in parallel. A *reduction loop* in that body is an
inner loop over further axes. It may reduce and it may store, but it holds no other loop. This is
`x - x.sum(-1, keepdim=True)` for an `x` of shape [4, 8]:

    nest i0 < 4, lane i1
      loop i1 < 8
        v0 = in0[8 * i0 + i1]
        v1 = reduce sum(v0)
      loop i1 < 8
        v0 = in0[8 * i0 + i1]
        v2 = sub(v0, v1)
        out0[8 * i0 + i1] = v2

Every access is affine and in bounds wherever its axes are, so the only mask that an emitter needs
is `axis < size`. Concat, pad and valid extents leave no trace here: they cut an axis into pieces,
each of which starts at 0 and has stores of its own. No axis is known to have size 1; a symbolic
size may be anything from 0 up.

Values have the types bool, int32, int64 and float32. Half types exist only in buffers: a load
widens them and a store rounds to nearest even.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# An int, or a sympy expression. In a finished kernel, an int or a symbol named in `Kernel.sizes`.
Size = Any

ITEM_BYTES = {"bool": 1, "int32": 4, "int64": 8, "float16": 2, "bfloat16": 2, "float32": 4}
HALF_TYPES = ("float16", "bfloat16")
SPARE_ELEMENTS = 1 << 15  # The length of a `Spare` buffer.


def value_type(dtype: str) -> str:
    """The type in which the elements of a `dtype` buffer are computed."""
    return "float32" if dtype in HALF_TYPES else dtype


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable, which runs from 0 up to `size`. Axes are compared by identity."""

    number: int
    size: Size

    def __str__(self) -> str:
        return f"i{self.number}"


AxisSet = frozenset[Axis]


class Affine(NamedTuple):
    """`offset + sum(stride * axis)`, in elements. No stride is known to be 0."""

    offset: Size = 0
    terms: tuple[tuple[Axis, Size], ...] = ()

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for axis, _ in self.terms)

    def stride(self, axis: Axis) -> Size:
        """0 if the index does not depend on the axis."""
        for term_axis, stride in self.terms:
            if term_axis is axis:
                return stride
        return 0

    def __str__(self) -> str:
        """Such as `8 * i0 + i1 + 3`, which is C too."""
        parts = [f"{axis}" if stride == 1 else f"{stride} * {axis}" for axis, stride in self.terms]
        if self.offset != 0 or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A pointer argument. Two overlap only if both are just read, or by `Kernel.overwrites`."""

    name: str
    dtype: str


class Spare(Buffer):
    """Scratch memory that no nest uses. Cores that share a row exchange their results in it."""


@dataclass(eq=False)
class Value:
    """One number for each point of its axes. Values are compared by identity, and shared."""

    dtype: str
    axes: frozenset[Axis]  # Those along which it varies.
    operands: tuple[Value, ...]


def axes_of(values: Iterable[Value]) -> frozenset[Axis]:
    """The axes along which any of `values` varies."""
    return frozenset().union(*[value.axes for value in values])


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
    """A row of `ops.REDUCTIONS`, over all of its loop. The operand may lack some of those axes."""

    op: str
    over: frozenset[Axis]  # The axes of its loop.


@dataclass(eq=False)
class Store:
    """`at` has every axis of the enclosing nest and loop; the value may have fewer."""

    buffer: Buffer
    at: Affine
    value: Value


@dataclass(eq=False)
class Accumulate:
    """A reduction over the nest's own axes, left as one partial result for each worker.

    The points are dealt to `LoopNest.workers` workers in a fixed way. Worker `w` combines its
    values and leaves the result at `w * worker_stride + at`: the identity, if it had no points.
    `at` has exactly the axes of the enclosing loop, if any, and fills `worker_stride` densely.
    """

    buffer: Buffer
    at: Affine
    value: Value
    op: str
    worker_stride: Size


Write = Store | Accumulate
Access = Load | Store | Accumulate


@dataclass(eq=False)
class ReductionLoop:
    """An inner loop. `values` lists all that vary inside it, those of earlier loops included."""

    axes: tuple[Axis, ...]  # Outermost in memory first.
    values: list[Value]
    reductions: list[Reduce]  # Known once the loop has ended.
    writes: list[Write]  # After the values: a store may overwrite what they loaded.

    def roots(self) -> list[Value]:
        """The values that it reduces or writes."""
        reduced = [total.operands[0] for total in self.reductions]
        return reduced + [write.value for write in self.writes]


@dataclass(eq=False)
class LoopNest:
    """A parallel loop. Where it has reduction loops, each point of its axes is called a *row*."""

    axes: tuple[Axis, ...]  # Outermost in memory first.
    body: list[Value | ReductionLoop]  # In order of dependence.
    writes: list[Write]  # After the body.
    lane: Axis | None = None  # The axis, here or last in a loop, along which memory is densest.
    workers: int = 0  # Set only if something is accumulated.

    @property
    def reduction_loops(self) -> list[ReductionLoop]:
        return [step for step in self.body if isinstance(step, ReductionLoop)]

    def all_values(self) -> list[Value]:
        """Each value once, operands first."""
        found: list[Value] = []
        for step in self.body:
            if isinstance(step, ReductionLoop):
                found += step.values
                found += step.reductions
            else:
                found.append(step)
        return list(dict.fromkeys(found))

    def all_writes(self) -> list[Write]:
        inner = [write for loop in self.reduction_loops for write in loop.writes]
        return inner + self.writes

    def reductions(self) -> list[Reduce]:
        return [total for loop in self.reduction_loops for total in loop.reductions]

    def accumulates(self) -> list[Accumulate]:
        """The writes that leave partial results."""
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
    stages: list[list[LoopNest]]  # A second stage finishes what the first has accumulated.
    comments: tuple[str, ...] = ()  # The user's source lines: any text, to be escaped.
    # Asks for plain loops along the rows, so that tuning can time them against the usual tiles.
    is_tuning_candidate: bool = False
    # For a result, an input that may be the very same memory. Only on the host.
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)

    def nests(self) -> Iterator[LoopNest]:
        return (nest for stage in self.stages for nest in stage)

    def written(self) -> set[Buffer]:
        """The buffers that a launch may change."""
        stored = {write.buffer for nest in self.nests() for write in nest.all_writes()}
        spares = {buffer for buffer in self.buffers if isinstance(buffer, Spare)}
        return stored | spares


def comment_text(text: str) -> str:
    """`text` reduced to characters that can neither end nor continue a comment in C or Python."""
    plain = text.encode("unicode_escape").decode("ascii")
    # In C, a backslash continues the line, and `??/` is a trigraph for one.
    return plain.replace("\\", "%").replace("??", "? ?")
