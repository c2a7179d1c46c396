"""A block compiled alone gets the best mode for a mask that eager made, read once a step."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from attention_support import fused_calls, readings_in, seen
from device_support import simulated_only
from support import assert_same, compiled
from torch.utils.checkpoint import checkpoint

from torch_ascend_backend.fx_passes.ops.attention import vendor
from torch_ascend_backend.simulator import record_launches

pytestmark = simulated_only
LENGTH = 12
AHEAD = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]


def within(*rows):
    """Each row of the batch numbers its tokens' sequences. 0 is padding, which sees nothing."""
    number = torch.tensor([[int(digit) for digit in row] for row in rows])
    return ((number[:, :, None] == number[:, None, :]) & (number[:, :, None] > 0))[:, None]


def keys(*lengths):
    return torch.arange(LENGTH) < torch.tensor(lengths)[:, None, None, None]


PACKED = within("111122222333", "111111122222")
ENDS = [4, 9, 12, 19, 24]
WINDOW = (AHEAD <= 0) & (AHEAD > -3)
ALL = 2**31 - 1
# Each with the operator's layout, sparse_mode, pre_tockens, next_tockens and ends.
MASKS = {
    "nothing hidden": (AHEAD < LENGTH, ("BSND", 0, ALL, ALL, [])),
    "causal": (AHEAD <= 0, ("BSND", 2, ALL, 0, [])),
    "window": (WINDOW, ("BSND", 4, 2, 0, [])),
    "both sides": (AHEAD.abs() <= 2, ("BSND", 4, 2, 2, [])),
    "right padding": ((AHEAD <= 0) & keys(12, 7), ("BSND", 0, ALL, 0, [])),
    "left padding": ((AHEAD <= 0) & keys(12, 7).flip(3), ("BSND", 0, ALL, 0, [])),
    "an encoder's padding": (keys(12, 7), ("BSND", 0, ALL, ALL, [])),
    "packed": (PACKED & (AHEAD <= 0), ("TND", 3, ALL, 0, ENDS)),
    "packed, both ways": (PACKED, ("TND", 0, ALL, ALL, ENDS)),
    "packed windows": (PACKED & WINDOW, ("TND", 4, 2, 0, ENDS)),
    "packed and padded": (
        within("111122222000", "001111122222") & (AHEAD <= 0),
        ("TND", 3, ALL, 0, [4, 9, 14, 19, 24]),
    ),
    "one key more": ((PACKED & (AHEAD <= 0)) | (AHEAD == -11), ("BSND", 0, ALL, 0, [])),
    "sequences in turns": (within(*["112211221122"] * 2) & (AHEAD <= 0), ("BSND", 0, ALL, 0, [])),
}


def block(x, mask):
    batch, length, _ = x.shape
    parts = (x * 0.7, *(x * 0.5).chunk(2, -1))
    query, key, value = (part.view(batch, length, -1, 16).transpose(1, 2) for part in parts)
    key, value = key.repeat_interleave(2, 1), value.repeat_interleave(2, 1)
    mixed = F.scaled_dot_product_attention(query, key, value, mask)
    return x + mixed.transpose(1, 2).reshape(x.shape)


def model_of(block, is_reentrant=True):
    def model(x, mask):
        for _ in range(3):
            x = checkpoint(block, x, mask, use_reentrant=is_reentrant)
        return x

    return model


def hidden_states():
    return torch.randn(2, LENGTH, 64).npu().requires_grad_()


def on_device(mask):
    return mask.expand(2, 1, LENGTH, LENGTH).contiguous().npu()


def mode_of(call):
    ends = [] if call.actual_seq_qlen is None else [int(end) for end in call.actual_seq_qlen]
    return call.input_layout, call.sparse_mode, call.pre_tockens, call.next_tockens, ends


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_each_batch_gets_its_mode_from_one_reading(is_reentrant):
    run = model_of(compiled(block, fullgraph=True, verify="off", tune=False), is_reentrant)
    run(hidden_states(), on_device(AHEAD <= 0)).sum().backward()
    for name, (mask, mode) in MASKS.items():
        args = hidden_states(), on_device(mask)
        no_new_graph = torch.compiler.set_stance("fail_on_recompile")
        with no_new_graph, fused_calls() as calls, record_launches() as launches:
            got = seen(run, *args)
        assert_same(got, seen(model_of(block), *args))
        assert [mode_of(call) for call in calls] == [mode] * 6, name
        assert {call.key.size(-2) for call in calls} == {2}
        assert readings_in(launches) == 1, name


