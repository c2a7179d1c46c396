"""What the user is told: why work runs in eager, and each warning once."""

from __future__ import annotations

import enum
import logging
import socket
import warnings

from . import ranks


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
    BUG = enum.auto()  # This package raised an exception, which was contained.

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


class VerificationError(RuntimeError):
    """A kernel or a rewrite gives other results than the operators that it replaces."""


class MovedName(RuntimeError):
    """This torch lacks a private name that was needed. The user has been warned."""


log = logging.getLogger("torch_ascend_backend")
_given: set[str] = set()


def warn_once(message: str, *, topic: str | None = None, on_all_ranks: bool = False) -> None:
    """Warn, unless `topic` (by default the message itself) has been warned of already.

    Of the ranks that share a machine, and so a log, only the first to meet a topic warns. If it
    is met `on_all_ranks`, the machine's first rank warns, whose log is the one that people read.
    """
    log.info(message)
    topic = topic or message
    if topic in _given:
        return
    _given.add(topic)
    question = f"who warns on {socket.gethostname()} of {topic}"
    speaker = ranks.first_of_this_machine if on_all_ranks else ranks.rank
    if ranks.first_answer(question, speaker) == ranks.rank():
        warnings.warn(f"ascend backend: {message}", stacklevel=2)


def memory_text(size: float, digits: int = 2) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.{digits}f} GiB"
    return f"{size / 2**20:.{digits}f} MiB"
