"""Rules for operators that only move elements."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fx_passes.ops.tile_algebra import Sizes, ValidShapeError, reshape_groups
from . import padded
from .padded import Function, Padded, as_list, data_of, dim_of, infer, is_full, lift, mask, masked


def reshaped(x: Padded, data: Tensor, wanted: Sizes | None = None) -> Padded:
    """`data` is `x` in a new shape. `wanted` narrows its valid shape."""
    old = x.shape
    new = list(data.shape)
    if not new:
        if is_full(x.extents):
            return Padded(data, [])
        # The value passes through a mask, so that the check cannot be dropped as unused.
        check = infer("single_element", x.extents, old)
        return Padded(mask(data[None], check)[0], [])
    if wanted is not None:
        return masked(data, infer("reshape_within", x.extents, old, [*new, *wanted], len(new)))

    extents: list[Tensor | None] = []
    general = None  # What the general rule gives. It may raise, so it is asked only if need be.
    # A group is some old dimensions and the new ones with the same elements: [8, 16] -> [8, 4, 4]
    # has two. Where its extents can be told without the general rule, more of them stay None.
    for before, after in reshape_groups(old, new):
        dims = [dim for dim in before if x.extents[dim] is not None or old[dim] != 1]
        old_extents = [x.extents[dim] for dim in dims]
        if is_full(old_extents):
            extents += [None] * len(after)
        elif len(after) == 1 and len(dims) == 1:
            extents += old_extents
        elif len(after) == 1 and is_full(old_extents[1:]):  # Whole rows are merged.
            extents += infer("product", old_extents, [old[dim] for dim in dims])
        else:
            if general is None:
                general = infer("reshape", x.extents, old, new, len(new))
            extents += [general[dim] for dim in after]
    return Padded(data, extents)


def _reshape(func: Function, input: Any, *args: Any, **kwargs: Any) -> Padded:
    if any(isinstance(arg, torch.dtype) for arg in [*args, *kwargs.values()]):
        raise ValidShapeError("view(dtype) has no valid-shape rule. Convert the tile with `to`.")
    x = lift(input)
    return reshaped(x, func(x.data, *data_of(args), **kwargs))


def _view(func: object, input: Any, *args: Any, **kwargs: Any) -> Padded:
    # A tile's strides are not the user's choice, so they must not decide whether this works.
    if "size" in kwargs:
        args = (kwargs.pop("size"),)
    return _reshape(torch.Tensor.reshape, input, *args, **kwargs)


def _unflatten(func: object, *args: Any, **kwargs: Any) -> Padded:
    return _reshape(torch.unflatten, *args, **kwargs)


def permute(x: Padded, order: Sequence[int]) -> Padded:
    return Padded(x.data.permute(list(order)), [x.extents[dim] for dim in order])


def transpose(x: Padded, first: int, second: int) -> Padded:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def _permute(func: object, input: Padded, *order: Any, dims: Any = None) -> Padded:
    return permute(input, dims or as_list(order))


def _transpose(func: object, input: Padded, dim0: int, dim1: int) -> Padded:
    return transpose(input, dim0, dim1)


def _movedim(func: object, input: Padded, source: Any, destination: Any) -> Padded:
    rank = input.rank
    data = input.data.movedim(source, destination)
    pairs = zip(as_list([source]), as_list([destination]))
    comes_from = {new % rank: old % rank for old, new in pairs}
    # The other dimensions fill the places that are left, in their order.
    rest = [dim for dim in range(rank) if dim not in comes_from.values()]
    order = [comes_from[dim] if dim in comes_from else rest.pop(0) for dim in range(rank)]
    return Padded(data, [input.extents[dim] for dim in order])


def _expand(func: Function, input: Any, *args: Any, **kwargs: Any) -> Padded:
    x = lift(input)
    data = func(x.data, *data_of(args), **kwargs)
    return masked(data, padded.broadcast_extents(x.extents, x.shape, data.shape))


def _sliced(x: Padded, dim: int, data: Tensor, start: int, step: int = 1) -> Padded:
    """`data` is a slice of `x` along `dim`."""
    extents = list(x.extents)
    if extents[dim] is not None:
        numbers = [start, step, data.shape[dim]]
        extents[dim] = infer("slice", [extents[dim]], [x.shape[dim]], numbers)[0]
    return Padded(data, extents)


def _narrow(func: object, input: Padded, dim: int, start: int, length: int) -> Padded:
    data = input.data.narrow(dim, start, length)
    if start < 0:
        start = start + input.shape[dim]
    return _sliced(input, dim, data, start)


def _select(func: object, input: Padded, dim: int, index: int) -> Padded:
    data = input.data.select(dim, index)
    return reshaped(_narrow(None, input, dim, index, 1), data)


def _unbind(func: object, input: Padded, dim: int = 0) -> list[Padded]:
    return [_select(func, input, dim, index) for index in range(input.shape[dim])]


def _slice(x: Padded, dim: int, part: slice) -> Padded:
    if part.start is None and part.stop is None and part.step is None:
        return x
    start = 0 if part.start is None else part.start
    if start < 0:
        start = torch.sym_max(start + x.shape[dim], 0)
    step = 1 if part.step is None else part.step
    whole_dims = [slice(None)] * dim
    return _sliced(x, dim, x.data[(*whole_dims, part)], start, step)


def _getitem(func: object, x: Any, index: Any) -> Padded:
    parts = list(index) if isinstance(index, tuple) else [index]
    for part in parts:
        is_basic = part is None or part is Ellipsis or isinstance(part, (slice, int, torch.SymInt))
        if not is_basic or isinstance(part, bool):
            raise ValidShapeError(
                "__getitem__ has a valid-shape rule only for integers, slices, None and `...`. "
                "To index by a tensor, a list or a tile, assemble the tile first."
            )
    indexing = [part for part in parts if part is not None and part is not Ellipsis]
    unindexed = x.rank - len(indexing)
    if unindexed < 0:
        raise IndexError(f"too many indices for a tile with {x.rank} dimensions")

    dim = 0
    for part in parts:
        if part is Ellipsis:
            dim += unindexed
            unindexed = 0
        elif part is None:
            x = unsqueeze(x, dim)
            dim += 1
        elif isinstance(part, slice):
            x = _slice(x, dim, part)
            dim += 1
        else:
            x = _select(None, x, dim, part)
    return x


def unsqueeze(x: Padded, dim: int) -> Padded:
    dim = dim_of(dim, x.rank + 1)
    return Padded(x.data.unsqueeze(dim), [*x.extents[:dim], None, *x.extents[dim:]])


def _split(func: Function, input: Padded, *args: Any, **kwargs: Any) -> list[Padded]:
    # A list, because Dynamo does not look for tiles in a tuple that is passed on to `cat`.
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    pieces = []
    start = 0
    for data in func(input.data, *args, **kwargs):
        pieces.append(_sliced(input, dim, data, start))
        start += data.shape[dim]
    return pieces


def _cat(func: object, tensors: Sequence[Any], dim: int = 0) -> Padded:
    """The extents add up along `dim`, and are intersected along the others."""
    pieces = [lift(x) for x in tensors]
    data = torch.cat([x.data for x in pieces], dim)
    pieces = [x for x in pieces if x.rank == data.dim()]  # `cat` ignores shape [0].
    joined_dim = dim_of(dim, data.dim())
    extents = []
    for each_dim, size in enumerate(data.shape):
        of_pieces = [x.extents[each_dim] for x in pieces]
        if each_dim != joined_dim or is_full(of_pieces):
            extents.append(padded.intersect(of_pieces, size))
        else:
            lengths = [x.shape[joined_dim] for x in pieces]
            extents += infer("concat", of_pieces, lengths, [joined_dim])
    return masked(data, extents)


def _stack(func: object, tensors: Sequence[Any], dim: int = 0) -> Padded:
    return _cat(func, [unsqueeze(lift(x), dim) for x in tensors], dim)


RULES: dict[str, Function] = {
    **dict.fromkeys(("reshape", "reshape_as", "view_as", "ravel", "flatten", "squeeze"), _reshape),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), _transpose),
    **dict.fromkeys(("movedim", "moveaxis"), _movedim),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expand),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), _split),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "view": _view,
    "unflatten": _unflatten,
    "unsqueeze": lambda func, input, dim: unsqueeze(input, dim),
    "permute": _permute,
    "t": lambda func, input: Padded(input.data.t(), input.extents[::-1]),
    "T": lambda func, x: permute(x, list(range(x.rank))[::-1]),
    "mT": lambda func, x: transpose(x, -2, -1),
    "narrow": _narrow,
    "select": _select,
    "__getitem__": _getitem,
    "unbind": _unbind,
    "stack": _stack,
}
