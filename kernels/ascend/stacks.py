"""The releases of CANN, torch_npu, triton-ascend and Huawei's compiler that go together.

From the compatibility tables of Ascend/pytorch, triton-ascend and AscendNPU-IR. The triton-ascend
of CANN 9.1 is from users' setup notes only.
"""

import importlib.metadata
import re
from dataclasses import dataclass

from .chips import Chip


@dataclass(frozen=True)
class Stack:
    cann: str
    torch_npu: tuple[str, ...]  # One for each release of torch.
    triton: str | None  # Of triton-ascend. None: no source names one.
    compiler: str | None  # Of AscendNPU-IR, which comes inside CANN and as `ascendnpu-ir`.

    def compiles_for(self, chip: Chip) -> bool:
        if chip.is_950:
            return self.cann != "8.5"
        return chip.name != "Ascend910_9363" or self.compiler is None  # It is in no release yet.

    def torch_npu_for(self, torch: str) -> str | None:
        return next((own for own in self.torch_npu if release(own) == release(torch)), None)


_FOR_9_1 = "2.7.1.post8 2.9.0.post6 2.10.0.post4 2.11.0 2.12.0"
_FOR_9_2 = "2.7.1.post11 2.9.0.post9 2.10.0.post7 2.11.0.post3 2.12.0.post3 2.13.0 2.14.0"
STACKS = (
    Stack("8.5", ("2.7.1.post2", "2.8.0.post2", "2.9.0"), "3.2.0", "1.0.0"),
    Stack("9.0", ("2.7.1.post4", "2.8.0.post4", "2.9.0.post2", "2.10.0"), "3.2.1", "1.1.0"),
    Stack("9.1", tuple(_FOR_9_1.split()), "3.2.2", "1.2.0"),
    Stack("9.2", tuple(_FOR_9_2.split()), None, None),
)
_PAIRS = ", ".join(f"triton-ascend {s.triton} with CANN {s.cann}" for s in STACKS if s.triton)


def release(version: str) -> tuple[int, ...]:
    """The leading numbers of a version: (2, 7, 1) for "2.7.1.post2", and (8, 3) for "8.3.RC1"."""
    found = re.search(r"\d+(\.\d+){0,2}", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: str | None) -> str:
    return ".".join(map(str, release(version or "")))


def find_stack(cann: str | None) -> Stack | None:
    """The stack of a version of CANN, such as "8.5.0" or "9.0"."""
    wanted = release(cann or "")[:2]
    return next((stack for stack in STACKS if release(stack.cann) == wanted), None)


def stack_of_torch_npu(version: str | None) -> Stack | None:
    public = (version or "").partition("+")[0]
    return next((stack for stack in STACKS if public in stack.torch_npu), None)


def installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def triton_install_command(stack: Stack | None) -> str:
    """triton-ascend imports pybind11 and does not declare it."""
    if stack and stack.triton:
        return f"pip install triton-ascend=={stack.triton} pybind11"
    return f"pip install triton-ascend pybind11, in the release for your CANN ({_PAIRS})"


def stack_in_use(cann: str | None, torch_npu: str | None) -> Stack | None:
    """CANN decides. Where its version cannot be read, torch_npu's tells."""
    return find_stack(cann) if cann else stack_of_torch_npu(torch_npu)


def lacking_compiler(stack: Stack | None, chip: Chip) -> str | None:
    """Why no kernel can be built for this chip."""
    if stack is None or stack.compiles_for(chip):
        return None
    first = next(own for own in STACKS if own.compiles_for(chip))
    return f"the compiler of CANN {stack.cann} does not know {chip.name}: use CANN {first.cann}"


def mismatch(cann: str | None, torch_npu: str | None, triton: str | None) -> str | None:
    """How these versions differ from a matched set, and which ones match."""
    versions = {"CANN": cann, "torch_npu": torch_npu, "triton-ascend": triton}
    found = ", ".join(f"{name} {own or 'of an unknown version'}" for name, own in versions.items())
    stack = stack_in_use(cann, torch_npu)
    if stack is None or stack.triton is None:
        return f"{found} are not known to match. These go together: {_PAIRS}"
    if triton == stack.triton and stack is stack_of_torch_npu(torch_npu):
        return None
    fitting = stack.torch_npu_for(torch_npu or "") or " or ".join(stack.torch_npu)
    matched = f"triton-ascend {stack.triton} and torch_npu {fitting}"
    return f"{found} are not known to match. CANN {stack.cann} goes with {matched}"
