"""What each rank of test_zero_engines.py runs, on the real DeepSpeed."""

import math
import os

import deepspeed
import pytest
import torch
import torch.distributed as dist
from engines_job import watching_logits
from support import reporting
from torch import nn

import torch_ascend_backend as ascend
from torch_ascend_backend._runtime.checking.consensus import RanksDisagree
from torch_ascend_backend.simulator import record_launches

WIDTH = 8


def engine_for(model, **settings):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": WIDTH * WIDTH},
        **settings,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return deepspeed.initialize(model=model.npu(), optimizer=optimizer, config=config)[0]


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def ran_a_kernel(launches):
    return any(not name.startswith(("aclnn", "aclrt", "Hccl", "hccl")) for name in launches)


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.layer = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.head(x), self.head(self.layer(x))


def after_backward(loss_of, compiles):
    """The engine of a rank that `compiles`, or else has met too many shapes."""
    torch._dynamo.reset()
    model = TwoOutputs()
    model.compile(backend="ascend")
    engine = engine_for(model)
    with torch._dynamo.config.patch(recompile_limit=8 if compiles else 0):
        early, late = engine(torch.arange(WIDTH).float().npu())
    engine.backward(loss_of(early, late).sum())
    return engine


def ranks_with_one_order_train():
    for loss_of, compiles in ((torch.add, dist.get_rank() == 0), (lambda _, late: late, True)):
        results = []
        for engine in (after_backward(loss_of, False), after_backward(loss_of, compiles)):
            engine.step()
            results.append(weights_of(engine))
        torch.testing.assert_close(*results)


def ranks_with_different_orders_change_no_weight():
    engine = after_backward(lambda _, late: late, compiles=dist.get_rank() == 0)
    before = weights_of(engine)

    def wait_in_a_collective(*_, **__):
        raise ConnectionError  # As when the launcher ends the ranks that are waiting.

    engine.optimizer.scaled_global_norm = wait_in_a_collective
    with pytest.raises((RanksDisagree, ConnectionError)) as stopped:
        engine.step()
    assert sorted(gathered(stopped.typename)) == ["ConnectionError", "RanksDisagree"]
    assert torch.equal(weights_of(engine), before)


def step_with(bad_value, optimizes):
    """Whether ZeRO skipped a step whose gradients held that value, and the step's launches."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    if optimizes:
        ascend.optimize(model)
    engine = engine_for(model, bf16={"enabled": True})
    engine.optimizer.scaled_global_norm = lambda: torch.ones(()).npu()  # It would show one too.
    for value in (1.0, bad_value):  # A kernel's first call is checked against eager.
        engine.backward(sum(weight.sum() for weight in model.parameters()))
        if dist.get_rank() == 1:
            engine.optimizer.averaged_gradients[0][3].view(-1)[5] = value
        with record_launches() as launches:
            engine.step()
    assert ran_a_kernel(launches) == optimizes
    return engine.optimizer.overflow, len(launches)


def an_overflow_is_found_in_fewer_launches():
    for value in (-3e38, math.nan, math.inf, -math.inf):
        eager_skips, eager_launches = step_with(value, optimizes=False)
        skips, launches = step_with(value, optimizes=True)
        assert skips == eager_skips == (not math.isfinite(value))
        assert launches <= eager_launches - 45  # It has eight gradients, of seven launches each.


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(600, WIDTH)
        self.head = nn.Linear(WIDTH, 600)

    def forward(self, tokens):
        return {"logits": self.head(self.embedding(tokens).tanh())}


def policy_loss(engine, tokens):
    logits = engine(tokens)["logits"] / 0.7
    return -logits.log_softmax(-1).gather(-1, tokens[..., None]).mean()


def trained_with(loss_of, backward):
    engine = engine_for(LanguageModel(), gradient_accumulation_steps=2)
    before = weights_of(engine)
    for start in range(4):
        tokens = torch.arange(20).view(2, 10) + start + 7 * dist.get_rank()
        backward(engine, loss_of(engine, tokens.npu()))
        engine.step()
    return weights_of(engine) - before


def a_loss_of_the_users_own_takes_the_head_in():
    """After a bare `loss.backward()`, DeepSpeed scales the gradient of the logits."""
    torch._dynamo.reset()
    compiled = torch.compile(policy_loss, backend="ascend", options={"strict": True})
    for backward in (deepspeed.DeepSpeedEngine.backward, lambda _, loss: loss.backward()):
        with watching_logits() as logits:
            got = trained_with(compiled, backward)
        torch.testing.assert_close(got, trained_with(policy_loss, backward), rtol=1e-4, atol=1e-6)
        assert (logits.deferred, logits.computed) == (4, 0)


class PairBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, pair=None, *, x=None):
        return self.linear(pair[0] if pair else x).tanh().sin()


class PairModel(nn.Module):
    """No block is given a positional tensor."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(PairBlock() for _ in range(2))

    def forward(self, x):
        return self.blocks[1](x=self.blocks[0]((x, None))).square().sum()


def zero3_waits_for_the_gradients_of_a_block_whose_inputs_need_none():
    def losses_of(model):
        engine = engine_for(model, zero_optimization={"stage": 3})
        losses = []
        for _ in range(3):
            loss = engine(torch.ones(2, WIDTH).npu() + dist.get_rank())
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        return losses

    optimized = ascend.optimize(PairModel(), {"strict": True})
    with reporting() as report:
        losses = losses_of(optimized)
    assert report().kernels
    assert losses == pytest.approx(losses_of(PairModel()), rel=1e-5)


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    a_loss_of_the_users_own_takes_the_head_in()
    ranks_with_one_order_train()
    an_overflow_is_found_in_fewer_launches()
    ranks_with_different_orders_change_no_weight()
    zero3_waits_for_the_gradients_of_a_block_whose_inputs_need_none()
