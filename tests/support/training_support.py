"""A tiny language model, and a way to run one training script both compiled and in eager."""

import copy

import torch
import torch.nn.functional as F
from support import assert_same, compiled, reporting
from torch import nn
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

VOCABULARY = 23
WIDTH = 16
HEADS = 2


class Block(nn.Module):
    def __init__(self, dropout, hidden):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        weights = self.dropout((q @ k.mT * 0.25).softmax(-1))
        x = x + (weights @ v).transpose(1, 2).flatten(2)
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class LanguageModel(nn.Module):
    def __init__(self, layers=1, dropout=0.0, hidden=2 * WIDTH, call_block=nn.Module.__call__):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout, hidden) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.call_block = call_block

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call_block(block, x)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def batches(shapes=((3, 7),) * 3, seed=0):
    """Tokens and labels, of which the first in each row is ignored."""
    generator = torch.Generator().manual_seed(seed)
    for shape in shapes:
        tokens, labels = (torch.randint(VOCABULARY, shape, generator=generator) for _ in range(2))
        labels[:, 0] = -100
        yield tokens, labels


def sgd(model):
    # Adam would turn the rounding noise of a zero gradient into a whole step.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, run, data=None):
    optimizer = sgd(model)
    losses = []
    for batch in data or batches():
        optimizer.zero_grad()
        losses.append(loss := run(*batch))
        loss.backward()
        optimizer.step()
    return losses


def outcome(script, model, prepare):
    """What `script(model, prepare)` returns, and the state in which it leaves a copy of `model`."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    results = script(model, prepare)
    return {
        "results": [torch.as_tensor(x).detach() for x in tree_leaves(results)],
        "state": list(model.state_dict().values()),
        "gradients": [parameter.grad for parameter in model.parameters()],
        "has a gradient": [torch.tensor(p.grad is not None) for p in model.parameters()],
        "random state": [torch.get_rng_state()],
    }


def compare(script, model, tol=None, phases=("forward", "backward"), **options):
    """Require eager's outcome, and kernels in each of `phases`; return the report.

    `script` takes the model and a function which compiles, or in eager does nothing.
    """
    with reporting() as report:
        got = outcome(script, model, lambda fn: compiled(fn, **options))
    assert_same(got, outcome(script, model, lambda fn: fn), tol)
    report = report()
    assert {kernel.phase for kernel in report.kernels} == set(phases), str(report)
    return report


def plain_training(model, prepare):
    return train(model, prepare(model))


def fused_operators(report):
    return {op.removeprefix("aten.") for kernel in report.kernels for op in kernel.ops}


def graph_count():
    return counters["stats"]["unique_graphs"]
