"""One kernel's place in a graph, and the choice of what runs there.

A site starts *on trial*: on its first real inputs it compares the kernel with the original
operators, and times it against the other candidates. It then *settles* on one of them, which the
graph calls directly from then on. With dynamic sizes an NPU kernel is tiled anew for sizes that
are very different, and each such program comes back for a check of its own.
"""

import functools
import pickle
import types
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from .._codegen.program import KernelPlan, Program
from .._common import ranks
from .._common.bugs import report_bug
from .._common.notices import Cause, Reason, VerificationError, log, warn_once
from .._common.progress import showing
from ..fx_passes.graph.context import Options
from ..kernels.ascend.target import NpuTarget, tuning_candidate
from ..kernels.ir import Kernel
from ..kernels.target import BuildError, Launcher, Loaded
from . import npu_device
from .checking import consensus, reproduction, tuning, verification
from .checking.reference import Arguments, Function
from .checking.tilings import NewTiling, TilingWatch
from .interrupts import Interrupts
from .support import is_plain, obstacle_to_kernels

Names = dict[str, Any]  # The globals of a generated module.

_ORIGINAL = "the original operators"
_RETILED = "the kernel with other tiles"
# One input may always be empty, as a cache's first piece is, so checking has to stop some time.
_PARTLY_EMPTY_CALLS = 8

# By fingerprint and candidate, what was wrong or None: one check, and one warning, serve every
# layer. A tiling that has passed is here too.
verdicts: dict[tuple[str, Hashable], str | None] = {}


