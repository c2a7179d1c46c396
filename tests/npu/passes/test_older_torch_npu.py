"""What torch_npu 2.7.1 and 2.9.0 trace wrongly or not at all. See `make test-stacks`."""

import pytest
import torch
from device_support import npu_leaf
from support import assert_same, check, compiled, observe
from torch.nn import functional
from training_support import graph_count


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_dropout_draws_eagers_mask_at_every_length(p):
    def dropped(x):
        return functional.dropout(x.tanh() * 2, p).exp() + 1

    def seeded(function, x):
        torch.manual_seed(3)
        return observe(function, [x])

    step, start = compiled(dropped, dynamic=None, tune=False), graph_count()
    for x in (npu_leaf(length, 7) for length in (5, 9, 33)):
        assert_same(seeded(step, x), seeded(dropped, x))
    assert graph_count() - start == 2


def test_gradients_of_a_matmul_that_broadcasts():
    batches = [((2, 1), (3,)), ((1, 1), (3,)), ((2, 3), (1, 3)), ((2, 3), ()), ((3,), (1,))]
    pairs = [(npu_leaf(*a, 4, 5), npu_leaf(*b, 5, 6)) for a, b in batches]
    pairs += [(npu_leaf(5), npu_leaf(5, 6)), (npu_leaf(5), npu_leaf(3, 5, 6))]
    check(lambda pairs: [a.tanh().mul(2) @ b.tanh().mul(2) for a, b in pairs], pairs, eager=None)


def test_moving_a_mask_does_not_fix_its_length():
    def masked(x, mask):
        return x.masked_fill(mask.to(device=x.device, dtype=torch.bool), 0).exp() + mask.to(x)

    step, start = compiled(masked, dynamic=None, tune=False), graph_count()
    for length in (5, 9, 33):
        args = npu_leaf(length, 7), torch.randint(2, (length, 7)).npu()
        assert_same(observe(step, args), observe(masked, args))
    assert graph_count() - start == 2
