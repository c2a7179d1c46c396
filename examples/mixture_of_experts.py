"""Trains a mixture of experts in one graph, though some experts get no tokens."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ascend_backend as ascend

WIDTH = 32
EXPERTS = 4


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
            for _ in range(EXPERTS)
        )

    def forward(self, tokens: Tensor, closed: Tensor) -> tuple[Tensor, Tensor]:
        gate, choice = self.router(tokens).masked_fill(closed, -torch.inf).softmax(-1).max(-1)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = (choice == number).nonzero()[:, 0]  # How many is known only at run time.
            result = result.index_add(0, rows, expert(tokens[rows]) * gate[rows, None])
        return result, choice


@dataclass
class Comparison:
    eager_losses: list[float]
    compiled_losses: list[float]
    tokens_per_expert: list[list[int]]
    graphs: int
    kernels: int


def train(model: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> tuple[list, list]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    counts = []
    for tokens, closed in batches:
        result, choice = model(tokens, closed)
        loss = F.mse_loss(result, tokens.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        counts.append(choice.bincount(minlength=EXPERTS).tolist())
    return losses, counts


def compare(steps: int) -> Comparison:
    torch.manual_seed(0)
    eager = Mixture()
    # From no expert closed to all but one.
    batches = [(torch.randn(48, WIDTH), torch.arange(EXPERTS) < n % EXPERTS) for n in range(steps)]
    statistics = torch._dynamo.utils.counters["stats"]
    graphs_before = statistics["unique_graphs"]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(copy.deepcopy(eager), backend="ascend", fullgraph=True)
        losses, counts = train(compiled, batches)
        kernels = len(ascend.explain(compiled, *batches[0]).kernels)
    graphs = statistics["unique_graphs"] - graphs_before
    return Comparison(train(eager, batches)[0], losses, counts, graphs, kernels)


if __name__ == "__main__":
    run = compare(steps=12)
    for row in zip(run.eager_losses, run.compiled_losses, run.tokens_per_expert):
        print("eager {:.5f}   compiled {:.5f}   tokens per expert {}".format(*row))
    print(f"{run.graphs} graph, {run.kernels} kernels in a step")
    torch.testing.assert_close(run.compiled_losses, run.eager_losses, rtol=1e-4, atol=1e-5)
