"""Gives a mixture of experts Huawei's grouped matmul: one launch for all experts, and no sync.

`aten._grouped_mm` has no NPU kernel, so torch reads the groups' ends on the host and multiplies
group by group. So does the operator that transformers uses instead for types other than bf16.

Each call is held to CANN's documented limits before the operator is tried at all. Under
TASK_QUEUE_ENABLE=2 CANN checks its arguments in the queue's thread, and a refusal stops that thread
for the rest of the process, so there would be no falling back.
"""

import functools

import torch
from torch.fx import Graph, Node

from ... import _torch_private as private
from ..._common.notices import warn_once
from ...kernels.ascend.chips import find_chip
from ...kernels.ir import Size
from ..graph import Builder, Context, nodes
from ..graph.context import REUSABLE
from ..graph.nodes import add_valued, argument, aten, fake_value, is_tensor, shape_of

_ATEN = "aten._grouped_mm"
_LOOP = "transformers.grouped_mm_fallback"
_LOOP_GRADIENT = f"{_LOOP}_backward"
# CANN's limits.
_TYPES_ON_950 = (torch.bfloat16, torch.float16)
_TYPES_ON_910 = (*_TYPES_ON_950, torch.float32)
_MOST_GROUPS = 1024
_WIDEST = 65535
# By the rank of the second operand: the groups split the rows, or else the summed dimension.
_MODES = {3: {"split_item": 2, "group_type": 0}, 2: {"split_item": 3, "group_type": 2}}


def run(graph: Graph, context: Context) -> Graph:
    ends: dict[Node, Node] = {}  # For each tensor of offsets, the same as CANN takes it.
    count = 0
    for node in graph.nodes:
        if (name := nodes.op_name(node)) not in (_ATEN, _LOOP, _LOOP_GRADIENT):
            continue
        a = argument(node, 0, "self")
        b = argument(node, 1, "mat2")
        offsets = argument(node, 2, "offs")
        if name in context.options.cpu_ops or not _is_supported(node, a, b, offsets, context):
            continue
        if problem := _problem_on(fake_value(a).device, fake_value(a).dtype):
            message = f"CANN's grouped matmul {problem}, so the experts are multiplied one by one"
            if context.options.strict:
                raise RuntimeError(f"ascend backend: {message}")
            warn_once(message)
            continue
        count += 1
        build = Builder(node)
        if offsets not in ends:
            ends[offsets] = build.contiguous(build.cast(offsets, torch.int64))
        if name == _ATEN:
            build.replace(node, _product(build, a, b, ends[offsets]))
        else:
            _replace_loop(build, node, ends[offsets])
    if count:
        context.record(f"gave {count} product(s) of experts to npu_grouped_matmul")
    return graph


def _is_supported(node: Node, a: Node, b: Node, offsets: Node | None, context: Context) -> bool:
    if offsets is None or not all(is_tensor(x) and nodes.is_on_npu(x) for x in (a, b, offsets)):
        return False
    left = fake_value(a)
    right = fake_value(b)
    is_aten = nodes.op_name(node) == _ATEN
    if is_aten and (argument(node, 3, "bias") or fake_value(node).dtype != left.dtype):
        return False
    if left.dim() != 2 or right.dtype != left.dtype or left.dtype not in _types_on(left.device):
        return False

    if right.dim() == 2:  # The groups split the summed dimension.
        width, grouped = shape_of(a)
    else:
        grouped, width = shape_of(a)
    groups = context.shapes.hint(shape_of(offsets)[0])
    widths = map(context.shapes.hint, (width, shape_of(b)[-1]))
    is_in_range = 1 < groups <= _MOST_GROUPS and all(1 < size <= _WIDEST for size in widths)
    return is_in_range and _is_at_least_two(grouped)


def _is_at_least_two(size: Size) -> bool:
    """Dynamo compiles again for a size of 0 or 1, unless the size depends on data."""
    if isinstance(size, int):
        return size >= 2
    return not any(str(symbol).startswith("u") for symbol in size.free_symbols)


def _types_on(device: torch.device) -> tuple[torch.dtype, ...]:
    chip = find_chip(torch.get_device_module("npu").get_device_name(device.index))
    if chip is None:
        return ()
    return _TYPES_ON_950 if chip.is_950 else _TYPES_ON_910


