"""The private folder that holds Huawei's wheels and the stand-in libraries.

Each part is made under a temporary name and renamed when whole, so a part that exists is complete.
"""

import contextlib
import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from .._common.cache import cache_root
from ..kernels.ascend import stacks
from . import gpu_builds, stand_in
from .errors import SimulatorError

# Those whose compiler is published by itself.
CANN_RELEASES = tuple(stack.cann for stack in stacks.STACKS if stack.compiler)
DEFAULT_CANN = CANN_RELEASES[-1]
# Stands in for a stack's own triton-ascend, since not every index has the later ones.
_COMMON_TRITON = "3.2.0"
_COMMON_TRITON_HAS_WHEEL = sys.version_info < (3, 12)
# What the wheels import. Triton's interpreter breaks on numpy 2.4.
_SUPPORT_WHEELS = ("numpy<2.4", "pybind11", "pyyaml", "setuptools")
NEEDS_LINUX = "the simulator needs Linux, as Huawei's wheels do: use a Linux container or machine"
_WITHOUT_TRITON = (
    "--check, --interpret and --final-ir need triton-ascend, which could not be installed for "
    f"Python {sys.version_info.major}.{sys.version_info.minor}: use Python 3.10 or 3.11 for them"
)
WORKER = Path(__file__).parent / "compiler" / "huawei_compiler_worker.py"


def folder() -> Path:
    """One for each Python version and processor, since home directories are often shared."""
    if inherited := os.environ.get("_TORCH_ASCEND_SIMULATED_FOLDER"):
        return Path(inherited)  # a simulated script may move its kernel cache
    return cache_root() / "simulator" / f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"


def stack(cann: str | None = None) -> stacks.Stack:
    """That release's stack. By default, the one under which this process is simulated."""
    cann = cann or os.environ.get("_TORCH_ASCEND_SIMULATED_CANN") or DEFAULT_CANN
    found = stacks.find_stack(cann)
    if found is None or found.compiler is None:
        raise SimulatorError(f"the simulator has CANN {', '.join(CANN_RELEASES)}, not {cann}")
    return found


def _torch_npu_version(cann: str | None) -> str:
    """torch_npu must fit torch, so it is another stack's if this one has none that does."""
    torch = stacks.installed("torch")
    if torch is None:
        raise SimulatorError(f"torch is not installed: run `{stacks.TORCH_INSTALL_COMMAND}`")
    for candidate in (stack(cann), *stacks.STACKS):
        if fitting := candidate.torch_npu_for(torch):
            return fitting
    return stacks.first_torch_npu_for(torch)  # It may be newer than the table.


def _triton_version(cann: str | None) -> str:
    matched = stack(cann).triton
    is_installed = (folder() / f"triton-ascend-{matched}").is_dir()
    return matched if matched and is_installed else _COMMON_TRITON


def torch_npu_site(cann: str | None = None) -> Path:
    return folder() / f"torch-npu-{_torch_npu_version(cann)}"


def triton_site(cann: str | None = None) -> Path:
    return folder() / f"triton-ascend-{_triton_version(cann)}"


def compiler_site(cann: str | None = None) -> Path:
    return folder() / f"ascendnpu-ir-{stack(cann).compiler}"


def support_site() -> Path:
    return folder() / "support"


def describe(cann: str | None = None) -> str:
    """The parts that are used, and which of them are not that stack's own."""
    wanted = stack(cann)
    triton = _triton_version(cann)
    torch_npu = _torch_npu_version(cann)
    if not _can_have_compiler(cann):
        return f"torch_npu {torch_npu}, with kernels run as C: this Python has no triton-ascend."

    mixed = []
    if triton != wanted.triton:
        mixed.append(f"its triton-ascend {wanted.triton} could not be installed")
    if torch_npu not in wanted.torch_npu:
        mixed.append(f"it has no torch_npu for torch {stacks.dotted(torch_npu)}")
    parts = f"compiler {wanted.compiler}, triton-ascend {triton}, torch_npu {torch_npu}"
    verdict = f"Mixed, because {' and '.join(mixed)}." if mixed else "A matched set."
    return f"CANN {wanted.cann}: {parts}. {verdict}"


def _can_have_compiler(cann: str | None) -> bool:
    return _COMMON_TRITON_HAS_WHEEL or triton_site(cann).is_dir()


def has_compiler(cann: str | None = None) -> bool:
    """Whether triton-ascend and Huawei's compiler are there. Counts and values need neither."""
    return triton_site(cann).is_dir() and compiler_site(cann).is_dir()


def is_set_up(cann: str | None = None) -> bool:
    if sys.platform != "linux":
        return False
    has_torch_npu = torch_npu_site(cann).is_dir() and support_site().is_dir()
    return has_torch_npu and (has_compiler(cann) or not _can_have_compiler(cann))


