"""Programs on tiles `a` and `b` of shape [8, 12], and a plain `w` of shape [12, 12]."""

import random

import mhc_pre
import torch
import torch.nn.functional as F
from support import assert_same, observe

TOKENS = (0, 1, 2, 77, 128, 129, 300)


def _used(w, a):
    """As much of `w` as `a` has columns: all of it, for a tile."""
    return w[: a.shape[1], : a.shape[1]]


# These mean the same on the valid elements only if every column is valid.
ROW_TAIL = {
    "reshape": lambda a, b, w: (a.reshape(-1, 3, 4).sum(1), b.view(-1, 6).exp(), a.flatten() * 2),
    "unflatten": lambda a, b, w: a.unflatten(1, (3, 4)).softmax(1).flatten(1).reshape_as(b) + b,
    "columns": lambda a, b, w: (a[:, 2:6] * b[..., -4:], a[:, 1::3], a.narrow(1, -5, 2), a[:, 3]),
    "split": lambda a, b, w: (*a.split([2, 10], 1), *torch.split(b, 5, dim=-1), *a.chunk(2, 1)),
    "cat": lambda a, b, w: torch.cat([a.exp(), b[:, :5]], -1).softmax(1),
    "cat_rows": lambda a, b, w: torch.cat([w, a]).mean(0),
    "unbind": lambda a, b, w: a[:, :3].exp().unbind(1),
    "linear": lambda a, b, w: F.linear(a.exp(), w[:5], w[6, :5]),
    "batched": lambda a, b, w: a.reshape(-1, 3, 4).exp() @ b.reshape(-1, 4, 3),
    "batched_by_matrix": lambda a, b, w: a.reshape(-1, 3, 4).exp() @ w[:4, :2],
}

ANY_TAIL = {
    "arithmetic": lambda a, b, w: (1 - a * b / 3, 2 / (b * b + 1), -a + b.abs() ** 1.5, 2**a),
    "singular_at_zero": lambda a, b, w: a.abs().log() * w[0, 0] / (b.abs() + 1).log1p().sqrt(),
    "activations": lambda a, b, w: F.gelu(a) + F.silu(b) * torch.relu(a).tanh() + F.softplus(b),
    "selection": lambda a, b, w: (torch.where(a > b, a, 0.5), a.masked_fill(b <= 0, w[0, 0])),
    "clamp": lambda a, b, w: (a.clamp(min=b), torch.max(a, b), (a > 0) & ~(b == a)),
    "broadcast": lambda a, b, w: _used(w, a)[0] * a.abs().rsqrt() + b[:, :1] - a[:1],
    "casts": lambda a, b, w: (a.half().float().clone(), b.detach().to(torch.int32), a.type_as(w)),
    "permute": lambda a, b, w: (a.T.contiguous() * b.t(), a[None].permute(2, 0, 1), a.mT),
    "movedim": lambda a, b, w: a.unsqueeze(1).movedim(0, -1).transpose(0, 1).squeeze(1) * 2,
    "expand": lambda a, b, w: a.abs().log()[:, None].expand(-1, 3, -1) * w[:3, :1],
    "rows": lambda a, b, w: (a[1:], a[:3].sum(0), a[1], b[1, 1]),
    "stack": lambda a, b, w: torch.stack([a, b.exp()], 1),
    "sum": lambda a, b, w: (a.exp().sum(0), a.sum(), torch.sum(b, dim=-1, keepdim=True), a.prod(0)),
    "mean": lambda a, b, w: (a.exp().mean(0), b.mean(), a.mean(1, True), a.mean(dim=(0, 1))),
    "moments": lambda a, b, w: (a.var(0), b.std(1, keepdim=True), a.var(correction=0)),
    "extremes": lambda a, b, w: ((a - 9).amax(0), (b + 9).min(), *a.max(1), (b + 9).argmin(0)),
    "norm": lambda a, b, w: (a.norm(), torch.linalg.vector_norm(b, 1, 0), F.normalize(a, dim=0)),
    "softmax": lambda a, b, w: (a.softmax(0), F.softmax(b, dim=-1), F.log_softmax(a, 1)),
    "logsumexp": lambda a, b, w: a.logsumexp(0),
    "layer_norm": lambda a, b, w: F.layer_norm(a, a.shape[1:], *_used(w, a)[:2]),
    "rms_norm": lambda a, b, w: F.rms_norm(a.exp(), [a.shape[1]], _used(w, a)[0]),
    "matmul": lambda a, b, w: (a.exp() @ _used(w, a) * b, w[:3, : b.shape[1]] @ b.T, a.exp().T @ b),
    "vectors": lambda a, b, w: (a.exp() @ b[0], a[:, 0] @ b.exp(), torch.dot(a[0], b[1])),
    "attention": lambda a, b, w: (a @ b.T * 0.3).softmax(-1) @ b,
}


