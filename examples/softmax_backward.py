"""Five operators of a softmax backward, and the mask after them, become one kernel."""

import torch
from torch import Tensor

import torch_ascend_backend as ascend


def attention_gradient(grad: Tensor, y: Tensor, hidden: Tensor) -> Tensor:
    scores = 0.125 * y * (grad - (grad * y).sum(-1, keepdim=True))
    return scores.masked_fill(hidden, 0)


if __name__ == "__main__":
    future = torch.ones(128, 128, dtype=torch.bool).triu(1)
    inputs = torch.randn(8, 128, 128), torch.randn(8, 128, 128).softmax(-1), future
    compiled = torch.compile(attention_gradient, backend="ascend")
    torch.testing.assert_close(compiled(*inputs), attention_gradient(*inputs))
    print(ascend.explain(compiled, *inputs))
