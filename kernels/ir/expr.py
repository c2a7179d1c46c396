"""Tensor expressions: the few primitives into which every lowered operator is expanded.

An expression says what a tensor holds as a function of its index. `indexing` evaluates it at the
axes of a kernel. Types here are those of values, so half types are already float32.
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


def _operator(op: str, order: int = 1) -> Callable[..., Expr]:
    return lambda *operands: apply(op, *operands[::order])


@dataclass(eq=False, repr=False)
class Expr:
    shape: Shape
    dtype: str

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", order=-1)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", order=-1)
    __and__, __or__, __neg__, __invert__ = map(_operator, ("and", "or", "neg", "not"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))


Operand = Expr | Number


@dataclass(eq=False, repr=False)
class Source(Expr):
    """A view of the tensor `key`: loaded, unless the kernel computes that tensor itself."""

    key: Hashable
    stored_as: str
    strides: Shape
    offset: Size
    computed: Expr | None = None


@dataclass(eq=False, repr=False)
class Full(Expr):
    number: Number


@dataclass(eq=False, repr=False)
class Given(Expr):
    """A number that is passed at launch."""

    key: Hashable


class Iota(Expr):
    """The index along the only dimension."""


@dataclass(eq=False, repr=False)
class Map(Expr):
    op: str
    operands: tuple[Expr, ...]


@dataclass(eq=False, repr=False)
class Reduction(Expr):
    """Keeps the reduced dimensions, with size 1."""

    op: str
    operand: Expr
    dims: tuple[int, ...]


class Walk(NamedTuple):
    """One dimension of a view's operand is read at `start + step * index[dim]`."""

    dim: int | None
    start: Size = 0
    step: Size = 1


@dataclass(eq=False, repr=False)
class View(Expr):
    """Any permute, expand, slice, select or flip, and any reshape of unit dimensions."""

    operand: Expr
    walks: tuple[Walk, ...]


@dataclass(eq=False, repr=False)
class Reshape(Expr):
    operand: Expr


@dataclass(eq=False, repr=False)
class Concat(Expr):
    pieces: tuple[Expr, ...]
    dim: int
    starts: tuple[Size, ...]  # Of each piece.


@dataclass(eq=False, repr=False)
class Masked(Expr):
    """`operand` where the index along `dim` is below `extent`, and `fill` elsewhere.

    All of `operand` may be read, so unlike a concat this never has to end a kernel.
    """

    operand: Expr
    dim: int
    extent: Size
    fill: Expr  # With no dimensions.


def full(shape: Sequence[Size], number: Number, dtype: str) -> Expr:
    as_python = {"bool": bool, "float32": float}.get(dtype, int)
    return Full(tuple(shape), dtype, as_python(number))


def iota(shape: Sequence[Size], dim: int, dtype: str) -> Expr:
    if shape[dim] == 1:
        return full(shape, 0, dtype)
    return View(tuple(shape), dtype, Iota((shape[dim],), dtype), (Walk(dim),))


def apply(op: str, *operands: Operand) -> Expr:
    """A row of the operator table, with broadcasting. Numbers take the type of the others."""
    tensors = [operand for operand in operands if isinstance(operand, Expr)]
    dtype = tensors[0 if op == "valid_label" else -1].dtype
    aligned = itertools.zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
    shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in aligned)[::-1]
    whole = (expand(x, shape) if isinstance(x, Expr) else full(shape, x, dtype) for x in operands)
    return Map(shape, "bool" if OPS[op].gives_bool else dtype, op, tuple(whole))


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        a = full((), a, "float32")
    return apply("where", condition, a, b)


def cast(x: Expr, dtype: str) -> Expr:
    if x.dtype == dtype:
        return x
    return apply("ne", x, 0) if dtype == "bool" else Map(x.shape, dtype, "cast", (x,))


def reduce(op: str, x: Expr, dims: Sequence[int]) -> Expr:
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    if x.dtype == "bool":
        return reduce(op, cast(x, "int32"), dims) > 0
    if any(x.shape[dim] == 0 for dim in dims):
        return full(shape, identity(op, x.dtype), x.dtype)
    dims = tuple(sorted(dim for dim in dims if x.shape[dim] != 1))
    return Reduction(shape, x.dtype, op, x, dims) if dims else x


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
    walks = [Walk(own) for own in range(len(x.shape))]
    walks[dim] = Walk(dim, tidy(start), step)
    return View(resized(x.shape, dim, length), x.dtype, x, tuple(walks))


def reshape(x: Expr, shape: Sequence[Size]) -> Expr:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if [size for size in x.shape if size != 1] != [size for size in shape if size != 1]:
        return Reshape(shape, x.dtype, x)
    kept = iter(dim for dim, size in enumerate(shape) if size != 1)
    walks = tuple(Walk(None if size == 1 else next(kept)) for size in x.shape)
    return View(shape, x.dtype, x, walks)


def concat(pieces: Sequence[Expr], dim: int) -> Expr:
    filled = tuple(piece for piece in pieces if piece.shape[dim] != 0) or (pieces[0],)
    if len(filled) == 1:
        return filled[0]
    *starts, size = itertools.accumulate((piece.shape[dim] for piece in filled), initial=0)
    shape = resized(filled[0].shape, dim, size)
    return Concat(shape, filled[0].dtype, filled, dim, tuple(map(tidy, starts)))


def masked(x: Expr, box: Sequence[Size], fill: Expr) -> Expr:
    """`x` inside a box that starts at the origin, and `fill` outside it."""
    for dim in reversed(range(len(box))):  # So that rows are told apart first.
        if box[dim] != x.shape[dim]:
            x = Masked(x.shape, x.dtype, x, dim, box[dim], fill)
    return x


def resized(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], tidy(size), *shape[dim + 1 :])


def index_type(size: Size) -> str:
    return "int32" if isinstance(size, int) and size < 2**30 else "int64"
