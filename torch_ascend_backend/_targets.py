"""Which target, if any, generates kernels for a device."""

import torch

from .kernels.ascend.chips import find_chip
from .kernels.ascend.target import NpuTarget
from .kernels.host.target import HostTarget
from .kernels.notices import warn_once
from .kernels.target import BuildError, Target


def target_for(device: torch.device, strict: bool) -> Target | str:
    """The device's target, or why it has none."""
    target: Target | str = f"{device.type} is not a supported device"
    runs_instead = "its operators run in eager"
    if device.type == "cpu":
        target, runs_instead = HostTarget(), "everything on the CPU runs in eager"
    elif device.type == "npu":
        target, runs_instead = _npu_target(device), "torch_npu's own operators run instead"
    if (reason := target if isinstance(target, str) else target.unavailable()) is None:
        return target
    if device.type != "meta":
        if strict:
            raise BuildError(f"no kernel can be generated: {reason}")
        warn_once(f"no kernel can be generated, so {runs_instead}: {reason}.")
    return reason


def _npu_target(device: torch.device) -> Target | str:
    name = torch.npu.get_device_name(device.index)  # type: ignore[attr-defined]
    chip = find_chip(name)
    return NpuTarget(chip) if chip else f"{name} is not a supported chip (910B, 910_93 or 950)"
