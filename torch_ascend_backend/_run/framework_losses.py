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
    for library in (llamafactory, verl):
        for module_name, name, spelling in library.LOSSES:
            theirs = getattr(sys.modules.get(module_name), name, None)
            if theirs is not None and not hasattr(theirs, "compiled_loss"):
                setattr(sys.modules[module_name], name, _compiled(theirs, spelling or theirs))


def _compiled(theirs: Function, spelling: Function) -> Function:
    loss = CompiledLoss(spelling, _compiler())

    @functools.wraps(theirs)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return loss(*args, **kwargs)

    vars(compiled)["compiled_loss"] = loss
    return compiled


@functools.cache
def _compiler() -> Compiler:
    return Compiler(settings.options())
