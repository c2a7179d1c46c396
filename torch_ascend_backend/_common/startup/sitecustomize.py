"""Calls the `start()` of some of our modules, as soon as this process has imported torch.

Python imports this file at startup, because `children.after_torch` puts its folder on PYTHONPATH.
A process that never imports torch is left alone.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


class _StartingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        # A child may be the Python of another environment, which does not have this package.
        if importlib.util.find_spec("torch_ascend_backend") is None:
            return
        for name in os.environ.get("ASCEND_BACKEND_AFTER_TORCH", "").split():
            importlib.import_module(name).start()


class _TorchFinder:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec and spec.origin:
            spec.loader = _StartingLoader(name, spec.origin)
        return spec


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first file of this name, so each hands on to the next."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    hidden = importlib.machinery.PathFinder.find_spec(__name__, later)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchFinder())
    _run_hidden_sitecustomize()
