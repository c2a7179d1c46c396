"""Our spellings of the frameworks' losses. `make test-frameworks` runs the real packages."""

import sys
import types

import pytest
import torch
from support import assert_same, leaf, observe, reporting
from torch import nn
from training_support import graph_count

import torch_ascend_backend as ascend
from torch_ascend_backend._libraries import verl
from torch_ascend_backend._optimize import trl_head
from torch_ascend_backend._optimize.compiler import Compiler
from torch_ascend_backend._optimize.losses import CompiledLoss

WIDTH, CLASSES = 8, 600
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def by_definition(hidden, weight, bias, targets, temperature=0.7, softcap=5.0, scale=2.0):
    logits = softcap * torch.tanh((hidden @ weight.T + bias) * scale / softcap) / temperature
    log_p = logits.log_softmax(-1)
    return (
        log_p.gather(-1, targets[:, None])[:, 0],
        -(log_p.exp() * log_p).sum(-1),
        (2 * log_p).logsumexp(-1).detach(),
        logits.mean(-1).detach(),
        logits.argmax(-1) == targets,
    )


class TheirHead(torch.autograd.Function):
    """TRL's arguments."""

    @staticmethod
    def forward(
        ctx,
        hidden,
        weight,
        bias,
        targets,
        temperature,
        chunk_size,
        final_logit_softcapping,
        logit_scale,
        outputs,
        support_ids,
        score_ids,
    ):
        raise LookupError("TRL's own head was called")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(WIDTH, WIDTH))])
        self.head = nn.Linear(WIDTH, CLASSES)

    def get_output_embeddings(self):
        return self.head


@pytest.fixture
def trl(monkeypatch):
    utils = types.ModuleType("trl.trainer.utils")
    utils._ChunkedLogProbFunction = TheirHead
    monkeypatch.setitem(sys.modules, utils.__name__, utils)

    def head(model, hidden, targets):
        weights = model.head.weight, model.head.bias
        settings = 0.7, 128, 5.0, 2.0, OUTPUTS, None, None
        return utils._ChunkedLogProbFunction.apply(hidden, *weights, targets, *settings)[:5]

    return head


def results_and_gradients(head, model, hidden, targets):
    results = head(model, hidden, targets)
    loss = (results[0] + 0.3 * results[1]).sum()
    gradients = torch.autograd.grad(loss, [hidden, *model.head.parameters()])
    return {"results": [x.detach() for x in results], "gradients": gradients}


def test_trls_head_is_one_graph_for_any_number_of_rows(trl, monkeypatch):
    def defined(model, hidden, targets):
        return by_definition(hidden, model.head.weight, model.head.bias, targets)

    monkeypatch.setattr(trl_head, "_LOGITS_AT_ONCE", 8 * CLASSES)
    model = ascend.optimize(Model(), {"strict": True})
    with torch.no_grad():  # Two classes tie for the top, and the earlier one wins.
        model.head.weight[3:5] = 0
        model.head.bias[3:5] = 9
    before = graph_count()
    with reporting() as report:
        for rows in (6, 7, 21):
            given = model, leaf(rows, WIDTH), torch.arange(rows)
            got = results_and_gradients(trl, *given)
            assert_same(got, results_and_gradients(defined, *given), tol=1e-4)
            assert got["results"][4].nonzero().tolist() == [[3]]
    assert graph_count() - before == (1 if torch.__version__ >= "2.8" else 2)
    assert report().kernels


def test_a_model_that_was_not_optimized_keeps_trls_head(trl):
    _alive = ascend.optimize(Model())
    with pytest.raises(LookupError, match="own head"):
        trl(Model(), leaf(2, WIDTH), torch.arange(2))


def test_verls_log_probabilities():
    def as_verl_spells_it(logits, labels):
        rows = logits.reshape(-1, CLASSES)
        loss = nn.functional.cross_entropy(rows, labels.reshape(-1), reduction="none")
        return -loss.view(logits.shape[:-1])

    ours = CompiledLoss(verl.log_probabilities, Compiler({"strict": True}))
    given = leaf(2, 5, CLASSES), torch.randint(CLASSES, (2, 5))
    with reporting() as report:
        assert_same(observe(ours, given), observe(as_verl_spells_it, given))
    assert report().kernels

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ours(*given)
    large = {x.data_ptr() for x in saved if x.numel() >= given[0].numel()}
    assert large == {given[0].data_ptr()}
