"""The releases of CANN, torch_npu, triton-ascend and Huawei's compiler that go together.

From the compatibility tables of Ascend/pytorch, triton-ascend and AscendNPU-IR. The triton-ascend
of CANN 9.1 and 9.2 is from users' setup notes only.
"""

import importlib.metadata
import os
import re
import shutil
from dataclasses import dataclass

from .chips import Chip


@dataclass(frozen=True)
class Stack:
    cann: str
    torch_npu: tuple[str, ...]  # The first for each release of torch. Later post releases fit too.
    triton: str  # Of triton-ascend.
    compiler: str | None  # Of AscendNPU-IR, which comes inside CANN and as `ascendnpu-ir`.

    def compiles_for(self, chip: Chip) -> bool:
        if chip.is_950:
            return self.cann != "8.5"
        if chip.name == "Ascend910_9363":  # No released compiler knows it yet.
            return self.compiler is None
        return True

    def torch_npu_for(self, torch: str) -> str | None:
        """This stack's first torch_npu for that release of torch, if it has one."""
        return next((version for version in self.torch_npu if fits(version, torch)), None)


STACKS = (
    Stack(
        cann="8.5",
        torch_npu=("2.7.1.post2", "2.8.0.post2", "2.9.0"),
        triton="3.2.0",
        compiler="1.0.0",
    ),
    Stack(
        cann="9.0",
        torch_npu=("2.7.1.post4", "2.8.0.post4", "2.9.0.post2", "2.10.0"),
        triton="3.2.1",
        compiler="1.1.0",
    ),
    Stack(
        cann="9.1",
        torch_npu=("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"),
        triton="3.2.2",
        compiler="1.2.0",
    ),
    Stack(
        cann="9.2",
        torch_npu=(
            "2.7.1.post11",
            "2.9.0.post9",
            "2.10.0.post7",
            "2.11.0.post3",
            "2.12.0.post3",
            "2.13.0",
            "2.14.0",
        ),
        triton="3.6.0",
        compiler=None,
    ),
)
# The newest that has a torch_npu. A plain `pip install torch` may give a later one.
TORCH_INSTALL_COMMAND = "pip install 'torch==2.14.*'"
_TRITON_INDEX = "after 3.2.0 it is on Huawei's own index, which its installation guide names"
_PAIRS = ", ".join(f"triton-ascend {stack.triton} with CANN {stack.cann}" for stack in STACKS)


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version: (2, 7, 1) for "2.7.1.post2", and (8, 3) for "8.3.RC1"."""
    found = re.search(r"\d+(\.\d+){0,2}", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: str | None) -> str:
    """The version without its suffix: "2.7.1" for "2.7.1.post2"."""
    return ".".join(map(str, release(version or "")))


def find_stack(cann: str | None) -> Stack | None:
    """The stack of a version of CANN, such as "8.5.0" or "9.0"."""
    wanted = release(cann or "")[:2]
    return next((stack for stack in STACKS if release(stack.cann) == wanted), None)


def first_torch_npu_for(torch: str) -> str:
    """The number of the torch_npu for a torch. From 2.10 on, patch releases share that of `.0`."""
    numbers = release(torch)
    return dotted(torch) if numbers < (2, 10) else f"{numbers[0]}.{numbers[1]}.0"


def fits(torch_npu: str, torch: str) -> bool:
    """Whether this torch_npu was built for this torch."""
    return dotted(torch_npu) in (dotted(torch), first_torch_npu_for(torch))


def _post_number(version: str) -> int:
    found = re.search(r"\.post(\d+)", version)
    return int(found[1]) if found else 0


def stack_of_torch_npu(version: str | None) -> Stack | None:
    """A post release belongs to the last stack that began at or before it."""
    if version is None:
        return None
    for stack in reversed(STACKS):
        for first in stack.torch_npu:
            if release(first) == release(version) and _post_number(first) <= _post_number(version):
                return stack
    return None


def installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def triton_install_command(stack: Stack | None) -> str:
    """triton-ascend imports pybind11 and does not declare it."""
    if stack is None:
        which = f"in the release for your CANN ({_PAIRS}; {_TRITON_INDEX})"
        return f"pip install triton-ascend pybind11, {which}"
    command = f"pip install triton-ascend=={stack.triton} pybind11"
    return command if stack.triton == "3.2.0" else f"{command} ({_TRITON_INDEX})"


def needs_cxx20(torch: str | None) -> bool:
    """Whether torch's headers do, which triton-ascend's launchers include."""
    return release(torch or "") >= (2, 14)


def launcher_compiler(torch: str | None) -> str:
    """The command with which triton-ascend's launchers are built.

    Its own choice is clang++. But C++20 has to come through $CC, and with that set it gives clang++
    no precompiled header, so each launcher would parse torch's. g++ finds the header by itself.
    """
    preferred = ("g++", "clang++") if needs_cxx20(torch) else ("clang++", "g++")
    return os.environ.get("CC") or next(filter(shutil.which, preferred), "g++")


def stack_in_use(cann: str | None, torch_npu: str | None) -> Stack | None:
    """CANN decides. Where its version cannot be read, torch_npu's tells."""
    return find_stack(cann) if cann else stack_of_torch_npu(torch_npu)


def lacking_compiler(stack: Stack | None, chip: Chip) -> str | None:
    """Why no kernel can be built for this chip."""
    if stack is None or stack.compiles_for(chip):
        return None
    first = next(later for later in STACKS if later.compiles_for(chip))
    return f"the compiler of CANN {stack.cann} does not know {chip.name}: use CANN {first.cann}"


def mismatch(cann: str | None, torch_npu: str | None, triton: str | None) -> str | None:
    """How these versions differ from a matched set, and which ones match."""
    versions = {"CANN": cann, "torch_npu": torch_npu, "triton-ascend": triton}
    found = ", ".join(
        f"{name} {version or 'of an unknown version'}" for name, version in versions.items()
    )
    stack = stack_in_use(cann, torch_npu)
    if stack is None:
        return f"{found} are not known to match. These go together: {_PAIRS}"
    if triton == stack.triton and stack is stack_of_torch_npu(torch_npu):
        return None
    fitting = stack.torch_npu_for(torch_npu or "") or " or ".join(stack.torch_npu)
    matched = f"triton-ascend {stack.triton} and torch_npu {fitting}"
    return f"{found} are not known to match. CANN {stack.cann} goes with {matched}"
