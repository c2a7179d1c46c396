"""Keeps Ctrl-C from leaving a graph's updates half done.

A graph's first call builds and checks its kernels one by one, which can take minutes. By then it
may have counted an optimizer's step and not yet moved the weights. So the rest of that call runs
the original operators, and the interrupt is raised at its end.
"""

import contextlib
from collections.abc import Iterator


class Interrupts:
    """Shared by the sites of one program."""

    def __init__(self) -> None:
        self.is_pending = False
        self._can_wait = False

    @contextlib.contextmanager
    def raised_at_the_end(self) -> Iterator[None]:
        self._can_wait = True
        try:
            yield
            if self.is_pending:
                raise KeyboardInterrupt
        finally:
            self._can_wait = False
            self.is_pending = False

    def put_off(self) -> bool:
        """Call it on catching a KeyboardInterrupt. False if that must be raised now."""
        self.is_pending = self._can_wait
        return self._can_wait
