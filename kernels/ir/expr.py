"""Tensor expressions: the few primitives into which every lowered operator is expanded.

An expression says what a tensor holds as a function of its index. `schedule/indexing.py` evaluates
it at the axes of a kernel. Types here are those of values, so half types are already float32.

Rules build them with the functions of this module and Python's operators, which broadcast:

    weight = apply("exp", x - reduce("max", x, [1]))
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import Size
from .ops import OPS, identity
from .sizes import tidy

Shape = tuple[Size, ...]
Number = bool | int | float


def _operator(op: str) -> Callable[..., Expr]:
    return lambda *operands: apply(op, *operands)


def _reflected(op: str) -> Callable[..., Expr]:
    return lambda right, left: apply(op, left, right)


@dataclass(eq=False, repr=False)
class Expr:
    """Compared by identity, so `==` is not an operator here: write `apply("eq", a, b)`."""

    shape: Shape
    dtype: str

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _reflected("sub")
    __truediv__ = _operator("div")
    __rtruediv__ = _reflected("div")
    __neg__ = _operator("neg")

    __and__ = _operator("and")
    __or__ = _operator("or")
    __invert__ = _operator("not")

    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("gt")
    __ge__ = _operator("ge")


Operand = Expr | Number


@dataclass(eq=False, repr=False)
class Source(Expr):
    """A view of the tensor `key`: loaded, unless the kernel computes that tensor itself."""

    key: Hashable
    stored_as: str  # The type in memory, which may be a half type.
    strides: Shape
    offset: Size
    computed: Expr | None = None  # How to compute this view. None if it can only be loaded.


@dataclass(eq=False, repr=False)
class Full(Expr):
    """One constant, everywhere."""

    number: Number


@dataclass(eq=False, repr=False)
class ScalarArgument(Expr):
    """A number that is passed at launch."""

    key: Hashable


class Iota(Expr):
    """The index along the only dimension."""


@dataclass(eq=False, repr=False)
class Map(Expr):
    """A row of `ops.OPS`, element by element. The operands have the result's shape."""

    op: str
    operands: tuple[Expr, ...]


@dataclass(eq=False, repr=False)
class Reduction(Expr):
    """Keeps the reduced dimensions, with size 1."""

    op: str
    operand: Expr
    dims: tuple[int, ...]


class Walk(NamedTuple):
    """One dimension of a view's operand is read at `start + step * index[dim]`.

    `x[3, 1::2]` has the walks `Walk(None, start=3)` and `Walk(0, start=1, step=2)`.
    """

    dim: int | None  # None: it is read at `start` alone.
    start: Size = 0
    step: Size = 1


@dataclass(eq=False, repr=False)
class View(Expr):
    """Any permute, expand, slice, select or flip, and any reshape of unit dimensions."""

    operand: Expr
    walks: tuple[Walk, ...]  # One for each dimension of the operand.


@dataclass(eq=False, repr=False)
class Reshape(Expr):
    """The same elements in row-major order, where dimensions are split or merged."""

    operand: Expr


@dataclass(eq=False, repr=False)
class Concat(Expr):
    """Pieces that lie end to end along `dim`. Pads and scatters are concats too."""

    pieces: tuple[Expr, ...]
    dim: int
    starts: tuple[Size, ...]  # Of each piece.


@dataclass(eq=False, repr=False)
class Masked(Expr):
    """`operand` where the index along `dim` is below `extent`, and `fill` elsewhere.

    All of `operand` is safe to read. So where the loop cannot be cut at `extent`, a mask becomes a
    `where`, whereas a concat would end the kernel.
    """

    operand: Expr
    dim: int
    extent: Size
    fill: Expr  # With no dimensions.


def full(shape: Sequence[Size], number: Number, dtype: str) -> Expr:
    python_type = {"bool": bool, "float32": float}.get(dtype, int)
    return Full(tuple(shape), dtype, python_type(number))


def iota(shape: Sequence[Size], dim: int, dtype: str) -> Expr:
    """Each element's index along `dim`."""
    if shape[dim] == 1:
        return full(shape, 0, dtype)
    return View(tuple(shape), dtype, Iota((shape[dim],), dtype), (Walk(dim),))


