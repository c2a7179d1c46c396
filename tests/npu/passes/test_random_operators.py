"""Compiled code draws the numbers that eager draws, and leaves the generator where eager does."""

import pytest
import torch
import torch.nn.functional as F
from device_support import notices_given, npu_leaf, simulated_only
from support import assert_same, compiled, observe, reporting
from torch.utils.checkpoint import checkpoint

from torch_ascend_backend._torch_private import operators
from torch_ascend_backend.fx_passes.npu import quirks


def seeded(fn, *args):
    """Two steps from one seed, and the generator's state after each."""
    torch.manual_seed(5)
    return [observe(fn, args) | {"state": [torch.npu.get_rng_state()]} for _ in range(2)]


def assert_draws_as_eager(fn, *args):
    with reporting() as report:
        got = seeded(compiled(fn, fullgraph=True, tune=False), *args)
    for ours, eager in zip(got, seeded(fn, *args)):
        assert_same(ours, eager, tol=None)
    assert report().kernels
    return report()


def block(x, weight):
    return x + F.dropout((x * weight).tanh(), 0.3)


def checkpointed_blocks(x, weight):
    for _ in range(2):
        x = checkpoint(block, x, weight, use_reentrant=False)
    return x


def kept(report):
    return [rewrite.description for rewrite in report.rewrites if "random" in rewrite.description]


def test_a_checkpointed_dropout_is_drawn_again_from_the_seed():
    assert not kept(assert_draws_as_eager(checkpointed_blocks, npu_leaf(8, 16), npu_leaf(16)))


def test_it_is_kept_where_torch_npu_cannot_restore_its_generator(monkeypatch):
    monkeypatch.setattr(operators, "can_draw_again_on_npu", lambda: False)
    assert kept(assert_draws_as_eager(checkpointed_blocks, npu_leaf(8, 16), npu_leaf(16)))


def test_set_rng_state_repeats_a_step():
    run, args = compiled(checkpointed_blocks, tune=False), (npu_leaf(8, 16), npu_leaf(16))
    observe(run, args)
    state = torch.npu.get_rng_state()
    first, second = observe(run, args), observe(run, args)
    torch.npu.set_rng_state(state)
    assert_same(observe(run, args), first, tol=0)
    assert not torch.equal(first["outputs"][0], second["outputs"][0])


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(torch.randn_like, id="randn_like"),
        pytest.param(lambda x: torch.ops.npu._npu_dropout(x, 0.5)[0], id="_npu_dropout"),
    ],
)
def test_two_like_calls_are_two_draws(draw):
    assert_draws_as_eager(lambda x: ((draw(x) - draw(x)) * x).tanh(), npu_leaf(8, 16))


@simulated_only
def test_a_checkpoint_around_a_replayed_block_recomputes_its_mask():
    def dropped(x):
        return F.dropout(x.exp() * 2, 0.5).cumsum(-1)

    def around(inner):
        return lambda x: checkpoint(inner, x, use_reentrant=False)

    run, x = compiled(dropped, replay=True, tune=False), npu_leaf(8, 40)
    want = seeded(around(dropped), x)
    for _ in range(3):  # Before the capture, across it, and after it.
        with notices_given(), reporting() as report:
            for ours, eager in zip(seeded(around(run), x), want):
                assert_same(ours, eager)
    is_950 = "950" in torch.npu.get_device_name()  # Its dropout cannot be captured.
    assert is_950 or any(replay.replayed for replay in report().replays)


def test_every_operator_of_torch_npu_with_a_dropout_is_known_as_random():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("npu::")]
    unknown, seen = set(), 0
    for name in names:
        stem, _, overload = name.removeprefix("npu::").partition(".")
        op = getattr(getattr(torch.ops.npu, stem), overload or "default")
        formals = {formal.name for formal in op._schema.arguments}
        only_uses_a_mask = any(word in stem for word in ("grad", "backward", "workspace"))
        if formals & {"keep_prob", "dropout_prob", "dropout", "generator"} and not only_uses_a_mask:
            seen += 1
            is_tagged = torch.Tag.nondeterministic_seeded in op.tags
            if not (is_tagged or quirks.TABLE.get(f"npu.{stem}", quirks.NONE).random_unless):
                unknown.add(stem)
    assert seen > 5 and not unknown
