"""What eager's backward does not read, the caller may change before the backward."""

import pytest
import torch
import torch.nn.functional as F
from head_cases import CLASSES, slicing_everything
from support import compiled, leaf


def with_logits(x, w, prior, labels):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def with_shifted_logits(x, w, prior, labels):
    loss, logits = with_logits(x, w, prior, labels)
    return loss, logits[:, :-1]


def with_detached_logits(x, w, prior, labels):
    loss, logits = with_logits(x, w, prior, labels)
    return loss, logits.detach()


def with_a_prior(x, w, prior, labels):
    return F.cross_entropy((F.linear(x, w) + prior).flatten(0, 1), labels.flatten()), prior


def with_a_frozen_head(x, w, prior, labels):
    hidden = x * 2
    return with_logits(hidden, w.detach(), prior, labels)[0], hidden


def with_shifted_labels(x, w, prior, labels):
    return with_logits(x, w, prior, labels.roll(1, 1) // 2)[0], labels


def with_a_centre(x, w, prior, labels):
    return ((x - prior[:16]).sin() + (x + prior[:16]).cos()).sum(), prior


def with_an_operand(x, w, prior, labels):
    y = F.linear(x, w)
    return ((y + 1).sin() + (y - 1).cos()).sum(), y


def gradients(step, change):
    torch.manual_seed(0)
    x, w = leaf(2, 4, 16), leaf(CLASSES, 16)
    loss, changed = step(x, w, torch.randn(CLASSES), torch.randint(CLASSES, (2, 4)))
    change(changed)
    loss.backward()
    return x.grad, w.grad


@pytest.mark.parametrize(
    "fn",
    [
        with_logits,
        with_shifted_logits,
        with_a_prior,
        with_a_centre,
        with_an_operand,
        pytest.param(with_detached_logits, marks=pytest.mark.slow),
        pytest.param(with_a_frozen_head, marks=pytest.mark.slow),
        pytest.param(with_shifted_labels, marks=pytest.mark.slow),
    ],
)
def test_a_change_before_the_backward_leaves_the_gradients_alone(fn):
    step = compiled(fn)
    with slicing_everything():
        for change in (lambda x: x.mul_(0), lambda x: x.data.mul_(0)):
            got, want = gradients(step, change), gradients(fn, change)
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_logits_that_are_given_may_be_changed_too():
    def gradient(loss_of):
        torch.manual_seed(0)
        x = leaf(4, CLASSES)
        logits = x * 2
        loss = loss_of(logits, torch.arange(4))
        logits.div_(0.7)
        return torch.autograd.grad(loss, x)

    def fn(logits, labels):
        return F.cross_entropy(logits, labels)

    torch.testing.assert_close(gradient(compiled(fn)), gradient(fn))


def test_what_eager_saves_too_is_not_copied():
    x, w = leaf(4, 4), leaf(4, 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = compiled(lambda x, w: (x @ w).tanh())(x, w)
    assert len(saved) == 3
    assert {x.data_ptr(), w.data_ptr()} < {tensor.data_ptr() for tensor in saved}
    assert y.requires_grad
