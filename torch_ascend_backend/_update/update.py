"""The entry to this package: clipping and steps that share one set of options and of kernels."""

import functools
import math
import types
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from .._common.notices import Cause
from .._torch_private import optimizers as private
from ..fx_passes.graph.context import Options
from . import clipping, stepping
from .clipping import Clipping
from .tables import Kernels, note_eager

Parameters = Tensor | Iterable[Tensor]


class Update:
    def __init__(self, options: Options) -> None:
        self._kernels = Kernels(options)
        self._pending: Clipping | None = None  # What the next step is to scale.

    @torch.no_grad()
    def clip_grad_norm_(
        self,
        parameters: Parameters,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        """As `torch.nn.utils.clip_grad_norm_`."""
        if error_if_nonfinite:
            return clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
        norm = self.measure(parameters, max_norm, norm_type)
        if pending := self._take_pending():
            clipping.scale(pending, self._kernels)
        return norm

    @torch.no_grad()
    def get_total_norm(
        self,
        tensors: Parameters,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        """As torch's: the first half of clipping, which accelerate calls on its own."""
        tensors = _listed(tensors)
        if error_if_nonfinite or not clipping.is_covered(tensors, float(norm_type)):
            return get_total_norm(tensors, norm_type, error_if_nonfinite, foreach)
        return clipping.measure(tensors, math.inf, float(norm_type), self._kernels).result()

    @torch.no_grad()
    def clip_grads_with_norm_(
        self,
        parameters: Parameters,
        max_norm: float,
        total_norm: Tensor,
        foreach: bool | None = None,
    ) -> None:
        """As torch's: the second half."""
        parameters = _listed(parameters)
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        is_one_number = type(total_norm) is Tensor and total_norm.dim() == 0
        if is_one_number and clipping.is_covered(grads, order=2.0):
            clipping.scale(Clipping(grads, total_norm, float(max_norm)), self._kernels)
        else:
            clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)

    @torch.no_grad()
    def measure(self, parameters: Parameters, max_norm: float, norm_type: float) -> Tensor:
        """Find the norm, and leave the scaling to the `step` that must come next."""
        self._pending = None
        parameters = _listed(parameters)
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not clipping.is_covered(grads, float(norm_type)):
            why = "there is no gradient, the order is not positive, or the meshes differ"
            note_eager("clip_grad_norm_", [Cause.UNSUPPORTED.because(why)])
            return clip_grad_norm_(parameters, max_norm, norm_type)
        self._pending = clipping.measure(grads, float(max_norm), float(norm_type), self._kernels)
        return self._pending.result()

    @torch.no_grad()
    def step(self, optimizer: Optimizer) -> None:
        """Scale what `measure` has left, and step. The optimizer's hooks are not run."""
        stepping.step(optimizer, self._kernels, self._take_pending())

    def serve(self, optimizer: Optimizer) -> bool:
        """Take over this optimizer's `step`, with no tracing. False if we do not know it."""
        present = vars(optimizer).get("step")
        has_scheduler = private.is_a_schedulers_wrapper(present)
        if not stepping.knows(optimizer) or (present is not None and not has_scheduler):
            return False
        if private.without_hooks(present or type(optimizer).step) not in private.STEPS:
            return False  # A subclass, or a library, has a step of its own.

        @torch.compiler.disable
        def step(optimizer: Optimizer, closure: Callable[[], float] | None = None) -> float | None:
            private.note_step_for_schedulers(optimizer)
            with torch.enable_grad():
                loss = closure() if closure else None
            self.step(optimizer)
            return loss

        with_hooks = Optimizer.profile_hook_step(step)
        if has_scheduler:  # It looks for its mark, and warns if that has gone.
            functools.update_wrapper(with_hooks, present, assigned=())  # type: ignore[arg-type]
        optimizer.step = types.MethodType(with_hooks, optimizer)  # type: ignore[method-assign]
        return True

    def _take_pending(self) -> Clipping | None:
        pending = self._pending
        self._pending = None
        return pending


def _listed(tensors: Parameters) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
