"""Rules for operators that only move cells."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fx_passes.ops.tile_algebra import Sizes, ValidShapeError, reshape_groups
from . import padded
from .padded import Function, Padded, as_list, data_of, dim_of, infer, is_full, lift, mask, masked


def reshaped(x: Padded, data: Tensor, wanted: Sizes | None = None) -> Padded:
    """`data` is `x` in a new shape. `wanted` narrows its valid shape."""
    old, new = x.shape, list(data.shape)
    if not new:
        if is_full(x.extents):
            return Padded(data, [])
        # The value passes through a mask, so that the check cannot be dropped as unused.
        return Padded(mask(data[None], infer("single_cell", x.extents, old))[0], [])
    if wanted is not None:
        return masked(data, infer("reshape_within", x.extents, old, [*new, *wanted], len(new)))
    extents: list[Tensor | None] = []
    checked = None
    for before, after in reshape_groups(old, new):
        dims = [dim for dim in before if x.extents[dim] is not None or old[dim] != 1]
        own = [x.extents[dim] for dim in dims]
        if is_full(own):
            extents += [None] * len(after)
        elif len(after) == 1 and len(dims) == 1:
            extents += own
        elif len(after) == 1 and is_full(own[1:]):
            extents += infer("product", own, [old[dim] for dim in dims])
        else:
            if checked is None:
                checked = infer("reshape", x.extents, old, new, len(new))
            extents += [checked[dim] for dim in after]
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


def permute(x: Padded, order: Sequence[int]) -> Padded:
    return Padded(x.data.permute(list(order)), [x.extents[dim] for dim in order])


def transpose(x: Padded, first: int, second: int) -> Padded:
    order = list(range(len(x.extents)))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def _movedim(func: object, input: Padded, source: Any, destination: Any) -> Padded:
    rank = len(input.extents)
    data = input.data.movedim(source, destination)
    moved = {new % rank: old % rank for old, new in zip(as_list([source]), as_list([destination]))}
    rest = [dim for dim in range(rank) if dim not in moved.values()]
    order = [moved[dim] if dim in moved else rest.pop(0) for dim in range(rank)]
    return Padded(data, [input.extents[dim] for dim in order])


def _expand(func: Function, input: Any, *args: Any, **kwargs: Any) -> Padded:
    x = lift(input)
    data = func(x.data, *data_of(args), **kwargs)
    return masked(data, padded.broadcast_extents(x.extents, x.shape, data.shape))


def _sliced(x: Padded, dim: int, data: Tensor, start: int, step: int = 1) -> Padded:
    extents = list(x.extents)
    if extents[dim] is not None:
        numbers = [start, step, data.shape[dim]]
        extents[dim] = infer("slice", [extents[dim]], [x.shape[dim]], numbers)[0]
    return Padded(data, extents)


def _narrow(func: object, input: Padded, dim: int, start: int, length: int) -> Padded:
    data = input.data.narrow(dim, start, length)
    return _sliced(input, dim, data, start + input.shape[dim] if start < 0 else start)


def _select(func: object, input: Padded, dim: int, index: int) -> Padded:
    data = input.data.select(dim, index)
    return reshaped(_narrow(None, input, dim, index, 1), data)


def _slice(x: Padded, dim: int, part: slice) -> Padded:
    if part.start is None and part.stop is None and part.step is None:
        return x
    start = 0 if part.start is None else part.start
    if start < 0:
        start = torch.sym_max(start + x.shape[dim], 0)
    data = x.data[(*[slice(None)] * dim, part)]
    return _sliced(x, dim, data, start, 1 if part.step is None else part.step)


def _getitem(func: object, x: Any, index: Any) -> Padded:
    parts = list(index) if isinstance(index, tuple) else [index]
    for part in parts:
        is_basic = part is None or part is Ellipsis or isinstance(part, (slice, int, torch.SymInt))
        if not is_basic or isinstance(part, bool):
            rule = "__getitem__ has a valid-shape rule only for integers, slices, None and `...`"
            remedy = "To index by a tensor, a list or a tile, assemble the tile first"
            raise ValidShapeError(f"{rule}. {remedy}.")
    spare = len(x.extents) - len([p for p in parts if p is not None and p is not Ellipsis])
    if spare < 0:
        raise IndexError(f"too many indices for a tile with {len(x.extents)} dimensions")
    dim = 0
    for part in parts:
        if part is Ellipsis:
            dim, spare = dim + spare, 0
        elif part is None:
            x, dim = unsqueeze(x, dim), dim + 1
        elif isinstance(part, slice):
            x, dim = _slice(x, dim, part), dim + 1
        else:
            x = _select(None, x, dim, part)
    return x


def unsqueeze(x: Padded, dim: int) -> Padded:
    dim = dim_of(dim, len(x.extents) + 1)
    return Padded(x.data.unsqueeze(dim), [*x.extents[:dim], None, *x.extents[dim:]])


def _split(func: Function, input: Padded, *args: Any, **kwargs: Any) -> list[Padded]:
    # A list, because Dynamo does not look for tiles in a tuple that is passed on to `cat`.
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    start, pieces = 0, []
    for data in func(input.data, *args, **kwargs):
        pieces.append(_sliced(input, dim, data, start))
        start += data.shape[dim]
    return pieces


def _cat(func: object, tensors: Sequence[Any], dim: int = 0) -> Padded:
    pieces = [lift(x) for x in tensors]
    data = torch.cat([x.data for x in pieces], dim)
    pieces = [x for x in pieces if len(x.extents) == data.dim()]  # `cat` ignores shape [0].
    dim = dim_of(dim, data.dim())
    extents = []
    for own, size in enumerate(data.shape):
        along = [x.extents[own] for x in pieces]
        if own != dim or is_full(along):
            extents.append(padded.intersect(along, size))
        else:
            extents += infer("concat", along, [x.shape[dim] for x in pieces], [dim])
    return masked(data, extents)


_SWAPS = ("transpose", "swapaxes", "swapdims")
RULES: dict[str, Function] = {
    **dict.fromkeys(("reshape", "reshape_as", "view_as", "ravel", "flatten", "squeeze"), _reshape),
    **dict.fromkeys(_SWAPS, lambda func, input, dim0, dim1: transpose(input, dim0, dim1)),
    **dict.fromkeys(("movedim", "moveaxis"), _movedim),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expand),
    **dict.fromkeys(("split", "split_with_sizes", "chunk"), _split),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "view": _view,
    "unflatten": lambda func, *args, **kwargs: _reshape(torch.unflatten, *args, **kwargs),
    "unsqueeze": lambda func, input, dim: unsqueeze(input, dim),
    "permute": lambda func, input, *order, dims=None: permute(input, dims or as_list(order)),
    "t": lambda func, input: Padded(input.data.t(), input.extents[::-1]),
    "T": lambda func, x: permute(x, list(range(len(x.extents)))[::-1]),
    "mT": lambda func, x: transpose(x, -2, -1),
    "narrow": _narrow,
    "select": _select,
    "__getitem__": _getitem,
    "unbind": lambda f, input, dim=0: [_select(f, input, dim, n) for n in range(input.shape[dim])],
    "stack": lambda f, tensors, dim=0: _cat(f, [unsqueeze(lift(x), dim) for x in tensors], dim),
}
