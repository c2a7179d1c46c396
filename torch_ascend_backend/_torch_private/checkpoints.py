"""What a checkpoint around the call that is being compiled needs of torch."""

from .features import Feature

EARLY_STOP = Feature("a checkpoint around a compiled block repeats its last matmul", since="2.9")
_innermost_hooks = EARLY_STOP.needs("torch._C:_autograd._top_saved_tensors_default_hooks")
GRAPH_ORDER = Feature("a checkpoint may raise once its function has two graphs", since="2.10")
_set_lru_cache = GRAPH_ORDER.needs("torch._C:_dynamo.eval_frame._set_lru_cache")


@EARLY_STOP.or_else(bool)
def is_inside_one() -> bool:
    """One that is not reentrant, which works through saved-tensor hooks."""
    hooks = _innermost_hooks(True)  # Even though they are switched off for tracing.
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@GRAPH_ORDER.or_else(lambda: None)
def try_oldest_graphs_first() -> None:
    """A checkpoint's second run must take the graph that its first took.

    Dynamo tries the latest graph first, which may have been made in between and accept the same
    call. This can go when the checkpoint remembers its graph (pytorch/pytorch#166926).
    """
    _set_lru_cache(False)
