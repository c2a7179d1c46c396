"""A compiled loss around DDP or FSDP2, on one rank. test_optimized_engines.py has two."""

import copy
import functools
import gc
import io
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from head_cases import slicing_everything
from support import assert_same, compiled, reporting
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torch_ascend_backend._deferred import graphs
from torch_ascend_backend._deferred.logits import DeferredLogits

# Eager gives this warning too.
pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view")
slow = pytest.mark.slow
CLASSES = 600
WIDTH = 8


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Model(nn.Module):
    def __init__(self, is_tied=False, is_frozen=False, after=lambda logits: logits):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES).requires_grad_(not is_frozen)
        self.after = after
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return {"logits": self.after(self.head(self.layer(self.embedding(tokens))))}


def ddp(model, **settings):
    return nn.parallel.DistributedDataParallel(model, **settings)


def fsdp2(model, parts=("layer",), **settings):
    for module in (*map(model.get_submodule, parts), model):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)), **settings)
    return model


freeing_the_head = functools.partial(fsdp2, parts=("layer", "head"), reshard_after_forward=True)


def picked(logits, tokens):
    scores = logits.float().log_softmax(-1)
    return scores.gather(-1, tokens[:, -logits.size(1) :, None]).mean()


def policy_loss(model, tokens):
    return picked(model(tokens)["logits"][:, :-1] / 0.7, tokens)


def trained(loss_of, wrap, lengths, settings):
    """Each step's results, read only after the weights have changed, and the last weights."""
    torch.manual_seed(0)
    model = wrap(Model(**settings))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    results = []
    for length in lengths:
        optimizer.zero_grad()
        found = loss_of(model, torch.randint(CLASSES, (3, length)))
        loss, *others = found if isinstance(found, tuple) else (found,)
        loss.backward()
        optimizer.step()
        results += [x.detach() for x in (loss, *others)]
    weights = [getattr(p, "full_tensor", p.detach)().detach() for p in model.parameters()]
    return {"results": results, "weights": weights}


def check(loss_of, wrap=ddp, is_joined=True, lengths=(5, 5), tol=None, **settings):
    joining = mock.patch.object(graphs, "_put_head_in", wraps=graphs._put_head_in)
    with slicing_everything(), reporting() as report, joining as join:
        got = trained(compiled(loss_of, dynamic=None), wrap, lengths, settings)
    assert_same(got, trained(loss_of, wrap, lengths, settings), tol)
    assert join.called == is_joined
    assert ("head_slices" if is_joined else "head_and_loss") in {
        rewrite.pass_name for rewrite in report().rewrites
    }


@pytest.fixture
def no_whole_logits():
    with mock.patch.object(DeferredLogits, "compute", side_effect=AssertionError("were computed")):
        yield


@pytest.mark.parametrize("wrap", [ddp, freeing_the_head], ids=["ddp", "fsdp2"])
def test_the_head_joins_the_loss(wrap, no_whole_logits):
    check(policy_loss, wrap)


@slow
@pytest.mark.parametrize("wrap", [ddp, fsdp2])
@pytest.mark.parametrize("setting", ["is_tied", "is_frozen"])
def test_tied_and_frozen_heads_at_several_lengths(wrap, setting, no_whole_logits):
    check(policy_loss, wrap, lengths=(5, 7, 9), **{setting: True})


@slow
def test_a_soft_cap_and_a_cast_inside_the_model(no_whole_logits):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    wrap = functools.partial(freeing_the_head, mp_policy=policy)
    check(policy_loss, wrap, tol=1e-2, after=lambda logits: (torch.tanh(logits / 3) * 3).float())


