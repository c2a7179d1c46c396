"""Where the generated function finds the value of each symbolic size."""

from collections.abc import Iterable

import sympy
import torch
from torch.fx import Graph, Node

from ...kernels.ir import Size
from .nodes import is_tensor, offset_of, shape_of, size_of, strides_of, traced


def exposed_by(node: Node) -> dict[sympy.Symbol, str]:
    """The symbols that can be read off the node's value, each with a template that does so."""
    value, found = traced(node), []
    if isinstance(value, torch.SymInt):
        found = [(size_of(value), "{}")]
    elif is_tensor(node):
        found = [(size, f"{{}}.size({dim})") for dim, size in enumerate(shape_of(node))]
        found += [(step, f"{{}}.stride({dim})") for dim, step in enumerate(strides_of(node))]
        found.append((offset_of(node), "{}.storage_offset()"))
    return {size: how for size, how in reversed(found) if isinstance(size, sympy.Symbol)}


def symbols_in(sizes: Iterable[Size]) -> set[sympy.Symbol]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


def symbols_of(node: Node) -> set[sympy.Symbol]:
    """The symbols in the node's shape and strides, or in its value if that is a size."""
    if isinstance(value := traced(node), torch.SymInt):
        return symbols_in([size_of(value)])
    return symbols_in([*shape_of(node), *strides_of(node)]) if is_tensor(node) else set()


def measurable_in(graph: Graph) -> set[sympy.Symbol]:
    """The symbols whose values the graph is given or finds; a new node may use only these.

    There can be others: DDP hands a piece of a graph `[s0 * s1, 8]` with neither `s0` nor `s1`.
    """
    finders = [node for node in graph.nodes if node.meta.get("unbacked_bindings")]
    sources = [*graph.find_nodes(op="placeholder"), *finders]
    return {symbol for node in sources for symbol in exposed_by(node)}
