"""The public functions on padded tiles."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..fx_passes.ops.tile_algebra import Sizes, ValidShapeError
from ..fx_passes.ops.tile_markers import box_of, ops, write
from .movement import reshaped
from .padded import Function, Padded, infer, lift
from .tile import CAN_TRACE, Tile, unwrap, wrap

F = TypeVar("F", bound=Function)


def _traced_if_possible(function: F) -> F:
    return function if CAN_TRACE else torch.compiler.disable(function)


@_traced_if_possible
def view(x: Tensor, shape: Sizes, offsets: Sizes, valid_shape: Sizes | None = None) -> Tensor:
    """A tile of the fixed `shape`, read from `x` at `offsets`. It shares no memory with `x`.

    Whatever lies inside `x` is valid, and the rest is padding. `valid_shape` may narrow that box.
    """
    source = _padded(x, "view")
    rank = len(source.extents)
    shape = _integers(shape, "shape", rank)
    offsets = _integers(offsets, "offsets", rank)
    wanted = None if valid_shape is None else _integers(valid_shape, "valid_shape", rank)
    if any(size < 0 for size in shape):
        raise ValueError(f"view: a tile's shape cannot be negative: {shape}")
    extents: list[Tensor | None] = []
    for dim, (size, offset) in enumerate(zip(shape, offsets)):
        narrowed = [] if wanted is None else [wanted[dim]]
        extent = source.extents[dim]
        whole = source.shape[dim]
        if extent is None and _is_always_full(whole, size, offset, narrowed):
            extents.append(None)
        else:
            extents += infer("view", [extent], [whole], [dim, size, offset, *narrowed])
    data = ops.tile_window.default(source.data, shape, offsets, extents)
    return wrap(Padded(data, extents))


def _is_always_full(whole: int, size: int, offset: int, narrowed: list[int]) -> bool:
    """Whether a dimension of a view needs no extent, whatever the sizes of a later call."""
    # In eager a full tile must look like any other, or a graph that takes it would compile again.
    claims = [offset >= 0, offset + size <= whole, *[extent == size for extent in narrowed]]
    return torch.compiler.is_compiling() and all(statically_known_true(claim) for claim in claims)


@_traced_if_possible
def reshape(tile: Tensor, shape: Sequence[int], valid_shape: Sequence[int] | None = None) -> Tensor:
    """`tile` in a new physical shape, in which its valid elements must form a box.

    `valid_shape` chooses a box instead; every element in it must be valid already.
    """
    x = _padded(tile, "reshape")
    data = x.data.reshape(_integers(shape, "shape"))
    if valid_shape is not None:
        return wrap(reshaped(x, data, _integers(valid_shape, "valid_shape", data.dim())))
    return wrap(reshaped(x, data)) if isinstance(tile, Tile) else data


@_traced_if_possible
def valid_shape(tile: Tensor) -> tuple[int, ...]:
    """The box, from the origin, that holds data. A plain tensor's is its shape."""
    x = _padded(tile, "valid_shape")
    box = [size if extent is None else extent.item() for extent, size in zip(x.extents, x.shape)]
    return tuple(box)  # type: ignore[arg-type]


@_traced_if_possible
def assemble(tile: Tensor, offsets: Sequence[int], out: Tensor) -> None:
    """Write the valid elements of `tile` into `out` at `offsets`, in place, and nothing else.

    Raises ValidShapeError, before writing anything, if they do not fit.
    """
    x = _padded(tile, "assemble")
    if isinstance(out, Tile) or not isinstance(out, Tensor):
        raise TypeError(f"assemble writes into a plain tensor, not a {type(out).__name__}")
    if out.dim() != len(x.extents):
        raise ValidShapeError(
            f"a tile of shape {x.shape} does not fit in a tensor of shape {list(out.shape)}: "
            "reshape it to as many dimensions first"
        )
    if out.device != x.data.device:
        raise ValueError(f"assemble: the tile is on {x.data.device}, but out is on {out.device}")
    offsets = _integers(offsets, "offsets", out.dim())
    data = x.data.to(out.dtype)
    if torch.compiler.is_compiling():
        out.copy_(ops.tile_place.default(out, data, offsets, x.extents))
    else:
        write(out, data, offsets, box_of(x.extents, x.shape))


def _padded(x: object, caller: str) -> Padded:
    if not isinstance(x, Tensor):
        raise TypeError(f"{caller} takes a tensor or a tile, not {type(x).__name__}")
    return lift(unwrap(x))


def _integers(values: object, name: str, rank: int | None = None) -> list[int]:
    if not isinstance(values, (list, tuple, torch.Size)):
        raise TypeError(f"{name} must be a list or tuple of integers, not {type(values).__name__}")
    if rank is not None and len(values) != rank:
        raise ValueError(f"{name} needs one entry for each of {rank} dimensions, not {len(values)}")
    return [_integer(value, name) for value in values]


def _integer(value: Any, name: str) -> int:
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must hold integers, not {type(value).__name__}")
    return operator.index(value)
