"""Small language models with padded batches, and the losses that people take of them."""

import torch
import torch.nn.functional as F
from support import assert_same, compiled, reporting
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32
CLASSES = 512


def causal(real):
    length = real.size(1)
    earlier = torch.ones(length, length, dtype=torch.bool, device=real.device).tril()
    return earlier & real[:, None, None, :].bool()


def window(real):
    positions = torch.arange(real.size(1), device=real.device)
    return causal(real) & (positions[:, None] - positions < 3)


def both_ways(real):
    return real[:, None, None, :].bool()


def prefix(real):
    """No band: the first three positions see each other, and the rest are causal."""
    positions = torch.arange(real.size(1), device=real.device)
    return causal(real) | (both_ways(real) & (positions < 3))


class Layer(nn.Module):
    def __init__(self, dropout=0.0, attention_dropout=0.0, mixes=None):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 2 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.attention_dropout = attention_dropout
        self.mixes = mixes

    def forward(self, x, angles, mask):
        batch, length, _ = x.shape
        heads = self.query_key_value(self.norm(x)).view(batch, length, 8, 8).transpose(1, 2)
        query, key, value = heads.split([4, 2, 2], dim=1)
        query = query * angles.unsqueeze(1)
        key, value = (t.repeat_interleave(2, dim=1) for t in (key, value))
        attended = F.scaled_dot_product_attention(
            query, key, value, mask, self.attention_dropout, is_causal=mask is None
        )
        update = self.dropout(self.out(attended.transpose(1, 2).reshape(batch, length, -1)))
        update += x
        return self.mixes(update) if self.mixes else update


class Model(nn.Module):
    def __init__(self, masking=causal, checkpoints=False, layers=2, **settings):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.positions = nn.Parameter(torch.randn(64, WIDTH))
        self.layers = nn.ModuleList(Layer(**settings) for _ in range(layers))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.masking = masking
        self.checkpoints = checkpoints

    def hidden(self, tokens, real):
        length = tokens.size(1)
        x = self.embedding(tokens) + self.positions[:length]
        steps = torch.arange(length, device=x.device)[None, :, None]
        angles = (steps * torch.arange(8, device=x.device)).cos()
        mask = self.masking and self.masking(real)
        for layer in self.layers:
            if self.checkpoints:
                x = checkpoint(layer, x, angles, mask, use_reentrant=False)
            else:
                x = layer(x, angles, mask)
        return x

    def forward(self, tokens, real):
        return self.head(self.hidden(tokens, real))


def batch_of(lengths, length=None, side="right", device="cpu"):
    """The tokens, and 1 for each that is no padding."""
    length = length or max(lengths)
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(CLASSES, (len(lengths), length), generator=generator)
    real = (torch.arange(length) < torch.tensor(lengths)[:, None]).long()
    if side == "left":
        real = real.flip(1)
    if side == "holes":
        real[:, 1] = 0
    return tokens.to(device), real.to(device)


def next_labels(tokens, real):
    return F.pad(tokens.masked_fill(real == 0, -100), (0, 1), value=-100)[:, 1:]


def shifted_labels(model, tokens, real):
    return F.cross_entropy(model(tokens, real).flatten(0, 1), next_labels(tokens, real).flatten())


def shifted_logits(model, tokens, real):
    labels = tokens.clone()
    labels[real == 0] = -100
    labels[:, :2] = -100  # A prompt.
    return F.cross_entropy(model(tokens, real)[:, :-1].transpose(1, 2), labels[:, 1:])


def token_losses(model, tokens, real):
    logits = model(tokens, real).view(-1, CLASSES)
    return F.cross_entropy(logits, next_labels(tokens, real).reshape(-1), reduction="none")


def policy(model, tokens, real):
    logits = model(tokens, real)[:, :-1] / 0.7
    picked = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)
    ratio = (picked - picked.detach()).exp()
    return -(torch.minimum(ratio, ratio.clamp(0.8, 1.2)) * real[:, 1:]).sum() / real.sum()


def mean_pooled(model, tokens, real):
    hidden = model.hidden(tokens, real)
    weights = real.unsqueeze(-1).expand(hidden.size()).float()
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


def last_token(model, tokens, real):
    sequences = torch.arange(len(tokens), device=tokens.device)
    return model.hidden(tokens, real)[sequences, real.sum(1) - 1]


def logarithm_then_mask(model, tokens, real):
    """On the zeros that stand for dead rows, the logarithm would make NaN."""
    squares = model.hidden(tokens, real).square().sum(-1) * (tokens + 1)
    return torch.where(real.bool(), squares.log(), 0.0).sum()


def loss_and_logits(model, tokens, real):
    logits = model(tokens, real)
    return F.cross_entropy(logits.flatten(0, 1), next_labels(tokens, real).flatten()), logits


LOSSES = (
    shifted_labels,
    shifted_logits,
    token_losses,
    policy,
    mean_pooled,
    last_token,
    logarithm_then_mask,
)


def step(function, model, batch):
    """The first result's gradient is taken. The last number shows the generator's state."""
    torch.manual_seed(1)
    model.zero_grad()
    results = function(model, *batch)
    results = list(results) if isinstance(results, tuple) else [results]
    weights = torch.linspace(0.5, 1.5, results[0].numel()).view(results[0].shape)
    results[0].backward(weights.to(results[0]))
    results.append(torch.rand(1, device=results[0].device))
    return {
        "outputs": [x.detach() for x in results],
        "gradients": [x.grad for x in model.parameters()],
    }


def padding_notes(report):
    return [x.description for x in report.rewrites if x.pass_name == "padding"]


def check_padding(function, model, *batches, tol=None, where=None, **options):
    """Gives what the pass says of the last batch. `where(batch)` picks the logits to judge."""
    run = compiled(function, dynamic=None, fullgraph=True, **options)
    for batch in batches:
        want = step(function, model, batch)
        with reporting() as report:
            got = step(run, model, batch)
        if where:
            for seen in (got, want):
                seen["outputs"][1] = seen["outputs"][1][where(batch)]
        assert_same(got, want, tol)
    return padding_notes(report())
