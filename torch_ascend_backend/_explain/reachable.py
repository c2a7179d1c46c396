"""Finds the objects that a function can reach, which are those that it could change."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterator

from torch import Tensor

_MAX_OBJECTS = 200_000


def reachable_from(root: object) -> Iterator[object]:
    """What `root` holds in containers, attributes, closures and the globals that its code names."""
    seen: dict[int, object] = {}
    pending = collections.deque([root])
    while pending and len(seen) < _MAX_OBJECTS:
        item = pending.popleft()
        is_leaf = isinstance(item, str | int | float | type | types.ModuleType)
        if not is_leaf and id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending += _held_by(item)


def _held_by(item: object) -> list[object]:
    if isinstance(item, Tensor):
        return []
    if isinstance(item, dict):
        return [*item.keys(), *item.values()]
    if isinstance(item, list | tuple | set | collections.deque):
        return list(item)
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        if wrapped := getattr(item, "__wrapped__", None):
            return [wrapped]
        if item.__globals__.get("__name__", "").partition(".")[0] == "torch":
            return []
        held = [item.__globals__.get(name) for name in _names_in(item.__code__)]
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                held.append(cell.cell_contents)
        return [*held, item.__defaults__, item.__kwdefaults__]
    return list(getattr(item, "__dict__", {}).values())


def _names_in(code: types.CodeType) -> list[str]:
    inner = [value for value in code.co_consts if isinstance(value, types.CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_in(nested))]
