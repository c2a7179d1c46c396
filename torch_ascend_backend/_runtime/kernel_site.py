"""One kernel's place in a graph, and the choice of what runs there."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._codegen.program import KernelPlan, Program
from .._options import Options
from ..kernels.notices import log, warn_once
from ..kernels.reasons import Cause, Reason
from ..kernels.target import BuildError, Launcher
from . import npu_device, reproduction, tuning, verification
from .support import distinct_cells

_KERNEL, _ORIGINAL = "the kernel", "the original operators"
# One input may always be empty, as a cache's first piece is, so checking has to stop some time.
_PARTLY_EMPTY_CALLS = 8
_reported: set[str] = set()  # The fingerprints of wrong kernels: one warning serves every layer.


class VerificationError(RuntimeError):
    """A kernel's results differ from those of the operators that it replaces."""


class KernelSite:
    """Checks and times its kernel on the first real inputs, and then gets out of the way."""

    def __init__(
        self,
        program: Program,
        plan: KernelPlan,
        launcher: Launcher | BuildError,
        namespace: dict[str, Any],
        options: Options,
    ) -> None:
        self.plan, self._program, self._namespace, self._options = plan, program, namespace, options
        self.replaced_because: Reason | None = None  # Set once something else runs instead.
        self.choice: str | None = None  # What tuning found.
        self.is_settled = False  # Whether calls have stopped checking and timing.
        self._launch = namespace[f"launch_{plan.number}"]
        self._original = namespace[f"original_{plan.number}"]
        is_npu = plan.device.type == "npu"
        self._verify = options.verify or ("first" if is_npu else "off")
        self._must_tune = options.tune and is_npu
        self._has_passed = False
        self._partly_empty_calls = 0
        if isinstance(launcher, BuildError):
            self._fail_to_build(launcher)
            return
        namespace[f"run_{plan.number}"] = launcher
        self._kernel = self._launch if plan.target.name == "c" else self._launch_or_fall_back
        if self._verify == "off" and not self._must_tune:
            self._settle_on(self._kernel)
        else:
            namespace[f"kernel_{plan.number}"] = self._on_trial

    def _settle_on(self, function: Any, because: Reason | None = None) -> None:
        self._namespace[f"kernel_{self.plan.number}"] = self._chosen = function
        self.replaced_because, self.is_settled = because, True

    def _launch_or_fall_back(self, *args: Any) -> Any:
        try:
            return self._launch(*args)
        except BuildError as error:  # Triton builds at launch, and again for very different sizes.
            self._fail_to_build(error)
        return self._original(*args)

    def _on_trial(self, *args: Any) -> Any:
        if npu_device.is_capturing(self.plan.device):  # Nothing runs now, so nothing can be learnt.
            is_trusted = self._has_passed or self._verify == "off"
            return (self._kernel if is_trusted else self._original)(*args)
        if self._has_private_format(args):
            return self._original(*args)
        effects = None
        try:
            if self._verify != "off":
                effects = self._checked_effects(args)
            if not self.is_settled and self._is_telling(args, effects):
                self._conclude(args)
        except BuildError as error:
            self._fail_to_build(error)
        except RuntimeError as error:
            if isinstance(error, VerificationError) or not npu_device.is_out_of_memory(error):
                raise
            effects = None
            self._skip_trial()
        if self.replaced_because:
            return self._chosen(*args)
        return self._kernel(*args) if effects is None else self._apply(effects, args)

    def _has_private_format(self, args: Sequence[Any]) -> bool:
        on_npu = [x for x in args if isinstance(x, Tensor) and x.device.type == "npu"]
        return bool(on_npu) and npu_device.has_private_format(*on_npu)

    def _checked_effects(self, args: Sequence[Any]) -> list[Tensor]:
        # The kernel goes first, or cells that it fails to write might hold eager's right values.
        effects = verification.effects_of(self._launch, self.plan, args)
        if found := verification.disagreement(effects, self._original, self.plan, args):
            self._fail_to_verify(found, args)
        return effects

    def _apply(self, effects: list[Tensor], args: Sequence[Any]) -> tuple[Tensor, ...]:
        count = len(effects) - len(self.plan.updated)
        for position, new in zip(self.plan.updated, effects[count:]):
            distinct_cells(args[position], new.stride()).copy_(distinct_cells(new, new.stride()))
        return tuple(effects[:count])

    def _is_telling(self, args: Sequence[Any], effects: list[Tensor] | None) -> bool:
        """Whether these inputs say anything about later ones. Empty tensors do not."""
        inputs = [x.numel() for x in args if isinstance(x, Tensor)]
        outputs = inputs if effects is None else [x.numel() for x in effects]
        sizes = [x for x in args if isinstance(x, int)]  # Such as a tile's valid extent.
        if not self.plan.is_dynamic or all([*inputs, *outputs, *sizes]):
            return True
        self._partly_empty_calls += any(inputs) and any(outputs)
        return self._partly_empty_calls >= _PARTLY_EMPTY_CALLS

    def _conclude(self, args: Sequence[Any]) -> None:
        self._has_passed = True
        if self._must_tune:
            self._tune(args)
        if not self.is_settled and self._verify != "always":
            self._settle_on(self._kernel)

    def _tune(self, args: Sequence[Any]) -> None:
        ways = {_KERNEL: self._launch, _ORIGINAL: self._original}
        if self.plan.vendor and (vendor := self._working_vendor(args)):
            ways[self.plan.vendor] = vendor
        times = tuning.timings(ways, self.plan, args)
        best = min(times, key=times.__getitem__)
        listed = ", ".join(f"{name} {time:.1f} us" for name, time in times.items())
        self.choice, self._must_tune = f"tuning chose {best} ({listed})", False
        if best != _KERNEL:
            self._settle_on(ways[best], because=Cause.TUNED.because(self.choice))

    def _working_vendor(self, args: Sequence[Any]) -> Any:
        """A vendor operator is no more trusted than a kernel: CANN releases differ."""
        vendor = self._namespace[f"original_{self.plan.number}_vendor"]
        try:
            effects = verification.effects_of(vendor, self.plan, args)
        except RuntimeError as error:
            fault: str | None = str(error)
        else:
            fault = verification.disagreement(effects, self._original, self.plan, args)
        if fault:
            log.info("%s is not used for %s: %s", self.plan.vendor, self.plan.kernel.name, fault)
        return None if fault else vendor

    def _skip_trial(self) -> None:
        name = self.plan.kernel.name
        if self._options.strict and self._verify != "off" and not self._has_passed:
            raise VerificationError(f"ascend backend: too little free memory to verify {name}")
        self.choice = "there was too little free memory to verify or to tune it"
        warn_once(
            f"there is too little free memory to verify or to tune {name}, so it runs as it is. "
            "To check it, run once with a smaller batch.",
            topic="no memory for a trial",
        )
        self._settle_on(self._kernel)

    def _fail_to_build(self, error: BuildError) -> None:
        name = self.plan.kernel.name
        if self._options.strict:
            raise BuildError(f"{name} failed to build: {error}") from error
        self._settle_on(
            self._original,
            because=Cause.BUILD_FAILED.because(f"its kernel failed to build: {error}"),
        )
        warn_once(
            f"{name} failed to build, so its operators run in eager: {error}",
            topic=f"build {self.plan.target.name}",
        )

    def _fail_to_verify(self, found: str, args: Sequence[Any]) -> None:
        name, fingerprint = self.plan.kernel.name, tuning.fingerprint(self.plan)
        if self._options.strict:
            saved = self._save_script(args)
            raise VerificationError(f"ascend backend: {name} differs from eager: {found}. {saved}")
        self._settle_on(
            self._original, because=Cause.WRONG.because(f"its kernel failed verification: {found}")
        )
        if fingerprint not in _reported:
            _reported.add(fingerprint)
            saved = self._save_script(args)
            warn_once(f"{name} differs from eager, so its operators run in eager: {found}. {saved}")

    def _save_script(self, args: Sequence[Any]) -> str:
        try:
            script = reproduction.save(self._program, self.plan, args, self._options.dump_dir)
        except (OSError, RuntimeError, pickle.PicklingError) as error:
            return f"A script that reproduces it could not be saved ({error})."
        return f"Please report this, with the script that reproduces it: {script}"
