"""Compiles the functions with which frameworks take log-probabilities outside the model."""

import functools
import sys
from typing import Any

from .._libraries import llamafactory, verl
from .._optimize.compiler import Compiler, Function
from .._optimize.losses import CompiledLoss
from . import settings


def compile_all() -> None:
    """Those of the frameworks that have been imported.

    Each is replaced in its module, until its framework has a hook for the loss.
    """
    for loss in (*llamafactory.LOSSES, *verl.LOSSES):
        module = sys.modules.get(loss.module)
        theirs = getattr(module, loss.name, None)
        if theirs is not None and not hasattr(theirs, "compiled_loss"):
            setattr(module, loss.name, _compiled(theirs, loss.replacement))


def _compiled(theirs: Function, replacement: Function | None) -> Function:
    loss = CompiledLoss(replacement or theirs, _compiler())

    @functools.wraps(theirs)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return loss(*args, **kwargs)

    vars(compiled)["compiled_loss"] = loss
    return compiled


@functools.cache
def _compiler() -> Compiler:
    return Compiler(settings.options())
