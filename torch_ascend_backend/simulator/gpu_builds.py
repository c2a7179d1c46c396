"""What torch_npu needs in order to load beside a build of torch for GPUs, as PyPI's is on Linux."""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .errors import SimulatorError

_SOURCE = Path(__file__).with_name("allocator_keys.cpp")
_LIBRARY = "liballocator_keys.so"
_GET_KEYS = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"


def _torch_libraries() -> Path:
    """Found without importing torch."""
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin if spec and spec.origin else "").with_name("lib")


def _c10(mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    return ctypes.CDLL(str(_torch_libraries() / "libc10.so"), mode)


def is_gpu_build() -> bool:
    return any((_torch_libraries() / f"libc10_{kind}.so").exists() for kind in ("cuda", "hip"))


def needs_library() -> bool:
    """Whether it exports its list of the allocators' settings. Older releases share no list."""
    return is_gpu_build() and hasattr(_c10(), _GET_KEYS)


def fingerprint() -> str:
    return hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]


def build(into: Path) -> None:
    # Its one undefined symbol is found when it loads, so it serves every torch.
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = ["-std=c++17", "-shared", "-fPIC"]
    try:
        subprocess.run([*compiler, *flags, str(_SOURCE), "-o", str(into / _LIBRARY)], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SimulatorError(
            "with a CUDA build of torch the simulator needs a C++ compiler: install g++, or set CXX"
        ) from error


def hide_gpus() -> None:
    """torch_npu refuses to load if it sees a GPU, and libraries would choose the GPU anyway.

    It holds for good: CUDA reads the variable once, and child processes inherit it.
    """
    if is_gpu_build():
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")


@contextlib.contextmanager
def allocator_keys_set_aside(built: Path) -> Iterator[None]:
    """`allocator_keys.cpp` says why. `built` is the folder that `build` was given."""
    _c10(ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(str(built / _LIBRARY))
    library.set_keys_aside()
    try:
        yield
    finally:
        library.restore_keys()
