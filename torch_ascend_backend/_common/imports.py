"""Acts on a library as soon as it has been imported, without importing it."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType

Callback = Callable[[ModuleType], None]

_waiting: dict[str, list[Callback]] = {}  # By package.


def after_import(package: str, callback: Callback) -> None:
    """`package` is a top-level package of Python source."""
    if package in sys.modules:
        callback(sys.modules[package])
        return
    _waiting.setdefault(package, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for callback in _waiting[self.name]:
            callback(module)


class _Finder:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


_finder = _Finder()
