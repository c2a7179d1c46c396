"""What it takes to give one of Dynamo's graphs inputs and sizes that Dynamo does not know of."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic

from . import ConstantSource, TracingContext, add_input
from .features import PADDING

_KERNEL = "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu"
attention_on_cpu = PADDING.needs(_KERNEL)
attention_gradient_on_cpu = PADDING.needs(f"{_KERNEL}_backward")

# Without a bound, a slice to the end makes torch 2.7 ask whether the size is the largest int64.
_LARGEST_SIZE = 2**48


class GuardedSize(Exception):
    """Tracing assumed something of a size that Dynamo cannot check."""


def new_size(name: str, hint: int, like: Tensor) -> torch.SymInt:
    """A size of 2 or more, among the symbols of the fake tensor `like`."""
    env = like.fake_mode.shape_env  # type: ignore[attr-defined]
    symbol = env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
    env.constrain_symbol_range(symbol, 2, _LARGEST_SIZE)
    return env.create_symintnode(symbol, hint=hint)  # type: ignore[no-any-return]


def new_input(graph: Graph, name: str, value: object) -> Node:
    """After all the others."""
    with graph.inserting_after(max(graph.find_nodes(op="placeholder"))):
        return add_input(graph, name, value)


@contextlib.contextmanager
def unguarded(sizes: Sequence[torch.SymInt]) -> Iterator[None]:
    """Raises `GuardedSize` if the work inside guards on one of these, and drops the guard."""
    env: Any = TracingContext.get().fake_mode.shape_env
    symbols = {size.node._expr for size in sizes}
    try:
        yield
    finally:
        ours = [guard for guard in env.guards if guard.expr.free_symbols & symbols]
        for guard in ours:
            env.guards.remove(guard)
    if ours:
        raise GuardedSize(ours[0].expr)
