"""Builds the libraries that torch_npu loads in place of CANN's."""

import hashlib
import os
import re
import shlex
import subprocess
from pathlib import Path

from .errors import SimulatorError

_SOURCES = [Path(__file__).with_name("stand_in.c"), *sorted(Path(__file__).parent.glob("hccl/*.c"))]
_HEADER = Path(__file__).parent / "hccl" / "hccl.h"

# torch_npu links or opens these too. Each only forwards to libascendcl, which has every symbol.
_FORWARDERS = "hccl hcomm acl_op_compiler ge_runner graph acl_tdt_channel opapi nnopbase"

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
    contents = b"".join(path.read_bytes() for path in [*_SOURCES, _HEADER, Path(__file__)])
    return hashlib.sha256(contents).hexdigest()[:12]


def build(torch_npu: Path, into: Path) -> None:
    """Build the libraries for the torch_npu package at `torch_npu`."""
    for name in ("runtime", "compiler"):
        (into / name).mkdir()  # torch_npu looks for these in a toolkit
    written = "\n".join(source.read_text() for source in _SOURCES)
    defined = set(re.findall(r"^\w[\w *]*?(\w+)\(", written, re.MULTILINE))
    generated = [text for name, text in _placeholders(torch_npu).items() if name not in defined]
    # `-x c`, because triton-ascend's users point CC at a C++ compiler.
    cc = [*shlex.split(os.environ.get("CC") or "cc"), "-shared", "-fPIC", "-w", "-x", "c", "-"]
    _run(
        [*cc, *map(str, _SOURCES), "-pthread", "-o", str(into / "libascendcl.so")],
        "\n".join(["int sim_launch(const char *), sim_unsupported(const char *);", *generated]),
    )
    forward = [f"-L{into}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lascendcl"]
    for name in _FORWARDERS.split():
        _run([*cc, "-o", str(into / f"lib{name}.so"), *forward])


def _placeholders(torch_npu: Path) -> dict[str, str]:
    """A C definition, by name, for each CANN function that the wheel needs.

    Each only returns a value: 0 for success, or 8 as a handle that is never looked into. A kernel
    logs its name, and any other function says that it is not simulated.
    """
    libraries = [*torch_npu.glob("_C.*.so"), *torch_npu.glob("lib/*.so")]
    undefined = _run(["nm", "-D", "-u", *map(str, libraries)])
    linked = re.findall(r" U ((?:acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge)\w*)$", undefined, re.MULTILINE)
    bodies = {name: f'sim_unsupported("{name}")' for name in linked}
    bodies |= dict.fromkeys(filter(_DESCRIBES_OPERANDS.match, linked), "0")
    bodies |= dict.fromkeys(_SUCCEED.split(), "0")
    bodies |= dict.fromkeys(_OPAQUE_HANDLES.split(), "8")
    for kind in _OPERAND_KINDS.split():
        bodies |= {f"aclCreate{kind}": "8", f"aclDestroy{kind}": "0"}
    # Kernels are looked up at run time, so their names are strings and not symbols.
    strings = (torch_npu / "lib" / "libtorch_npu.so").read_bytes()
    kernel_names = re.findall(rb"(acl(?:nn|[A-Z])\w+?)GetWorkspaceSize\0", strings)
    for name in map(bytes.decode, kernel_names):
        bodies |= {name: f'sim_launch("{name}")', f"{name}GetWorkspaceSize": "0"}
    return {name: f"long {name}(void) {{ return {body}; }}" for name, body in bodies.items()}


def _run(command: list[str], given: str = "") -> str:
    try:
        done = subprocess.run(command, input=given, capture_output=True, text=True)
    except OSError as error:
        remedy = "install a C compiler and binutils, or set CC"
        raise SimulatorError(f"cannot run {command[0]}: {remedy}") from error
    if done.returncode:
        raise SimulatorError(f"{command[0]} failed on the stand-in runtime:\n{done.stderr}")
    return done.stdout
