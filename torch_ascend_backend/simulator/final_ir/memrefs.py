"""The operations that make one view of memory from another. None of them touches any data.

Each function checks or decodes its statement once, and gives an *action*, which is called with the
core and the statement's operands every time that the statement is reached.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .memory import Array, Number, View, dense_strides
from .syntax import Statement

Action = Callable[..., Any]  # Gives the result, or a list if there are several.


class Addressing(Protocol):
    """What these actions need of a core."""

    buffer: Array | None

    def at_address(self, address: int, dtype: str) -> View: ...

    def integers(self, items: Sequence[str]) -> tuple[int, ...]: ...


def _pointer_cast(statement: Statement) -> Action:
    """A view at a plain address: one that was loaded from a table, or a place in the buffer."""
    if "address_space<gm>" not in statement.text:
        return _in_buffer(statement)
    _, dtype = statement.memref
    return lambda core, address, *_: core.at_address(address, dtype)


def _in_buffer(statement: Statement) -> Action:
    extents, dtype = statement.memref
    if "address_space<ub>" not in statement.text or "strided" in statement.text:
        raise statement.unknown()

    def in_buffer(core: Addressing, address: int, *sizes: int) -> View:
        unknown_sizes = iter(sizes)
        shape = tuple(next(unknown_sizes) if extent == "?" else int(extent) for extent in extents)
        return View("ub", dtype, shape, dense_strides(shape), 0, address, core.buffer)

    return in_buffer


def _view(statement: Statement) -> Action:
    """Some bytes of the buffer, as another type."""
    in_buffer = _in_buffer(statement)
    return lambda core, view, shift, *sizes: in_buffer(core, view.address + shift, *sizes)


def _retyped(statement: Statement) -> Action:
    _, dtype = statement.memref
    return lambda core, view: view._replace(dtype=dtype)


def _reinterpret_cast(statement: Statement) -> Action:
    def reinterpret(core: Addressing, view: View, *_: int) -> View:
        (offset,), shape, strides = map(core.integers, statement.lists)
        return view._replace(shape=shape, strides=strides, offset=offset)

    return reinterpret


def _subview(statement: Statement) -> Action:
    result_extents, _ = statement.memref
    kept: list[int] = []  # The result may lack some axes of size 1.
    for axis, size in enumerate(statement.lists[1]):
        extent = "?" if size.startswith("%") else size
        if len(kept) < len(result_extents) and result_extents[len(kept)] == extent:
            kept.append(axis)
    if len(kept) != len(result_extents):
        raise statement.unknown()

    def subview(core: Addressing, view: View, *_: int) -> View:
        starts, sizes, steps = map(core.integers, statement.lists)
        shape = tuple(sizes[axis] for axis in kept)
        strides = tuple(view.strides[axis] * steps[axis] for axis in kept)
        return view.element(starts)._replace(shape=shape, strides=strides)

    return subview


def _collapse_shape(statement: Statement) -> Action:
    groups = [list(map(int, group)) for group in statement.lists if group]

    def collapse(core: Addressing, view: View) -> View:
        shape = []
        strides = []
        for group in groups:
            shape.append(math.prod(view.shape[axis] for axis in group))
            # The stride of an axis of size 1 means nothing.
            long_axes = [axis for axis in group if view.shape[axis] > 1] or group
            strides.append(view.strides[long_axes[-1]])
        return view._replace(shape=tuple(shape), strides=tuple(strides))

    return collapse


def _expand_shape(statement: Statement) -> Action:
    *groups, sizes = statement.lists

    def expand(core: Addressing, view: View, *_: int) -> View:
        shape = core.integers(sizes)
        strides: list[int] = []
        for group, stride in zip(groups, view.strides):
            strides += dense_strides(tuple(shape[int(axis)] for axis in group), stride)
        return view._replace(shape=shape, strides=tuple(strides) or dense_strides(shape))

    return expand


def _strided_metadata(statement: Statement) -> Action:
    def metadata(core: Addressing, view: View) -> list[View | Number]:
        base = view._replace(shape=(), strides=(), offset=0)
        return [base, view.offset, *view.shape, *view.strides]

    return metadata


def _dim(statement: Statement) -> Action:
    return lambda core, view, axis: view.shape[axis]


ACTIONS: dict[str, Callable[[Statement], Action]] = {
    "hivm.hir.pointer_cast": _pointer_cast,
    "hivm.hir.bitcast": _retyped,
    "memref.cast": _retyped,
    "memref.view": _view,
    "memref.reinterpret_cast": _reinterpret_cast,
    "memref.subview": _subview,
    "memref.collapse_shape": _collapse_shape,
    "memref.expand_shape": _expand_shape,
    "memref.extract_strided_metadata": _strided_metadata,
    "memref.dim": _dim,
}
