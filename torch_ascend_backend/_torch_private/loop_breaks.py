"""Learns of a graph break inside a loop, on a torch that tells only its debug log.

Such a break makes Dynamo skip the whole frame. From torch 2.13 on it raises an exception that
`frames.py` sees, so this module can go when 2.13 is the oldest torch that we support.
"""

import contextlib
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch

IS_NEEDED = torch.__version__ < "2.13"
_MESSAGE = re.compile(
    r"in a for/while loop\n<FrameSummary file (?P<file>.*), line (?P<line>\d+) in"
)

Found = Callable[[str, Sequence[traceback.FrameSummary]], None]


@contextlib.contextmanager
def watching(found: Found) -> Iterator[None]:
    """Calls `found` with the reason and the user's stack. The log shows no more than it did."""
    logger = logging.getLogger("torch._dynamo.convert_frame")
    level = logger.level
    shown_from = logger.getEffectiveLevel()

    def read(record: logging.LogRecord) -> bool:
        error = sys.exc_info()[1]  # Dynamo logs while it handles its `SkipFrame`.
        if error and (place := _MESSAGE.search(str(error))):
            cause = error.__cause__
            loop = traceback.FrameSummary(place["file"], int(place["line"]), "")
            stack = getattr(cause, "real_stack", None) or [loop]
            found(str(cause or "Data-dependent branching"), stack)
        return record.levelno >= shown_from

    logger.addFilter(read)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeFilter(read)
