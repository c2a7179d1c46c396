"""Tells the user, before and after, that the losses of a run without values mean nothing."""

import atexit
import functools
import sys

_steering: set[str] = set()


@functools.cache
def note_skipped() -> None:
    """Called whenever work is skipped. The first call prints a notice, and arranges the last."""
    _say("from here on, losses and all else computed from large tensors are meaningless.")
    atexit.register(_say_at_exit)


def has_skipped() -> bool:
    return note_skipped.cache_info().currsize > 0


def note_steering(operator: str) -> None:
    """That operator's made-up results may decide which branches and sizes the program takes."""
    _steering.add(operator)


def _say_at_exit() -> None:
    named = f" ({', '.join(sorted(_steering))})" if _steering else ""
    _say(
        "the losses above are meaningless. Wherever data steered the program, plausible values "
        f"were made up{named}, so real data may take other branches and sizes."
    )


def _say(message: str) -> None:
    if sys.stdout and not sys.stdout.closed:
        sys.stdout.flush()
    print(f"--no-values: {message}", file=sys.stderr, flush=True)
