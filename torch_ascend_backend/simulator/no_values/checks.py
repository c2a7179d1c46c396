"""Makes the backend's own checks pass, since made-up values cannot be compared.

The checks still run, so that their launches and their device memory are counted.
"""

import functools
import sys
from collections.abc import Callable

from . import notices


@functools.cache
def excuse_kernels() -> None:
    from ..._runtime.checking import reference, verification  # Slow to import.

    _replace_once_skipping(verification, "disagreement", lambda *_: None)
    _replace_once_skipping(verification, "dropped_nan", lambda *_: None)
    _replace_once_skipping(verification, "_sample", lambda x: x)
    _replace_once_skipping(reference, "require_room_for", lambda _: None)


def excuse_head_and_loss() -> None:
    """If the compiler has been imported. An eager run should not pay for that."""
    if sample := sys.modules.get("torch_ascend_backend.fx_passes.head.sample"):
        vars(sample)["disagreement"] = lambda *_: None


def _replace_once_skipping(module: object, name: str, substitute: Callable[..., object]) -> None:
    """Until some work has been skipped, all values are real, and so is the check."""
    real = getattr(module, name)

    def replaced(*args: object) -> object:
        return substitute(*args) if notices.has_skipped() else real(*args)

    setattr(module, name, replaced)
