"""Losses on which the head's algebra could go wrong, and the check that would catch it."""

import pytest
import torch
import torch.nn.functional as F
from head_cases import CLASSES, assert_agrees, check_head, head_inputs, slicing_everything
from support import compiled

from torch_ascend_backend._common import notices
from torch_ascend_backend.fx_passes.head import algebra, slicing

slow = pytest.mark.slow


def categorical_of_log_probabilities(h, w, b, labels):
    logits = F.linear(h, w)
    normalised = logits - logits.logsumexp(-1, keepdim=True)
    return torch.distributions.Categorical(logits=normalised, validate_args=False).log_prob(labels)


def logsumexp_of_a_log_softmax(h, w, b, labels):
    logs = F.linear(h, w).log_softmax(-1)
    return logs.gather(-1, labels[..., None]) + logs.detach().exp().sum(-1, keepdim=True)


def masks_joined_with_plus(h, w, b, labels):
    first, second = b.detach() > 0, b.detach().abs() > 0.5
    logs = F.linear(h, w).log_softmax(-1)
    return ((first + second) * logs).sum(-1) / 100 + ((first + second) * logs.exp()).sum(-1)


def bytes_that_wrap_round(h, w, b, labels):
    counts = (b.detach().abs() * 50).clamp(max=200).to(torch.uint8)
    return (-(counts + counts) * F.linear(h, w).log_softmax(-1)).gather(-1, labels[..., None])


def probabilities_of_low_scores(h, w, b, labels):
    """An ignored label must not pick a probability that overflows."""
    probabilities = (F.linear(h, w) - 200).softmax(-1).flatten(0, 1)
    return F.nll_loss(probabilities, labels.flatten(), ignore_index=0) + F.nll_loss(
        probabilities, labels.flatten().masked_fill(labels.flatten() == 0, -100)
    )


@pytest.mark.parametrize(
    "fn",
    [
        categorical_of_log_probabilities,
        masks_joined_with_plus,
        pytest.param(logsumexp_of_a_log_softmax, marks=slow),
        pytest.param(bytes_that_wrap_round, marks=slow),
        pytest.param(probabilities_of_low_scores, marks=slow),
    ],
)
def test_it_is_rewritten_and_agrees(fn):
    report = check_head(fn, head_inputs(), verify="first")
    assert "head_and_loss" in {rewrite.pass_name for rewrite in report.rewrites}


@slow
def test_probabilities_are_quantised_before_they_are_summed():
    def fn(scores):
        return scores.softmax(-1).to(torch.float8_e4m3fn).float().sum(-1)

    scores = torch.randn(6, CLASSES)
    torch.testing.assert_close(compiled(fn)(scores), fn(scores))


def sinkhorn(h, w, b, labels):
    scores = w @ w.flip(0).T / 4
    for _ in range(2):
        scores = scores - scores.logsumexp(1, keepdim=True)
        scores = scores - scores.logsumexp(0, keepdim=True)
    return scores.diagonal().mean()


def contrastive(h, w, b, labels):
    scores, matches = w @ w.flip(0).T / 4, torch.arange(len(w))
    return F.cross_entropy(scores, matches) + F.cross_entropy(scores.T, matches)


def total_along_the_other_axis(h, w, b, labels):
    scores = w @ w.flip(0).T / 4
    return (scores - scores.logsumexp(1)).log_softmax(1).gather(1, torch.arange(len(w))[:, None])


@pytest.mark.parametrize(
    "fn",
    [sinkhorn, *(pytest.param(fn, marks=slow) for fn in (contrastive, total_along_the_other_axis))],
)
def test_square_scores_keep_their_axes_apart(fn):
    check_head(fn, head_inputs(), verify="first")


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_entropy_over_a_masked_vocabulary(dtype):
    """The last slice is masked whole, and so is the first row."""

    def fn(h, w, b, labels):
        is_unused = (torch.arange(len(w)) >= 500) | (torch.arange(h.size(1)) == 0)[:, None]
        logits = F.linear(h, w).masked_fill(is_unused, torch.finfo(dtype).min).float()
        by_totals = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
        return by_totals[:, 1:], -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

    report = check_head(fn, [x.detach() for x in head_inputs(dtype)])
    assert "head_slices" in {rewrite.pass_name for rewrite in report.rewrites}


def divergence(logs, teacher):
    return F.kl_div(logs, teacher, reduction="none", log_target=True).sum(-1)


def soft_cross_entropy(logs, teacher):
    return (teacher.exp() * logs).sum(-1)


@pytest.mark.parametrize("loss", [divergence, pytest.param(soft_cross_entropy, marks=slow)])
def test_a_sum_that_cancels_loses_little_more_than_eagers(loss):
    def fn(h, w, teacher):
        return loss(F.linear(h, w).log_softmax(-1), teacher)

    h, w = torch.randint(-4, 5, (64, 16)) / 2, torch.randint(-8, 9, (4096, 16)) / 2  # Exact scores.
    teacher = (F.linear(h, w) + torch.randn(64, 4096) / 100).log_softmax(-1)
    exact = fn(h.double(), w.double(), teacher.double())
    ours, eagers = ((step(h, w, teacher) - exact).abs().max() for step in (compiled(fn), fn))
    assert ours <= 4 * eagers


def cross_entropy(h, w, b, labels):
    return F.cross_entropy(F.linear(h, w).flatten(0, 1), labels.flatten())


def forget_a_slice(monkeypatch):
    right = slicing._joined_moments
    monkeypatch.setattr(slicing, "_joined_moments", lambda build, parts: right(build, parts[1:]))


def double_the_gradients_sum(monkeypatch):
    def wrong(self, build, x, axis, right=algebra.Algebra.sum):
        return build(torch.ops.aten.mul.Tensor, right(self, build, x, axis), 2)

    monkeypatch.setattr(algebra.Algebra, "sum", wrong)


@pytest.mark.parametrize(
    ("plant", "dtype"),
    [(forget_a_slice, torch.float32), (double_the_gradients_sum, torch.bfloat16)],
)
def test_a_wrong_rewrite_is_caught_on_the_sample(plant, dtype, monkeypatch):
    plant(monkeypatch)
    notices._given.clear()
    inputs = head_inputs(dtype, classes=5 * CLASSES)
    with slicing_everything():
        with pytest.raises(Exception, match="head and loss differ from eager"):
            compiled(cross_entropy, verify="first")(*inputs)
        torch._dynamo.reset()
        step = compiled(cross_entropy, verify="first", strict=False)
        with pytest.warns(UserWarning, match="so they run as they were written"):
            report = assert_agrees(step, cross_entropy, inputs)
    assert not [rewrite for rewrite in report.rewrites if rewrite.pass_name.startswith("head")]
