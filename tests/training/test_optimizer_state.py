"""A compiled step follows eager through whatever happens to an optimizer between steps."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from optimizer_stories import (
    STORIES,
    check_story,
    give_gradients,
    new_weights,
    train,
)
from support import compiled
from torch.optim import RMSprop

from torch_ascend_backend._runtime.checking import verification


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_story(story):
    check_story(story, "cpu")


# Other optimizers are traced as torch wrote them.


def check_traced(tell):
    def ending(wrap):
        torch.manual_seed(0)
        weights = new_weights(lambda x: x)
        return tell(wrap, weights, RMSprop(weights, lr=0.1, foreach=False))

    got = ending(partial(compiled, verify="first"))
    torch.testing.assert_close(got, ending(lambda function: function))


@pytest.mark.slow
def test_a_traced_step_follows_a_new_order_and_new_ties():
    def tell(wrap, weights, optimizer):
        step = wrap(optimizer.step)
        train(optimizer, step, steps=2)
        saved = copy.deepcopy(optimizer.state_dict())
        saved["state"] = dict(reversed(saved["state"].items()))
        optimizer.load_state_dict(saved)
        train(optimizer, step, steps=1)
        weights[1].data = weights[0].data
        return train(optimizer, step, steps=2)

    check_traced(tell)


def test_an_interrupted_traced_step_is_finished_first():
    def tell(wrap, weights, optimizer):
        give_gradients(weights)
        step = optimizer.step
        if (run := wrap(step)) is step:
            step()
        else:
            interrupt = mock.Mock(side_effect=KeyboardInterrupt)
            with (
                mock.patch.object(verification, "find_mismatch", interrupt),
                pytest.raises(KeyboardInterrupt),
            ):
                run()
        return train(optimizer, run, steps=1)

    check_traced(tell)
