"""A mixture of experts runs on Huawei's grouped matmul, forward and backward."""

from unittest import mock

import pytest
import torch
from agreement import differences
from device_support import eager_ops, notices_given, npu_leaf, simulated_only
from head_cases import assert_agrees, results_of
from support import compiled, reporting

from torch_ascend_backend.fx_passes.npu import grouped_matmul
from torch_ascend_backend.simulator import record_launches

pytestmark = pytest.mark.skipif(not hasattr(torch, "_grouped_mm"), reason="torch is too old")


def expert_block(experts, dtype):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(num_experts=experts, **sizes)
    config._experts_implementation = "grouped_mm"
    block = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return block.to("npu", dtype)


def routed(block, tokens, dtype):
    """A function of the weights and its inputs. The first and the last expert get no token."""

    def fn(x, gate_up, down, shares, chosen):
        weights = {"gate_up_proj": gate_up, "down_proj": down}
        return torch.func.functional_call(block, weights, (x, chosen, shares))

    chosen = torch.rand(tokens, block.num_experts - 2).topk(2).indices.npu() + 1
    x, shares = npu_leaf(tokens, 32, dtype=dtype), npu_leaf(tokens, 2, dtype=dtype)
    return fn, [x, block.gate_up_proj, block.down_proj, shares, chosen]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_transformers_experts_agree_with_eager(dtype):
    block = expert_block(6, dtype)
    step = compiled(routed(block, 5, dtype)[0], dynamic=None, fullgraph=True)
    for tokens in (5, 9):
        fn, inputs = routed(block, tokens, dtype)
        with reporting() as report:
            got = results_of(step, inputs)
        precise = results_of(fn, [x.float() if x.is_floating_point() else x for x in inputs])
        assert not differences(got, results_of(fn, inputs), precise.copy)
        assert eager_ops(report()).count("npu_grouped_matmul") == 6
        assert not got["gradient 1"][[0, -1]].any() and got["gradient 1"].any()


@simulated_only
def test_launches_do_not_grow_with_the_experts_and_nothing_waits():
    counts = []
    for experts in (4, 64):
        torch._dynamo.reset()
        fn, inputs = routed(expert_block(experts, torch.bfloat16), 12, torch.bfloat16)
        step = compiled(fn, verify="off", tune=False)
        for _ in range(2):  # The second is counted.
            for x in inputs:
                x.grad = None
            with reporting() as report, record_launches() as launches:
                result = step(*inputs)
                result.backward(result.detach())
        counts.append(len(launches))
        assert not any("grouped_mm" in op for op in eager_ops(report()))
        assert sum("Mm" in name or "Matmul" in name for name in launches) == 6
    assert counts == [22, 22]


def product(x, weight, ends):
    return torch._grouped_mm(x, weight, ends)


def product_inputs(*weight_shape):
    ends = torch.tensor([8, 8, 16], dtype=torch.int32).npu()
    return [npu_leaf(*shape, dtype=torch.bfloat16) for shape in ((16, 16), weight_shape)] + [ends]


def test_a_frozen_weight_gets_no_product_for_its_gradient():
    x, weight, ends = product_inputs(3, 16, 8)
    inputs = [x, weight.detach(), ends]
    report = assert_agrees(compiled(product), product, inputs)
    assert eager_ops(report).count("npu_grouped_matmul") == 2


def test_groups_of_columns_are_left_alone():
    x, weight, ends = (x.detach() for x in product_inputs(3, 8, 16))
    report = assert_agrees(compiled(product), product, [weight, x, ends])
    assert eager_ops(report) == ["_grouped_mm"]


@pytest.mark.parametrize("is_wrong", [lambda weight: True, lambda weight: weight.stride(-1) > 1])
def test_a_faulty_cann_is_not_used(is_wrong):
    def faulty(x, weight, **mode):
        [result] = real(x, weight, **mode)
        return [result + is_wrong(weight[0])]

    real = torch.ops.npu.npu_grouped_matmul
    inputs = product_inputs(3, 16, 8)
    grouped_matmul._problem_on.cache_clear()
    with mock.patch.object(torch.ops.npu, "npu_grouped_matmul", faulty), notices_given() as notices:
        report = assert_agrees(compiled(product, strict=False), product, inputs)
    grouped_matmul._problem_on.cache_clear()
    assert eager_ops(report).count("_grouped_mm") == 3
    assert any("grouped matmul differs from eager" in text for text in notices)


def test_it_is_not_even_tried_on_a_chip_that_would_refuse_it(monkeypatch):
    """Under TASK_QUEUE_ENABLE=2, a refusal would end all work on the device."""
    monkeypatch.setattr(grouped_matmul, "find_chip", lambda _: None)
    monkeypatch.delattr(grouped_matmul, "_problem_on")
    report = assert_agrees(compiled(product), product, product_inputs(3, 16, 8))
    assert eager_ops(report).count("_grouped_mm") == 3
