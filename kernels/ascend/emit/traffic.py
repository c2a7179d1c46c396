"""How many bytes a nest moves: with a given tiling, and at the very least."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ITEM_BYTES, Access, Accumulate, Affine, Axis, Buffer, Load, LoopNest
from .forms import PatchStore, PickedLoad
from .launch_sizes import Sizes, concrete, points
from .tile import Tiling

BURST = 64  # Elements along a dense axis that make a transfer worth starting.
_WHOLE_RUN = 1 << 30  # The length of a run that is not cut short by a block.


class Transfer(NamedTuple):
    """All that one load or store moves."""

    size: int  # In bytes, with an allowance for short runs.
    repeated_along: tuple[Axis, ...]  # The same data is moved for each tile along these.


def transfers(nest: LoopNest, tiling: Tiling, cores: int) -> list[Transfer]:
    return [_transfer(access, nest, tiling, cores) for access in nest.accesses()]


def _transfer(access: Access, nest: LoopNest, tiling: Tiling, cores: int) -> Transfer:
    axes = access.at.axes
    item_bytes = ITEM_BYTES[access.buffer.dtype]
    real_loops = tiling.real_loops(nest)
    loops = [loop for loop in real_loops if access in loop.values or access in loop.writes]
    repeated_along = tuple(axis for axis in reversed(nest.axes) if axis not in axes)

    first_loads = 0
    if not loops:
        looped = tiling.looped_axes(axes)
        if not looped:
            repeated_along = ()  # It is one block, which is moved outside every loop.
        elif isinstance(access, Load) and tiling.inner and tiling.inner.isdisjoint(looped):
            # It is loaded outside the inner loop over tiles, and once more as each core starts.
            repeated_along = tuple(axis for axis in repeated_along if axis not in tiling.inner)
            first_loads = cores * tiling.elements(axes) * item_bytes

    repeats = tiling.count(repeated_along)
    size = tiling.points(axes) * item_bytes * max(1, len(loops)) * repeats
    if isinstance(access, Accumulate):
        size *= 2  # It is read and written.
    size += first_loads

    # Short runs waste the transfer engine's time as extra bytes would.
    dims = tiling.memory_dims(access.at)
    run = tiling.blocks[dims[-1]] if dims and not tiling.spans(dims[-1]) else _WHOLE_RUN
    waste = size * (BURST // 2) // run
    return Transfer(size + waste, repeated_along if repeats > 1 else ())


class _Box(NamedTuple):
    """The elements of one access, at the sizes of a launch."""

    offset: int
    dims: tuple[tuple[int, int], ...]  # Each a stride and a size.
    elements: int

    @property
    def lowest(self) -> int:
        return self.offset + sum(min(0, stride * (size - 1)) for stride, size in self.dims)

    @property
    def highest(self) -> int:
        return self.offset + sum(max(0, stride * (size - 1)) for stride, size in self.dims)


def operand_bytes(nests: Sequence[LoopNest], sizes: Sizes) -> int:
    """What any kernel would have to move: each element read, and each written, once."""
    boxes: dict[tuple[Buffer, bool], set[_Box]] = defaultdict(set)  # By buffer and direction.
    for nest in nests:
        for access in nest.accesses():
            is_overhead = isinstance(access, Accumulate | PickedLoad | PatchStore)
            if not is_overhead and points(access.at.axes, sizes):
                boxes[access.buffer, isinstance(access, Load)].add(_box_of(access.at, sizes))

    total = 0
    for (buffer, _), touched in boxes.items():
        # Boxes may overlap, but together they cannot have more than lies between their ends.
        span = max(box.highest for box in touched) - min(box.lowest for box in touched) + 1
        elements = min(sum(box.elements for box in touched), span)
        total += elements * ITEM_BYTES[buffer.dtype]
    return total


def _box_of(at: Affine, sizes: Sizes) -> _Box:
    dims = sorted(
        (concrete(stride, sizes), concrete(axis.size, sizes)) for axis, stride in at.terms
    )
    return _Box(concrete(at.offset, sizes), tuple(dims), points(at.axes, sizes))
