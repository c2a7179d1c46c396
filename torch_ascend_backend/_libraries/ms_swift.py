"""ms-swift. Tested with 4.6.0."""

import contextlib
from collections.abc import Iterator

import torch.utils.checkpoint


@contextlib.contextmanager
def with_torchs_checkpoint() -> Iterator[None]:
    """ms-swift replaces `checkpoint` with one that forces reentrant mode, which cannot be traced.

    torch looks the function up by name to trace a checkpoint that is already in a graph. This can
    go when it keeps its own reference.
    """
    names = vars(torch.utils.checkpoint)
    theirs = names["checkpoint"]
    names["checkpoint"] = names.get("_old_checkpoint", theirs)
    try:
        yield
    finally:
        names["checkpoint"] = theirs
