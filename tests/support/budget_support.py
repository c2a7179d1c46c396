"""A small stack of blocks, and each way in which a checkpoint and the compiler may meet on it."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_ascend_backend as ascend

WIDTH = 32


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.dropout(nn.functional.silu(self.up(self.norm(x)))))


class Stack(nn.Module):
    """`checkpoints` is "plain", "reentrant" or None."""

    def __init__(self, checkpoints, depth=3, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(depth))
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self.blocks:
            if self.checkpoints:
                x = checkpoint(block, x, use_reentrant=self.checkpoints == "reentrant")
            else:
                x = block(x)
        return x.sum()


def with_budget(model, way, budget, **options):
    """`way` is "line", "blocks" or "optimize"."""
    torch._dynamo.reset()
    options = {"strict": True, "activation_memory": budget, **options}
    if way == "optimize":
        return ascend.optimize(model, options)
    for module in model.blocks if way == "blocks" else [model]:
        module.compile(backend="ascend", options=options)
    return model
