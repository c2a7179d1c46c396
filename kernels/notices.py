"""Warnings for the user, each given once in a process."""

from __future__ import annotations

import logging
import warnings

log = logging.getLogger("torch_ascend_backend")
_given: set[str] = set()


def warn_once(message: str, *, topic: str | None = None) -> None:
    """Warn, unless `topic` (by default the message itself) has been warned of already."""
    log.info(message)
    topic = topic or message
    if topic not in _given:
        _given.add(topic)
        warnings.warn(f"ascend backend: {message}", stacklevel=2)
