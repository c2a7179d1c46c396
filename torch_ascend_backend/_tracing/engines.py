"""The user's own `torch.compile` on a model that an engine has sharded, and so cuts into pieces."""

from .._common.notices import warn_once
from .._libraries import deepspeed, fsdp
from .._torch_private import frames

MUCH_IN_EAGER = "much of the model runs"  # The topic of every warning that says so.
_OPTIMIZE = "call torch_ascend_backend.optimize(model) in place of torch.compile"
_RUN = "or start the job with `ascend-backend run`"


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
            f"{_OPTIMIZE}, before deepspeed.initialize, {_RUN}.",
            topic=MUCH_IN_EAGER,
            on_all_ranks=True,
        )


def warn_of_cuts(attempt: frames.Attempt) -> None:
    """Dynamo gives up the loop over FSDP's units, and compiles each module that it calls."""
    models = filter(frames.is_compiled, attempt.modules)
    if attempt.failure and any(map(fsdp.has_units_inside, models)):
        warn_once(
            "FSDP cuts the graph at every layer, so the model is compiled in many small graphs, "
            f"and the code between them runs in eager. For fewer graphs, {_OPTIMIZE}, {_RUN}.",
            on_all_ranks=True,
        )
