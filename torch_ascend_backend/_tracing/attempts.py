"""What happens before and after each of Dynamo's attempts to compile a frame for this backend."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager

from .._common.progress import showing
from .._runtime import garbage
from .._torch_private import frames
from . import eager_steps, engines, peers, skipped

preparations: list[Callable[[], None]] = []  # Those of the layers above this one.


@functools.cache
def follow() -> None:
    frames.follow("ascend", _begin, _end)


def _begin(attempt: frames.Attempt) -> AbstractContextManager[object]:
    peers.begin(attempt.code)
    engines.prepare_for(attempt)
    for prepare in preparations:
        prepare()
    return showing(f"compiling {skipped.name_of(attempt.code)}")


def _end(attempt: frames.Attempt) -> None:
    if attempt.is_at_limit:
        peers.begin(attempt.code)  # Dynamo has given up before it began.
        eager_steps.watch()
    peers.end()
    garbage.note_tracing()
    engines.warn_of_cuts(attempt)
    skipped.note(attempt)
