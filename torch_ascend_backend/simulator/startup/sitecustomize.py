"""Starts the simulator once torch_npu has been imported, whichever way that comes about.

Python imports this file at startup, because `simulate` puts its folder on PYTHONPATH. So scripts
run as Python itself runs them, and the processes that they start are simulated too.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


class _SimulatedLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from torch_ascend_backend.simulator.activation import load_torch_npu

        load_torch_npu(functools.partial(super().exec_module, module), self.path)


class _TorchNpuFinder:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec and spec.origin:
            spec.loader = _SimulatedLoader(name, spec.origin)
        return spec


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first file of this name, so each hands on to the next."""
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    hidden = importlib.machinery.PathFinder.find_spec(__name__, later)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    # Last, so that these only fill in for packages that the user lacks.
    sys.path.append(os.environ.get("_TORCH_ASCEND_SIMULATED_SUPPORT", os.devnull))
    sys.meta_path.insert(0, _TorchNpuFinder())
    _run_hidden_sitecustomize()