def apply(op: str, *operands: Operand) -> Expr:
    """A row of the operator table, with broadcasting. Numbers take the type of the others."""
    tensors = [operand for operand in operands if isinstance(operand, Expr)]
    # Not the type of a condition, which is last in `valid_label` and first in `where`.
    dtype = tensors[0].dtype if op == "valid_label" else tensors[-1].dtype
    shape = _broadcast([tensor.shape for tensor in tensors])
    expanded = []
    for operand in operands:
        if isinstance(operand, Expr):
            expanded.append(expand(operand, shape))
        else:
            expanded.append(full(shape, operand, dtype))
    result_type = "bool" if OPS[op].gives_bool else dtype
    return Map(shape, result_type, op, tuple(expanded))


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    """Tracing has checked that the shapes agree, so the first size that is not 1 will do."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, start=len(result) - len(shape)):
            if result[dim] == 1 and size != 1:
                result[dim] = size
    return tuple(result)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        a = full((), a, "float32")
    return apply("where", condition, a, b)


def cast(x: Expr, dtype: str) -> Expr:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return apply("ne", x, 0)
    return Map(x.shape, dtype, "cast", (x,))


def reduce(op: str, x: Expr, dims: Sequence[int]) -> Expr:
    """A row of `ops.REDUCTIONS`. The result keeps `dims`, with size 1."""
    if x.dtype == "bool":
        return reduce(op, cast(x, "int32"), dims) > 0
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    if any(x.shape[dim] == 0 for dim in dims):
        return full(shape, identity(op, x.dtype), x.dtype)
    long_dims = sorted(dim for dim in dims if x.shape[dim] != 1)
    if not long_dims:
        return x
    return Reduction(shape, x.dtype, op, x, tuple(long_dims))


def expand(x: Expr, shape: Sequence[Size]) -> Expr:
    if x.shape == tuple(shape):
        return x
    added = len(shape) - len(x.shape)
    walks = tuple(Walk(None if size == 1 else added + dim) for dim, size in enumerate(x.shape))
    return View(tuple(shape), x.dtype, x, walks)


def permute(x: Expr, order: Sequence[int]) -> Expr:
    walks = tuple(Walk(list(order).index(dim)) for dim in range(len(order)))
    return View(tuple(x.shape[dim] for dim in order), x.dtype, x, walks)


def narrow(x: Expr, dim: int, start: Size, length: Size, step: Size = 1) -> Expr:
    """`length` elements along `dim`, from `start` on. `step` may be negative."""
    walks = [Walk(other) for other in range(len(x.shape))]
    walks[dim] = Walk(dim, tidy(start), step)
    return View(resized(x.shape, dim, length), x.dtype, x, tuple(walks))


def reshape(x: Expr, shape: Sequence[Size]) -> Expr:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    old_sizes = [size for size in x.shape if size != 1]
    new_sizes = [size for size in shape if size != 1]
    if old_sizes != new_sizes:
        return Reshape(shape, x.dtype, x)
    # Only dimensions of size 1 come or go, which a view can say.
    new_dims = (dim for dim, size in enumerate(shape) if size != 1)
    walks = tuple(Walk(None if size == 1 else next(new_dims)) for size in x.shape)
    return View(shape, x.dtype, x, walks)


def concat(pieces: Sequence[Expr], dim: int) -> Expr:
    filled = tuple(piece for piece in pieces if piece.shape[dim] != 0)
    if not filled:
        return pieces[0]
    if len(filled) == 1:
        return filled[0]
    lengths = [piece.shape[dim] for piece in filled]
    *starts, size = itertools.accumulate(lengths, initial=0)
    shape = resized(filled[0].shape, dim, size)
    return Concat(shape, filled[0].dtype, filled, dim, tuple(map(tidy, starts)))


def masked(x: Expr, box: Sequence[Size], fill: Expr) -> Expr:
    """`x` inside a box that starts at the origin, and `fill` outside it."""
    for dim in reversed(range(len(box))):  # So that rows are told apart first.
        if box[dim] != x.shape[dim]:
            x = Masked(x.shape, x.dtype, x, dim, box[dim], fill)
    return x


def resized(shape: Shape, dim: int, size: Size) -> Shape:
    """`shape` with another size at `dim`."""
    return (*shape[:dim], tidy(size), *shape[dim + 1 :])


def index_type(size: Size) -> str:
    """The narrowest type that surely holds the sum or difference of two indices below `size`."""
    return "int32" if isinstance(size, int) and size < 2**30 else "int64"
