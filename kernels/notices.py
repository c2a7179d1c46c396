"""What the user is told: why work runs in eager, each warning once, and what a long step is at."""

from __future__ import annotations

import contextlib
import enum
import logging
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator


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
QUIET_SECONDS = 3.0
_began = _ended = -1e9  # Of the run of activities, one soon after another, that is under way.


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


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
    """On one line of a terminal, once compiling has taken a while."""
    global _began, _ended
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("LOCAL_RANK", "0") != "0":
        yield
        return
    if time.monotonic() - _ended > QUIET_SECONDS:
        _began = time.monotonic()
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(activity, done), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        _ended = time.monotonic()


def _tick(activity: str, done: threading.Event) -> None:
    line = ""
    while not done.wait(0.25):
        if (seconds := time.monotonic() - _began) >= QUIET_SECONDS:
            line = f"ascend backend: {activity[:50]} ({seconds:.0f} s)"
            print(line, end="\r", file=sys.stderr, flush=True)
    if line:
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)
