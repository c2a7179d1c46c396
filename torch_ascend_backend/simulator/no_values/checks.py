"""Lets verification take its launches and its device memory, though it has nothing to judge by."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

from torch_ascend_backend.simulator.no_values import values


@functools.cache
def install() -> None:
    from torch_ascend_backend._runtime import reference, verification  # slow to import

    _answer(verification, "disagreement", lambda *_: None)
    _answer(verification, "dropped_nan", lambda *_: None)
    _answer(verification, "_sample", lambda x: x)
    _answer(reference, "has_room_for", lambda _: True)


def _answer(module: ModuleType, name: str, instead: Callable[..., object]) -> None:
    real = getattr(module, name)
    setattr(module, name, lambda *args: (instead if values.has_skipped() else real)(*args))
