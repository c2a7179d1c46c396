"""Finds the traced value of a node that a pass adds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor


@contextlib.contextmanager
def calling_on_fakes(like: torch.Tensor) -> Iterator[None]:
    """Operators give fake tensors, as when `like` was traced, and add no guard."""
    assert isinstance(like, FakeTensor)
    mode = like.fake_mode
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, unguarded, enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield
