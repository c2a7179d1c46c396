"""Adds ATen nodes to a graph, and works out their fake values.

To have `node` sum `x` in float32:

    build = Builder(node)
    total = build(aten.sum.dim_IntList, build.cast(x, torch.float32), [-1])
    build.replace(node, total)
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..._torch_private.layers import calling_on_fakes
from . import nodes
from .nodes import aten, fake_value, is_tensor

Sizes = Sequence[int | torch.SymInt]

# What a new node takes over from the node that it helps to replace.
_INHERITED_META = ("partitioner_tag", "nn_module_stack")
_TYPICAL_SIZE = 64


class Builder:
    """Each call adds a node just before `model`, with its source line.

    If neither `model` nor any of its inputs is a tensor, `operands` must hold one.
    """

    def __init__(self, model: Node, *operands: Node) -> None:
        self.model = model
        nearby = (*operands, model, *model.all_input_nodes)
        # Any tensor will do: it only leads to the graph's fake mode.
        self._fake = next(fake_value(node) for node in nearby if is_tensor(node))

    def __call__(self, target: Any, *args: object, **kwargs: object) -> Node:
        with calling_on_fakes(self._fake):
            fake_args, fake_kwargs = map_arg((args, kwargs), fake_value)  # type: ignore[type-var]
            value = target(*fake_args, **fake_kwargs)
        node = nodes.add_valued(value, self.model, target, *args, **kwargs)
        for key in _INHERITED_META:
            if key in self.model.meta:
                node.meta[key] = self.model.meta[key]
        return node

    def item(self, several: Node, position: int) -> Node:
        """One result of an operator that has several."""
        return self(operator.getitem, several, position)

    def sizes(self, shape: Sizes) -> list[Node | int]:
        """`shape` as an argument: a node for each symbolic size."""
        return nodes.add_sizes(self.model, shape)

    def extent(self, x: Node, dim: int) -> Node | int:
        """`x.shape[dim]` as an argument."""
        return nodes.add_size(self.model, fake_value(x).shape[dim])

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        if fake_value(x).dtype == dtype:
            return x
        return self(aten._to_copy.default, x, dtype=dtype)

    def contiguous(self, x: Node) -> Node:
        if nodes.is_contiguous(x):
            return x
        return self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def view(self, x: Node, sizes: Sequence[object]) -> Node:
        """A view of `x`, or of a copy if the strides of `x` allow none."""
        try:
            return self(aten.view.default, x, sizes)
        except (RuntimeError, ValueError):
            return self(aten.view.default, self.contiguous(x), sizes)

    def reshape(self, x: Node, shape: Sizes) -> Node:
        if _has_shape(x, shape):
            return x
        return self.view(x, self.sizes(shape))

    def expand(self, x: Node, shape: Sizes) -> Node:
        if _has_shape(x, shape):
            return x
        return self(aten.expand.default, x, self.sizes(shape))

    def fitted(self, x: Node, shape: Sizes) -> Node:
        """`x`, cut or padded with zeros at the end of each dimension."""
        if _has_shape(x, shape):
            return x
        growth = [wanted - size for wanted, size in zip(shape, fake_value(x).shape)]
        pads: list[Node | int] = []
        for amount in reversed(self.sizes(growth)):
            pads += [0, amount]
        # The pad's own fake kernel would branch on the sign of each amount, and so add guards.
        value = self.empty_value(x, shape)
        return nodes.add_valued(value, self.model, aten.constant_pad_nd.default, x, pads)

    def empty_value(self, like: Node, shape: Sizes, dtype: torch.dtype | None = None) -> object:
        """A contiguous fake tensor, to be the value of a node that is added by hand."""
        with calling_on_fakes(self._fake):
            return fake_value(like).new_empty(shape, dtype=dtype)

    def replace(self, old: Node, new: Node) -> None:
        """Use `new` instead of `old`, after giving it the layout of `old`."""
        nodes.replace(old, self.like(old, new))

    def like(self, old: Node, new: Node) -> Node:
        """`new` with the type, shape and strides of `old`, on which later views rely."""
        value = fake_value(old)
        new = self.reshape(self.cast(new, value.dtype), value.shape)
        if nodes.strides_of(new) == nodes.strides_of(old):
            return new
        if nodes.is_contiguous(old):
            return self.contiguous(new)

        # Copy it with its dimensions in the order of `old`'s memory, and then put them back.
        dims = range(value.dim())
        memory_order = sorted(dims, key=lambda dim: -_rough_stride(value.stride(dim)))
        copy = self.contiguous(self(aten.permute.default, new, memory_order))
        return self(aten.permute.default, copy, [memory_order.index(dim) for dim in dims])


def retrace_after(changed: Node) -> None:
    """Bring the traced strides of what follows from `changed` up to date."""
    stale = set(changed.users)
    for node in changed.graph.nodes:
        if node not in stale or node.op != "call_function" or not is_tensor(node):
            continue
        old_strides = nodes.strides_of(node)
        with calling_on_fakes(fake_value(node)):
            args, kwargs = map_arg((node.args, node.kwargs), fake_value)
            node.meta["val"] = node.target(*args, **kwargs)
        if nodes.strides_of(node) != old_strides:
            stale.update(node.users)


def _has_shape(x: Node, shape: Sizes) -> bool:
    return nodes.shape_of(x) == tuple(map(nodes.size_of, shape))


def _rough_stride(stride: int | torch.SymInt) -> int:
    """A number that is good enough to put the strides of one tensor in order, with no guard."""
    size = nodes.size_of(stride)
    if isinstance(size, int):
        return size
    return int(size.subs(dict.fromkeys(size.free_symbols, _TYPICAL_SIZE)))
