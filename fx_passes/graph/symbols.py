"""Where the generated function finds the value of each symbolic size."""

from collections.abc import Iterable

import sympy
import torch
from torch.fx import Graph, Node

from ...kernels.ir import Size
from .nodes import fake_value, is_tensor, offset_of, shape_of, size_of, strides_of


def exposed_by(node: Node) -> dict[sympy.Symbol, str]:
    """The symbols that can be read off the node's value, each with a template that does so.

    A tensor of shape `[s0, 8]` gives `{s0: "{}.size(0)"}`.
    """
    value = fake_value(node)
    found: list[tuple[Size, str]] = []
    if isinstance(value, torch.SymInt):
        found.append((size_of(value), "{}"))
    elif is_tensor(node):
        for dim, size in enumerate(shape_of(node)):
            found.append((size, f"{{}}.size({dim})"))
        for dim, stride in enumerate(strides_of(node)):
            found.append((stride, f"{{}}.stride({dim})"))
        found.append((offset_of(node), "{}.storage_offset()"))
    # Reversed, so that the first place wins: a size can be trusted more than a stride.
    return {size: template for size, template in reversed(found) if isinstance(size, sympy.Symbol)}


def symbols_in(sizes: Iterable[Size]) -> set[sympy.Symbol]:
    symbols: set[sympy.Symbol] = set()
    for size in sizes:
        if not isinstance(size, int):
            symbols |= size.free_symbols
    return symbols


def symbols_of(node: Node) -> set[sympy.Symbol]:
    """The symbols in the node's shape and strides, or in its value if that is a size."""
    value = fake_value(node)
    if isinstance(value, torch.SymInt):
        return symbols_in([size_of(value)])
    if is_tensor(node):
        return symbols_in([*shape_of(node), *strides_of(node)])
    return set()


def measurable_in(graph: Graph) -> set[sympy.Symbol]:
    """The symbols whose values the graph is given or finds; a new node may use only these.

    There can be others: DDP hands a piece of a graph `[s0 * s1, 8]` with neither `s0` nor `s1`.
    """
    # These find a size that depends on data, as `nonzero` does.
    finders = [node for node in graph.nodes if node.meta.get("unbacked_bindings")]
    sources = [*graph.find_nodes(op="placeholder"), *finders]
    return {symbol for node in sources for symbol in exposed_by(node)}
