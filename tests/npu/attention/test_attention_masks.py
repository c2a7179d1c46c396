"""What the fused operator is given for each way of spelling a mask, heads and a layout."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import check_attention, fused_calls, heads, padding, readings_in, seen
from device_support import simulated_only
from support import assert_same, compiled
from torch.utils.checkpoint import checkpoint

from torch_ascend_backend.simulator import record_launches

pytestmark = simulated_only
slow = pytest.mark.slow
DENSE, CAUSAL, CAUSAL_FROM_END, BAND = 0, 2, 3, 4


def ahead(rows, columns):
    return torch.arange(columns, device="npu") - torch.arange(rows, device="npu")[:, None]


def ones(*shape, dtype=torch.bool):
    return torch.ones(shape, dtype=dtype, device="npu")


def one_sequence(n):
    """As transformers looks for packed sequences, given positions that only count up."""
    positions = torch.arange(n, device="npu")[None].expand(2, -1)
    number = (torch.diff(positions, prepend=positions[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    return (number[:, :, None] == number[:, None, :])[:, None]


def edited(n, m):
    mask = ones(n, m).tril()
    mask[:, 1] = False
    return mask


# Each with the mode that it comes to, for 6 queries and 9 keys.
MASKS = {
    "tril": (lambda n, m: ones(n, m).tril(), CAUSAL),
    "not triu": (lambda n, m: ones(n, m, dtype=torch.float32).triu(1) == 0, CAUSAL),
    "behind a cache": (lambda n, m: ahead(n, m) <= m - n, CAUSAL_FROM_END),
    "window": (lambda n, m: (ahead(n, m) <= m - n) & (ahead(n, m) > m - n - 3), BAND),
    "both sides": (lambda n, m: (ahead(n, m) - (m - n)).abs() <= 2, BAND),
    "without the diagonal": (lambda n, m: ahead(n, m) < 0, DENSE),
    "or a prefix": (lambda n, m: (ahead(n, m) <= 0) | (ahead(1, m) < 3), DENSE),
    "twice as steep": (lambda n, m: ahead(n, m) * 2 <= ahead(1, m), DENSE),
    "edited": (edited, DENSE),
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_a_mask_of_positions_becomes_a_mode(dynamic):
    def fn(query, key, value):
        masks = enumerate(make(query.size(2), key.size(2)) for make, _ in MASKS.values())
        return [F.scaled_dot_product_attention(query, key, value, m, scale=n / 9) for n, m in masks]

    operands = heads(2, 4, 6), heads(2, 4, 9), heads(2, 4, 9)
    calls, _ = check_attention(fn, *operands, dynamic=dynamic, disable=["fuse"])
    modes = {name: mode for name, (_, mode) in MASKS.items()}
    assert dict(zip(MASKS, (call.sparse_mode for call in calls))) == modes


def repeated(x):
    batch, groups, length, width = x.shape
    return x[:, :, None, :, :].expand(-1, -1, 2, -1, -1).reshape(batch, 2 * groups, length, width)


def layer(x, mask, repeat=repeated):
    batch, length, _ = x.shape
    query, key, value = (
        (part * 0.7).view(batch, length, -1, 16).transpose(1, 2) for part in (x, *x.chunk(2, -1))
    )
    mixed = F.scaled_dot_product_attention(query, repeat(key), repeat(value), mask)
    return x + mixed.transpose(1, 2).reshape(x.shape)


def layers(x, real):
    length = x.size(1)
    mask = (ahead(length, length) <= 0) & one_sequence(length) & real
    return checkpoint(
        layer,
        checkpoint(layer, layer(x, mask), mask, use_reentrant=False),
        mask,
        use_reentrant=False,
    )


def test_one_graph_builds_one_mask_a_step_and_a_dense_one_only_for_padding():
    run = compiled(layers, fullgraph=True, verify="off", tune=False)
    for length, side in ((8, "right"), (11, "left"), (13, "none")):
        args = torch.randn(2, length, 64).npu().requires_grad_(), padding(2, length, side)
        with fused_calls() as calls, record_launches() as launches:
            got = seen(run, *args)
        assert_same(got, seen(layers, *args))
        assert len(calls) == 5 and len({call.atten_mask.data_ptr() for call in calls}) == 1
        shape, mode = ((2048, 2048), CAUSAL) if side == "none" else ((2, 1, length, length), DENSE)
        for call in calls:
            assert (call.atten_mask.shape, call.sparse_mode, call.next_tockens) == (shape, mode, 0)
            assert call.input_layout == "BSND" and call.key.shape == (2, length, 2, 16)
            assert all(x.is_contiguous() for x in (call.query, call.key, call.value))
        assert readings_in(launches) == 1


def test_nothing_is_copied_around_the_operator():
    def fn(*operands):
        query, key, value = (x.unflatten(2, (-1, 16)).transpose(1, 2) for x in operands)
        mixed = F.scaled_dot_product_attention(query, repeated(key), repeated(value))
        return mixed.transpose(1, 2).contiguous().flatten(2) @ weight

    operands = [torch.randn(2, 5, width).npu().requires_grad_() for width in (64, 32, 32)]
    weight = torch.randn(64, 64).npu()
    upstream = torch.randn(2, 5, 64).npu()
    run = compiled(fn, verify="off")
    with record_launches() as launches:
        got = torch.autograd.grad(run(*operands), operands, upstream)
    others = [name for name in launches if not name.startswith(("aclnnMatmul", "aclnnMm"))]
    assert [name.startswith("aclnnFlashAttentionScore") for name in others] == [True, True]
    for ours, want in zip(got, torch.autograd.grad(fn(*operands), operands, upstream)):
        torch.testing.assert_close(ours.cpu(), want.cpu())


def test_an_added_mask_that_each_layer_turns_boolean_is_turned_once():
    def fn(x, added):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x, x, x, torch.logical_not(added.bool()))
        return x

    (first, second), _ = check_attention(fn, heads(2, 4, 5), ones(5, 5).triu(2) * -1e9)
    assert first.atten_mask.data_ptr() == second.atten_mask.data_ptr()


def changed_after(x):
    copies = repeated(x := x * 2)
    x.add_(1)
    return copies


def changed_between(x):
    copies = x[:, :, None].expand(-1, -1, 2, -1, -1).clone()
    copies.mul_(torch.arange(2, device="npu")[:, None, None] + 1)
    return copies.flatten(1, 2)


REPEATS = {
    "interleaved": (lambda x: x.repeat_interleave(2, dim=1), 2),
    "unsqueezed": (lambda x: x.unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(1, 2), 2),
    "before the transpose": (
        lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2),
        2,
    ),
    "one head": (lambda x: x[:, :1].expand(-1, 4, -1, -1), 1),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), 4),
    "tiled by views": (lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2), 4),
    "changed before": (lambda x: repeated((x * 2).add_(1)), 2),
    "changed after": (changed_after, 4),
    "changed between": (changed_between, 4),
    "then changed": (lambda x: repeated(x).mul_(2), 4),
}


def test_only_heads_repeated_for_their_neighbours_are_grouped():
    def fn(x):
        return [layer(x + n, None, repeat) for n, (repeat, _) in enumerate(REPEATS.values())]

    calls, _ = check_attention(fn, torch.randn(2, 5, 64).npu().requires_grad_(), disable=["fuse"])
    assert [call.key.size(2) for call in calls] == [groups for _, groups in REPEATS.values()]


def test_a_result_that_is_read_by_heads_keeps_its_layout():
    def fn(x):
        mixed = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return mixed.view(8, -1), mixed.transpose(1, 2).contiguous()

    (call,), _ = check_attention(fn, heads(2, 4, 5))
    assert (call.input_layout, call.sparse_mode) == ("BNSD", CAUSAL)


def test_a_mask_that_changes_between_two_calls_is_read_twice():
    def fn(x, mask):
        first = F.scaled_dot_product_attention(x, x, x, mask)
        mask[..., 0] = False
        return first, F.scaled_dot_product_attention(x, x, x, mask)

    check_attention(fn, heads(2, 4, 5).detach(), ones(5, 5))


def test_keys_alone_need_no_mask_unless_some_are_padding():
    run = compiled(F.scaled_dot_product_attention, verify="off")
    for side in ("none", "left"):
        args = heads(2, 4, 5), heads(2, 4, 7), heads(2, 4, 7), padding(2, 7, side)
        with fused_calls() as calls:
            got = seen(run, *args)
        whole = (
            args[3].expand(2, 1, 5, 7).clone()
        )  # Older releases of torch_npu need this in eager.
        want = seen(F.scaled_dot_product_attention, *args[:3], whole)
        assert_same(got, {kind: want[kind] for kind in ("outputs", "gradients")})
        assert (calls[0].atten_mask is None) == (side == "none")


def test_given_positions_are_causal_only_if_they_count_up():
    def fn(x, positions):
        mask = positions[:, None, None, :] <= positions[:, None, :, None]
        return F.scaled_dot_product_attention(x, x, x, mask)

    run = compiled(fn, verify="off")
    for period, mode in ((7, CAUSAL), (4, DENSE)):
        args = heads(2, 4, 7), (torch.arange(7) % period).repeat(2, 1).npu()
        with fused_calls() as calls:
            got = seen(run, *args)
        assert_same(got, seen(fn, *args))
        assert calls[0].sparse_mode == mode


def test_a_replayed_graph_follows_the_padding():
    def fn(x, real):
        return layer(x, (ahead(8, 8) <= 0) & real)

    run = compiled(fn, replay=True)
    for side in ("none", "none", "none", "left", "right"):
        args = torch.randn(2, 8, 64).npu(), padding(2, 8, side)
        with record_launches() as launches:
            got = run(*args)
        torch.testing.assert_close(got.cpu(), fn(*args).cpu())
    assert "aclmdlRIExecuteAsync" in launches


def test_the_pass_can_be_disabled():
    x = torch.randn(2, 5, 64).npu()
    (call,), _ = check_attention(lambda x: layer(x, ahead(5, 5) <= 0), x, disable=["attention"])
    assert (call.input_layout, call.sparse_mode, call.key.size(1)) == ("BNSD", DENSE, 4)
