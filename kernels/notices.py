"""Warnings for the user, each given once in a process."""

from __future__ import annotations

import logging
import traceback
import warnings

from .reasons import Cause, Reason

log = logging.getLogger("torch_ascend_backend")
_given: set[str] = set()


def warn_once(message: str, *, topic: str | None = None) -> None:
    """Warn, unless `topic` (by default the message itself) has been warned of already."""
    log.info(message)
    topic = topic or message
    if topic not in _given:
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
    warn_once(
        f"{summary}, so {outcome}. This is a fault in the backend: please report it, with "
        f"{evidence}",
        topic=f"{place} {type(error)}",
    )
    return Cause.FAULT.because(summary)
