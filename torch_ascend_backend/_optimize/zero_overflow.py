"""Has ZeRO-2 look for infinities and NaNs in all the gradients of an optimized model at once.

Its own check takes seven launches for each gradient, and reads each of them twice.
"""

import functools
import math
import weakref

import torch
from torch import Tensor, nn

from .._libraries import deepspeed_zero2
from .._options import parse_options
from .._update.update import Update
from .compiler import Compiler

_updates: weakref.WeakKeyDictionary[nn.Module, Update] = weakref.WeakKeyDictionary()


def serve(model: nn.Module, compiler: Compiler) -> None:
    """Take the checks of this model's gradients. Other models keep ZeRO's."""
    _updates[model] = Update(parse_options(None, compiler.options))
    _install()


@functools.cache
def _install() -> None:
    deepspeed_zero2.check_overflow_with(_has_overflow)


@torch.compiler.disable
def _has_overflow(weight: Tensor, gradients: list[Tensor]) -> Tensor | None:
    for model, update in _updates.items():
        if any(weight is parameter for parameter in model.parameters()):
            largest = update.get_total_norm(gradients, math.inf)  # NaN if any element is.
            return ~largest.isfinite()
    return None
