"""How a framework's module describes a function of whole logits, for `run` to compile."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Loss(NamedTuple):
    module: str  # The one that calls it, which may have imported it from another.
    name: str
    replacement: Callable[..., Any] | None = None  # Compiled in its place, if it is given.
