"""Numbers, and typed views of global memory and of a core's buffer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy
from numpy.typing import ArrayLike

from .syntax import FinalIrError

Array = numpy.ndarray
Number = int | float  # A float is held widened, and always has a value of its own type.

POISON = 0xFF  # NaN in every float type.
# numpy's type for each of the IR's. It has no bfloat16, so those are kept as their bits.
STORED = {
    "f32": "f4",
    "f16": "f2",
    "bf16": "u2",
    "i1": "?",
    "u8": "u1",
    "i8": "i1",
    "i16": "i2",
    "i32": "i4",
    "i64": "i8",
    "index": "i8",
}
BITS = {name: 8 * numpy.dtype(code).itemsize for name, code in STORED.items()} | {"i1": 1}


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
    """As numpy can compute with it."""
    if dtype == "bf16":
        return numpy.asarray(stored.astype("u4") << 16).view("f4")
    return stored


def number(value: Number, dtype: str) -> Number:
    """Rounded or wrapped to that type."""
    if is_float(dtype):
        return decoded(encoded(value, dtype), dtype).item()
    if dtype == "i1":
        return int(value) & 1
    half = 1 << (BITS[dtype] - 1)
    return (int(value) + half) % (2 * half) - half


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

    def element(self, position: Sequence[int]) -> "View":
        """A view of one element, with no dimensions."""
        offset = self.offset + sum(at * stride for at, stride in zip(position, self.strides))
        return self._replace(shape=(), strides=(), offset=offset)

    def read(self) -> Array:
        elements, _ = self._elements()
        return decoded(elements, self.dtype)

    def write(self, values: ArrayLike) -> None:
        elements, unpacked = self._elements()
        elements[...] = encoded(values, self.dtype)
        if unpacked is not None and self.memory is not None:
            packed = numpy.packbits(unpacked, bitorder="little")
            self.memory[self.origin : self.origin + len(packed)] = packed

    def poison(self) -> None:
        """Set every bit, so that whatever reads it later gets NaN."""
        elements, _ = self._elements()
        elements.view(f"i{elements.itemsize}")[...] = -1

    def _elements(self) -> tuple[Array, Array | None]:
        """The elements in place; but a mask's lie in a copy of its bits, which is given too."""
        stored = numpy.dtype(STORED[self.dtype])
        if 0 in self.shape:
            return numpy.empty(self.shape, stored), None
        assert self.memory is not None
        memory = self.memory
        start = self.origin
        unpacked = None
        if self.dtype == "i1":
            last_bit = self.element([size - 1 for size in self.shape]).offset
            packed = memory[start : start + last_bit // 8 + 1]
            unpacked = numpy.unpackbits(packed, bitorder="little")
            memory = unpacked
            start = 0

        if len(memory) == 0:  # numpy does not check an empty one.
            raise self._out_of_bounds(len(self.memory))
        start += self.offset * stored.itemsize
        strides = [stride * stored.itemsize for stride in self.strides]
        try:
            return numpy.ndarray(self.shape, stored, memory, start, strides), unpacked
        except (ValueError, TypeError):
            raise self._out_of_bounds(len(self.memory)) from None

    def _out_of_bounds(self, size: int) -> FinalIrError:
        where = "the buffer" if self.space == "ub" else "its tensor's storage"
        access = f"an access of {self.shape} with strides {self.strides} at byte {self.address}"
        return FinalIrError(f"{access} leaves {where}, which has {size} bytes")


def global_pointer(dtype: str, storage: Array | None, at: int) -> View:
    """A bare address in global memory. The kernel gives it a shape before any access."""
    return View("gm", dtype, shape=(0,), strides=(1,), offset=0, origin=at, memory=storage)


def dense_strides(shape: tuple[int, ...], unit: int = 1) -> tuple[int, ...]:
    return tuple(unit * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
