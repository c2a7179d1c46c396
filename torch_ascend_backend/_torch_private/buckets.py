"""Lets a backend have a whole graph under DDP, where Dynamo would cut it at each bucket.

The setting `optimize_ddp` is read before a backend sees the graph, and holds for all backends. A
way for one backend to decline would retire this wrapper.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from .features import Feature

DDP_BUCKETS = Feature("under DDP each bucket is compiled alone, which takes longer")
_DDPOptimizer = DDP_BUCKETS.needs("torch._dynamo.backends.distributed:DDPOptimizer")


@DDP_BUCKETS.or_else(lambda: None)
def leave_whole_if(backend: str, condition: Callable[..., bool]) -> None:
    """`condition` is given the graph, and the `mode` and `options` that `backend` will get."""
    cut_and_compile = _DDPOptimizer.compile_fn

    @functools.wraps(cut_and_compile)
    def compile_fn(self: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        compiler = self.backend_compile_fn
        is_for_backend = getattr(compiler, "compiler_name", None) == backend
        if is_for_backend and condition(module, **compiler.kwargs):
            return compiler(module, *args, **kwargs)
        return cut_and_compile(self, module, *args, **kwargs)

    _DDPOptimizer.compile_fn = compile_fn
