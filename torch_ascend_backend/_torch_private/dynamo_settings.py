"""Dynamo's settings while `optimize` calls a compiled block."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import torch

from .features import COMPILING

_config = COMPILING.needs("torch._dynamo.config:")
_innermost_mode = COMPILING.needs("torch.overrides:_get_current_function_mode", lambda: None)
_pop_mode_temporarily = COMPILING.needs("torch.overrides:_pop_mode_temporarily")
_is_sharing = contextvars.ContextVar("is_sharing", default=False)


@contextlib.contextmanager
def for_shared_graphs(most_graphs: int, varying: Sequence[str], strict: bool) -> Iterator[None]:
    """For a graph that serves many modules. `varying` names the inputs whose sizes will change."""
    if not COMPILING.is_available:
        yield
        return
    settings = {
        "recompile_limit": max(most_graphs, _config.recompile_limit),
        "accumulated_recompile_limit": max(most_graphs, _config.accumulated_recompile_limit),
        # Or a hook inside one block is skipped, since the block that was traced had none.
        "skip_nnmodule_hook_guards": False,
        # A block's gradients are ready together, so cutting it at DDP's buckets gains nothing.
        "optimize_ddp": False,
        # A model that trains in eager must not stop at an exception inside Dynamo.
        "suppress_errors": not strict,
    }
    known = {name: value for name, value in settings.items() if hasattr(_config, name)}
    dynamic = torch.compiler.config.patch(dynamic_sources=",".join(varying))  # type: ignore[attr-defined]
    token = _is_sharing.set(True)
    try:
        with _config.patch(known), dynamic:
            yield
    finally:
        _is_sharing.reset(token)


def is_sharing_graphs() -> bool:
    """Whether `optimize` made this call, and not the user's own `torch.compile`."""
    return _is_sharing.get()


def without_innermost_mode(kind: type) -> contextlib.AbstractContextManager[object]:
    """Leave the innermost torch function mode for a while, if it is of that kind."""
    if isinstance(_innermost_mode(), kind):
        return _pop_mode_temporarily()
    return contextlib.nullcontext()
