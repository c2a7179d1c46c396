"""Losses on a language model's head, as libraries spell them, for the CPU's and the NPU's tests."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from agreement import differences
from support import compiled, reporting
from torch.utils._pytree import tree_leaves

from torch_ascend_backend.fx_passes.head import region

CLASSES, FEATURES = 600, 16
SLICES = 3  # Of 256, 256 and 88 classes.


def slicing_everything():
    return mock.patch.object(region, "_WORTH_SLICING", 0)


def head_inputs(dtype=torch.float32, device="cpu", length=5, classes=CLASSES):
    h, w, b = torch.randn(2, length, FEATURES), torch.randn(classes, FEATURES), torch.randn(classes)
    labels = torch.randint(classes, (2, length))
    labels[0, 1:3] = torch.tensor([0, classes - 1])
    return [*(x.to(device, dtype).requires_grad_() for x in (h, w, b)), labels.to(device)]


def shifted(labels):
    return F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()


def causal(h, w, b, labels):
    scores = F.linear(h, w).float()
    return F.cross_entropy(scores.view(-1, len(w)), shifted(labels).view(-1))


def causal_with_logits(h, w, b, labels):
    logits = F.linear(h, w)
    return F.cross_entropy(logits.float().view(-1, len(w)), shifted(labels).view(-1)), logits


def capped_with_bias(h, w, b, labels):
    logits = torch.tanh(F.linear(h, w, b) / 8) * 8
    flat = logits[:, :-1].contiguous().view(-1, len(w)).float()
    total = F.cross_entropy(flat, labels[:, 1:].reshape(-1), reduction="sum", ignore_index=0)
    return total / (labels != 0).sum()


def capped_with_logits(h, w, b, labels):
    logits = torch.tanh(F.linear(h, w) / 8) * 8
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()), logits


def weighted_and_smoothed(h, w, b, labels):
    scores, weights = F.linear(h, w).float().flatten(0, 1), b.detach().float().abs()
    return F.cross_entropy(scores, shifted(labels).flatten(), weights, label_smoothing=0.1)


def classes_in_the_middle(h, w, b, labels):
    scores = F.linear(h, w, b).transpose(1, 2)
    return F.cross_entropy(scores, shifted(labels), reduction="none", label_smoothing=0.2)


def soft_targets(h, w, b, labels):
    targets = (h.detach()[..., :1] * b.detach()).sigmoid().flatten(0, 1) / len(w)
    return F.cross_entropy(F.linear(h, w).flatten(0, 1), targets)


def tied(h, w, b, labels):
    return causal(F.embedding(labels, w) * h, w, b, labels)


def frozen(h, w, b, labels):
    return causal(h, w.detach(), b, labels)


def stored_transposed(h, w, b, labels):
    log_probabilities = (h @ w.t().contiguous()).log_softmax(-1)
    return F.nll_loss(log_probabilities.view(-1, len(w)), labels.view(-1))


def grpo(h, w, b, labels):
    logits = F.linear(h, w)[:, :-1] / 0.7
    return logits.float().log_softmax(-1).gather(-1, labels[:, 1:, None]).squeeze(-1)


def dpo(h, w, b, labels):
    picked = torch.gather(F.linear(h, w).log_softmax(-1)[:, :-1], 2, labels[:, 1:].unsqueeze(2))
    chosen, rejected = picked.squeeze(2).sum(-1)
    return -F.logsigmoid(0.1 * (chosen - rejected))


def row_by_row(h, w, b, labels):
    pairs = zip(F.linear(h, w), labels)
    return torch.stack([row.log_softmax(-1).gather(-1, part[:, None])[:, 0] for row, part in pairs])


def with_logsumexp(h, w, b, labels):
    logits = F.linear(h, w)
    logits.div_(0.7)
    totals = torch.stack([torch.logsumexp(row, -1) for row in logits])
    return logits.gather(-1, labels[..., None]).squeeze(-1) - totals


def entropy_from_softmax(h, w, b, labels):
    logits = F.linear(h, w).float()
    picked = -F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return picked, logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)


def entropy_in_chunks(h, w, b, labels):
    logs = [chunk.log_softmax(-1) for chunk in F.linear(h, w).reshape(-1, len(w)).split(6)]
    return torch.cat([-(part.exp() * part).sum(-1) for part in logs])


def with_z_loss(h, w, b, labels):
    logits = F.linear(h, w).float().flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten()) + 0.01 * logits.logsumexp(-1).square().mean()


def half_forbidden(h, w, b, labels):
    """One whole slice has no probability."""
    forbidden = torch.arange(len(w), device=w.device) < 300
    logits = F.linear(h, w).masked_fill(forbidden, -torch.inf)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp(min=300))


def distilled(h, w, b, labels):
    teacher = F.linear(h.detach().flip(1), w.detach()).float().log_softmax(-1)
    return (teacher.exp() * (teacher - F.linear(h, w).float().log_softmax(-1))).sum(-1)


def by_indexing(h, w, b, labels):
    logs = F.log_softmax(F.linear(h, w).flatten(0, 1), -1, dtype=h.float().dtype)
    return logs[torch.arange(len(logs), device=h.device), labels.flatten() - 100]


def entropy_without_gradient(h, w, b, labels):
    logits = F.linear(h, w) * b[0].exp()
    with torch.no_grad():
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1, keepdim=True)
    return torch.take_along_dim(logits.log_softmax(-1), labels[..., None], -1) * entropy


def fewer_labels_than_rows(h, w, b, labels):
    return F.linear(h, w).softmax(-1).gather(-1, labels[:1, :3, None]).add(1e-3).log()


def focal(h, w, b, labels):
    """Its sums have no closed form, so each half takes one more walk."""
    logs = F.linear(h, w).float().log_softmax(-1)
    return F.nll_loss(((1 - logs.exp()) ** 2 * logs).flatten(0, 1), labels.flatten())


def in_autocast(h, w, b, labels):
    with torch.autocast(h.device.type, torch.bfloat16):
        return F.cross_entropy(F.linear(h, w, b).flatten(0, 1), labels.flatten())


# How many times a step multiplies by a slice of the weight, or gives a slice of its gradient.
# Returned logits take one whole matmul instead of the forward's and the backward's.
PRODUCTS = {
    causal: 4,
    causal_with_logits: 2,
    capped_with_bias: 4,
    capped_with_logits: 2,
    weighted_and_smoothed: 5,
    classes_in_the_middle: 5,
    soft_targets: 5,
    tied: 4,
    frozen: 3,
    stored_transposed: 4,
    grpo: 4,
    dpo: 4,
    row_by_row: 4,
    with_logsumexp: 4,
    entropy_from_softmax: 4,
    entropy_in_chunks: 4,
    with_z_loss: 4,
    half_forbidden: 4,
    distilled: 8,
    by_indexing: 4,
    entropy_without_gradient: 4,
    fewer_labels_than_rows: 4,
    focal: 6,
    in_autocast: 4,
}


def results_of(fn, inputs, roots=slice(None)):
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    outputs = tree_leaves(fn(*inputs))
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    if any(x.requires_grad for x in outputs):
        torch.autograd.backward(outputs[roots], upstream[roots])
    gradients = {f"gradient {n}": x.grad for n, x in enumerate(inputs)}
    return {f"output {n}": x.detach() for n, x in enumerate(outputs)} | gradients


def assert_agrees(step, fn, inputs, roots=slice(None)):
    """`step` gives what `fn` gives in eager, or is as close to float64. Returns the report."""
    with reporting() as report:
        got = results_of(step, inputs, roots)

    def precise():
        wide = [x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs]
        with mock.patch.object(torch.Tensor, "float", lambda x: x):
            return results_of(fn, wide, roots)

    coarsest = torch.bfloat16 if fn is in_autocast else inputs[0].dtype
    want = results_of(fn, inputs, roots)
    assert not differences(got, want, precise, coarsest, strides=False)
    return report()


def check_head(fn, inputs, sliced=True, **options):
    with slicing_everything() if sliced else contextlib.nullcontext():
        return assert_agrees(compiled(fn, fullgraph=True, **options), fn, inputs)


def was_checked_on_a_sample(report):
    return any(rewrite.description.endswith(", checked on a sample") for rewrite in report.rewrites)


def products(report):
    return sum("mm" in op.op or "matmul" in op.op for op in report.eager_ops)


def expected_products(fn):
    return PRODUCTS[fn] * SLICES + (PRODUCTS[fn] == 2)
