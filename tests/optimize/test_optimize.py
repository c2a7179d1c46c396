"""`optimize` gives eager's results from one graph for all blocks, whatever is around them."""

import copy
import functools
import io
import types

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, compiled, reporting
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_support import fused_operators, graph_count

import torch_ascend_backend as ascend

WIDTH, CLASSES = 8, 512
STRICT = {"strict": True}
# Older releases cannot be told which sizes will change, so they first make a graph for one shape.
GRAPHS_OF_A_FUNCTION = 1 if torch.__version__ >= "2.8" else 2


class Block(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(F.silu(self.up(x)) * self.scale)


class Model(nn.Module):
    def __init__(self, scales=(1.0,) * 3, call_block=nn.Module.__call__):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.ModuleList(map(Block, scales))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.call_block = call_block

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call_block(block, x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def checkpointed(reentrant):
    return functools.partial(checkpoint, use_reentrant=reentrant)


def step(model, length=5):
    tokens = torch.arange(2 * length).view(2, length)
    model.zero_grad()
    loss = model(tokens)
    loss.backward()
    return {"loss": [loss.detach()], "gradients": [p.grad for p in model.parameters()]}


def optimized_and_eager(model):
    eager = copy.deepcopy(model)
    assert ascend.optimize(model, STRICT) is model
    return model, eager


def test_one_graph_serves_every_block_and_length_and_another_the_loss():
    model, eager = optimized_and_eager(Model())
    before = graph_count()
    with reporting() as report:
        for length in (5, 9, 3):
            assert_same(step(model, length), step(eager, length))
    assert graph_count() - before == 2 * GRAPHS_OF_A_FUNCTION
    assert "silu" in fused_operators(report())
    assert "head_and_loss" in {rewrite.pass_name for rewrite in report().rewrites}
    assert model.state_dict().keys() == eager.state_dict().keys()


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    model, eager = optimized_and_eager(Model(call_block=checkpointed(reentrant)))
    with reporting() as report:
        for length in (5, 9):
            assert_same(step(model, length), step(eager, length))
    assert "silu" in fused_operators(report())


@pytest.mark.skipif(torch.__version__ < "2.9", reason="cannot tell that a checkpoint is around")
def test_a_checkpoints_second_run_stops_where_eagers_does():
    def backward_matmuls(model):
        loss = model(torch.arange(10).view(2, 5))
        # Dynamo does not run under a dispatch mode, so the matmuls are counted by the profiler.
        with torch.profiler.profile() as profile:
            loss.backward()
        return sum(event.name == "aten::mm" for event in profile.events())

    model = ascend.optimize(Model(call_block=checkpointed(False)), STRICT)
    step(model)
    # The head's two gradients. For each block, four gradients and `up` again, but not `down`.
    assert backward_matmuls(model) == 2 + 3 * (4 + 1)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="cannot tell that a checkpoint is around")
def test_a_checkpoint_of_two_blocks_computes_all_of_the_first():
    def two_calls(block, x):
        return checkpoint(lambda x: block(block(x).sin()), x, use_reentrant=False)

    model, eager = optimized_and_eager(Model(call_block=two_calls))
    with reporting() as report:
        assert_same(step(model), step(eager))
    assert "early_stop" in {rewrite.pass_name for rewrite in report().rewrites}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="cannot tell that a checkpoint is around")
def test_a_late_result_that_is_a_view_reaches_the_caller():
    linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def block(x):
        return linear(x.sigmoid())  # Of three axes, so a view of the matmul's result.

    run = compiled(block)
    x = torch.randn(2, 3, WIDTH, requires_grad=True)
    with reporting() as report:
        torch.testing.assert_close(checkpoint(run, x, use_reentrant=False), block(x))
    assert "early_stop" in {rewrite.pass_name for rewrite in report().rewrites}


def test_blocks_that_differ_share_no_graph():
    model, eager = optimized_and_eager(Model(scales=(1.0, 1.0, 3.0)))
    step(model)
    for twin in (model, eager):  # After the graph was made, and on one block only.
        twin.blocks[1].up.register_forward_hook(lambda _, __, output: output * 2)
    assert_same(step(model), step(eager))


def test_a_copy_uses_its_own_weights():
    model, eager = optimized_and_eager(Model())
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.blocks[0].up.weight)
    with reporting() as report:
        assert_same(step(twin), step(eager))
    assert report().kernels


def test_a_pickled_model_is_a_plain_one():
    model, eager = optimized_and_eager(Model())
    file = io.BytesIO()
    torch.save(model, file)
    assert b"ascend" not in file.getvalue()
    file.seek(0)
    assert_same(step(torch.load(file, weights_only=False)), step(eager))


def test_a_wrapper_of_an_instances_forward_stays_outside():
    """As accelerate and ms-swift wrap it."""
    calls = []

    def noting(self, x):
        calls.append(torch.compiler.is_compiling())
        return self._old_forward(x)

    model = Model()
    eager = copy.deepcopy(model)
    for block in model.blocks:
        block._old_forward = block.forward
        block.forward = functools.partial(noting, block)
    with reporting() as report:
        assert_same(step(ascend.optimize(model, STRICT)), step(eager))
    assert calls == [False] * 3
    assert "silu" in fused_operators(report())


def test_a_forward_that_was_patched_is_the_one_that_is_compiled():
    model = Model()
    for block in model.blocks:
        block.forward = types.MethodType(
            lambda self, x: x + self.down(self.up(x).tanh() * 2), block
        )
    model, eager = optimized_and_eager(model)
    ascend.optimize(model, STRICT)  # A second call changes nothing.
    with reporting() as report:
        assert_same(step(model), step(eager))
    assert "tanh" in fused_operators(report())


def test_explain_reports_the_blocks_as_they_run():
    model = ascend.optimize(Model(), STRICT)
    step(model)
    before = graph_count()
    report = ascend.explain(model, torch.arange(10).view(2, 5))
    assert graph_count() == before
    assert "silu" in fused_operators(report)


def test_a_model_with_no_blocks_is_compiled_whole():
    model, eager = optimized_and_eager(Block())
    x = torch.randn(3, WIDTH)
    with reporting() as report:
        torch.testing.assert_close(model(x), eager(x))
    assert "silu" in fused_operators(report())


def test_an_error_in_a_block_is_eagers_and_leaves_no_mode_behind():
    model = Model()
    model.blocks[0].down = nn.Linear(3, WIDTH)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        step(ascend.optimize(model))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
