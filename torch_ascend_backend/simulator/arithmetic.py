"""Counts the floating-point operations of products and attention, from their operands' shapes.

A multiplication and its addition are two operations. Elementwise work is not counted, since its
time is that of its bytes.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from .memory import tensors_in
from .references.evaluation import Given
from .step_model import Work

# Each product's left operand, whose last axis is the one that is summed over.
_LEFT_OPERAND = {
    "mm": "self",
    "bmm": "self",
    "mv": "self",
    "dot": "self",
    "matmul": "self",
    "linear": "input",
    "addmm": "mat1",
    "addmv": "mat",
    "baddbmm": "batch1",
    "npu_linear": "self",
}
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_overrideable")
# Values of `sparse_mode`.
_WHOLE_MASK = 1
_CAUSAL_FROM_START = 2
_CAUSAL_FROM_END = 3
_BAND = 4


def work_of(name: str, given: Given, outputs: object) -> Work:
    """The work of the operator of that name, which has launched a kernel itself."""
    is_recomputed = _is_a_forward_inside_a_backward()
    if name.startswith("npu_fusion_attention"):
        flops = _attention_flops(given, is_gradient="grad" in name)
        return Work("attention", flops, is_recomputed=is_recomputed)
    multiplications = _multiplications(name.removesuffix("_"), given, tensors_in(outputs))
    if not multiplications:
        return Work()
    operand = tensors_in(list(given.values()))[0]
    return Work("matmul", 2 * multiplications, operand.dtype == torch.float32, is_recomputed)


def _is_a_forward_inside_a_backward() -> bool:
    """A forward has gradients on, or is an `autograd.Function`'s, which turns forward mode off."""
    is_forward = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
    return is_forward and torch._C._current_graph_task_id() != -1


def _multiplications(name: str, given: Given, results: list[Tensor]) -> int:
    if name in _LEFT_OPERAND:
        return results[0].numel() * given[_LEFT_OPERAND[name]].shape[-1]
    if name == "addbmm":
        return given["batch1"].numel() * given["batch2"].shape[-1]
    if name == "matmul_backward":
        return given["grad"].numel() * given["self"].shape[-1] * sum(given["mask"])
    if name == "linear_backward":
        forward = given["grad_output"].numel() * given["self"].shape[-1]
        return forward * sum(given["output_mask"][:2])
    if name == "npu_grouped_matmul":  # Each row meets one group's weight.
        return sum(x.numel() for x in given["x"]) * results[0].shape[-1]
    if name in _CONVOLUTIONS:
        return _convolution_multiplications(given, results[0])
    if name.startswith("convolution_backward"):
        forward = _convolution_multiplications(given, given["grad_output"])
        return forward * sum(given["output_mask"][:2])
    return 0


def _convolution_multiplications(given: Given, output: Tensor) -> int:
    positions = given["input"] if given["transposed"] else output
    return positions.numel() * math.prod(given["weight"].shape[1:])


def _attention_flops(given: Given, is_gradient: bool) -> int:
    """The forward is two products over the scores. The gradient repeats one, and adds four."""
    query = given["query"]
    key = given["key"]
    layout = given["input_layout"].upper()
    if layout == "TND":
        lengths = zip(_lengths(given["actual_seq_qlen"]), _lengths(given["actual_seq_kvlen"]))
        scores = sum(_visible_scores(rows, columns, given) for rows, columns in lengths)
        width = math.prod(query.shape[1:])
    else:
        axis = layout.index("S")
        scores = _visible_scores(query.shape[axis], key.shape[axis], given)
        width = math.prod(query.shape[:axis]) * math.prod(query.shape[axis + 1 :])
    return round(2 * (5 if is_gradient else 2) * scores * width)


def _lengths(ends: Tensor | list[int]) -> list[int]:
    listed = ends.tolist() if isinstance(ends, Tensor) else ends
    return [max(end - start, 0) for start, end in pairwise([0, *listed])]


def _visible_scores(rows: int, columns: int, given: Given) -> float:
    """The area that the kernel computes. It skips by the mode and window, never by a dense mask."""
    mode = given.get("sparse_mode", 0)
    if given.get("atten_mask") is None or mode == _WHOLE_MASK:
        return rows * columns
    behind = given.get("pre_tockens", rows + columns)
    ahead = given.get("next_tockens", rows + columns)
    if mode in (_CAUSAL_FROM_START, _CAUSAL_FROM_END):
        behind = rows + columns
        ahead = 0
    diagonal = columns - rows if mode in (_CAUSAL_FROM_END, _BAND) else 0
    upper = _area_left_of(diagonal + ahead, rows, columns)
    return upper - _area_left_of(diagonal - behind, rows, columns)


def _area_left_of(diagonal: int, rows: int, columns: int) -> float:
    """The part of a rectangle in which column < row + diagonal: half of a square, for 0."""
    diagonal = min(max(diagonal, -rows), columns)

    def triangle(side: int) -> float:
        return max(side, 0) ** 2 / 2

    overhang = triangle(diagonal) + triangle(rows + diagonal - columns)
    return triangle(rows + diagonal) - overhang
