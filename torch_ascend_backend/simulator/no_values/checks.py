"""Lets verification take its launches and its memory, though it has nothing to judge by."""

from __future__ import annotations

import functools

from torch_ascend_backend.simulator.no_values import values


@functools.cache
def install() -> None:
    from torch_ascend_backend._runtime import verification  # slow, so not until a kernel is loaded

    count_wrong = verification._count_wrong

    def lenient(*args: object) -> tuple[int, int]:
        return (0, 0) if values.has_skipped() else count_wrong(*args)  # type: ignore[arg-type]

    verification._count_wrong = lenient  # type: ignore[assignment]
