"""The environment that simulates a command, and how its processes read their settings from it."""

import os
from pathlib import Path

from .._common.children import prepended
from ..kernels.ascend.chips import find_chip, memory_bytes
from . import installation
from .errors import SimulatorError

DEFAULT_SOC = "Ascend910B2"
DEFAULT_DEVICES = 2

# How the command reaches its child, `stand_in.c` and `sitecustomize.py`. Not settings for users.
_PREFIX = "_TORCH_ASCEND_SIMULATED_"
MEMORY_VARIABLE = f"{_PREFIX}MEMORY"  # In bytes.


def is_simulated() -> bool:
    """Whether `simulate` started this process, or one of its ancestors."""
    return f"{_PREFIX}SOC" in os.environ


def soc() -> str:
    return os.environ.get(f"{_PREFIX}SOC", DEFAULT_SOC)


def mode() -> str:
    """The flag of `simulate` that says how kernels run: "interpret", "final-ir" or "no-values"."""
    return os.environ.get(f"{_PREFIX}MODE", "")


def check_folder() -> Path | None:
    """Where to leave kernels, if this process runs under `simulate --check`."""
    folder = os.environ.get(f"{_PREFIX}CHECK")
    return Path(folder) if folder else None


def environment(
    soc_name: str = DEFAULT_SOC,
    mode: str = "",
    cann: str | None = None,
    check_in: str = "",
    devices: int = DEFAULT_DEVICES,
) -> dict[str, str]:
    """The environment in which any Python process is simulated."""
    installation.require_set_up(cann)
    if check_in or mode in ("interpret", "final-ir"):
        installation.require_compiler(cann)
    installation.gpu_build_library()  # If it cannot be built, that is said here and only once.
    chip = find_chip(soc_name)
    stack = installation.stack(cann)
    if chip and chip.is_950 and not stack.compiles_for(chip):
        raise SimulatorError(f"CANN {stack.cann} does not support the 950")
    if chip and chip.is_950 and mode == "final-ir":
        raise SimulatorError("--final-ir can run the IR of the 910B and the 910_93, not the 950's")

    settings = {
        "SOC": soc_name,
        "DEVICES": devices,
        "CORES": chip.cores if chip else 48,
        "MEMORY": memory_bytes(soc_name),
        "MODE": mode,
        "CANN": stack.cann,
        "CHECK": check_in,
        "FOLDER": installation.folder(),
        "SUPPORT": installation.support_site(),
    }
    simulated = dict(os.environ)
    simulated |= {_PREFIX + name: str(value) for name, value in settings.items()}

    packages = [
        Path(__file__).with_name("startup"),
        installation.torch_npu_site(cann),
        installation.triton_site(cann),
    ]
    if mode == "interpret":
        packages.append(installation.support_site())  # Its numpy must win over the user's.
        simulated["TRITON_INTERPRET"] = "1"
    simulated["PYTHONPATH"] = prepended(packages, os.environ.get("PYTHONPATH", ""))
    simulated["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "1"

    # A real CANN's variables would lead torch_npu to real libraries.
    toolkit = installation.libraries(cann)
    simulated.pop("ASCEND_CUSTOM_OPP_PATH", None)
    simulated["ASCEND_HOME_PATH"] = str(toolkit)
    simulated["ASCEND_OPP_PATH"] = str(toolkit)
    simulated["LD_LIBRARY_PATH"] = prepended([toolkit], os.environ.get("LD_LIBRARY_PATH", ""))
    return simulated
