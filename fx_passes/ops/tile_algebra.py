"""The arithmetic of valid shapes, on plain integers. Eager code and compiled graphs both call it.

A rule takes valid extents, the physical sizes that they belong to, and the operator's own numbers.
It gives a list of integers, or raises `ValidShapeError`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

Sizes = Sequence[int]
Group = tuple[list[int], list[int]]  # Dimensions before and after a reshape.


class ValidShapeError(ValueError):
    """An operation on a padded tile cannot keep track of exactly which cells hold data."""

    __module__ = "torch_ascend_backend"


def reshape_groups(old: Sizes, new: Sizes) -> list[Group]:
    """The shortest runs of dimensions that hold the same cells. `new` has a dimension or more."""
    if any(size == 0 for size in old):
        return [(list(range(len(old))), list(range(len(new))))]
    groups: list[Group] = []
    taken = 0
    old_cells = new_cells = 1
    for dim, size in enumerate(new):
        if old_cells == new_cells:
            groups.append(([], []))
            old_cells = new_cells = 1
            if size == 1 and taken < len(old) and old[taken] == 1:
                groups[-1][0].append(taken)
                taken += 1
        groups[-1][1].append(dim)
        new_cells *= size
        while old_cells < new_cells:
            groups[-1][0].append(taken)
            old_cells *= old[taken]
            taken += 1
    groups[-1][0].extend(range(taken, len(old)))
    return groups


def _pick(sizes: Sizes, dims: Sizes) -> list[int]:
    return [sizes[dim] for dim in dims]


def _box_around(count: int, shape: Sizes) -> list[int]:
    """The smallest box that holds the first `count` cells. With no cells, rows keep their width."""
    if count == 0:
        return [0, *shape[1:]]
    return [min(-(-count // math.prod(shape[dim + 1 :])), size) for dim, size in enumerate(shape)]


def _position(index: Sizes, shape: Sizes) -> int:
    return sum(at * math.prod(shape[dim + 1 :]) for dim, at in enumerate(index))


def _has_gaps(valid: Sizes, shape: Sizes) -> bool:
    return _position([extent - 1 for extent in valid], shape) >= math.prod(valid)


def _reshape(valid: Sizes, old: Sizes, new: Sizes) -> list[int]:
    # A gap that both shapes could express would end at a stride that they share, which is where
    # groups meet. So within a group, only an unbroken run of cells is a box on both sides.
    result: list[int] = []
    for before, after in reshape_groups(old, new):
        own = _pick(valid, before)
        box = _box_around(math.prod(own), _pick(new, after))
        is_box = math.prod(box) == math.prod(own) and not _has_gaps(own, _pick(old, before))
        if not is_box and 0 not in valid:
            raise ValidShapeError(
                f"cannot reshape a tile of shape {list(old)} with valid shape {list(valid)} to "
                f"{list(new)}: its valid cells would not form a box. Keep the partly valid "
                "dimensions as they are, choose a box of valid cells with "
                "ascend.reshape(tile, shape, valid_shape=...), or assemble the tile first."
            )
        result += box
    return result


def _holds(valid: Sizes, old: Sizes, wanted: Sizes, new: Sizes) -> bool:
    if not _has_gaps(valid, old):
        return _position([extent - 1 for extent in wanted], new) < math.prod(valid)
    cells = {_position(index, old) for index in itertools.product(*map(range, valid))}
    return all(_position(index, new) in cells for index in itertools.product(*map(range, wanted)))


def _reshape_within(valid: Sizes, old: Sizes, numbers: Sizes) -> list[int]:
    new, wanted = _halves(numbers)
    is_inside = all(0 <= extent <= size for extent, size in zip(wanted, new))
    if is_inside and 0 not in wanted:
        is_inside = 0 not in valid and all(
            _holds(_pick(valid, a), _pick(old, a), _pick(wanted, b), _pick(new, b))
            for a, b in reshape_groups(old, new)
        )
    if not is_inside:
        raise ValidShapeError(
            f"cannot reshape a tile of shape {list(old)} with valid shape {list(valid)} to {new} "
            f"with valid shape {wanted}: valid_shape may narrow the cells that hold data, but "
            "cannot widen them. Leave it out, or ask for a smaller box."
        )
    return wanted


def _view(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    dim, size, offset, *wanted = numbers
    if offset < 0:
        raise ValidShapeError(f"view: the offset of dimension {dim} is negative: {offset}")
    inside = min(max(valid[0] - offset, 0), size)
    if wanted and not 0 <= wanted[0] <= inside:
        raise ValidShapeError(
            f"view: valid_shape asks for {wanted[0]} cells in dimension {dim}, but a tile of "
            f"{size} at offset {offset} covers {inside} of the {valid[0]} that hold data. "
            "valid_shape may narrow the tile's data, but cannot widen it."
        )
    return wanted or [inside]


def _slice(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    start, step, length = numbers
    return [min(len(range(start, valid[0], step)), length)]


def _concat(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    for piece, (extent, size) in enumerate(zip(valid, shape)):
        if extent < size and any(valid[piece + 1 :]):
            raise ValidShapeError(
                f"cannot concatenate tiles of sizes {list(shape)} with valid extents {list(valid)} "
                f"along dimension {numbers[0]}: padding would lie between valid cells. Assemble "
                "the tiles at the offsets where their data belongs."
            )
    return [sum(valid)]


def _single_cell(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    if 0 in valid:
        raise ValidShapeError(
            "this cell of the tile is padding, and a tensor with no dimensions has no valid shape "
            "to say so. Keep a dimension, with a slice such as tile[i : i + 1]."
        )
    return [1]


def _fit(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    """Where the box starts. Along a dimension in which it is empty, it fits at any offset."""
    sizes, offsets = _halves(numbers)
    for extent, size, offset in zip(valid, sizes, offsets):
        if offset < 0 or (extent and offset + extent > size):
            raise ValidShapeError(
                f"a tile of shape {list(shape)} with valid shape {list(valid)} does not fit at "
                f"offsets {offsets} in a tensor of shape {sizes}; nothing was written. Correct the "
                "offsets, or narrow the tile with a slice or valid_shape=."
            )
    return [min(offset, size) for offset, size in zip(offsets, sizes)]


def _halves(numbers: Sizes) -> tuple[list[int], list[int]]:
    middle = len(numbers) // 2
    return list(numbers[:middle]), list(numbers[middle:])


class Rule(NamedTuple):
    valid: Callable[[Sizes, Sizes, Sizes], list[int]]
    physical: Callable[[Sizes, Sizes], Sizes]  # The sizes that its results cannot exceed.


RULES = {
    "view": Rule(_view, lambda shape, numbers: numbers[1:2]),
    "reshape": Rule(_reshape, lambda shape, numbers: numbers),
    "reshape_within": Rule(_reshape_within, lambda shape, numbers: _halves(numbers)[0]),
    "single_cell": Rule(_single_cell, lambda shape, numbers: [1]),
    "slice": Rule(_slice, lambda shape, numbers: numbers[2:]),
    "concat": Rule(_concat, lambda shape, numbers: [sum(shape)]),
    "fit": Rule(_fit, lambda shape, numbers: _halves(numbers)[0]),
    "intersect": Rule(lambda valid, *_: [min(valid)], lambda shape, numbers: shape[:1]),
    "product": Rule(lambda valid, *_: [math.prod(valid)], lambda shape, _: [math.prod(shape)]),
}


def apply_rule(name: str, valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    return RULES[name].valid(valid, shape, numbers)
