"""LoRA on bare parameters, which is how PEFT adapts a mixture's experts and its router."""

import copy

import pytest
import torch
from recipe_support import language_model, one_step, padded_batch, with_checkpointing, with_lora
from support import assert_same
from torch import nn
from training_support import graph_count

import torch_ascend_backend as ascend

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer Dynamo")


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(3, 8))
        self.up = nn.Parameter(torch.randn(3, 8, 6))

    def shares(self, x):
        return (x @ self.router.T).softmax(-1)

    def forward(self, x):
        return torch.einsum("te,eto->to", self.shares(x), (x @ self.up).tanh())


def adapter():
    targets = ["0.router", "0.up"]
    return peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )


def result_and_gradients(model, x):
    model.zero_grad()
    result = model(x)
    result.square().sum().backward()
    return result, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def test_one_graph_follows_the_adapters_and_leaves_the_weights():
    eager = peft.get_peft_model(nn.Sequential(Experts()), adapter())
    model = copy.deepcopy(eager)
    model.compile(backend="ascend", fullgraph=True)
    weights = dict(model.named_parameters())
    x = torch.randn(5, 8)

    def compare():
        got, want = (result_and_gradients(twin, x) for twin in (model, eager))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)

    before = graph_count()
    compare()
    compare()
    assert graph_count() - before == 1
    assert all(p is weights[name] for name, p in model.named_parameters())

    with model.disable_adapter(), eager.disable_adapter():
        torch.testing.assert_close(model(x), eager(x))

    for twin in (model, eager):
        torch.manual_seed(1)
        twin.add_adapter("second", adapter())
        twin.base_model.set_adapter(["default", "second"])
    compare()


def test_another_backend_traces_pefts_own_code():
    model = peft.get_peft_model(nn.Sequential(Experts()), adapter())
    x = torch.randn(5, 8)
    torch.compile(model, backend="ascend", fullgraph=True)(x)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(model, backend="eager", fullgraph=True)(x)


@pytest.mark.slow
@pytest.mark.parametrize("is_whole", [False, True])
def test_adapted_experts_inside_a_checkpoint(is_whole):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = language_model("qwen3_moe", num_hidden_layers=2, use_cache=False, **experts)
    eager = with_checkpointing(with_lora(model, target_modules="all-linear"))
    model = copy.deepcopy(eager)
    if is_whole:
        model.compile(backend="ascend", fullgraph=True)
    else:
        ascend.optimize(model, {"strict": True})
    before = graph_count()
    batch = padded_batch(7)
    assert_same(one_step(model, batch), one_step(eager, batch), tol=1e-4)
    assert graph_count() - before == (1 if is_whole else 3)
