"""`simulate --no-values`: torch_npu checks, allocates and launches, but large tensors stay unset.

Memory that is never touched costs the host nothing, so a job of any size runs in seconds.
"""

from __future__ import annotations

import os

# How the command reaches its child. Not a setting for users.
VARIABLE = "_TORCH_ASCEND_SIMULATED_NO_VALUES"


def is_on() -> bool:
    return bool(os.environ.get(VARIABLE))


def install() -> None:
    from torch_ascend_backend.simulator import generated
    from torch_ascend_backend.simulator.no_values import host, kernels

    host.install()
    generated.HostTarget = kernels.PartialTarget  # type: ignore[misc, assignment]
