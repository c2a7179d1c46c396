"""Stops a kernel with dynamic sizes from running a program that has never been checked.

Such a kernel is tiled at launch. Rows of 100 elements and rows of 100,000 get different programs,
which Huawei's compiler builds separately, so that one being right says little of the other.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ...kernels.ascend.chips import Chip
from ...kernels.ascend.target import programs_for
from ...kernels.ir import Kernel
from ...kernels.target import Launcher

_REMEMBERED_SIZES = 1024


class NewTiling(Exception):
    """Raised in place of a launch, before anything is written."""


class TilingWatch:
    """For one site. A *tiling* is the keys of the programs that a launch runs."""

    def __init__(self, has_passed: Callable[[Hashable], bool]) -> None:
        self._has_passed = has_passed
        self._allowed: set[Hashable] = {()}  # Empty tensors need no program.
        self._on_trial: set[Hashable] | None = None
        self._excuses_next = False

    def watched(self, launcher: Launcher, kernel: Kernel, chip: Chip) -> Launcher:
        first = len(kernel.buffers)
        end = first + len(kernel.sizes)
        usual_sizes: set[tuple[int, ...]] = set()

        def launch(*arguments: Any) -> None:
            sizes = arguments[first:end]
            if sizes not in usual_sizes or self._on_trial is not None:
                if len(usual_sizes) >= _REMEMBERED_SIZES:
                    usual_sizes.clear()
                if self._admit(tuple(x.key for x in programs_for(kernel, sizes, chip))):
                    usual_sizes.add(sizes)
            self._excuses_next = False
            launcher(*arguments)

        return launch

    def _admit(self, tiling: Hashable) -> bool:
        """Whether it is admitted for good, and not only for a trial."""
        if self._on_trial is not None:
            self._on_trial.add(tiling)
            return False
        if not (self._excuses_next or tiling in self._allowed or self._has_passed(tiling)):
            raise NewTiling
        self._allowed.add(tiling)
        return True

    @contextlib.contextmanager
    def trial(self) -> Iterator[set[Hashable]]:
        """Any tiling may run inside. Gives those that did."""
        tried: set[Hashable] = set()
        self._on_trial = tried
        try:
            yield tried
        finally:
            self._on_trial = None

    def allow(self, tilings: set[Hashable]) -> None:
        self._allowed |= tilings

    def excuse_next(self) -> None:
        """Let the next launch run whatever it needs, since no check can be made."""
        self._excuses_next = True
