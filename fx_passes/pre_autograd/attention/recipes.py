"""Names a mask by how it is made, so that what is read from it at run time can be used again.

Nothing here knows what the mask means. For `pad[:, None, None] & ones(n, n).tril()` the recipe is a
digest of those four calls, its source is `pad`, and its number is `n`. Any mask with that recipe,
source and number has the same values, in whichever layer or graph it is made.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node, map_arg

from ...._torch_private import tensors
from ...graph import match
from ...graph.nodes import fake_value
from ...graph.scopes import Scopes, readers, reads_values

# Calls that give the same for the same arguments. Any other's result is a source.
REPEATABLE = {
    *("arange", "ones", "zeros", "full", "eye", "tensor", "scalar_tensor"),
    *("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like"),
    *("getitem", "reshape", "expand", "repeat", "copy", "transpose", "permute", "flip", "cat"),
    *("cast", "bool", "int", "long", "pad", "tril", "triu", "diff", "cumsum"),
    *("and_", "__and__", "logical_and", "bitwise_and", "or_", "__or__", "logical_or", "bitwise_or"),
    *("invert", "__invert__", "logical_not", "bitwise_not", "where", "masked_fill"),
    *("eq", "ne", "le", "lt", "ge", "gt", "add", "sub", "mul", "neg", "abs", "floordiv", "mod"),
    *("__eq__", "__ne__"),  # As torch 2.9 spells them.
}
_MOST_STEPS = 200


@dataclass
class Recipe:
    digest: str = ""
    sources: list[Node] = field(default_factory=list)
    numbers: list[torch.SymInt] = field(default_factory=list)


class _DiffersByLayer(Exception):
    """The mask may differ in every layer."""


def recipe_of(masks: Sequence[Node], scopes: Scopes) -> Recipe | None:
    """None unless one reading can be expected to serve every layer of a step."""
    writer = _Writer(scopes, [scopes.outer(mask) for mask in masks])
    try:
        names = [writer.name_of(mask) for mask in writer.masks]
    except _DiffersByLayer:
        return None
    writer.recipe.digest = hashlib.sha256(repr((writer.steps, names)).encode()).hexdigest()[:32]
    return writer.recipe


class _Writer:
    """Lists the steps that make the masks, each with the names of its operands."""

    def __init__(self, scopes: Scopes, masks: list[Node]) -> None:
        self.masks = masks
        self.recipe = Recipe()
        self.steps: list[object] = []
        self._scopes = scopes
        self._names: dict[Node, str] = {}

    def name_of(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = f"%{len(self._names)}"
            if len(self._names) > _MOST_STEPS:
                raise _DiffersByLayer
            self.steps.append(self._step(node))
        return self._names[node]

    def _step(self, node: Node) -> object:
        value = fake_value(node)
        if isinstance(value, int | torch.SymInt | torch.Size):
            return self._numbers(value if isinstance(value, torch.Size) else [value])
        if not self._scopes.is_settled(node) or value.requires_grad:
            raise _DiffersByLayer
        if match.kind(node) not in REPEATABLE or not self._reads_known_values(node):
            return self._source(node)

        arguments = node.args
        model = None
        if not reads_values(node):  # Its first argument gives only a type, and perhaps a shape.
            model = self._numbers(value.shape)
            arguments = arguments[1:]
        named = map_arg((arguments, node.kwargs), self.name_of)
        return node.op, str(node.target).partition(" at 0x")[0], model, named, value.dtype

    def _reads_known_values(self, node: Node) -> bool:
        """Not the `getitem` that takes one result of a call that has several."""
        values = map(fake_value, node.all_input_nodes)
        return all(isinstance(x, torch.Tensor | int | torch.SymInt | torch.Size) for x in values)

    def _numbers(self, sizes: Sequence[int | torch.SymInt]) -> list[object]:
        self.recipe.numbers += [size for size in sizes if isinstance(size, torch.SymInt)]
        return ["number" if isinstance(size, torch.SymInt) else size for size in sizes]

    def _source(self, node: Node) -> object:
        origin = self._scopes.outer(node)
        is_argument = origin.op == "placeholder" and not tensors.is_module_state(origin)
        # A float that several calls read is more likely to be one layer's activation.
        is_mask = not fake_value(node).is_floating_point() or fake_value(node).dim() == 4
        if not (is_argument or (is_mask and len(readers(origin)) > 1)):
            raise _DiffersByLayer
        self.recipe.sources.append(node)
        return "source"
