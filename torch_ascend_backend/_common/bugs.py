"""Reports an exception of ours that was contained."""

import traceback

from . import cache
from .notices import Cause, MovedName, Reason, warn_once

contained: list[str] = []  # In this process, each in a few words.


def report_bug(error: Exception, place: str, outcome: str) -> Reason:
    """Warn once of an exception of ours in `place`, and save its traceback for a bug report."""
    if isinstance(error, MovedName):
        return Cause.BUG.because(str(error))
    details = "".join(traceback.format_exception(error))
    summary = f"{place} failed: {error!r}"
    contained.append(summary)
    try:
        path = cache.cache_root() / "bugs" / f"{cache.key_of(details)}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(details, encoding="utf-8", errors="backslashreplace")
        evidence = str(path)
    except OSError:
        evidence = "the traceback that options={'strict': True} gives"
    plea = f"This is a bug in the backend: please report it, with {evidence}"
    warn_once(f"{summary}, so {outcome}. {plea}", topic=f"{place} {type(error)}")
    return Cause.BUG.because(summary)
