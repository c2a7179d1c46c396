"""One line on a terminal that says what a long first step is busy with."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 3.0
_began = _ended = -1e9  # Of the run of activities, one soon after another, that is under way.


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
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
