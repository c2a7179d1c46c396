"""The private folder that holds Huawei's wheels and the stand-in libraries.

Each part is made under a temporary name and renamed when whole, so a part that exists is complete.
"""

from __future__ import annotations

import fcntl
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch_ascend_backend.kernels.cache import cache_root
from torch_ascend_backend.simulator import stand_in
from torch_ascend_backend.simulator.errors import SimulatorError

COMPILER_WHEELS = ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0")
# What the wheels import. Triton's interpreter breaks on numpy 2.4.
_SUPPORT_WHEELS = ("numpy<2.4", "pybind11", "pyyaml", "setuptools")


def folder() -> Path:
    """One for each Python version and processor, since home directories are often shared."""
    if inherited := os.environ.get("_TORCH_ASCEND_SIMULATED_FOLDER"):
        return Path(inherited)  # a simulated script may move its kernel cache
    return cache_root() / "simulator" / f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"


def torch_release() -> str:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise SimulatorError("torch is not installed: run `pip install torch`") from None
    return re.split(r"[^\d.]", version)[0].rstrip(".")


def torch_npu_site() -> Path:
    return folder() / f"torch-npu-{torch_release()}"


def compiler_site() -> Path:
    """Holds the packages `triton` and `ascendnpuir`."""
    return folder() / "-".join(wheel.replace("==", "-") for wheel in COMPILER_WHEELS)


def support_site() -> Path:
    return folder() / "support"


def is_set_up() -> bool:
    return all(site.is_dir() for site in (torch_npu_site(), compiler_site(), support_site()))


def require_set_up() -> None:
    if not is_set_up():
        raise SimulatorError("the simulator is not set up: run `ascend-backend simulate --setup`")


def set_up() -> Path:
    """Fetch and build whatever is missing, and return the folder."""
    wheels = {
        torch_npu_site(): (f"torch-npu=={torch_release()}.*",),
        compiler_site(): COMPILER_WHEELS,
        support_site(): _SUPPORT_WHEELS,
    }
    for site, requirements in wheels.items():
        _make_once(site, partial(_pip_install, requirements))
    libraries()
    return folder()


def libraries() -> Path:
    """The stand-in libraries' folder, rebuilt here if this package has changed since setup."""
    built = folder() / f"lib-{torch_release()}-{stand_in.fingerprint()}"
    _make_once(built, partial(stand_in.build, torch_npu_site() / "torch_npu"))
    return built


def _make_once(part: Path, make: Callable[[Path], None]) -> None:
    if part.is_dir():
        return
    part.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (part.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if part.is_dir():
            return
        for abandoned in part.parent.glob("partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # A fresh name, because the pip of a killed setup may still be writing to the last one.
        staging = Path(tempfile.mkdtemp(prefix="partial-", dir=part.parent))
        try:
            make(staging)
            staging.rename(part)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _pip_install(requirements: tuple[str, ...], target: Path) -> None:
    if importlib.util.find_spec("pip") is None:
        raise SimulatorError(f"setup needs pip: run `{sys.executable} -m ensurepip`")
    print(f"Installing {' '.join(requirements)}", file=sys.stderr, flush=True)
    # `--no-deps` keeps a second torch out. `--no-user` overrides a `user = true` in pip.conf.
    options = ["--quiet", "--no-deps", "--no-user", "--no-compile", "--only-binary=:all:"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", str(target)]
    if subprocess.run([*command, *requirements]).returncode:
        raise SimulatorError(
            f"pip could not install {' '.join(requirements)}. Huawei's wheels exist only for "
            "Linux and for some releases of Python and torch; pip's own settings pick the mirror."
        )
