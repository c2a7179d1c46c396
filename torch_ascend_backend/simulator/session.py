"""Starts a script under the simulator, and tells the script's process how it was started."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.simulator import capacity, installation
from torch_ascend_backend.simulator.errors import SimulatorError

DEFAULT_SOC = "Ascend910B2"

# How the command reaches its child, `stand_in.c` and `sitecustomize.py`. Not settings for users.
_PREFIX = "_TORCH_ASCEND_SIMULATED_"


def is_simulated() -> bool:
    """Whether `simulate` started this process, or one of its ancestors."""
    return f"{_PREFIX}SOC" in os.environ


def soc() -> str:
    return os.environ.get(f"{_PREFIX}SOC", DEFAULT_SOC)


def wants_interpreter() -> bool:
    """Whether this process runs under `simulate --interpret`."""
    return bool(os.environ.get(f"{_PREFIX}INTERPRET"))


def wants_final_ir() -> bool:
    """Whether this process runs under `simulate --final-ir`."""
    return bool(os.environ.get(f"{_PREFIX}FINAL_IR"))


def skips_values() -> bool:
    """Whether this process runs under `simulate --no-values`."""
    return bool(os.environ.get(f"{_PREFIX}NO_VALUES"))


def check_folder() -> Path | None:
    """Where to leave kernels, if this process runs under `simulate --check`."""
    folder = os.environ.get(f"{_PREFIX}CHECK")
    return Path(folder) if folder else None


def environment(
    soc_name: str = DEFAULT_SOC,
    interpret: bool = False,
    check_in: Path | None = None,
    *,
    cann: str | None = None,
    final_ir: bool = False,
    no_values: bool = False,
) -> dict[str, str]:
    """The environment in which any Python process is simulated."""
    installation.require_set_up(cann)
    chip, stack = find_chip(soc_name), installation.stack(cann)
    if chip and chip.is_950 and not stack.compiles_for(chip):
        raise SimulatorError(f"CANN {stack.cann} does not support the 950")
    if chip and chip.is_950 and final_ir:
        raise SimulatorError("--final-ir can run the IR of the 910B and the 910_93, not the 950's")
    settings = {
        "SOC": soc_name,
        "CORES": chip.cores if chip else 48,
        "MEMORY": capacity.device_bytes(soc_name),
        "NO_VALUES": "1" if no_values else "",
        "INTERPRET": "1" if interpret else "",
        "FINAL_IR": "1" if final_ir else "",
        "CANN": stack.cann,
        "CHECK": check_in or "",
        "FOLDER": installation.folder(),
        "SUPPORT": installation.support_site(),
    }
    packages = [Path(__file__).with_name("startup"), installation.torch_npu_site(cann)]
    packages.append(installation.triton_site(cann))
    if interpret:
        packages.append(installation.support_site())  # its numpy must win over the user's
    toolkit = installation.libraries(cann)
    return {
        # A real CANN's variables would lead torch_npu to real libraries.
        **{name: value for name, value in os.environ.items() if name != "ASCEND_CUSTOM_OPP_PATH"},
        **dict.fromkeys(("ASCEND_HOME_PATH", "ASCEND_OPP_PATH"), str(toolkit)),
        **{_PREFIX + name: str(value) for name, value in settings.items()},
        "PYTHONPATH": _prepended("PYTHONPATH", packages),
        "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", [toolkit]),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        **({"TRITON_INTERPRET": "1"} if interpret else {}),
    }


def _prepended(variable: str, folders: Sequence[Path]) -> str:
    entries = [*map(str, folders), *os.environ.get(variable, "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


def run(python_arguments: Sequence[str], simulated: dict[str, str]) -> int:
    """Run Python to its end, and give its exit status as a shell would."""
    child = subprocess.Popen([sys.executable, *python_arguments], env=simulated)
    # The terminal sends Ctrl-C to the child as well, which decides what it means.
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    terminate = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    try:
        status = child.wait()
    finally:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)
    return status if status >= 0 else 128 - status
