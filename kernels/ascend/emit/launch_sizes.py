"""Evaluates a finished kernel's sizes and offsets, given the arguments of one launch."""

import math
from collections.abc import Iterable, Mapping

from ...ir import Affine, Axis, LoopNest, Size

Sizes = Mapping[str, int]  # The value of each of a kernel's size arguments.

LARGEST_OFFSET = 2**31 - 2**24  # Positions run a block past the end, and must still fit in 32 bits.


def concrete(size: Size, sizes: Sizes) -> int:
    """The value of a size, which in a finished kernel is an int or one symbol."""
    return size if isinstance(size, int) else sizes[str(size)]


def points(axes: Iterable[Axis], sizes: Sizes) -> int:
    """How many times a loop over these axes runs."""
    return math.prod(concrete(axis.size, sizes) for axis in axes)


def index_bound(at: Affine, sizes: Sizes) -> int:
    """A bound on the magnitude of an index."""
    bound = abs(concrete(at.offset, sizes))
    for axis, stride in at.terms:
        bound += abs(concrete(stride, sizes)) * concrete(axis.size, sizes)
    return bound


def largest_offset(nest: LoopNest, sizes: Sizes) -> int:
    """A bound on the offsets of all the nest's accesses."""
    return max((index_bound(access.at, sizes) for access in nest.accesses()), default=0)
