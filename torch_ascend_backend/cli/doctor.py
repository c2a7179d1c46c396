"""`ascend-backend doctor`: what is installed, whether it fits together, and how to fix it.

Anything that imports torch runs in a process of its own, since that import may fail or crash.
"""

import importlib.metadata
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..kernels.ascend import stacks
from ..kernels.ascend.chips import find_chip
from ..simulator import installation, session

_run = partial(subprocess.run, capture_output=True, text=True, errors="replace")
_OLDEST_TORCH = "2.7.1"
_TOOLKIT_ROOTS = ("/usr/local/Ascend", "~/Ascend")
_MISSING_CANN = re.compile(r"lib(hccl|ascendcl|acl_\w+|ge_runner|graph|ascend_hal)\.so")
_BESIDE_CUDA = re.compile("Duplicated key .* device-specific|Two accelerators cannot")

_DEVICE_PROBE = """
import torch
answer = {}
if importlib.util.find_spec("torch_npu"):
    import torch_npu
    if torch.npu.is_available():
        answer = {"count": torch.npu.device_count(), "soc": torch.npu.get_device_name(0)}
    with contextlib.suppress(Exception):
        answer["cann"] = torch_npu.npu.utils.get_cann_version()
"""

_KERNEL_PROBE = """
import torch, torch_ascend_backend
if device == "npu":
    import torch_npu
def f(x):
    return (x * 2 + 1).relu().sum(-1)
x = torch.linspace(-1, 1, 64 * 100).view(64, 100).to(device)
compiled = torch.compile(f, backend="ascend", options={"strict": True})
torch.testing.assert_close(compiled(x).cpu(), f(x).cpu(), rtol=1e-4, atol=1e-4)
answer = {"kernels": len(torch_ascend_backend.explain(f, x).kernels)}
"""


_Answer = dict[str, Any]  # What a probe found, or its "log" and the last line of its "error".


class _Finding(NamedTuple):
    state: str
    subject: str
    detail: str
    remedy: str = ""


_ERROR = "ERROR"
_ok = partial(_Finding, "ok")
_note = partial(_Finding, "note")
_problem = partial(_Finding, _ERROR)


def report() -> int:
    """Print each finding as it is made. The exit status is 1 if any is a problem."""
    problems = 0
    for finding in _examine():
        if finding.state == _ERROR:
            problems += 1
        print(f"{finding.state:<6}{finding.subject:<14}{finding.detail}", flush=True)
        if finding.remedy:
            print(f"{'':<20}-> {finding.remedy}")
    print(f"\n{problems} to fix." if problems else "\nNothing to fix.")
    return 1 if problems else 0


def _examine() -> Iterator[_Finding]:
    yield _ok("Python", f"{platform.python_version()} on {platform.machine()}")
    torch = stacks.installed("torch")
    torch_npu = stacks.installed("torch-npu")
    yield _torch(torch)

    device = _probe(_DEVICE_PROBE) if torch else {}
    cann = _cann_version(device)
    stack = stacks.stack_in_use(cann, torch_npu)
    yield _torch_npu(torch_npu, torch, stack)
    if "error" in device:
        yield _failed_import(device, has_torch_npu=bool(torch_npu))
    elif torch_npu:
        yield _cann(cann)
        yield _chip(device, stacks.find_stack(cann))

    on_npu = "soc" in device and find_chip(device["soc"]) is not None
    on_hardware = on_npu and not session.is_simulated()
    yield _triton(needed=on_hardware, stack=stack)
    if session.is_simulated():
        yield _note("stack", installation.describe())
    elif on_npu and stacks.installed("triton-ascend"):
        yield _stack(cann, torch_npu, stack)

    yield _compiler("C compiler", os.environ.get("CC") or "cc", "gcc", needed=True)
    yield _compiler("C++ compiler", stacks.launcher_compiler(torch), "g++", needed=on_hardware)
    if torch:
        yield _kernel("cpu", autoload="error" not in device)
    if on_npu:
        yield _kernel("npu", autoload=True)
    if "soc" not in device:
        yield _simulator(has_torch=bool(torch))


def _cann_version(device: _Answer) -> str | None:
    if session.is_simulated():
        return None
    if device.get("cann"):
        return device["cann"]
    # Where torch_npu is missing or does not load, an installation's folder has its version.
    home = os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/"))
    versions = re.findall(r"\d+\.\d+\.\w+", home)
    return versions[-1] if versions else None