def test_a_mask_that_each_block_makes_from_the_same_padding_is_read_once():
    def masking_block(x, real):
        return block(x, torch.ones(LENGTH, LENGTH, dtype=torch.bool, device="npu").tril() & real)

    run = model_of(compiled(masking_block, verify="off", tune=False))
    for lengths, sparse_mode in (((12, 12), 2), ((12, 5), 0)):
        args = hidden_states(), keys(*lengths).npu()
        with fused_calls() as calls, record_launches() as launches:
            got = seen(run, *args)
        assert_same(got, seen(model_of(masking_block), *args))
        assert {call.sparse_mode for call in calls} == {sparse_mode}
        assert readings_in(launches) == 1


def test_a_mask_of_sizes_alone_is_read_once_and_keeps_its_mode_in_a_replay():
    def causal_block(x):
        return block(x, torch.ones(LENGTH, LENGTH, device="npu").tril() > 0)

    run = compiled(causal_block, replay=True, verify="off", tune=False)
    with fused_calls() as calls, record_launches() as launches:
        for _ in range(4):
            x = hidden_states().detach()
            got = run(x).cpu()
    torch.testing.assert_close(got, causal_block(x).cpu())
    assert "aclmdlRIExecuteAsync" in launches and readings_in(launches) == 1
    assert {call.sparse_mode for call in calls} == {2}


def by_torch_npu(x, mask):
    return torch_npu.npu_fusion_attention(x, x, x, 4, "BSH", atten_mask=~mask)[0] * 2


@pytest.mark.parametrize("fn", [block, by_torch_npu])
def test_the_operator_of_the_950_and_of_older_releases_is_replayed_for_each_mask(fn):
    run = compiled(fn, fullgraph=True, replay=True, verify="off", tune=False)
    for mask in (AHEAD <= 0, AHEAD <= 0, AHEAD <= 0, WINDOW, PACKED):
        args = hidden_states(), on_device(mask)
        older = mock.patch.object(vendor, "has_third_version", return_value=False)
        with older, record_launches() as launches:
            got = seen(run, *args)
        assert_same(got, seen(fn, *args))
    assert launches.count("aclmdlRIExecuteAsync") == 2


@pytest.mark.parametrize("how", ["in place", "through data", "in inference mode", "in a capture"])
def test_a_mask_that_is_overwritten_is_read_again(how):
    run = compiled(block, verify="off", tune=False)
    with torch.inference_mode(how == "in inference mode"):
        x = hidden_states().detach().requires_grad_(how == "through data")
        mask = on_device(AHEAD <= 0)
        result = run(x, mask)
        if how == "through data":  # No version tells of it, but it comes between two steps.
            result.sum().backward()
        if how == "in a capture":
            graph = torch.npu.NPUGraph()
            with torch.npu.graph(graph):
                result = run(x, mask)
        (mask.data if how == "through data" else mask).copy_(on_device(PACKED))
        if how == "in a capture":
            graph.replay()
        else:
            result = run(x, mask)
        torch.testing.assert_close(result.cpu(), block(x, mask).cpu())


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_mask_that_changes_unseen_in_a_loop_with_no_backward_is_read_again(has_weights):
    def layer(x, mask, gain):
        return block(x * gain, mask)

    def model(layer, x, mask):
        for gain in gains:
            x = layer(x, mask, gain)
        return x.cpu()

    gains = [torch.ones(64).npu() for _ in range(3)]
    gains = list(map(torch.nn.Parameter, gains)) if has_weights else gains
    run = compiled(layer, verify="off", tune=False)
    x = hidden_states().detach()
    mask = on_device(AHEAD <= 0)
    with torch.no_grad():
        model(run, x, mask)
        mask.data.copy_(on_device(PACKED))
        with record_launches() as launches:
            got = model(run, x, mask)
        torch.testing.assert_close(got, model(layer, x, mask), atol=1e-4, rtol=1e-4)
    assert readings_in(launches) == (1 if has_weights else 3)


def test_nothing_outlives_the_mask():
    run = compiled(block, verify="off", tune=False)
    x = hidden_states().detach()
    run(x, on_device(AHEAD <= 0))
    before = torch.npu.memory_allocated()
    run(x, on_device(keys(12, 7)))
    assert torch.npu.memory_allocated() == before


def test_dropout_keeps_the_layout_in_which_eager_draws():
    def fn(x, mask):
        heads = x.unflatten(2, (4, 16)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, mask, dropout_p=0.3)
        return mixed.transpose(1, 2).reshape(x.shape) * 2

    args = hidden_states(), on_device(MASKS["packed"][0])
    assert_same(seen(compiled(fn), *args), seen(fn, *args))
