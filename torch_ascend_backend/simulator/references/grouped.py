"""Huawei's grouped matmul, on one tensor of rows and one of weights, with no quantisation."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_ascend_backend.simulator.references.table import FLOATS, reference, require

_ROWS, _SUMS = 0, 2  # What the groups split: `group_type`.
_NAME = "npu_grouped_matmul"


@reference(f"npu::{_NAME}")
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    group_list: Tensor,
    split_item: int,
    group_type: int,
    group_list_type: int | None,
) -> list[Tensor]:
    is_single = len(x) == len(weight) == 1 and split_item in (2, 3)
    require(is_single and group_type in (_ROWS, _SUMS), _NAME, "single tensors, as simulated")
    (a,), (b,) = x, weight
    require(a.dtype == b.dtype and a.dtype in FLOATS, _NAME, "one floating type")
    require(group_list.dtype == torch.int64 and len(group_list) <= 1024, _NAME, "int64 groups")
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    groups = list(map(slice, [0, *ends], ends))
    rows = a.size(0 if group_type == _ROWS else 1)
    require(ends == sorted(ends) and ends[0] >= 0 and ends[-1] <= rows, _NAME, "ordered groups")
    if group_type == _SUMS:
        require(a.T.is_contiguous() and b.is_contiguous(), _NAME, "x transposed, and not weight")
        return [torch.stack([a[:, own].float() @ b[own].float() for own in groups])]
    is_plain = a.is_contiguous() and (b.is_contiguous() or b.mT.is_contiguous())
    require(is_plain and len(b) == len(ends), _NAME, "x as it is, and a weight for each group")
    result = torch.full((rows, b.size(2)), torch.nan)  # Rows in no group are not written.
    for own, matrix in zip(groups, b):
        result[own] = a[own].float() @ matrix.float()
    return [result]
