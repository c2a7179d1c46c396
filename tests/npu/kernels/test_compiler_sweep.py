"""Generated kernels through Huawei's compiler. `-m slow` runs the whole sweep; `-s` counts it."""

import functools
import itertools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import workloads
from fusion_cases import RESHAPE_CASES, SOFTMAX_SPELLINGS, softmax_inputs
from handmade_ir import column_reduction, pointwise, row_reduction
from support import compiled, kernels_of
from torch.nn import functional
from triton_cases import DYNAMIC, FUSED_WHOLE, OPERATORS, REDUCED, SHAPES, w

from torch_ascend_backend import _targets
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget, programs_for
from torch_ascend_backend.simulator import installation
from torch_ascend_backend.simulator.compiler.huawei_compiler import Request, compile_kernels

pytestmark = pytest.mark.skipif(not installation.has_compiler(), reason="needs `simulate --setup`")
slow = pytest.mark.slow
SOCS = ("Ascend910B2", "Ascend910_9392", "Ascend950PR_9589")
every_chip = pytest.mark.parametrize("soc", SOCS)
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def lowered(soc, function, *arguments, dynamic=False):
    torch.manual_seed(0)
    return kernels_of(function, *arguments, target=NpuTarget(find_chip(soc)), dynamic=dynamic)


def require_vector_code(soc, kernels, size=None):
    """Each compiles, fits the buffer with double buffering, and has no scalar loop over lanes."""
    chip = find_chip(soc)
    launches = [p for k in kernels for p in programs_for(k, [size] * len(k.sizes), chip)]
    programs = list({program.key: program for program in launches}.values())
    requests = [Request(p.name, p.source, p.signature, p.constants, soc) for p in programs]
    faults = [
        f"{verdict}\n{program.constants}\n{program.function}"
        for program, verdict in zip(programs, compile_kernels(requests))
        if not (verdict.compiled and verdict.double_buffered)
        or verdict.scalar_loop
        or verdict.ub_bytes > chip.buffer_bytes
    ]
    print(f"{soc}: {len(programs)} distinct programs")
    assert programs and not faults, "\n\n".join(faults)


collected = []


@dataclass(frozen=True)
class Collecting(NpuTarget):
    """Its kernels do not run. Integers are zeroed, so that they are valid as indices."""

    def load(self, kernels):
        collected.extend(kernels)
        return [functools.partial(_clear_integer_outputs, kernel) for kernel in kernels]


def _clear_integer_outputs(kernel, *arguments):
    for buffer, tensor in zip(kernel.buffers, arguments):
        if buffer in kernel.written() and not tensor.is_floating_point():
            tensor.zero_()


def workload_kernels(soc, make, dtype):
    """Traced on NPU tensors, whose graphs differ from the CPU's."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    collected.clear()
    target, workload = Collecting(find_chip(soc)), make(workloads.Setting("npu", dtype))
    with mock.patch.object(_targets, "_npu_target", return_value=target):
        workload.step(compiled(workload.function, verify="off", tune=False))
    torch._dynamo.reset()
    return list(collected)


def shape_kernels(soc, name):
    function, arguments = SHAPES[name]
    return lowered(soc, function, *arguments())


@pytest.mark.parametrize("soc", SOCS[::2])
def test_sample_of_workloads(soc):
    makers = (workloads.add_rms_norm, workloads.rotary, workloads.cross_entropy)
    makers = makers if soc == SOCS[0] else makers[:1]
    require_vector_code(soc, [k for m in makers for k in workload_kernels(soc, m, torch.bfloat16)])


def test_sample_of_shapes():
    names = ("concat of widths 1 and 1", "a lone stride of two", "transposed mask", "group norm")
    require_vector_code(SOCS[0], [k for name in names for k in shape_kernels(SOCS[0], name)])


@slow
@both_types
@pytest.mark.parametrize("make", workloads.KERNELS + workloads.MODELS, ids=lambda f: f.__name__)
@every_chip
def test_workload(soc, make, dtype):
    require_vector_code(soc, workload_kernels(soc, make, dtype))


@slow
@every_chip
def test_shapes(soc):
    kernels = {name: shape_kernels(soc, name) for name in SHAPES}
    assert [name for name in FUSED_WHOLE if len(kernels[name]) != 1] == []
    require_vector_code(soc, [kernel for own in kernels.values() for kernel in own])


@slow
@every_chip
def test_the_founding_fusions_are_one_kernel_each(soc):
    cases = [case() for case in RESHAPE_CASES]
    for spelling, dim in itertools.product(SOFTMAX_SPELLINGS.values(), (-1, 1)):
        cases.append((functools.partial(spelling, dim=dim), softmax_inputs((2, 32, 128), dim)))
    kernels = []
    for function, inputs in cases:
        [kernel] = lowered(soc, function, *inputs)
        kernels.append(kernel)
    require_vector_code(soc, kernels)


@slow
@both_types
@pytest.mark.parametrize("length", [1, 7, 4097, 150_000])
@every_chip
def test_rows(soc, length, dtype):
    new = functools.partial(w, dtype=dtype)
    rows = min(4000, 15_000_000 // length)
    kernels = lowered(soc, lambda x: (x * 0.5).softmax(-1), new(rows, length))
    kernels += lowered(soc, functional.cross_entropy, new(rows, length), torch.zeros(rows).long())
    kernels += lowered(
        soc, functional.layer_norm, new(rows, length), [length], new(length), new(length)
    )
    require_vector_code(soc, kernels)


@slow
@pytest.mark.parametrize("size", [5, 3000])
@pytest.mark.parametrize("soc", SOCS[::2])
def test_symbolic_sizes(soc, size):
    cases = [(function, arguments(70, 130)) for function, arguments in DYNAMIC.values()]
    kernels = [
        k for function, inputs in cases for k in lowered(soc, function, *inputs, dynamic=True)
    ]
    require_vector_code(soc, kernels, size)


@slow
@pytest.mark.parametrize("soc", SOCS[::2])
def test_operator_table(soc):
    kernels = [pointwise(*case, 10**7 + 1) for case in OPERATORS]
    for op, dtype in REDUCED:
        kernels.append(row_reduction(op, dtype, 999, 50_000))
        kernels.append(column_reduction(op, dtype, 9999, 1000, find_chip(soc).cores))
    declined = [kernel for kernel in kernels if NpuTarget(find_chip(soc)).declines(kernel)]
    assert all(kernel.name.startswith("prod") and "950" in soc for kernel in declined)
    require_vector_code(soc, [kernel for kernel in kernels if kernel not in declined])
