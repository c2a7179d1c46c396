"""Liger-Kernel's Ascend kernels, from its package, as launches that Huawei's compiler can take."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import torch

from torch_ascend_backend.kernels.ascend.chips import Chip
from torch_ascend_backend.simulator.compiler.check import Launch
from torch_ascend_backend.simulator.compiler.huawei_compiler import Request

_OPS = "liger_kernel.ops.backends._ascend.ops"
_EXTENSION = "triton.language.extra.cann.extension"  # triton-ascend 3.2.0 has these in `tl`.
_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def function(module: str, name: str, chip: Chip) -> Callable[..., object]:
    """`apply` of one autograd function. The packages' own `__init__`s would load every backend."""
    import triton.language

    if "liger_kernel" not in sys.modules:
        spec = importlib.util.find_spec("liger_kernel")
        if spec is None or spec.origin is None:
            sys.exit("Liger-Kernel is not installed: run `pip install --no-deps liger-kernel`")
        parts = _OPS.split(".")
        for depth in range(1, len(parts) + 1):
            package = types.ModuleType(parts[depth - 1])
            sys.modules[".".join(parts[:depth])] = package
            package.__path__ = [str(Path(spec.origin).parent.joinpath(*parts[1:depth]))]
        sys.modules.setdefault(_EXTENSION, triton.language)
        os.environ["ASCEND_UB_CAPACITY_BITS"] = str(8 * chip.buffer_bytes)
        importlib.import_module("liger_kernel.ops.utils").get_npu_core_count = lambda: chip.cores
    return getattr(importlib.import_module(f"{_OPS}.{module}"), name).apply


@contextlib.contextmanager
def recording(chip: Chip) -> Iterator[list[Launch]]:
    """Notes each launch of a Triton function, and runs none."""
    from triton import JITFunction

    launches = []

    def run(kernel: JITFunction, *args: object, grid: tuple[int], **named: object) -> None:
        given = dict(zip(kernel.arg_names, args)) | named
        signature = {}
        arguments = []  # Of the launch, with None for each pointer.
        passed = []  # What our entry function passes on to the kernel.
        for parameter in kernel.params:
            name = parameter.name
            value = given.get(name, parameter.default)
            # As Triton's own launch does, an integer that is 1 becomes a constant.
            if parameter.is_constexpr or value is None or (type(value) is int and value == 1):
                passed.append(repr(value).replace("triton.language", "tl"))
                continue
            is_tensor = isinstance(value, torch.Tensor)
            kind = "fp32" if isinstance(value, float) else "i32"
            signature[name] = _POINTERS[value.dtype] if is_tensor else kind
            arguments.append(None if is_tensor else value)
            passed.append(name)
        call = f"{kernel.__name__}({', '.join(passed)})"
        entry = f"@triton.jit\ndef liger({', '.join(signature)}):\n    {call}\n"
        request = Request("liger", _triton_part(kernel.fn) + entry, signature, {}, chip.name)
        launches.append(Launch(request, grid[0], arguments, 0))

    with mock.patch.object(JITFunction, "run", run):
        yield launches


def _triton_part(kernel: types.FunctionType) -> str:
    """Its module with no need of torch: the imports of Triton, the constants and the kernels."""
    kept = []
    for statement in ast.parse(Path(inspect.getfile(kernel)).read_text()).body:
        text = ast.unparse(statement).replace(_EXTENSION, "triton.language")
        is_constant = isinstance(statement, ast.Assign | ast.AnnAssign) and "tl.constexpr" in text
        if is_constant or text.startswith(("import triton", "from triton", "@triton.jit")):
            kept.append(text + "\n")
    return "".join(kept)
