"""Shows on a terminal what a long compile is at."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 3.0
_TICK_SECONDS = 0.25

# Activities that come one soon after another are timed as one run. These are its ends so far.
_began = -math.inf
_ended = -math.inf


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
    """On one line of a terminal, once compiling has taken a while."""
    global _began, _ended
    is_terminal = sys.stderr and sys.stderr.isatty()
    if not is_terminal or os.environ.get("LOCAL_RANK", "0") != "0":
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
    while not done.wait(_TICK_SECONDS):
        seconds = time.monotonic() - _began
        if seconds >= QUIET_SECONDS:
            line = f"ascend backend: {activity[:50]} ({seconds:.0f} s)"
            print(line, end="\r", file=sys.stderr, flush=True)
    if line:  # Wipe it, so that the user's own output starts on a clean line.
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)
