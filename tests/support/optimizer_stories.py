"""Things that happen to optimizers. Each story is told twice, compiled and in eager.

A story is given `wrap`, which compiles or does nothing, and `like`, which moves a tensor to the
device. It returns all that it has changed.
"""

import copy
from unittest import mock

import pytest
import torch
from support import compiled, reporting
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, AdamW

from torch_ascend_backend._runtime.table_site import TableSite

STORIES = []


def story(function):
    STORIES.append(function)
    return function


def check_story(tell, device):
    def ending(wrap):
        torch.manual_seed(0)
        return tell(wrap, lambda x: x.to(device))

    with reporting() as report:
        got = ending(compiled)
    want = ending(lambda function: function)
    # Dynamo moves the counts of steps to the device, if traced code reads `param_groups`.
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-6, check_device=False)
    assert any("_step_each" in kernel.name for kernel in report().kernels), str(report())


def new_weights(like, count=4):
    return [nn.Parameter(like(torch.randn(4, 3))) for _ in range(count)]


def give_gradients(weights):
    for scale, weight in enumerate(weights, 1):
        weight.grad = (torch.randn(weight.shape) * scale).to(weight)


def everything_in(optimizer):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [(weight, weight.grad, optimizer.state.get(weight, {})) for weight in weights]


def train(optimizer, step, steps=3):
    for _ in range(steps):
        give_gradients([weight for weight, _, _ in everything_in(optimizer)])
        step()
    return everything_in(optimizer)


def clipping_step(weights, optimizer):
    def step():
        clip_grad_norm_(weights, 1.0)
        optimizer.step()

    return step


@story
def state_loaded_in_another_order(wrap, like):
    optimizer = AdamW(new_weights(like), lr=0.1)
    step = wrap(optimizer.step)
    train(optimizer, step)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"] = dict(reversed(saved["state"].items()))
    optimizer.load_state_dict(saved)
    return train(optimizer, step)


@story
def weights_reordered_added_and_reset(wrap, like):
    weights = new_weights(like, 6)
    optimizer = SGD(weights[:4], lr=0.1, momentum=0.9, dampening=0.5)
    step = wrap(optimizer.step)
    train(optimizer, step, steps=2)
    optimizer.param_groups[0]["params"].reverse()
    optimizer.add_param_group({"params": weights[4:], "lr": 0.3, "weight_decay": 0.1})
    del optimizer.state[weights[1]]
    return train(optimizer, step)


@story
def other_weights_have_gradients_at_each_step(wrap, like):
    """As experts do. There are more sets than Dynamo would make graphs for."""
    weights = new_weights(like, 5)
    optimizer = AdamW(weights, lr=0.1)
    step = wrap(clipping_step(weights, optimizer))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for chosen in range(12):
            optimizer.zero_grad()
            give_gradients([weight for n, weight in enumerate(weights) if (31 - chosen) >> n & 1])
            step()
    return everything_in(optimizer)


@story
def weight_listed_twice(wrap, like):
    weights = new_weights(like)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = AdamW([*weights, weights[0]], lr=0.1, foreach=False)
    return train(optimizer, wrap(clipping_step([*weights, weights[0]], optimizer)))


@story
def weight_listed_twice_with_momentum(wrap, like):
    weights = new_weights(like)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = SGD([*weights, weights[0]], lr=0.1, momentum=0.9, foreach=False)
    return train(optimizer, wrap(optimizer.step))


@story
def weights_tied_after_the_first_step(wrap, like):
    """They share a storage, wholly or in part, and are in different groups."""
    weights = new_weights(like, 6)
    groups = [{"params": weights[:3]}, {"params": weights[3:], "weight_decay": 0.5}]
    optimizer = AdamW(groups, lr=0.1, foreach=False)
    step = wrap(optimizer.step)
    train(optimizer, step, steps=1)
    weights[3].data = weights[0].data
    flat = like(torch.randn(6, 3))
    weights[1].data = flat[:4]
    weights[4].data = flat[2:]
    return train(optimizer, step)


@story
def weights_side_by_side_in_one_buffer(wrap, like):
    weights = [nn.Parameter(part) for part in like(torch.randn(40)).split([7, 1, 20, 12])]
    optimizer = AdamW(weights, lr=0.1)
    return train(optimizer, wrap(optimizer.step))


@story
def weights_that_no_kernel_suits(wrap, like):
    transposed = nn.Parameter(like(torch.randn(3, 5)).t())
    with_gaps = nn.Parameter(like(torch.randn(4, 6))[:, ::2])
    double = nn.Parameter(torch.randn(3, dtype=torch.float64))
    weights = [*new_weights(like), transposed, with_gaps]
    optimizer = AdamW([*weights, double], lr=0.1, foreach=False)
    return train(optimizer, wrap(clipping_step(weights, optimizer)))


@story
def interrupt_while_a_second_kernel_is_built(wrap, like):
    """Ctrl-C in a first update counts no step, and steps none of the weights."""
    weights = new_weights(like)
    optimizer = AdamW([{"params": weights[:2]}, {"params": weights[2:], "amsgrad": True}], lr=0.1)
    step = clipping_step(weights, optimizer)
    run = wrap(step)
    give_gradients(weights)
    if run is not step:
        prepare = TableSite.prepare

        def interrupted(site, columns):
            if len(site.plan.updated) == 5:  # With the gradient and AMSGrad's maximum.
                raise KeyboardInterrupt
            prepare(site, columns)

        with mock.patch.object(TableSite, "prepare", interrupted), pytest.raises(KeyboardInterrupt):
            run()
    run()
    return everything_in(optimizer)


@story
def work_before_and_after_in_one_function(wrap, like):
    weights = new_weights(like)
    optimizer = AdamW(weights, lr=0.1)
    average = like(torch.zeros(4, 3))

    def step():
        weights[0].grad.mul_(3)
        before = weights[1].detach().sum()
        norm = clip_grad_norm_(weights, 1.0)
        weights[2].grad.add_(norm)
        optimizer.step()
        with torch.no_grad():
            average.lerp_(weights[1] - before + optimizer.state[weights[3]]["exp_avg"], 0.5)
        optimizer.zero_grad(set_to_none=False)

    return train(optimizer, wrap(step)), average


@story
def rate_and_gradient_set_in_the_function(wrap, like):
    weights = new_weights(like)
    optimizer = AdamW(weights, lr=1.0)

    def step(grad):
        weights[0].grad = grad * 2
        clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = 0.25
        optimizer.step()

    run = wrap(step)
    return train(optimizer, lambda: run(like(torch.randn(4, 3))))


@story
def stale_graph_is_noticed(wrap, like):
    """A step changes the version of each weight, so autograd refuses a backward through it."""
    weights = new_weights(like)
    optimizer = SGD(weights, lr=0.1, foreach=False)
    loss = weights[0].square().sum()
    ending = train(optimizer, wrap(optimizer.step), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    return ending
