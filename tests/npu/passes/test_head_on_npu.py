"""The head and the loss in slices, on generated Triton kernels that are verified as any are."""

import head_cases as cases
import pytest
import torch
import torch.nn.functional as F
from device_support import eager_ops, simulated_only
from support import compiled, reporting

from torch_ascend_backend.simulator import record_launches

QUICK = (cases.grpo,)


@pytest.mark.parametrize(
    "fn", [pytest.param(fn, marks=[] if fn in QUICK else pytest.mark.slow) for fn in cases.PRODUCTS]
)
def test_each_spelling_agrees_with_eager_and_is_sliced(fn):
    dtype = torch.float32 if fn is cases.in_autocast else torch.bfloat16
    report = cases.check_head(fn, cases.head_inputs(dtype, "npu"), tune=False)
    assert cases.was_checked_on_a_sample(report)
    assert cases.products(report) == cases.expected_products(fn)
    assert not [op for op in eager_ops(report) if "softmax" in op or "gather_backward" in op]


def few_classes(h, w, b, labels):
    return F.cross_entropy(F.linear(h, w[:10]).flatten(0, 1), labels.flatten())


@simulated_only  # On a device, the error leaves it unfit for the other tests.
@pytest.mark.parametrize(
    "fn", [cases.causal, few_classes, pytest.param(cases.grpo, marks=pytest.mark.slow)]
)
def test_a_label_out_of_range_raises(fn):
    *weights, labels = cases.head_inputs(torch.bfloat16, "npu")
    step = compiled(fn, tune=False)
    assert step(*weights, labels % 10).isfinite().all()
    for bad in (cases.CLASSES, -1, 2**32):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            step(*weights, torch.full_like(labels, bad)).cpu()


@simulated_only
@pytest.mark.slow
def test_the_peak_is_below_the_size_of_the_logits():
    inputs = cases.head_inputs(torch.bfloat16, "npu", length=32, classes=2**16)
    with cases.slicing_everything():
        step = compiled(cases.grpo, verify="off", tune=False)
        inputs[1].requires_grad_(False)
        before = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        with record_launches() as launches, reporting() as report:
            step(*inputs).sum().backward()
    assert torch.npu.max_memory_allocated() - before < 0.6 * (2 * 32 * 2**16 * 2)
    assert cases.products(report()) == sum("Mm" in name for name in launches) == 12


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"replay": True}, {"activation_memory": 2**30}], ids=str)
def test_with_other_options(options):
    fn = cases.causal_with_logits
    with cases.slicing_everything():
        step = compiled(fn, verify="off", tune=False, **options)
        for roots in [slice(1)] * 4 + [slice(2), slice(1)]:
            cases.assert_agrees(step, fn, cases.head_inputs(torch.bfloat16, "npu"), roots)
