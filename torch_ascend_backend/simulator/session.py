"""Starts a script under the simulator, and tells the script's process how it was started."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..kernels.ascend.chips import find_chip
from . import installation
from .errors import SimulatorError

DEFAULT_SOC = "Ascend910B2"

# How the command reaches its child, `stand_in.c` and `sitecustomize.py`. Not settings for users.
_PREFIX = "_TORCH_ASCEND_SIMULATED_"
MEMORY_VARIABLE = f"{_PREFIX}MEMORY"  # In bytes.
# The chips whose memory is not 64 GiB, from the platform files of CANN's runtime (hicann/runtime).
_GIBIBYTES = {
    16: "950DT_950y",
    24: "950DT_950x 950PR_950z",
    32: "910A 910B 910ProA 910ProB 910PremiumA 910B4 910_9363",
    56: "950DT_9578 950DT_9588",
    84: "950DT_9574 950DT_9577 950DT_9584 950DT_9587 950PR_957c",
    96: "950DT_9572 950DT_9575 950DT_9582 950DT_9582x 950DT_9585 950DT_9592 950DT_9595 "
    "950DT_95A2 950PR_957d",
    112: "950PR_957b 950PR_957bx 950PR_958b",
    126: "950DT_9573 950DT_9583",
    128: "950PR_9579 950PR_9589 950PR_9599",
    144: "950DT_9571 950DT_9581 950DT_9581x 950DT_9591 950DT_95A1",
}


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
    soc_name: str = DEFAULT_SOC, mode: str = "", cann: str | None = None, check_in: str = ""
) -> dict[str, str]:
    """The environment in which any Python process is simulated."""
    installation.require_set_up(cann)
    chip, stack = find_chip(soc_name), installation.stack(cann)
    if chip and chip.is_950 and not stack.compiles_for(chip):
        raise SimulatorError(f"CANN {stack.cann} does not support the 950")
    if chip and chip.is_950 and mode == "final-ir":
        raise SimulatorError("--final-ir can run the IR of the 910B and the 910_93, not the 950's")
    model = soc_name.removeprefix("Ascend")
    gibibytes = next((size for size, own in _GIBIBYTES.items() if model in own.split()), 64)
    settings = {"SOC": soc_name, "CORES": chip.cores if chip else 48, "MEMORY": gibibytes << 30}
    settings |= {"MODE": mode, "CANN": stack.cann, "CHECK": check_in}
    settings |= {"FOLDER": installation.folder(), "SUPPORT": installation.support_site()}
    sites = installation.torch_npu_site(cann), installation.triton_site(cann)
    packages = [Path(__file__).with_name("startup"), *sites]
    if interpret := mode == "interpret":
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