def _transposed(build: Builder, x: Node) -> Node:
    return build(aten.transpose.int, x, -2, -1)


def _product(build: Builder, a: Node, b: Node, ends: Node) -> Node:
    """CANN wants `a` transposed in memory exactly when the groups split the summed dimension."""
    left = fake_value(a).shape
    right = fake_value(b).shape
    if len(right) == 2:
        a = _transposed(build, build.contiguous(_transposed(build, a)))
        b = build.contiguous(b)
        shape = [fake_value(ends).shape[0], left[0], right[1]]
    else:
        a = build.contiguous(a)
        shape = [left[0], right[2]]
        if not nodes.is_contiguous(b):
            b = _transposed(build, build.contiguous(_transposed(build, b)))
    target = torch.ops.npu.npu_grouped_matmul.default
    mode = _MODES[len(right)]
    # Older releases' fake kernel knows only groups of rows.
    value = [build.empty_value(a, shape)]
    product = add_valued(value, build.model, target, [a], [b], group_list=ends, **mode)
    product.meta[REUSABLE] = build.model.meta.get(REUSABLE)
    return build.item(product, 0)


def _replace_loop(build: Builder, node: Node, ends: Node) -> None:
    """For transformers' operator, or its gradient."""
    x = argument(node, 0)
    weight = argument(node, 1)

    def by_rows(a: Node, b: Node) -> Node:
        """The loop leaves zeros in the rows after the last group, where CANN writes nothing."""
        rows = build.extent(a, 0)
        row = build(aten.arange.default, rows, dtype=torch.int32, device=fake_value(a).device)
        last_end = build(aten.slice.Tensor, argument(node, 2, "offs"), 0, -1)
        is_spare = build(aten.ge.Tensor, row, build.cast(last_end, torch.int32))
        is_spare = build(aten.unsqueeze.default, is_spare, 1)
        return build(aten.masked_fill.Scalar, _product(build, a, b, ends), is_spare, 0)

    if nodes.op_name(node) == _LOOP:
        build.replace(node, by_rows(x, weight))
    else:
        grad = argument(node, 3, "grad_output")
        for result in nodes.items_of(node):
            if result.args[1] == 0:
                build.replace(result, by_rows(grad, _transposed(build, weight)))
            elif nodes.is_contiguous(result):
                build.replace(result, _product(build, _transposed(build, x), grad, ends))
            else:  # It is laid out as the weight is.
                product = _product(build, _transposed(build, grad), x, ends)
                build.replace(result, _transposed(build, product))
    node.graph.erase_node(node)  # Being none of torch's, it is not known to be pure.


@functools.cache
def _problem_on(device: torch.device, dtype: torch.dtype) -> str | None:
    """Try each layout that `_product` gives, on small whole numbers and with an empty group."""
    with private.real_tensors():
        x = torch.arange(128.0, device="cpu").view(8, 16) % 5
        weights = torch.arange(768.0, device="cpu").view(3, 16, 16) % 3
        groups = x.split([3, 0, 5])

        def by_rows(matrices: torch.Tensor) -> torch.Tensor:
            return torch.cat([rows @ matrix for rows, matrix in zip(groups, matrices)])

        by_sums = torch.stack([rows.T @ rows for rows in groups])
        on_device = x.to(device, dtype)
        weights_on_device = weights.to(device, dtype)
        ends = torch.tensor([3, 3, 8], device=device)
        trials = (
            (on_device, weights_on_device, by_rows(weights)),
            (on_device, weights_on_device.mT, by_rows(weights.mT)),
            (on_device.T, on_device, by_sums),
        )
        for a, b, expected in trials:
            a.new_full(expected.shape, torch.nan)  # So that no unwritten result is 0 by chance.
            try:
                mode = _MODES[b.dim()]
                (got,) = torch.ops.npu.npu_grouped_matmul([a], [b], group_list=ends, **mode)
                if not torch.equal(got.cpu().float(), expected):
                    return "differs from eager"
            except (RuntimeError, AttributeError) as error:
                return f"failed ({str(error).splitlines()[0]})"
    return None
