"""Gives a mixture of experts Huawei's grouped matmul: one launch for all experts, and no sync.

`aten._grouped_mm` has no NPU kernel, so torch reads the groups' ends on the host and multiplies
group by group. So does the operator that transformers uses instead for types other than bf16.
"""

import functools
import operator

import torch
from torch.fx import Graph, Node

from ... import _torch_private as private
from ...kernels.notices import warn_once
from ..graph import Builder, Context, nodes
from ..graph.nodes import add_valued, argument, aten, is_tensor, shape_of, traced

_ATEN, _LOOP = "aten._grouped_mm", "transformers.grouped_mm_fallback"
_LOOP_GRADIENT = f"{_LOOP}_backward"
_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_MOST_GROUPS, _WIDEST = 1024, 65535  # CANN's limits.
# By the rank of the second operand: the groups split the rows, or else the summed dimension.
_MODES = {3: {"split_item": 2, "group_type": 0}, 2: {"split_item": 3, "group_type": 2}}


def run(graph: Graph, context: Context) -> Graph:
    ends, count = dict[Node, Node](), 0
    for node in graph.nodes:
        if (name := nodes.op_name(node)) not in (_ATEN, _LOOP, _LOOP_GRADIENT):
            continue
        a, b, offsets = (argument(node, n, key) for n, key in enumerate(("self", "mat2", "offs")))
        if name in context.options.cpu_ops or not _is_supported(node, a, b, offsets):
            continue
        if fault := _fault_on(traced(a).device, traced(a).dtype):
            message = f"CANN's grouped matmul {fault}, so the experts are multiplied one by one"
            if context.options.strict:
                raise RuntimeError(f"ascend backend: {message}")
            warn_once(message)
            continue
        build, count = Builder(node), count + 1
        if offsets not in ends:
            ends[offsets] = build.contiguous(build.cast(offsets, torch.int64))
        if name == _ATEN:
            build.replace(node, _product(build, a, b, ends[offsets]))
        else:
            _replace_loop(build, node, ends[offsets])
    if count:
        context.record(f"gave {count} product(s) of experts to npu_grouped_matmul")
    return graph


def _is_supported(node: Node, a: Node, b: Node, offsets: Node | None) -> bool:
    if offsets is None or not all(is_tensor(x) and nodes.is_on_npu(x) for x in (a, b, offsets)):
        return False
    is_aten = nodes.op_name(node) == _ATEN
    if is_aten and (argument(node, 3, "bias") or traced(node).dtype != traced(a).dtype):
        return False
    if traced(a).dim() != 2 or traced(a).dtype not in _TYPES or traced(b).dtype != traced(a).dtype:
        return False
    rows, *widths = (*shape_of(a), shape_of(b)[-1])
    if traced(b).dim() == 2:
        rows, widths[0] = widths[0], rows
    if not isinstance(rows, int):  # It is at least 2, unless it depends on data.
        rows = 0 if any(str(symbol).startswith("u") for symbol in rows.free_symbols) else 2
    limits = [(shape_of(offsets)[0], _MOST_GROUPS), *((width, _WIDEST) for width in widths)]
    return rows > 1 and all(not isinstance(n, int) or 1 < n <= most for n, most in limits)


def _transposed(build: Builder, x: Node) -> Node:
    return build(aten.transpose.int, x, -2, -1)


def _product(build: Builder, a: Node, b: Node, ends: Node) -> Node:
    """CANN wants `a` transposed in memory exactly when the groups split the summed dimension."""
    left, right = traced(a).shape, traced(b).shape
    if len(right) == 2:
        a = _transposed(build, build.contiguous(_transposed(build, a)))
        b, shape = build.contiguous(b), [traced(ends).shape[0], left[0], right[1]]
    else:
        a, shape = build.contiguous(a), [left[0], right[2]]
        if not nodes.is_contiguous(b):
            b = _transposed(build, build.contiguous(_transposed(build, b)))
    target, mode = torch.ops.npu.npu_grouped_matmul.default, _MODES[len(right)]
    # Older releases' fake kernel knows only groups of rows.
    value = [build.empty_value(a, shape)]
    return build.item(add_valued(value, build.model, target, [a], [b], group_list=ends, **mode), 0)


def _replace_loop(build: Builder, node: Node, ends: Node) -> None:
    x, weight = (argument(node, n) for n in (0, 1))

    def by_rows(a: Node, b: Node) -> Node:
        """The loop leaves zeros in the rows after the last group, where CANN writes nothing."""
        rows = build.extent(a, 0)
        row = build(aten.arange.default, rows, dtype=torch.int32, device=traced(a).device)
        last = build.cast(build(aten.slice.Tensor, argument(node, 2, "offs"), 0, -1), torch.int32)
        is_spare = build(aten.unsqueeze.default, build(aten.ge.Tensor, row, last), 1)
        return build(aten.masked_fill.Scalar, _product(build, a, b, ends), is_spare, 0)

    if nodes.op_name(node) == _LOOP:
        build.replace(node, by_rows(x, weight))
    else:
        grad = argument(node, 3, "grad_output")
        for result in [user for user in node.users if user.target is operator.getitem]:
            if result.args[1] == 0:
                build.replace(result, by_rows(grad, _transposed(build, weight)))
            elif nodes.is_contiguous(result):
                build.replace(result, _product(build, _transposed(build, x), grad, ends))
            else:  # It is laid out as the weight is.
                product = _product(build, _transposed(build, grad), x, ends)
                build.replace(result, _transposed(build, product))
    node.graph.erase_node(node)  # Being none of torch's, it is not known to be pure.


@functools.cache
def _fault_on(device: torch.device, dtype: torch.dtype) -> str | None:
    """Try both modes on small whole numbers, with an empty group. CANN releases differ."""
    with private.real_tensors():
        x, weights = torch.arange(128.0).view(8, 16) % 5, torch.arange(768.0).view(3, 16, 16) % 3
        groups = x.split([3, 0, 5])
        by_rows = torch.cat([own @ weight for own, weight in zip(groups, weights)])
        by_sums = torch.stack([own.T @ own for own in groups])
        x, weights = x.to(device, dtype), weights.to(device, dtype)
        ends = torch.tensor([3, 3, 8], device=device)
        for a, b, expected in ((x, weights, by_rows), (x.T, x, by_sums)):
            x.new_full(expected.shape, torch.nan)  # So that no unwritten result is 0 by chance.
            try:
                mode = _MODES[b.dim()]
                (got,) = torch.ops.npu.npu_grouped_matmul([a], [b], group_list=ends, **mode)
                if not torch.equal(got.cpu().float(), expected):
                    return "differs from eager"
            except (RuntimeError, AttributeError) as error:
                return f"failed ({str(error).splitlines()[0]})"
    return None
