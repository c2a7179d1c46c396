"""One kernel's place in a graph, and the choice of what runs there."""

from __future__ import annotations

from typing import Any

from ._options import Options
from ._program import KernelPlan
from .kernels.notices import warn_once
from .kernels.target import BuildError, Launcher


class KernelSite:
    def __init__(
        self,
        plan: KernelPlan,
        launcher: Launcher | BuildError,
        namespace: dict[str, Any],
        options: Options,
    ) -> None:
        self.plan, self._namespace, self._options = plan, namespace, options
        self.replaced_because: str | None = None  # Set once the original operators run instead.
        self.choice: str | None = None  # What tuning found.
        self._launch = namespace[f"launch_{plan.number}"]
        self._original = namespace[f"original_{plan.number}"]
        if isinstance(launcher, BuildError):
            self._fail(launcher)
        else:
            namespace[f"run_{plan.number}"] = launcher
            builds_at_launch = plan.target.name != "c"
            self._bind(self._launch_or_fall_back if builds_at_launch else self._launch)

    def _bind(self, function: Any) -> None:
        self._namespace[f"kernel_{self.plan.number}"] = function

    def _launch_or_fall_back(self, *args: Any) -> Any:
        try:
            return self._launch(*args)
        except BuildError as error:
            self._fail(error)
        return self._original(*args)

    def _fail(self, error: BuildError) -> None:
        name = self.plan.kernel.name
        if self._options.strict:
            raise BuildError(f"{name} failed to build: {error}") from error
        self.replaced_because = f"its kernel failed to build: {error}"
        warn_once(
            f"{name} failed to build, so its operators run in eager: {error}",
            topic=f"build {self.plan.target.name}",
        )
        self._bind(self._original)
