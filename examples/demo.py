"""Trains a small transformer on a page of text, in eager and compiled, and compares the two."""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ascend_backend as ascend

WIDTH, HEADS, LAYERS, LENGTH, BATCH, STEPS = 96, 6, 2, 192, 8, 100
ALLOWED_GAP = 0.01  # Rounding differs between the two runs, and training compounds it.


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.query_key_value, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        heads = self.query_key_value(self.norms[0](x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT * query.shape[-1] ** -0.5
        attended = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        gate, up = self.widen(self.norms[1](x)).chunk(2, -1)
        return x + self.narrow(F.silu(gate) * up)


class LanguageModel(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(characters, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, characters))

    def forward(self, tokens: Tensor) -> Tensor:
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        x = self.embed(tokens[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, future)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def trainer(model: nn.Module) -> Callable[[Tensor], tuple[float, float]]:
    """A function that takes one step, and gives the loss and the seconds that it took."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    def step(tokens: Tensor) -> tuple[float, float]:
        start = time.perf_counter()
        loss = model(tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), time.perf_counter() - start

    return step


def plot(eager: list[float], compiled: list[float], height: int = 12) -> str:
    top, stride = max(eager + compiled), -(-len(eager) // 60)
    curves = [[round(x / top * height) for x in curve[::stride]] for curve in (eager, compiled)]
    lines = []
    for row in range(height, -1, -1):
        marks = (" ec*"[(a == row) + 2 * (b == row)] for a, b in zip(*curves))
        lines.append(f"{top * row / height:5.2f} |{''.join(marks)}".rstrip())
    return "\n".join([*lines, "      loss by step: e eager, c compiled, * both"])


def main() -> int:
    torch.manual_seed(0)
    text = Path(__file__).with_name("demo_text.txt").read_text()
    alphabet = sorted(set(text))
    windows = torch.tensor([alphabet.index(letter) for letter in text]).unfold(0, LENGTH + 1, 1)
    model = LanguageModel(len(alphabet))
    compiled = torch.compile(copy.deepcopy(model), backend="ascend")  # The one line to change.

    print("Training on the CPU. The first compiled step builds the kernels.", flush=True)
    steps, history = [trainer(model), trainer(compiled)], []
    for number in range(STEPS):
        tokens = windows[torch.randint(len(windows), (BATCH,))]
        history.append([step(tokens) for step in steps])
        if number % 10 == 0 or number == STEPS - 1:
            (eager, _), (ours, _) = history[-1]
            print(f"step {number:3}   eager {eager:.4f}   compiled {ours:.4f}", flush=True)

    losses = [[row[run][0] for row in history] for run in range(2)]
    eager_ms, our_ms = (1e3 * statistics.median(row[run][1] for row in history) for run in range(2))
    gap = (torch.tensor(losses[0]) - torch.tensor(losses[1])).abs().max().item()
    print(f"\n{plot(*losses)}\n")
    print(
        f"step time: eager {eager_ms:.1f} ms, compiled {our_ms:.1f} ms ({eager_ms / our_ms:.2f}x)"
    )
    print(f"compiled:  {ascend.explain(compiled, tokens).summary()}")
    print(f"largest gap between the losses: {gap:.1e} (allowed: {ALLOWED_GAP})")
    return 0 if gap <= ALLOWED_GAP else 1


if __name__ == "__main__":
    sys.exit(main())
