"""Prepares a model that an engine has sharded, before Dynamo traces a frame of it."""

from .._common.notices import warn_once
from .._libraries import deepspeed, fsdp
from .._torch_private import frames

MUCH_IN_EAGER = "much of the model runs"  # The topic of every warning that says so.


def prepare_for(attempt: frames.Attempt) -> None:
    for module in attempt.modules:
        fsdp.allow_flat_weights(module)
    # Dynamo meets a hook only under the user's own `torch.compile`: `optimize` steps inside them.
    if not attempt.modules or not deepspeed.owns(attempt.code):
        return
    called = attempt.modules[0]
    if deepspeed.hooks_most_parts(called):
        deepspeed.leave_hooks_in_eager(called)
        warn_once(
            f"{MUCH_IN_EAGER} in eager, since ZeRO-3 cuts the graph at every module. To fix it, "
            "call torch_ascend_backend.optimize(model) in place of torch.compile, before "
            "deepspeed.initialize, or start the job with `ascend-backend run`.",
            topic=MUCH_IN_EAGER,
        )
