"""How positions, shapes, masks and addresses within one tiled nest are spelled in Triton."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .ir import Affine, Axis, Size
from .tiling import Dims, Tiling

TYPES = {
    "bool": "tl.int1",
    "int32": "tl.int32",
    "int64": "tl.int64",
    "float16": "tl.float16",
    "bfloat16": "tl.bfloat16",
    "float32": "tl.float32",
}


class Term(NamedTuple):
    """An expression that needs no brackets. It has only the dimensions along which it varies."""

    text: str
    dtype: str
    dims: Dims = ()

    def to(self, dtype: str) -> Term:
        if dtype == self.dtype:
            return self
        return Term(f"{self.text}.to({TYPES[dtype]})", dtype, self.dims)

    def within(self, dims: Dims) -> str:
        """The text, lined up to broadcast against a block of `dims`."""
        if not self.dims or self.dims == dims:
            return self.text
        if len(self.dims) == len(dims):
            return f"tl.trans({self.text})"
        return f"{self.text}[{', '.join(':' if dim in self.dims else 'None' for dim in dims)}]"


class Tile:
    """Axis number `n` has the position `i{n}`, the block `BLOCK{n}` and the mask `inside{n}`."""

    def __init__(self, tiling: Tiling, first_number: int) -> None:
        self.tiling = tiling
        self.numbers = {axis: first_number + n for n, axis in enumerate(tiling.blocks)}

    def constants(self) -> dict[str, int]:
        return {self.block(axis): size for axis, size in self.tiling.blocks.items() if size > 1}

    def block(self, axis: Axis) -> str:
        return f"BLOCK{self.numbers[axis]}"

    def position(self, axis: Axis) -> Term:
        return Term(f"i{self.numbers[axis]}", "int32", self.tiling.dims([axis]))

    def start(self, axis: Axis) -> str | None:
        """The position of the block's first lane, or None if that is always 0."""
        return None if self.tiling.spans(axis) else f"start{self.numbers[axis]}"

    def shape(self, dims: Dims) -> str:
        return f"({', '.join(map(self.block, dims))}{',' * (len(dims) == 1)})"

    def count(self, axis: Axis) -> Size:
        """How many blocks cover the axis."""
        if isinstance(axis.size, int):
            return self.tiling.count([axis])
        if self.tiling.blocks[axis] == 1:
            return axis.size
        return f"tl.cdiv({axis.size}, {self.block(axis)})"

    def lanes(self, axis: Axis) -> list[str]:
        """Statements that define a blocked axis's positions and mask, once its start is known."""
        position = self.position(axis).text
        parts = filter(None, (self.start(axis), f"tl.arange(0, {self.block(axis)})"))
        lines = [f"{position} = {' + '.join(parts)}"]
        if self.tiling.has_tail(axis):
            lines.append(f"inside{self.numbers[axis]} = {position} < {axis.size}")
        return lines

    def mask(self, axes: Collection[Axis], dims: Dims) -> str:
        """Which lanes are within the sizes of `axes`. Empty if all are."""
        ragged = [axis for axis in dims if axis in axes and self.tiling.has_tail(axis)]
        masks = [Term(f"inside{self.numbers[axis]}", "bool", (axis,)) for axis in ragged]
        return " & ".join(mask.within(dims) for mask in masks)

    def affine(self, at: Affine, dims: Dims, dtype: str = "int32") -> str:
        """Scalar terms come first, so that they move the pointer and not each lane."""
        parts = [str(at.offset)] if at.offset != 0 else []
        for axis in [
            *(i for i, _ in at.terms if i not in dims),
            *(i for i in dims if i in at.axes),
        ]:
            position, step = self.position(axis).to(dtype).within(dims), at.stride(axis)
            parts.append(position if step == 1 else f"{position} * {step}")
        return " + ".join(parts)

    def place(self, base: str, at: Affine, dims: Dims) -> tuple[str, str]:
        """The pointers of an access, and its mask argument with the comma before it."""
        mask = self.mask(dims, dims)
        pointers = " + ".join(filter(None, (base, self.affine(at, dims))))
        return pointers, f", mask={mask}" if mask else ""


def product(factors: Sequence[Size]) -> str:
    constant = 1
    for factor in factors:
        constant *= factor if isinstance(factor, int) else 1
    symbolic = [str(factor) for factor in factors if not isinstance(factor, int)]
    return " * ".join(symbolic if symbolic and constant == 1 else [*symbolic, str(constant)])
