"""`torch.compile(model, backend="ascend")`, and what goes with it.

Only the names in `__all__` are public. They load on first use, so that the command line starts even
where `import torch` fails.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._explain.run import explain
    from ._optimize.model import optimize
    from ._tiles.api import assemble, reshape, valid_shape, view
    from .fx_passes.ops.tile_algebra import ValidShapeError

_MODULES = {
    "explain": "_explain.run",
    "optimize": "_optimize.model",
    "ValidShapeError": "fx_passes.ops.tile_algebra",
    **dict.fromkeys(("assemble", "reshape", "valid_shape", "view"), "_tiles.api"),
}
__all__ = ["ValidShapeError", "assemble", "explain", "optimize", "reshape", "valid_shape", "view"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    return globals()[name]


# After `import torch`, importing this package is enough to register `torch.ops.ascend`.
if "torch" in sys.modules:
    importlib.import_module(".fx_passes.ops.softmax_grad", __name__)