def _probe(code: str, autoload: bool = True) -> _Answer:
    """The `answer` that the code sets, or its `error` and its `log`."""
    script = f"import contextlib, importlib.util, json\n{code}\nprint('\\n=' + json.dumps(answer))"
    environment = os.environ | ({} if autoload else {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    try:
        done = _run([sys.executable, "-c", script], env=environment, timeout=300)
    except subprocess.TimeoutExpired:
        return {"error": "no answer in five minutes", "log": ""}
    if answers := re.findall(r"^=(\{.*)", done.stdout, re.MULTILINE):
        return json.loads(answers[-1])
    errors = re.findall(r"^[\w.]*(?:Error|Exception|Failed)\b.*", done.stderr, re.MULTILINE)
    error = errors[-1] if errors else f"Python ended with status {done.returncode}"
    return {"error": error[:300], "log": done.stderr}


def _torch(version: str | None) -> _Finding:
    if version and stacks.release(version) >= stacks.release(_OLDEST_TORCH):
        return _ok("torch", version)
    detail = f"{version} is too old" if version else "not installed"
    return _problem("torch", detail, stacks.TORCH_INSTALL_COMMAND)


def _torch_npu(version: str | None, torch: str | None, stack: stacks.Stack | None) -> _Finding:
    remedy = _torch_npu_remedy(torch, stack) if torch else ""
    if version is None:
        remedy = remedy and f"on a machine with an NPU and CANN: {remedy}"
        return _note("torch_npu", "not installed, so only the CPU is used", remedy)
    if torch and not stacks.fits(version, torch):
        return _problem("torch_npu", f"{version} does not fit torch {torch}", remedy)
    return _ok("torch_npu", version)


def _torch_npu_remedy(torch: str, stack: stacks.Stack | None) -> str:
    if stack is None:
        return f"pip install 'torch-npu=={stacks.first_torch_npu_for(torch)}.*'"
    if fitting := stack.torch_npu_for(torch):
        return f"pip install 'torch-npu=={fitting}'"
    newest = stack.torch_npu[-1]  # This CANN has none for this torch, so torch must change too.
    return f"pip install 'torch=={stacks.dotted(newest)}' 'torch-npu=={newest}'"


def _failed_import(probe: _Answer, has_torch_npu: bool) -> _Finding:
    if _BESIDE_CUDA.search(probe["log"]):
        remedy = "install the CPU build of this torch, as PyTorch's installation page describes"
        detail = "torch_npu cannot load beside a CUDA build of torch"
        return _problem("import torch", detail, remedy)
    if missing := _MISSING_CANN.search(probe["log"]):
        detail = f"torch_npu cannot load {missing[0]}, so `import torch` fails"
        return _problem("CANN", detail, _cann_remedy())
    packages = "torch torch-npu" if has_torch_npu else "torch"
    remedy = f"see `python -c 'import torch'`; to start afresh: pip uninstall {packages}"
    return _problem("import torch", probe["error"], remedy)


def _cann_remedy() -> str:
    for root in _TOOLKIT_ROOTS:
        for name in ("cann", "ascend-toolkit"):
            if os.path.exists(script := Path(root, name, "set_env.sh").expanduser()):
                return f"source {script}"
    without = "pip uninstall torch-npu (or export TORCH_DEVICE_BACKEND_AUTOLOAD=0)"
    return f"install CANN and source its set_env.sh; with no NPU, {without}"


def _cann(version: str | None) -> _Finding:
    if session.is_simulated():
        return _note("CANN", "the simulator's stand-in")
    if "ASCEND_HOME_PATH" not in os.environ:
        return _problem("CANN", "ASCEND_HOME_PATH is not set", _cann_remedy())
    version = version or "an unknown version"
    return _ok("CANN", f"{version} in {os.environ['ASCEND_HOME_PATH']}")


def _chip(device: _Answer, stack: stacks.Stack | None) -> _Finding:
    if "soc" not in device:
        remedy = "run `npu-smi info`; check ASCEND_RT_VISIBLE_DEVICES and access to /dev/davinci*"
        return _problem("chip", "torch_npu sees no NPU", remedy)
    found = f"{device['count']} x {device['soc']}"
    if session.is_simulated():
        found += " (simulated)"
    if chip := find_chip(device["soc"]):
        if lack := stacks.lacking_compiler(stack, chip):
            return _problem("chip", f"{found} gets no fused kernels", lack)
        sizes = f"{chip.cores} vector cores, {chip.buffer_bytes // 1024} KiB of buffer each"
        return _ok("chip", f"{found}: {sizes}")
    return _note("chip", f"{found} is older or unknown: torch_npu's operators are used")


def _triton(needed: bool, stack: stacks.Stack | None) -> _Finding:
    ascend = stacks.installed("triton-ascend")
    upstream = stacks.installed("triton")
    install = stacks.triton_install_command(stack)
    reinstall = f"pip uninstall triton triton-ascend && {install}"
    if not ascend:
        found = f"upstream {upstream} has no Ascend backend" if upstream else "not installed"
        if not needed:
            return _note("Triton", f"{found}; only an NPU needs triton-ascend")
        remedy = reinstall if upstream else install
        return _problem("Triton", f"{found}, so the NPU gets no fused kernels", remedy)
    # From 3.2.1 it requires upstream Triton, and means to overwrite it.
    is_exclusive = stacks.release(ascend) < (3, 2, 1)
    if upstream and is_exclusive and _location("triton") == _location("triton-ascend"):
        detail = f"triton {upstream} and triton-ascend {ascend} have overwritten each other"
        return _problem("Triton", detail, reinstall)
    if needed and not stacks.installed("pybind11"):
        return _problem("Triton", "it needs pybind11", "pip install pybind11")
    return _ok("Triton", f"triton-ascend {ascend}")


def _stack(cann: str | None, torch_npu: str | None, stack: stacks.Stack | None) -> _Finding:
    """Whether an unmatched set works is for the test kernel to say."""
    triton = stacks.installed("triton-ascend")
    if (mismatch := stacks.mismatch(cann, torch_npu, triton)) is None:
        return _ok("stack", "CANN, torch_npu and triton-ascend are a matched set")
    is_fixable = stack and stack.triton != triton
    remedy = stacks.triton_install_command(stack) if is_fixable else ""
    return _note("stack", mismatch, remedy)


def _location(distribution: str) -> str:
    return str(importlib.metadata.distribution(distribution).locate_file(""))


def _banner(command: str) -> str | None:
    try:
        done = _run([*shlex.split(command), "--version"], timeout=30)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    return done.stdout.partition("\n")[0] if done.returncode == 0 else None


def _compiler(subject: str, command: str, package: str, needed: bool) -> _Finding:
    if banner := _banner(command):
        return _ok(subject, banner)
    install = f"apt install {package} (or dnf install {package.replace('g++', 'gcc-c++')})"
    remedy = "unset CC, or point it at a compiler" if os.environ.get("CC") else install
    if needed:
        return _problem(subject, f"`{command}` does not run", remedy)
    needed_by = "only an NPU, or the simulator on a CUDA build of torch, needs it"
    return _note(subject, f"`{command}` does not run; {needed_by}")


def _kernel(device: str, autoload: bool) -> _Finding:
    subject = f"{device.upper()} kernel"
    answer = _probe(f"device = {device!r}\n{_KERNEL_PROBE}", autoload)
    if "InvalidBackend" in answer.get("log", ""):
        remedy = "run `pip install .` in the source folder of torch-ascend-backend"
        return _problem(subject, 'torch.compile does not know "ascend"', remedy)
    if not answer.get("kernels"):
        detail = answer.get("error", "the test function ran, but with no generated kernel")
        return _problem(subject, detail, "fix the problems above; if none, report this")
    where = " (simulated)" if device == "npu" and session.is_simulated() else ""
    return _ok(subject, f"builds, runs and agrees with eager{where}")


def _simulator(has_torch: bool) -> _Finding:
    if sys.platform != "linux":
        return _note("simulator", installation.NEEDS_LINUX)
    if has_torch and installation.is_set_up():
        return _ok("simulator", f"set up in {installation.folder()}")
    remedy = "to run NPU scripts with no NPU: ascend-backend simulate --setup"
    return _note("simulator", "not set up", remedy)
