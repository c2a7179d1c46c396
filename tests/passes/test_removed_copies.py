"""A copy starts at the beginning of its storage, wherever its source does."""

import pytest
import torch
import torch.nn.functional as F
from support import compiled

COPIES = {
    "clone": lambda x: x.clone(),
    "to": lambda x: x.to(x.dtype, copy=True),
    "part": lambda x: x[1:7].clone(),
    "part of a result": lambda x: x.sin()[1:7].clone(),
    "cat": lambda x: torch.cat([x]),
    "cat with nothing": lambda x: torch.cat([x[:0], x]),
    "pad": lambda x: F.pad(x, (0, 0)),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_it_can_be_viewed_as_a_wider_type(copy):
    def fn(x):
        return copy(x).view(torch.int64) + 0, torch.view_as_complex(copy(x).view(-1, 2)) * 2

    def viewed_by_the_caller(step, x):
        return step(x).view(torch.float64).view(torch.float32)

    whole = torch.randn(9).round()
    inside, outside = compiled(fn), compiled(copy)
    for x in (whole[:8], whole[1:]):  # Dynamo has no guard on the offset.
        got, want = inside(x), fn(x)
        torch.testing.assert_close(got[0].view(torch.float32), want[0].view(torch.float32))
        torch.testing.assert_close(got[1], want[1])
        torch.testing.assert_close(viewed_by_the_caller(outside, x), copy(x))
