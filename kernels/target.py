"""What the fuser and the runtime need to know of a device."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from .ir import Kernel

# Takes a kernel's tensors, sizes and scalars, in that order, and runs it.
Launcher = Callable[..., None]


class BuildError(RuntimeError):
    """A kernel could not be turned into code that runs."""


Loaded = Launcher | BuildError  # One kernel that fails to build does not fail the others.


def emitter_bug(error: Exception) -> BuildError:
    """An emitter's own exception, as a failure of only the kernel that it was writing."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    raised = f"its emitter raised {error!r} at {Path(place.filename).name}:{place.lineno}"
    failure = BuildError(f"{raised}. This is a bug in the backend: please report it")
    failure.__cause__ = error
    return failure


class Target(Protocol):
    """Plain data that can be pickled, and whose `repr` tells it from every other target."""

    name: ClassVar[str]  # The language of its kernels: "c" or "triton".
    launch_bytes: ClassVar[int]  # The memory traffic that takes as long as one launch.
    stages_are_launches: ClassVar[bool]  # Whether a kernel's second stage costs a second launch.

    @property
    def cores(self) -> int:
        """How many parallel pieces of work it takes to keep the device busy."""

    def workers(self, rows: int) -> int:
        """How many partial results to keep when accumulating over about `rows` points."""

    def unavailable(self) -> str | None:
        """Why no kernel can be built here, and what to do about it."""

    def declines(self, kernel: Kernel, sizes: Mapping[str, int] | None = None) -> str | None:
        """Why the kernel would be wrong or slow here, or None. `sizes` are the first call's.

        The fuser asks this of every group that it tries, so it must be quick.
        """

    def source(self, kernel: Kernel) -> str:
        """The kernel's text, for people to read."""

    def load(self, kernels: Sequence[Kernel]) -> list[Loaded]:
        """Build the kernels, or take them from the cache. A launcher may raise BuildError too."""
