"""The rewrites keep what eager's copies, types and NaNs mean, and a wrong mode is caught."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_support import check_attention, fused_calls, heads, seen
from device_support import simulated_only
from support import assert_same, compiled

from torch_ascend_backend._common import notices
from torch_ascend_backend.fx_passes.ops.attention import reading, verification
from torch_ascend_backend.fx_passes.ops.attention.facts import CAUSAL, Facts
from torch_ascend_backend.simulator.references import attention as simulated

pytestmark = simulated_only
AHEAD = torch.arange(6) - torch.arange(6)[:, None]


def operands(dtype=torch.float32):
    return [heads(2, 4, 6, dtype=dtype) for _ in range(3)]


def left_padded():
    """A causal mask, true where hidden, whose first two queries see no key."""
    return ((AHEAD > 0) | (torch.arange(6) < 2)).npu()


def written_out(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def merged(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(2, 6, -1)


@pytest.mark.parametrize("attend", [written_out, merged])
def test_a_result_that_eager_does_not_save_may_be_changed(attend):
    def changing(fn):
        return lambda *x: fn(*x).add_(1)

    args = operands()
    want = seen(changing(attend), *args)
    assert_same(seen(changing(compiled(attend, verify="off")), *args), want)
    assert_same(seen(compiled(changing(attend), verify="off"), *args), want)


def test_two_copies_of_a_result_share_no_memory():
    def fn(*x):
        result = F.scaled_dot_product_attention(*x, is_causal=True).transpose(1, 2)
        return result.contiguous(), result.contiguous()

    first, second = compiled(fn)(*(x.detach() for x in operands()))
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_mask_under_autocast_weighs_an_empty_row_as_eager_does(dtype):
    def fn(q, k, v, hidden):
        with torch.autocast("npu", dtype):
            masks = [torch.where(hidden, low, 0.0) for low in (-1e4, -1e30)]
            return [(q @ k.mT / 4 + mask).softmax(-1) @ v for mask in masks]

    calls, _ = check_attention(fn, *operands(), left_padded(), tol=0.03)
    assert len(calls) == 2


def test_an_empty_row_puts_nan_only_where_eager_does():
    def fn(q, k, v, hidden):
        return ((q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v).nan_to_num()

    hidden = torch.stack([left_padded(), (AHEAD > 0).npu()])[:, None]
    args = *operands(), hidden
    assert len(check_attention(fn, *args)[0]) == 1
    _, key_grad, value_grad = seen(fn, *args)["gradients"]
    assert key_grad.isfinite().all() and value_grad[0].isnan().all()


def test_a_number_on_the_host_may_be_added_to_the_scores():
    def fn(q, k, v):
        return (q @ k.mT / 4 + torch.tensor(0.5)).softmax(-1) @ v

    check_attention(fn, *operands())


@pytest.fixture
def fresh_verdicts():
    with (
        mock.patch.dict(verification.verdicts, clear=True),
        mock.patch.object(notices, "_given", set()),
    ):
        yield


SEQUENCE = torch.tensor([0, 0, 1, 1, 1, 1])
MODES = {
    "causal mode": AHEAD <= 0,
    "band mode": (AHEAD <= 0) & (AHEAD > -2),
    "packed sequences with causal mode": (AHEAD <= 0) & (SEQUENCE[:, None] == SEQUENCE),
    "a dense causal mask": (AHEAD <= 0) & (torch.arange(6) != 3),
}


@pytest.mark.usefixtures("fresh_verdicts")
@pytest.mark.parametrize("name", MODES)
def test_a_mode_that_the_device_gets_wrong_is_replaced_by_a_dense_mask(name):
    right = simulated._Call._hidden

    def wrong(call, mask, rows, columns):
        hidden = right(call, mask, rows, columns)
        if call.next_tockens != 0:
            return hidden
        return hidden | (torch.arange(columns) - torch.arange(rows)[:, None] == -1)

    args = *operands(), MODES[name].expand(2, 1, 6, 6).npu()
    want = seen(merged, *args)
    with mock.patch.object(simulated._Call, "_hidden", wrong):
        with pytest.warns(UserWarning, match=f"attention with {name} differs from eager"):
            assert_same(seen(compiled(merged, strict=False), *args), want)
        with pytest.raises(RuntimeError, match="on a sample, its result is off"):
            compiled(merged)(*args)


@pytest.mark.usefixtures("fresh_verdicts")
def test_a_wrong_gradient_is_caught():
    right = simulated._Call.loaded
    wrong = mock.patch.object(simulated._Call, "loaded", lambda *x: right(*x) * 1.1)
    with wrong, pytest.raises(RuntimeError, match="its query's gradient is off"):
        compiled(merged)(*operands(), (AHEAD <= 0).npu())


@pytest.mark.usefixtures("fresh_verdicts")
def test_a_wrong_bias_raises_even_without_strict_since_no_mask_can_replace_it():
    def biased(q, k, v, bias):
        return (q @ k.mT / 4 + bias).softmax(-1) @ v

    right = simulated._Call.loaded
    wrong = mock.patch.object(simulated._Call, "loaded", lambda *x: right(*x) * 1.1)
    with wrong, pytest.raises(RuntimeError, match=r"an added mask differs.*written_out_attention"):
        compiled(biased, strict=False)(*operands(), AHEAD.float().npu())


@pytest.mark.usefixtures("fresh_verdicts")
def test_a_mask_that_is_misread_is_caught():
    args = *operands(), MODES["band mode"].npu()
    misread = reading.Reading(Facts(band=CAUSAL), has_empty_rows=False)
    wrong = mock.patch.object(reading, "read", return_value=misread)
    with wrong, pytest.warns(UserWarning, match="was read as causal mode, which it is not"):
        assert_same(seen(compiled(merged, strict=False), *args), seen(merged, *args))


@pytest.mark.usefixtures("fresh_verdicts")
@pytest.mark.parametrize(("verify", "samples"), [("off", 0), ("first", 1), ("always", 2)])
def test_a_mode_is_checked_as_often_as_verify_says(verify, samples):
    run = compiled(merged, verify=verify)
    with fused_calls() as calls:
        for _ in range(2):
            run(*operands(), (AHEAD <= 0).npu())
    assert len(calls) == 2 + samples