@slow
def test_autocast_and_a_reference_pass(no_whole_logits):
    def loss(model, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return policy_loss(model, tokens)

    def with_a_reference(model, tokens):
        with torch.no_grad():
            reference = loss(model, tokens.flip(1))
        return (loss(model, tokens) - reference / 2).square()

    check(with_a_reference, tol=1e-2)


@slow
def test_an_autocast_that_begins_after_the_model_does_not_reach_the_head():
    rest = compiled(picked)

    @torch.compiler.disable
    def under_autocast(logits, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return rest(logits, tokens)

    def loss(model, tokens):
        return under_autocast(model(tokens)["logits"], tokens)

    check(loss, is_joined=False)


def divided_in_place(model, tokens):
    logits = model(tokens)["logits"]
    return picked(logits.div_(0.7).mul_(2)[:, 1:], tokens), logits


def test_logits_that_are_read_after_the_step_are_eagers():
    check(divided_in_place)


@slow
def test_a_gradient_through_both_the_graph_and_the_logits():
    def loss(model, tokens):
        value, logits = divided_in_place(model, tokens)
        return value + torch.compiler.disable(lambda: logits.square().mean())()

    check(loss)


@slow
def test_a_write_that_cannot_be_noted_is_made():
    def loss(model, tokens):
        logits = model(tokens)["logits"]
        logits.div_(0.7)[:, 1:].mul_(2)
        return picked(logits, tokens), logits

    check(loss, is_joined=False)


@slow
def test_a_view_that_leaves_its_graph_stays_a_view():
    def loss(model, tokens):
        logits = model(tokens)["logits"]
        answers = logits[:, 1:]
        torch._dynamo.graph_break()
        answers.mul_(2)
        torch._dynamo.graph_break()
        return picked(logits, tokens)

    check(loss, fsdp2, is_joined=False, lengths=(5, 7))


@slow
@pytest.mark.parametrize("traced", [lambda fn: fn, torch.compiler.disable], ids=["traced", "eager"])
def test_a_hook_on_the_logits_gets_their_gradient(traced):
    @traced
    def hook(logits):
        logits.register_hook(lambda grad: grad * 3)

    def loss(model, tokens):
        logits = model(tokens)["logits"]
        hook(logits)
        return picked(logits, tokens)

    check(loss, is_joined=False)


@slow
def test_ddp_that_looks_for_unused_weights():
    check(policy_loss, functools.partial(ddp, find_unused_parameters=True), is_joined=False)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def test_returned_logits_serve_as_any_tensor():
    model = ddp(Model())
    tokens = torch.randint(CLASSES, (3, 5))
    run = compiled(lambda: model(tokens)["logits"])
    uses = [
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.from_dlpack(x),
        lambda x: x.unsqueeze_(0),
        lambda x: torch.cat([x, x]),
        copy.deepcopy,
        saved_and_loaded,
        torch.compile(lambda x: x + 1, backend="aot_eager"),
    ]
    for mode in (torch.no_grad, torch.inference_mode):
        for use in uses:
            with mode():
                logits = run()
                assert logits.operands is not None
                torch.testing.assert_close(use(logits), use(model(tokens)["logits"]))


def test_no_reference_cycle_keeps_a_models_outputs():
    """Each call looks along the stack for the model's wrapper."""
    model = ddp(Model())
    outputs = []

    def loss_of(tokens):
        logits = model(tokens)["logits"]
        torch.compiler.disable(lambda: outputs.append(weakref.ref(logits)))()
        return picked(logits, tokens)

    step = compiled(loss_of)
    tokens = torch.randint(CLASSES, (3, 5))
    step(tokens).backward()
    gc.disable()
    try:
        step(tokens).backward()
        assert outputs[-1]() is None
    finally:
        gc.enable()


def test_a_second_model_of_the_same_class_is_deferred_too():
    tokens = torch.randint(CLASSES, (3, 5))
    run = compiled(lambda model: model(tokens)["logits"])
    assert [type(run(ddp(Model()))) for _ in range(2)] == [DeferredLogits] * 2


def test_other_callers_get_plain_logits():
    model = ddp(Model())
    tokens = torch.randint(CLASSES, (3, 5))
    callers = [
        model,
        compiled(model),
        compiled(model.module, fullgraph=True),
        torch.compile(lambda tokens: model(tokens), backend="eager"),
    ]
    assert type(compiled(lambda: model(tokens))()["logits"]) is DeferredLogits
    assert {type(call(tokens)["logits"]) for call in callers} == {torch.Tensor}