def _count(x):
    return torch.ones_like(x).sum(0, keepdim=True).clamp(min=1)


# Each takes two earlier values and `w`, and gives a value with the same rows and 12 columns.
_STEPS = [
    lambda a, b, w: a * b.tanh(),
    lambda a, b, w: (a.abs() + 0.5).log() - b / (a * a + 1),
    lambda a, b, w: torch.where(a > 0.1, a.sigmoid(), b * w[0]),
    lambda a, b, w: a - b.sum(0) / _count(b),
    lambda a, b, w: a * b.mean(1, keepdim=True) + w[1, 1],
    lambda a, b, w: a.softmax(0) + F.log_softmax(b, 1),
    lambda a, b, w: a - b.amax(1, keepdim=True),
    lambda a, b, w: F.layer_norm(a + w[4], [12], w[2], w[3]),
    lambda a, b, w: F.linear(a, w * 0.3, w[0]),
    lambda a, b, w: (a @ b.T).softmax(-1) @ a,
    lambda a, b, w: a @ (b.T @ a * 0.1).tanh(),
    lambda a, b, w: torch.cat([a[:, 7:], b[:, 1:8]], 1),
    lambda a, b, w: torch.cat(a.split([5, 7], 1)[::-1], 1) + b,
    lambda a, b, w: a.reshape(-1, 3, 4).transpose(1, 2).reshape(-1, 12),
    lambda a, b, w: (a.reshape(-1, 4).softmax(-1) * b.reshape(-1, 4)).reshape(-1, 12),
    lambda a, b, w: (a.flatten().sin() + 1).reshape(-1, 12),
    lambda a, b, w: (a[:, :3, None].expand(-1, 3, 4) * b[:, None, 8:]).flatten(1),
]


def random_program(seed, length=5):
    rng = random.Random(seed)
    plan = [(rng.choice(_STEPS), rng.randrange(known + 1)) for known in range(length)]

    def program(x, w):
        values = [x]
        for step, other in plan:
            values.append(step(values[-1], values[other], w))
        return values[-1], values[-2].sum(0)

    return program


def check_mhc_pre(compile_step, counts, device="cpu", width=8):
    """Compares values and gradients with the formula. Every row after the last token is NaN."""
    step = compile_step(mhc_pre.one_tile) if compile_step else mhc_pre.one_tile
    for tokens in counts:
        x, *weights = mhc_pre.make_inputs(384, width)
        x[tokens:] = torch.nan
        args = [tensor.requires_grad_() for tensor in (x, *weights)]

        def tiled(*args, tokens=tokens):
            moved = [tensor.to(device) for tensor in args]
            return [tensor.cpu() for tensor in mhc_pre.mhc_pre(*moved, tokens=tokens, step=step)]

        def plain(x, phi, a, b, tokens=tokens):
            x = x[:tokens]
            flat = x.flatten(1)
            m = (flat @ phi.T) * torch.rsqrt((flat**2).mean(-1, keepdim=True) + 1e-6)
            h_pre = torch.sigmoid(a[0] * m[:, :4] + b[:4]) + 1e-6
            h_post = 2 * torch.sigmoid(a[1] * m[:, 4:8] + b[4:8])
            h_res = (a[2] * m[:, 8:] + b[8:]).reshape(tokens, 4, 4)
            return torch.einsum("tn,tnd->td", h_pre, x), h_post, h_res

        got = observe(tiled, args)
        assert all(grad is not None for grad in got["gradients"])
        assert_same(got, observe(plain, args))