def require_set_up(cann: str | None = None) -> None:
    _require_linux()
    if not is_set_up(cann):
        flag = "" if stack(cann).cann == DEFAULT_CANN else f" --cann {stack(cann).cann}"
        remedy = f"run `ascend-backend simulate --setup{flag}`"
        raise SimulatorError(f"the simulator is not set up: {remedy}")


def require_compiler(cann: str | None = None) -> None:
    require_set_up(cann)
    if not has_compiler(cann):
        raise SimulatorError(_WITHOUT_TRITON)


def _require_linux() -> None:
    if sys.platform != "linux":
        raise SimulatorError(NEEDS_LINUX)


def set_up(cann: str | None = None) -> Path:
    """Fetch and build whatever is missing, and return the folder."""
    _require_linux()
    make_once(torch_npu_site(cann), partial(_install_torch_npu, _torch_npu_version(cann)))
    make_once(support_site(), partial(_pip, _SUPPORT_WHEELS))
    libraries(cann)
    gpu_build_library()

    matched = stack(cann).triton
    if matched and matched != _COMMON_TRITON:
        with contextlib.suppress(SimulatorError):
            make_once(folder() / f"triton-ascend-{matched}", partial(_try_triton, matched))
    if _can_have_compiler(cann):
        make_once(triton_site(cann), partial(_pip, [f"triton-ascend=={_COMMON_TRITON}"]))
        make_once(compiler_site(cann), partial(_pip, [f"ascendnpu-ir=={stack(cann).compiler}"]))
    return folder()


def _install_torch_npu(version: str, target: Path) -> None:
    try:
        # Compiled now, or Python 3.12 prints pages of warnings about its docstrings at import.
        _pip([f"torch-npu=={version}"], target, to_bytecode=True)
    except SimulatorError as error:
        if stacks.stack_of_torch_npu(version):
            raise
        remedy = f"If this torch has no torch_npu yet, run `{stacks.TORCH_INSTALL_COMMAND}`."
        raise SimulatorError(f"{error} {remedy}") from None


def _try_triton(version: str, target: Path) -> None:
    """Install a release that the index may lack, and keep it only if it can lower a kernel."""
    _pip((f"triton-ascend=={version}",), target, output=subprocess.DEVNULL)
    trial = [*worker_command(target), "--try-front-end"]
    if subprocess.run(trial, capture_output=True, env=worker_environment()).returncode:
        raise SimulatorError(f"triton-ascend {version} does not run without CANN")


def worker_command(triton: Path) -> list[str]:
    # Isolated, with no site-packages: the user's own triton and torch stay out of reach.
    return [sys.executable, "-I", "-S", str(WORKER), str(triton), str(support_site())]


def worker_environment() -> dict[str, str]:
    """Triton's switches, its interpreter above all, would change what is compiled."""
    switches = ("TRITON_", "MLIR_")
    return {name: value for name, value in os.environ.items() if not name.startswith(switches)}


def libraries(cann: str | None = None) -> Path:
    """The stand-in libraries' folder, rebuilt here if this package has changed since setup."""
    built = folder() / f"lib-{_torch_npu_version(cann)}-{stand_in.fingerprint()}"
    make_once(built, partial(stand_in.build, torch_npu_site(cann) / "torch_npu"))
    return built


def gpu_build_library() -> Path | None:
    """The folder of the library that a CUDA build of torch needs, if this torch does."""
    if not gpu_builds.needs_library():
        return None
    built = folder() / f"gpu-build-{gpu_builds.fingerprint()}"
    make_once(built, gpu_builds.build)
    return built


def make_once(part: Path, make: Callable[[Path], None]) -> None:
    """Have `make` fill a folder that then becomes `part`, unless another process has done so."""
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


def _pip(
    requirements: Sequence[str], target: Path, output: int | None = None, to_bytecode: bool = False
) -> None:
    if importlib.util.find_spec("pip") is None:
        raise SimulatorError(f"setup needs pip: run `{sys.executable} -m ensurepip`")
    print(f"Installing {' '.join(requirements)}", file=sys.stderr, flush=True)
    # `--no-deps` keeps a second torch out. `--no-user` overrides a `user = true` in pip.conf.
    options = ["--quiet", "--no-deps", "--no-user", "--only-binary=:all:"]
    options.append("--compile" if to_bytecode else "--no-compile")
    command = [sys.executable, "-m", "pip", "install", *options, "--target", str(target)]
    if subprocess.run([*command, *requirements], stdout=output, stderr=output).returncode:
        raise SimulatorError(
            f"pip could not install {' '.join(requirements)}. Huawei's wheels exist only for "
            "Linux and for some releases of Python and torch; pip's own settings pick the mirror."
        )
