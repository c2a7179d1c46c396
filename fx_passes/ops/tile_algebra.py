"""The arithmetic of valid shapes, on plain integers. Eager code and compiled graphs both call it.

A rule takes valid extents, the physical sizes that they belong to, and the operator's own numbers.
It gives a list of integers, or raises `ValidShapeError`. For `tile[2:8]`, where 5 of the tile's 8
rows are valid, `apply_rule("slice", [5], [8], [2, 1, 6])` gives `[3]`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...kernels.ir.sizes import ceil_div

Sizes = Sequence[int]
Group = tuple[list[int], list[int]]  # Dimensions before and after a reshape.


class ValidShapeError(ValueError):
    """An operation on a padded tile cannot keep track of exactly which elements hold data."""

    __module__ = "torch_ascend_backend"


def reshape_groups(old: Sizes, new: Sizes) -> list[Group]:
    """The shortest runs of dimensions that hold the same elements. `new` has a dimension or more.

    From [8, 12] to [8, 3, 4], they are `([0], [0])` and `([1], [1, 2])`.
    """
    if any(size == 0 for size in old):
        return [(list(range(len(old))), list(range(len(new))))]
    groups: list[Group] = []
    old_dims: list[int] = []  # These two are the last group's.
    new_dims: list[int] = []
    taken = 0  # Dimensions of `old`.
    old_count = new_count = 1
    for dim, size in enumerate(new):
        if old_count == new_count:
            old_dims = []
            new_dims = []
            groups.append((old_dims, new_dims))
            old_count = new_count = 1
            if size == 1 and taken < len(old) and old[taken] == 1:
                old_dims.append(taken)
                taken += 1
        new_dims.append(dim)
        new_count *= size
        while old_count < new_count:
            old_dims.append(taken)
            old_count *= old[taken]
            taken += 1
    old_dims.extend(range(taken, len(old)))  # Any that are left have size 1.
    return groups


def _pick(sizes: Sizes, dims: Sizes) -> list[int]:
    return [sizes[dim] for dim in dims]


def _box_around(count: int, shape: Sizes) -> list[int]:
    """The smallest box that holds the first `count` elements. With none, rows keep their width."""
    if count == 0:
        return [0, *shape[1:]]
    box = []
    for dim, size in enumerate(shape):
        stride = math.prod(shape[dim + 1 :])
        box.append(min(ceil_div(count, stride), size))
    return box


def _position(index: Sizes, shape: Sizes) -> int:
    """In row-major order."""
    return sum(at * math.prod(shape[dim + 1 :]) for dim, at in enumerate(index))


def _last_position(box: Sizes, shape: Sizes) -> int:
    return _position([extent - 1 for extent in box], shape)


def _positions(box: Sizes, shape: Sizes) -> set[int]:
    return {_position(index, shape) for index in itertools.product(*map(range, box))}


def _has_gaps(valid: Sizes, shape: Sizes) -> bool:
    """Whether any padding comes before a valid element, in row-major order."""
    return _last_position(valid, shape) >= math.prod(valid)


def _reshape(valid: Sizes, old: Sizes, new: Sizes) -> list[int]:
    # A gap that both shapes could express would end at a stride that they share, which is where
    # groups meet. So within a group, only an unbroken run of elements is a box on both sides.
    result: list[int] = []
    for before, after in reshape_groups(old, new):
        extents = _pick(valid, before)
        count = math.prod(extents)
        box = _box_around(count, _pick(new, after))
        is_box = math.prod(box) == count and not _has_gaps(extents, _pick(old, before))
        if not is_box and 0 not in valid:
            raise ValidShapeError(
                f"cannot reshape a tile of shape {list(old)} with valid shape {list(valid)} to "
                f"{list(new)}: its valid elements would not form a box. Keep the partly valid "
                "dimensions as they are, choose a box of valid elements with "
                "ascend.reshape(tile, shape, valid_shape=...), or assemble the tile first."
            )
        result += box
    return result


def _holds(valid: Sizes, old: Sizes, wanted: Sizes, new: Sizes) -> bool:
    """Whether all of the box `wanted`, in the new shape, is valid in the old."""
    if not _has_gaps(valid, old):
        return _last_position(wanted, new) < math.prod(valid)
    return _positions(wanted, new) <= _positions(valid, old)


def _holds_in_every_group(valid: Sizes, old: Sizes, wanted: Sizes, new: Sizes) -> bool:
    for before, after in reshape_groups(old, new):
        source = _pick(valid, before), _pick(old, before)
        result = _pick(wanted, after), _pick(new, after)
        if not _holds(*source, *result):
            return False
    return True


def _reshape_within(valid: Sizes, old: Sizes, numbers: Sizes) -> list[int]:
    """A reshape for which the user has chosen the valid shape."""
    new, wanted = _halves(numbers)
    is_inside = all(0 <= extent <= size for extent, size in zip(wanted, new))
    if is_inside and 0 not in wanted:
        is_inside = 0 not in valid and _holds_in_every_group(valid, old, wanted, new)
    if not is_inside:
        raise ValidShapeError(
            f"cannot reshape a tile of shape {list(old)} with valid shape {list(valid)} to {new} "
            f"with valid shape {wanted}: valid_shape may narrow the elements that hold data, but "
            "cannot widen them. Leave it out, or ask for a smaller box."
        )
    return wanted


def _view(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    """One dimension of `ascend.view`. `wanted` has one extent if the user gave a valid shape."""
    dim, size, offset, *wanted = numbers
    if offset < 0:
        raise ValidShapeError(f"view: the offset of dimension {dim} is negative: {offset}")
    inside = min(max(valid[0] - offset, 0), size)
    if wanted and not 0 <= wanted[0] <= inside:
        raise ValidShapeError(
            f"view: valid_shape asks for {wanted[0]} elements in dimension {dim}, but a tile of "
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
                f"along dimension {numbers[0]}: padding would lie between valid elements. Assemble "
                "the tiles at the offsets where their data belongs."
            )
    return [sum(valid)]


def _single_element(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    """Only a check, for a result that has no dimensions."""
    if 0 in valid:
        raise ValidShapeError(
            "this element of the tile is padding, and a tensor with no dimensions has no valid "
            "shape to say so. Keep a dimension, with a slice such as tile[i : i + 1]."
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


def _intersect(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    return [min(valid)]


def _product(valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    return [math.prod(valid)]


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
    "single_element": Rule(_single_element, lambda shape, numbers: [1]),
    "slice": Rule(_slice, lambda shape, numbers: numbers[2:]),
    "concat": Rule(_concat, lambda shape, numbers: [sum(shape)]),
    "fit": Rule(_fit, lambda shape, numbers: _halves(numbers)[0]),
    "intersect": Rule(_intersect, lambda shape, numbers: shape[:1]),
    "product": Rule(_product, lambda shape, numbers: [math.prod(shape)]),
}


def apply_rule(name: str, valid: Sizes, shape: Sizes, numbers: Sizes) -> list[int]:
    return RULES[name].valid(valid, shape, numbers)
