"""One kernel's place in a graph, and the choice of what runs there."""

import functools
import pickle
import types
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._codegen.program import KernelPlan, Program
from ..fx_passes.graph.context import Options
from ..kernels.ascend.target import NpuTarget, rival_of
from ..kernels.notices import Cause, Reason, log, report_fault, showing, warn_once
from ..kernels.target import BuildError, Loaded
from . import npu_device, reproduction, tuning, verification
from .reference import Arguments, Function
from .support import is_plain, obstacle_to_kernels
from .verification import fault_in

Names = dict[str, Any]  # The globals of a generated module.
_ORIGINAL, _RIVAL = "the original operators", "the kernel with other tiles"
# One input may always be empty, as a cache's first piece is, so checking has to stop some time.
_PARTLY_EMPTY_CALLS = 8
# By fingerprint and way, what was wrong or None: one check, and one warning, serve every layer.
verdicts: dict[tuple[str, str], str | None] = {}


class VerificationError(RuntimeError):
    """A kernel's results differ from those of the operators that it replaces."""


class KernelSite:
    """Checks and times its kernel on the first real inputs, and then gets out of the way."""

    def __init__(
        self, program: Program, plan: KernelPlan, launcher: Loaded, names: Names, options: Options
    ) -> None:
        self.plan, self._program, self._names, self._options = plan, program, names, options
        self.replaced_because: Reason | None = None  # Set once something else runs instead.
        self.choice: str | None = None  # What tuning found.
        self.is_settled = False  # Whether calls have stopped checking and timing.
        self._launch = self._chosen = names[f"launch_{plan.number}"]
        self._original = names[f"original_{plan.number}"]
        self._verify = options.verify or ("first" if plan.device.type == "npu" else "off")
        self._must_tune, self._has_passed = options.tune and plan.device.type == "npu", False
        self._trial_calls = 0  # Those that wrote anything.
        if isinstance(launcher, BuildError):
            self._fail_to_build(launcher)
            return
        names[f"run_{plan.number}"] = launcher
        self._kernel = self._launch if plan.target.name == "c" else self._launch_or_fall_back
        if self._verify == "off" and not self._must_tune:
            self._settle_on(self._kernel)
        else:
            names[f"kernel_{plan.number}"] = self._on_trial

    def _settle_on(self, function: Function, because: Reason | None = None) -> None:
        self._names[f"kernel_{self.plan.number}"] = self._chosen = function
        self.replaced_because, self.is_settled = because, True

    def _launch_or_fall_back(self, *args: object) -> Sequence[Tensor]:
        try:
            return self._launch(*args)
        except BuildError as error:  # Triton builds at launch, and again for very different sizes.
            self._fail_to_build(error)
        return self._original(*args)

    def _on_trial(self, *args: object) -> Sequence[Tensor]:
        if npu_device.is_capturing(self.plan.device):  # Nothing runs now, so nothing can be learnt.
            is_trusted = self._has_passed or self._verify == "off"
            return (self._kernel if is_trusted else self._original)(*args)
        if any(obstacle_to_kernels(x) or not is_plain(x) for x in args if isinstance(x, Tensor)):
            return self._original(*args)
        try:
            with showing(f"building and checking {self.plan.kernel.name}"):
                self._try_out(args)
        except VerificationError:
            raise
        except verification.KernelRaised as raised:
            (error,) = raised.args
            if not (isinstance(error, BuildError) or npu_device.is_out_of_memory(error)):
                return self._replace_kernel_that_raised(error, args)
            self._end_trial(error)
        except Exception as error:
            self._end_trial(error)
        results = (self._chosen if self.is_settled else self._kernel)(*args)
        written = [*results, *(args[position] for position in self.plan.updated)]
        self._trial_calls += any(isinstance(x, Tensor) and x.numel() for x in written)
        return results

    def _try_out(self, args: Arguments) -> None:
        is_telling = self._is_telling(args)
        if self._verify != "off":
            self._check(args, is_telling)
        if self.is_settled or not is_telling:
            return
        self._has_passed = True
        if self._must_tune:
            self._must_tune = False
            self._tune(args)
        if not self.is_settled and self._verify != "always":
            self._settle_on(self._kernel)

    def _is_telling(self, args: Arguments) -> bool:
        """Whether these inputs say anything about later ones. Empty tensors do not."""
        inputs = [x.numel() for x in args if isinstance(x, Tensor)]
        sizes = [x for x in args if isinstance(x, int)]  # Such as a tile's valid extent.
        is_whole = not self.plan.is_dynamic or all([*inputs, *sizes])
        return is_whole or self._trial_calls >= _PARTLY_EMPTY_CALLS - 1

    def _check(self, args: Arguments, is_telling: bool) -> None:
        key, name = (tuning.fingerprint(self.plan), tuning.KERNEL), self.plan.kernel.name
        is_new = not (found := verdicts.get(key))
        if key not in verdicts or (self._verify == "always" and not found):
            found = fault_in(self._launch, self._original, self.plan, args)
            if found or is_telling:
                verdicts[key] = found
        if not found:
            return
        saved = self._save_script(args) if is_new or self._options.strict else ""
        if self._options.strict:
            raise VerificationError(f"ascend backend: {name} differs from eager: {found}. {saved}")
        because = Cause.WRONG.because(f"its kernel failed verification: {found}")
        self._settle_on(self._original, because)
        if is_new:
            warn_once(f"{name} differs from eager, so its operators run in eager: {found}. {saved}")

    def _tune(self, args: Arguments) -> None:
        def others() -> dict[str, Function]:
            found = {name: self._working(name, args) for name in (self.plan.vendor, _RIVAL) if name}
            return {_ORIGINAL: self._original} | {name: way for name, way in found.items() if way}

        if not (times := tuning.timings(self._launch, others, self.plan, args)):
            self.choice = "not tuned, since a copy of what it updates would take too much memory"
            return
        best, way = min(times, key=times.__getitem__), None
        while best in (self.plan.vendor, _RIVAL) and not (way := self._working(best, args)):
            del times[best]  # It worked when these times were saved.
            best = min(times, key=times.__getitem__)
        # A runtime whose events follow a model, and no device, says so with this attribute.
        unit = "modelled us" if getattr(npu_device.module().Event, "is_modelled", False) else "us"
        listed = ", ".join(f"{name} {time:.1f} {unit}" for name, time in times.items())
        self.choice = f"tuning chose {best} ({listed})"
        if way and best == _RIVAL:
            self._launch = way
        elif best != tuning.KERNEL:
            self._settle_on(way or self._original, because=Cause.TUNED.because(self.choice))

    @functools.cached_property
    def _rival(self) -> Function | None:
        """The same launch, of the kernel tiled another way."""
        target = self.plan.target
        kernel = rival_of(self.plan.kernel, target.chip) if isinstance(target, NpuTarget) else None
        if not kernel or isinstance(launcher := target.load([kernel])[0], BuildError):
            return None
        names = {**self._names, f"run_{self.plan.number}": launcher}
        return types.FunctionType(self._launch.__code__, names)

    def _working(self, name: str, args: Arguments) -> Function | None:
        """Another way is no more trusted than the kernel: CANN releases differ."""
        vendor = self._names.get(f"original_{self.plan.number}_vendor")
        if not (way := self._rival if name == _RIVAL else vendor):
            return None
        if (key := (tuning.fingerprint(self.plan), name)) not in verdicts:
            try:
                verdicts[key] = fault_in(way, self._original, self.plan, args, way is vendor)
            except verification.KernelRaised as raised:
                verdicts[key] = repr(raised.__cause__)
        if fault := verdicts[key]:
            log.info("%s is not used for %s: %s", name, self.plan.kernel.name, fault)
        return None if fault else way

    def _replace_kernel_that_raised(self, error: Exception, args: Arguments) -> Sequence[Tensor]:
        results = self._original(*args)  # If the inputs are at fault, eager says so best.
        if self._options.strict:
            raise error
        because = report_fault(error, self.plan.kernel.name, "its operators run in eager")
        self._settle_on(self._original, because)
        return results

    def _end_trial(self, error: Exception) -> None:
        """A check that cannot be made is no reason to stop training."""
        if isinstance(error, BuildError):
            return self._fail_to_build(error)
        name, is_unchecked = self.plan.kernel.name, self._verify != "off" and not self._has_passed
        if not npu_device.is_out_of_memory(error):
            if self._options.strict:
                raise error
            why = str(report_fault(error, "checking a kernel", f"{name} runs as it is"))
        elif self._options.strict and is_unchecked:
            raise VerificationError(f"ascend backend: too little free memory to verify {name}")
        else:
            why = f"there is too little free memory to {'verify' if is_unchecked else 'tune'} it"
            if is_unchecked:
                remedy = "To check it, run once with a smaller batch."
                warn_once(f"{name} runs unchecked: {why}. {remedy}", topic="no memory for a trial")
        self.choice = f"unchecked: {why}" if is_unchecked else why
        self._settle_on(self._kernel)

    def _fail_to_build(self, error: BuildError) -> None:
        name = self.plan.kernel.name
        if self._options.strict:
            raise BuildError(f"{name} failed to build: {error}") from error
        because = Cause.BUILD_FAILED.because(f"its kernel failed to build: {error}")
        self._settle_on(self._original, because)
        topic = f"build {self.plan.target.name}"
        warn_once(f"{name} failed to build, so its operators run in eager: {error}", topic=topic)

    def _save_script(self, args: Arguments) -> str:
        try:
            script = reproduction.save(self._program, self.plan, args, self._options.dump_dir)
        except (OSError, RuntimeError, pickle.PicklingError) as error:
            return f"A script that reproduces it could not be saved ({error})."
        return f"Please report this, with the script that reproduces it: {script}"
