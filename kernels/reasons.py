"""Why work runs in eager. Code decides by the cause; the words are for people."""

from __future__ import annotations

import enum


class Cause(enum.Enum):
    LIBRARY = enum.auto()  # Matmul, convolution, attention or a vendor's operator does it best.
    RANDOM = enum.auto()
    INDEXED = enum.auto()  # Its addresses depend on data.
    NO_LOWERING = enum.auto()
    UNSUPPORTED = enum.auto()  # It has a lowering, but not for these operands.
    NO_TARGET = enum.auto()  # No kernel at all can be made for the device.
    DECLINED = enum.auto()  # The kernel cannot be built, or the target refuses it.
    NO_GAIN = enum.auto()
    BOOKKEEPING = enum.auto()  # A fill, a copy or a number that other work needs.
    NO_NPU_KERNEL = enum.auto()
    CPU_OPS = enum.auto()
    TRANSFER = enum.auto()  # To or from operators that run on the CPU.
    DISABLED = enum.auto()
    OVERLAP = enum.auto()  # Inputs share memory in a way that was not traced.
    NOT_TRACED = enum.auto()  # Dynamo gave us no graph for it.
    BUILD_FAILED = enum.auto()
    WRONG = enum.auto()  # Its kernel failed verification.
    TUNED = enum.auto()  # Something else was faster.
    FAULT = enum.auto()  # This package raised.

    def because(self, words: str) -> Reason:
        return Reason(self, words)


class Reason(str):
    """A cause and its words. It is also those words as a `str`, which is what reports promise."""

    cause: Cause

    def __new__(cls, cause: Cause, words: str) -> Reason:
        reason = super().__new__(cls, words)
        reason.cause = cause
        return reason

    def __getnewargs__(self) -> tuple[Cause, str]:  # type: ignore[override]
        return self.cause, str(self)
