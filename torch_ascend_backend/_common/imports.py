"""Acts on a library as soon as it has been imported, without importing it."""

import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType


def after_import(package: str, callback: Callable[[ModuleType], None]) -> None:
    """`package` is a top-level package of Python source."""
    if package in sys.modules:
        callback(sys.modules[package])
        return

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            callback(module)

    class Finder:
        def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
            spec = importlib.machinery.PathFinder.find_spec(name) if name == package else None
            if spec and spec.origin:
                spec.loader = Loader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder())
