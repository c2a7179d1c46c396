"""Puts a Python kernel in front of torch_npu's, and keeps a way to call the one behind."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from torch._ops import OpOverload

from . import installation
from .errors import SimulatorError

Kernel = Callable[..., object]

# `torch.library.get_kernel` came with torch 2.9, so dropping older releases retires this C++. It
# registers a kernel again, under a dispatch key that no tensor has.
# An operator such as `copy_` is replaced on the NPU and on the CPU, so each needs a key.
_SPARE_FOR_NPU = "TESTING_ONLY_GenericWrapper"
_SPARE_FOR_CPU = "TESTING_ONLY_GenericMode"
_SET_ASIDE = """
#include <ATen/core/dispatch/Dispatcher.h>
extern "C" void set_aside(const char *name, const char *overload, const char *key,
                          const char *spare) {
    auto &dispatcher = c10::Dispatcher::singleton();
    auto op = dispatcher.findSchemaOrThrow(name, overload);
    auto kernel = op.operatorDef_->op.lookup(c10::DispatchKeySet(c10::parseDispatchKey(key)));
    new auto(dispatcher.registerImpl(op.operator_name(), c10::parseDispatchKey(spare),
                                     kernel, std::nullopt, nullptr, "the simulator"));
}
"""


def kernel_of(op: OpOverload, key: str) -> Kernel:
    """Today's kernel, whatever replaces it. It takes the dispatch keys, then the arguments."""
    if hasattr(torch.library, "get_kernel"):
        return torch.library.get_kernel(op, key).call_boxed
    spare_name = _SPARE_FOR_CPU if key == "CPU" else _SPARE_FOR_NPU
    names = op._schema.name, op._schema.overload_name, key, spare_name
    _helper().set_aside(*(name.encode() for name in names))
    spare = torch._C._parse_dispatch_key(spare_name)
    return lambda keys, /, *args, **kwargs: op.redispatch(keys.add(spare), *args, **kwargs)


def replace(library: torch.library.Library, op: OpOverload, key: str, kernel: Kernel) -> None:
    # What `allow_override` does, which torch 2.7 lacks.
    torch.library._impls.discard(f"{library.ns}/{op.name().partition('::')[2]}/{key}")
    library.impl(op, kernel, key, with_keyset=True)


@functools.cache
def _helper() -> ctypes.CDLL:
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(f"{home} {torch.__version__} {_SET_ASIDE}".encode()).hexdigest()[:12]
    folder = installation.folder() / f"dispatch-{digest}"

    def build(into: Path) -> None:
        command = [
            *shlex.split(os.environ.get("CXX") or "c++"),
            *("-std=c++17", "-shared", "-fPIC", "-w"),
            "-fno-access-control",  # The table of kernels is private.
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            f"-I{home / 'include'}",
            *("-x", "c++", "-"),
            *(f"-L{home / 'lib'}", "-ltorch_cpu", "-lc10"),
            *("-o", str(into / "helper.so")),
        ]
        try:
            subprocess.run(command, input=_SET_ASIDE, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SimulatorError("before torch 2.9 the simulator needs g++, or CXX") from error

    installation.make_once(folder, build)
    return ctypes.CDLL(str(folder / "helper.so"))
