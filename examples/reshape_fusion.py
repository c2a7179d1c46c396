"""Reshapes, splits and concats do not end a kernel; where one must, `explain` says why."""

import torch
from torch import Tensor

import torch_ascend_backend as ascend


def interleave(x: Tensor) -> Tensor:
    columns = [(part * (n + 1)).reshape(22, 150, 1) for n, part in enumerate(x.split(1))]
    return torch.cat(columns, -1) + 1


def regroup_a_transpose(x: Tensor) -> Tensor:
    return x.exp().t().reshape(4, 6).tanh()


if __name__ == "__main__":
    for fn, x in ((interleave, torch.randn(4, 22, 150)), (regroup_a_transpose, torch.randn(4, 6))):
        compiled = torch.compile(fn, backend="ascend")
        torch.testing.assert_close(compiled(x), fn(x))
        print(f"{fn.__name__}: {ascend.explain(compiled, x)}\n")
