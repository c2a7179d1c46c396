"""What the user is told: why work runs in eager, and warnings, each given once in a process."""

from __future__ import annotations

import enum
import logging
import traceback
import warnings


class Cause(enum.Enum):
    """Code decides by the cause; the words are for people."""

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
        """Words that have a cause already keep it."""
        return words if isinstance(words, Reason) else Reason(self, words)


class Reason(str):
    """A cause and its words. It is also those words as a `str`, which is what reports promise."""

    cause: Cause

    def __new__(cls, cause: Cause, words: str) -> Reason:
        reason = super().__new__(cls, words)
        reason.cause = cause
        return reason

    def __getnewargs__(self) -> tuple[Cause, str]:  # type: ignore[override]
        return self.cause, str(self)


log = logging.getLogger("torch_ascend_backend")
_given: set[str] = set()


def warn_once(message: str, *, topic: str | None = None) -> None:
    """Warn, unless `topic` (by default the message itself) has been warned of already."""
    log.info(message)
    if (topic := topic or message) not in _given:
        _given.add(topic)
        warnings.warn(f"ascend backend: {message}", stacklevel=2)


def report_fault(error: Exception, place: str, outcome: str) -> Reason:
    """Warn once of an exception of ours in `place`, and save its traceback for a bug report."""
    from . import cache  # Which warns through this module.

    details = "".join(traceback.format_exception(error))
    summary = f"{place} failed: {error!r}"
    try:
        path = cache.cache_root() / "faults" / f"{cache.key_of(details)}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(details, encoding="utf-8", errors="backslashreplace")
        evidence = str(path)
    except OSError:
        evidence = "the traceback that options={'strict': True} gives"
    plea = f"This is a fault in the backend: please report it, with {evidence}"
    warn_once(f"{summary}, so {outcome}. {plea}", topic=f"{place} {type(error)}")
    return Cause.FAULT.because(summary)


def memory_text(size: float, digits: int = 2) -> str:
    return f"{size / 2**30:.{digits}f} GiB" if size >= 2**30 else f"{size / 2**20:.{digits}f} MiB"
