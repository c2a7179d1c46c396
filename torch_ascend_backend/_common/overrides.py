"""The options of `compare --options`, which take the place of those that a script gives."""

from collections.abc import Mapping
from typing import Any

options: dict[str, Any] = {}  # Empty, except in a process that `compare` observes.


def applied_to(given: Mapping[str, Any] | None) -> dict[str, Any]:
    return {**(given or {}), **options}
