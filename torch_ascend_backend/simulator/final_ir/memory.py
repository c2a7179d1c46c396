"""Numbers, and typed views of global memory and of a core's buffer."""

import math
from typing import NamedTuple

import numpy
from numpy.typing import ArrayLike

from .syntax import FinalIrError

Array = numpy.ndarray
Number = int | float  # A float is held widened, and always has a value of its own type.

POISON = 0xFF  # NaN in every float type.
STORED = {"f32": "f4", "f16": "f2", "bf16": "u2", "i1": "?", "u8": "u1", "index": "i8"}
STORED |= {f"i{8 * size}": f"i{size}" for size in (1, 2, 4, 8)}
BITS = {name: 8 * int(code[1]) if code != "?" else 1 for name, code in STORED.items()}


def is_float(dtype: str) -> bool:
    return "f" in dtype


def encoded(values: ArrayLike, dtype: str) -> Array:
    """As stored in memory. Floats are rounded to nearest even."""
    if dtype != "bf16":
        return numpy.asarray(values).astype(STORED[dtype], copy=False)
    wide = numpy.asarray(values).astype("f4")
    bits = wide.view("u4").astype("i8")
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return numpy.where(numpy.isnan(wide), 0x7FC0, rounded).astype("u2")


def decoded(stored: Array, dtype: str) -> Array:
    return numpy.asarray(stored.astype("u4") << 16).view("f4") if dtype == "bf16" else stored


def number(value: Number, dtype: str) -> Number:
    """Rounded or wrapped to that type."""
    if is_float(dtype):
        return decoded(encoded(value, dtype), dtype).item()
    half = 1 << (BITS[dtype] - 1)
    return int(value) & 1 if half == 1 else (int(value) + half) % (2 * half) - half


class View(NamedTuple):
    """A memref. Its offset and strides count elements, and masks are packed eight to a byte."""

    space: str  # "gm" for global memory, "ub" for the buffer.
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    origin: int  # The byte of `memory` at which offset 0 lies.
    memory: Array | None

    @property
    def address(self) -> int:
        """The byte of its first element."""
        return self.origin + self.offset * BITS[self.dtype] // 8

    def read(self) -> Array:
        return decoded(self._cells()[0], self.dtype)

    def write(self, values: ArrayLike) -> None:
        cells, unpacked = self._cells()
        cells[...] = encoded(values, self.dtype)
        if unpacked is not None and self.memory is not None:
            packed = numpy.packbits(unpacked, bitorder="little")
            self.memory[self.origin : self.origin + len(packed)] = packed

    def poison(self) -> None:
        cells = self._cells()[0]
        cells.view(f"i{cells.itemsize}")[...] = -1

    def _cells(self) -> tuple[Array, Array | None]:
        """The elements in place; but a mask's lie in a copy of its bits, which is given too."""
        stored = numpy.dtype(STORED[self.dtype])
        if 0 in self.shape:
            return numpy.empty(self.shape, stored), None
        assert self.memory is not None
        memory, start, unpacked = self.memory, self.origin, None
        if self.dtype == "i1":
            last = self.offset + sum((n - 1) * step for n, step in zip(self.shape, self.strides))
            unpacked = numpy.unpackbits(memory[start : start + last // 8 + 1], bitorder="little")
            memory, start = unpacked, 0
        start += self.offset * stored.itemsize
        steps = [step * stored.itemsize for step in self.strides]
        try:
            if not len(memory):  # numpy does not check an empty one.
                raise ValueError
            return numpy.ndarray(self.shape, stored, memory, start, steps), unpacked
        except (ValueError, TypeError):
            where = "the buffer" if self.space == "ub" else "its tensor's storage"
            access = f"an access of {self.shape} with strides {self.strides} at byte {self.address}"
            size = len(self.memory)
            raise FinalIrError(f"{access} leaves {where}, which has {size} bytes") from None


def dense_strides(shape: tuple[int, ...], unit: int = 1) -> tuple[int, ...]:
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
