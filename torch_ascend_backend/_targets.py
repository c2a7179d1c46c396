"""Which target, if any, generates kernels for a device."""

import torch

from ._common.notices import warn_once
from .kernels.ascend.chips import find_chip
from .kernels.ascend.target import NpuTarget
from .kernels.host.target import HostTarget
from .kernels.target import BuildError, Target

_RUNS_INSTEAD = {
    "cpu": "everything on the CPU runs in eager",
    "npu": "torch_npu's own operators run instead",
}


def target_for(device: torch.device, strict: bool) -> Target | str:
    """The device's target, or why it has none. That is also a warning, or an error if `strict`."""
    target = _target_of(device)
    reason = target if isinstance(target, str) else target.unavailable()
    if reason is None:
        return target
    if device.type == "meta":  # Nothing runs there, so nothing is lost.
        return reason
    if strict:
        raise BuildError(f"no kernel can be generated: {reason}")
    runs_instead = _RUNS_INSTEAD.get(device.type, "its operators run in eager")
    warn_once(f"no kernel can be generated, so {runs_instead}: {reason}.")
    return reason


def _target_of(device: torch.device) -> Target | str:
    if device.type == "cpu":
        return HostTarget()
    if device.type == "npu":
        return _npu_target(device)
    return f"{device.type} is not a supported device"


def _npu_target(device: torch.device) -> Target | str:
    name = torch.npu.get_device_name(device.index)  # type: ignore[attr-defined]
    chip = find_chip(name)
    return NpuTarget(chip) if chip else f"{name} is not a supported chip (910B, 910_93 or 950)"
