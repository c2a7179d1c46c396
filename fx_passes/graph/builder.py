"""Adds ATen nodes to a graph, and works out their traced values."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..._torch_private.layers import calling_on_fakes
from . import nodes
from .nodes import aten, is_tensor, traced

Sizes = Sequence[int | torch.SymInt]
_INHERITED = ("partitioner_tag", "nn_module_stack")


class Builder:
    """Each call adds a node just before `model`, with its source line."""

    def __init__(self, model: Node, *operands: Node) -> None:
        self.model = model
        near = (*operands, model, *model.all_input_nodes)
        self._fake = next(traced(node) for node in near if is_tensor(node))

    def __call__(self, target: Any, *args: object, **kwargs: object) -> Node:
        with calling_on_fakes(self._fake):
            value = target(*map_arg(args, traced), **map_arg(kwargs, traced))  # type: ignore[type-var]
        node = nodes.add_valued(value, self.model, target, *args, **kwargs)
        node.meta |= {key: self.model.meta[key] for key in _INHERITED if key in self.model.meta}
        return node

    def item(self, several: Node, position: int) -> Node:
        return self(operator.getitem, several, position)

    def sizes(self, shape: Sizes) -> list[Node | int]:
        return nodes.add_sizes(self.model, shape)

    def extent(self, x: Node, dim: int) -> Node | int:
        return nodes.add_size(self.model, traced(x).shape[dim])

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if traced(x).dtype == dtype else self(aten._to_copy.default, x, dtype=dtype)

    def contiguous(self, x: Node) -> Node:
        if nodes.is_contiguous(x):
            return x
        return self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def view(self, x: Node, sizes: Sequence[object]) -> Node:
        """Of a copy, if the strides allow no other."""
        try:
            return self(aten.view.default, x, sizes)
        except (RuntimeError, ValueError):
            return self(aten.view.default, self.contiguous(x), sizes)

    def reshape(self, x: Node, shape: Sizes) -> Node:
        return x if _has_shape(x, shape) else self.view(x, self.sizes(shape))

    def expand(self, x: Node, shape: Sizes) -> Node:
        return x if _has_shape(x, shape) else self(aten.expand.default, x, self.sizes(shape))

    def fitted(self, x: Node, shape: Sizes) -> Node:
        """`x`, cut or padded with zeros at the end of each dimension."""
        if _has_shape(x, shape):
            return x
        ends = self.sizes([size - own for size, own in zip(shape, traced(x).shape)])
        pads = [pad for end in reversed(ends) for pad in (0, end)]
        value = self.empty_value(x, shape)  # Its fake kernel goes by the pads' signs.
        return nodes.add_valued(value, self.model, aten.constant_pad_nd.default, x, pads)

    def empty_value(self, like: Node, shape: Sizes, dtype: torch.dtype | None = None) -> object:
        with calling_on_fakes(self._fake):
            return traced(like).new_empty(shape, dtype=dtype)

    def replace(self, old: Node, new: Node) -> None:
        nodes.replace(old, self.like(old, new))

    def like(self, old: Node, new: Node) -> Node:
        """`new` with the type, shape and strides of `old`, on which later views rely."""
        value = traced(old)
        new = self.reshape(self.cast(new, value.dtype), value.shape)
        if nodes.strides_of(new) != nodes.strides_of(old):
            order = sorted(range(value.dim()), key=lambda dim: -_rough(value.stride(dim)))
            if nodes.is_contiguous(old):
                new = self.contiguous(new)
            else:
                new = self.contiguous(self(aten.permute.default, new, order))
                new = self(aten.permute.default, new, [order.index(n) for n in sorted(order)])
        return new


def retrace_after(changed: Node) -> None:
    """Bring the traced strides of what follows from `changed` up to date."""
    stale = set(changed.users)
    for node in changed.graph.nodes:
        if node in stale and node.op == "call_function" and is_tensor(node):
            before = nodes.strides_of(node)
            with calling_on_fakes(traced(node)):
                args, kwargs = map_arg((node.args, node.kwargs), traced)
                node.meta["val"] = node.target(*args, **kwargs)
            stale.update(node.users if nodes.strides_of(node) != before else ())


def _has_shape(x: Node, shape: Sizes) -> bool:
    return nodes.shape_of(x) == tuple(map(nodes.size_of, shape))


def _rough(stride: int | torch.SymInt) -> int:
    """Enough to put the strides of one tensor in order."""
    size = nodes.size_of(stride)
    return size if isinstance(size, int) else int(size.subs(dict.fromkeys(size.free_symbols, 64)))
