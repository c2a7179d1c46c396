"""Builds the libraries that torch_npu loads in place of CANN's."""

from __future__ import annotations

import hashlib
import mmap
import os
import re
import shlex
import subprocess
from pathlib import Path

from torch_ascend_backend.simulator.errors import SimulatorError

_SOURCE = Path(__file__).with_name("stand_in.c")

# torch_npu links or opens these too. Each only forwards to libascendcl, which has every symbol.
_FORWARDERS = "hccl acl_op_compiler ge_runner graph acl_tdt_channel opapi nnopbase"

# With synchronous launches over host memory, these have nothing to do.
_SUCCEED = """
    aclInit aclFinalize aclAppLog aclSetCompileopt aclrtResetDevice aclrtSetSysParamOpt
    aclrtCtxSetSysParamOpt aclrtGetLastError aclrtPeekAtLastError aclrtSetDeviceSatMode
    aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout aclrtSetStreamFailureMode
    aclrtSetStreamOverflowSwitch aclrtDestroyStream aclrtDestroyStreamForce aclrtResetEvent
    aclrtSynchronizeEvent aclrtDeviceEnablePeerAccess aclmdlRICaptureThreadExchangeMode
    aclmdlRIDestroy aclmdlRIExecuteAsync aclrtSetStreamAttribute HcclSetConfig
"""
_DESCRIBES_OPERANDS = re.compile(r"Msprof|aclop(Set|Destroy)Attr|acl(Set|Get|Destroy)(Tensor|Data)")
_OPERAND_KINDS = "Tensor TensorList Scalar ScalarList IntArray FloatArray BoolArray"
_OPAQUE_HANDLES = "aclCreateTensorDesc aclCreateDataBuffer aclopCreateAttr"


def fingerprint() -> str:
    """Changes whenever the libraries must be built again."""
    return hashlib.sha256(_SOURCE.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:12]


def build(torch_npu: Path, into: Path) -> None:
    """Build the libraries for the torch_npu package at `torch_npu`."""
    for name in ("runtime", "compiler"):
        (into / name).mkdir()  # torch_npu looks for these in a toolkit
    written = _SOURCE.read_text()
    defined = set(re.findall(r"^\w[\w *]*?(\w+)\(", written, re.MULTILINE))
    generated = [text for name, text in _placeholders(torch_npu).items() if name not in defined]
    _compile("\n".join([written, *generated]), into / "libascendcl.so")
    forward = [f"-L{into}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lascendcl"]
    for name in _FORWARDERS.split():
        _compile("", into / f"lib{name}.so", *forward)


def _placeholders(torch_npu: Path) -> dict[str, str]:
    """A C definition, by name, for each CANN function that the wheel needs."""
    bodies = {
        name: "0" if _DESCRIBES_OPERANDS.match(name) else f'sim_unsupported("{name}")'
        for name in _linked_symbols(torch_npu)
    }
    bodies |= dict.fromkeys(_SUCCEED.split(), "0")
    bodies |= dict.fromkeys(_OPAQUE_HANDLES.split(), "8")
    for kind in _OPERAND_KINDS.split():
        bodies |= {f"aclCreate{kind}": "8", f"aclDestroy{kind}": "0"}
    for name in _kernel_names(torch_npu):
        bodies |= {name: f'sim_launch("{name}")', f"{name}GetWorkspaceSize": "0"}
    return {name: f"long {name}(void) {{ return {body}; }}" for name, body in bodies.items()}


def _linked_symbols(torch_npu: Path) -> list[str]:
    libraries = [*torch_npu.glob("_C.*.so"), *torch_npu.glob("lib/*.so")]
    undefined = _run(["nm", "-D", "-u", *map(str, libraries)])
    pattern = r" U ((?:acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge)\w*)$"
    return sorted(set(re.findall(pattern, undefined, re.MULTILINE)))


def _kernel_names(torch_npu: Path) -> list[str]:
    """Kernels are looked up at run time, so their names are strings and not symbols."""
    with (
        (torch_npu / "lib" / "libtorch_npu.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        names = re.findall(rb"(acl(?:nn|[A-Z])\w+?)GetWorkspaceSize\0", contents)
    return sorted({name.decode() for name in names})


def _compile(source: str, library: Path, *link: str) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # `-x c`, because triton-ascend's users point CC at a C++ compiler.
    _run([*compiler, "-shared", "-fPIC", "-w", "-x", "c", "-", "-o", str(library), *link], source)


def _run(command: list[str], given: str = "") -> str:
    try:
        done = subprocess.run(command, input=given, capture_output=True, text=True)
    except OSError as error:
        raise SimulatorError(
            f"cannot run {command[0]}: install a C compiler and binutils, or set CC"
        ) from error
    if done.returncode:
        raise SimulatorError(f"{command[0]} failed on the stand-in runtime:\n{done.stderr}")
    return done.stdout