class KernelSite:
    """Checks and times its kernel on the first real inputs, and then gets out of the way."""

    _is_tunable = True

    def __init__(
        self,
        program: Program,
        plan: KernelPlan,
        launcher: Loaded,
        names: Names,
        options: Options,
        interrupts: Interrupts,
    ) -> None:
        self.plan = plan
        self.replaced_because: Reason | None = None  # Set once something else runs instead.
        self.choice: str | None = None  # What tuning found.
        self.is_settled = False  # Whether calls have stopped checking and timing.
        self._program = program
        self._names = names
        self._options = options
        self._interrupts = interrupts

        self._launch = self._chosen = names[f"launch_{plan.number}"]
        self._original = names[f"original_{plan.number}"]
        # C is built by now. Triton builds at launch, and again for very different sizes.
        self._kernel = self._launch if plan.target.name == "c" else self._launch_or_fall_back

        is_on_npu = plan.device.type == "npu"
        self._verify = options.verify or ("first" if is_on_npu else "off")
        self._updates = any(other.updated for other in program.kernels)
        # Ranks share their times, but one that lacks the memory to tune could not follow.
        is_replicated = (self._updates and ranks.is_one_of_many()) or consensus.peers
        self._must_tune = options.tune and self._is_tunable and is_on_npu and not is_replicated
        self._has_passed = False
        self._trial_calls = 0  # Those that wrote anything.
        self._tilings = TilingWatch(lambda key: (self._fingerprint, key) in verdicts)
        self._bind(launcher)

    def _bind(self, launcher: Loaded) -> None:
        """Give the generated module the names that it calls."""
        if isinstance(launcher, BuildError):
            self._fail_to_build(launcher)
            return
        number = self.plan.number
        self._names[f"run_{number}"] = self._watched(launcher, self.plan.kernel)
        if self._verify == "off" and not self._must_tune:
            self._accept_kernel()
        else:
            self._names[f"kernel_{number}"] = self._on_trial

    @functools.cached_property
    def _fingerprint(self) -> str:
        return tuning.fingerprint(self.plan)

    def _watched(self, launcher: Launcher, kernel: Kernel) -> Launcher:
        target = self.plan.target
        is_tiled_at_launch = bool(kernel.sizes) and not self.plan.table
        if self._verify == "first" and is_tiled_at_launch and isinstance(target, NpuTarget):
            return self._tilings.watched(launcher, kernel, target.chip)
        return launcher

    # Settling

    def _settle_on(self, function: Function, because: Reason | None = None) -> None:
        self._names[f"kernel_{self.plan.number}"] = self._chosen = function
        self.replaced_because = because
        self.is_settled = True

    def _accept_kernel(self) -> None:
        if not self._follows_another_rank():
            self._settle_on(self._kernel)

    def _follows_another_rank(self) -> bool:
        """This rank would use the kernel. If one before it could not, settle on eager too."""
        if objection := self._agreed(None):
            self._settle_on(self._original, objection)
        return objection is not None

    def _reject_kernel(self, because: Reason) -> None:
        self._settle_on(self._original, self._agreed(because))

    def _agreed(self, objection: Reason | None, candidate: str = tuning.KERNEL) -> Reason | None:
        """Why the candidate must not be used, once the other ranks have had their say."""
        if not ranks.is_one_of_many():
            return objection
        try:
            key = f"{candidate} for {self._fingerprint}"
        except Exception:  # A kernel that cannot be written out fails alike on every rank.
            return objection
        return consensus.agreed_objection(key, objection, updates=self._updates)

    # Running

    def _launch_or_fall_back(self, *args: object) -> Sequence[Tensor]:
        try:
            return self._launch(*args)
        except BuildError as error:
            self._fail_to_build(error)
            return self._original(*args)
        except NewTiling:
            pass
        if npu_device.is_capturing(self.plan.device):  # It cannot be checked now.
            return self._original(*args)
        return self._run_after_trial(args, is_new_tiling=True)

    def _on_trial(self, *args: object) -> Sequence[Tensor]:
        if npu_device.is_capturing(self.plan.device):  # Nothing runs now, so nothing can be learnt.
            is_trusted = self._has_passed or self._verify == "off"
            return (self._kernel if is_trusted else self._original)(*args)
        return self._run_after_trial(args, is_new_tiling=False)

    def _run_after_trial(self, args: Arguments, is_new_tiling: bool) -> Sequence[Tensor]:
        if self._interrupts.is_pending:
            return self._original(*args)
        if any(obstacle_to_kernels(x) or not is_plain(x) for x in args if isinstance(x, Tensor)):
            return self._original(*args)
        try:
            with showing(f"building and checking {self.plan.kernel.name}"):
                if is_new_tiling:
                    self._check(args, is_representative=True, again=True)
                else:
                    self._try_out(args)
        except KeyboardInterrupt:
            if not self._interrupts.put_off():
                raise
            return self._original(*args)
        except (VerificationError, consensus.RanksDisagree):
            raise
        except verification.KernelRaised as raised:
            (error,) = raised.args
            if not (isinstance(error, BuildError) or npu_device.is_out_of_memory(error)):
                return self._replace_kernel_that_raised(error, args)
            self._end_trial(error, is_new_tiling)
        except Exception as error:
            self._end_trial(error, is_new_tiling)

        results = (self._chosen if self.is_settled else self._kernel)(*args)
        written = [*results, *(args[position] for position in self.plan.updated)]
        self._trial_calls += any(isinstance(x, Tensor) and x.numel() for x in written)
        return results

    # The trial

    def _try_out(self, args: Arguments) -> None:
        is_representative = self._is_representative(args)
        if self._verify != "off":
            self._check(args, is_representative, again=self._verify == "always")
        if self.is_settled or not is_representative:
            return
        if not self._has_passed and self._follows_another_rank():
            return
        self._has_passed = True
        if self._must_tune:
            self._must_tune = False
            with self._tilings.trial():
                self._tune(args)
        if not self.is_settled and self._verify != "always":
            self._settle_on(self._kernel)

    def _is_representative(self, args: Arguments) -> bool:
        """Whether these inputs say anything about later ones. Empty tensors do not."""
        inputs = [x.numel() for x in args if isinstance(x, Tensor)]
        sizes = [x for x in args if isinstance(x, int)]  # Such as a tile's valid extent.
        is_full = not self.plan.is_dynamic or all([*inputs, *sizes])
        return is_full or self._trial_calls >= _PARTLY_EMPTY_CALLS - 1

    def _find_mismatch(self, args: Arguments) -> str | None:
        return verification.find_mismatch(self._launch, self._original, self.plan, args)

    def _check(self, args: Arguments, is_representative: bool, again: bool) -> None:
        """`again` checks a kernel that has passed before."""
        key = self._fingerprint, tuning.KERNEL
        mismatch = verdicts.get(key)
        has_failed_before = bool(mismatch)
        if not has_failed_before and (again or key not in verdicts):
            with self._tilings.trial() as tried:
                mismatch = self._find_mismatch(args)
            if mismatch or is_representative:
                verdicts[key] = mismatch
            if is_representative and not mismatch:
                verdicts.update({(self._fingerprint, tiling): None for tiling in tried})
            self._tilings.allow(tried)
        if mismatch:
            self._fail_verification(mismatch, args, has_failed_before)

    def _fail_verification(self, mismatch: str, args: Arguments, has_failed_before: bool) -> None:
        name = self.plan.kernel.name
        if self._options.strict:
            saved = self._save_script(args)
            message = f"ascend backend: {name} differs from eager: {mismatch}. {saved}"
            raise VerificationError(message)
        if not has_failed_before:
            saved = self._save_script(args)
            outcome = "so its operators run in eager"
            message = f"{name} differs from eager, {outcome}: {mismatch}. {saved}"
            warn_once(message, topic=f"mismatch of {self._fingerprint}")
        self._reject_kernel(Cause.WRONG.because(f"its kernel failed verification: {mismatch}"))

    def _save_script(self, args: Arguments) -> str:
        try:
            script = reproduction.save(self._program, self.plan, args, self._options.dump_dir)
        except (OSError, RuntimeError, pickle.PicklingError) as error:
            return f"A script that reproduces it could not be saved ({error})."
        return f"Please report this, with the script that reproduces it: {script}"

    # Tuning

    def _tune(self, args: Arguments) -> None:
        optional = [name for name in (self.plan.vendor, _RETILED) if name]

        def others() -> dict[str, Function]:
            candidates = {_ORIGINAL: self._original}
            for name in optional:
                if function := self._verified(name, args):
                    candidates[name] = function
            return candidates

        times = tuning.timings(self._launch, others, self.plan, args)
        if not times:
            self.choice = "not tuned, since a copy of what it updates would take too much memory"
            return
        winner = None
        best = min(times, key=times.__getitem__)
        while best in optional and not (winner := self._verified(best, args)):
            del times[best]  # It worked when these times were saved.
            best = min(times, key=times.__getitem__)

        self.choice = f"tuning chose {best} ({tuning.described(times)})"
        if winner and best == _RETILED:
            self._launch = winner
        elif best != tuning.KERNEL:
            self._settle_on(winner or self._original, because=Cause.TUNED.because(self.choice))

    @functools.cached_property
    def _retiled(self) -> Function | None:
        """The same launch, of the kernel tiled another way."""
        target = self.plan.target
        if not isinstance(target, NpuTarget):
            return None
        kernel = tuning_candidate(self.plan.kernel, target.chip)
        if not kernel or isinstance(launcher := target.load([kernel])[0], BuildError):
            return None
        names = {**self._names, f"run_{self.plan.number}": self._watched(launcher, kernel)}
        return types.FunctionType(self._launch.__code__, names)

    def _verified(self, name: str, args: Arguments) -> Function | None:
        """That candidate, if it exists and agrees with eager. Releases of CANN differ in that."""
        vendor = self._names.get(f"original_{self.plan.number}_vendor")
        candidate = self._retiled if name == _RETILED else vendor
        if not candidate:
            return None
        key = self._fingerprint, name
        if key not in verdicts:
            try:
                verdicts[key] = verification.find_mismatch(
                    candidate, self._original, self.plan, args, loosely=candidate is vendor
                )
            except verification.KernelRaised as raised:
                verdicts[key] = repr(raised.__cause__)
        mismatch = verdicts[key]
        objection = self._agreed(Cause.WRONG.because(mismatch) if mismatch else None, name)
        if objection:
            log.info("%s is not used for %s: %s", name, self.plan.kernel.name, objection)
        return None if objection else candidate

    # Failures

    def _replace_kernel_that_raised(self, error: Exception, args: Arguments) -> Sequence[Tensor]:
        results = self._original(*args)  # If the inputs are at fault, eager says so best.
        if self._options.strict:
            raise error
        self._reject_kernel(report_bug(error, self.plan.kernel.name, "its operators run in eager"))
        return results

    def _end_trial(self, error: Exception, is_new_tiling: bool) -> None:
        """A check that cannot be made is no reason to stop training."""
        if isinstance(error, BuildError):
            return self._fail_to_build(error)
        name = self.plan.kernel.name
        is_unchecked = is_new_tiling or (self._verify != "off" and not self._has_passed)
        if not npu_device.is_out_of_memory(error):
            if self._options.strict:
                raise error
            why = str(report_bug(error, "checking a kernel", f"{name} runs as it is"))
        elif self._options.strict and is_unchecked:
            raise VerificationError(f"ascend backend: too little free memory to verify {name}")
        else:
            why = f"there is too little free memory to {'verify' if is_unchecked else 'tune'} it"
            if is_unchecked:
                remedy = "To check it, run once with a smaller batch."
                warn_once(f"{name} runs unchecked: {why}. {remedy}", topic="no memory for a trial")
        self.choice = f"unchecked: {why}" if is_unchecked else why
        self._tilings.excuse_next()
        self._accept_kernel()

    def _fail_to_build(self, error: BuildError) -> None:
        name = self.plan.kernel.name
        if self._options.strict:
            raise BuildError(f"{name} failed to build: {error}") from error
        topic = f"build {self.plan.target.name}"
        warn_once(f"{name} failed to build, so its operators run in eager: {error}", topic=topic)
        self._reject_kernel(Cause.BUILD_FAILED.because(f"its kernel failed to build: {error}"))
