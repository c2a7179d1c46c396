"""Starts the simulator once torch_npu has been imported, whichever way that comes about.

Python imports this file at startup, because `simulate` puts its folder on PYTHONPATH. So scripts
run as Python itself runs them, and the processes that they start are simulated too.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _SimulatedLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from torch_ascend_backend.simulator.activation import loading_torch_npu

        with loading_torch_npu(self.path):
            super().exec_module(module)


class _TorchNpuFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec and spec.origin:
            spec.loader = _SimulatedLoader(name, spec.origin)
        return spec


def _run_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    # Last, so that these only fill in for packages that the user lacks.
    sys.path.append(os.environ.get("_TORCH_ASCEND_SIMULATED_SUPPORT", os.devnull))
    sys.meta_path.insert(0, _TorchNpuFinder())
    _run_hidden_sitecustomize()
