"""Writes docs/operators.md, by putting an example of each lowered operator through the fuser."""

import textwrap
from pathlib import Path

import torch
from support import whatever_it_gains
from torch.fx.experimental.proxy_tensor import make_fx

from torch_ascend_backend import _torch_private as private
from torch_ascend_backend.fx_passes.fusion import fuse
from torch_ascend_backend.fx_passes.fusion.groups import FusedCall
from torch_ascend_backend.fx_passes.graph.context import Context, Options
from torch_ascend_backend.fx_passes.lowering import rules
from torch_ascend_backend.fx_passes.npu import quirks
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.kernels.host.target import HostTarget

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
TARGETS = {
    "Host": HostTarget(),
    "Ascend 910B and 910_93": NpuTarget(find_chip("Ascend910B1")),
    "Ascend 950": NpuTarget(find_chip("Ascend950PR_9579")),
}
TYPES = {"float": torch.float32, "int32": torch.int32, "int64": torch.int64}

INTRODUCTION = """\
# Operators that fuse

These are all the operators that can be part of a [generated kernel](fusion.md). Any other runs in
eager, and `explain` says why. So does anything in float64, in a complex type, or in an integer type
narrower than 32 bits.

The names are ATen's, as `explain` prints them. A function that PyTorch builds from these fuses too,
such as `cross_entropy`, `square` or `instance_norm`, and so do the `_foreach_*` forms.

Each entry lists the operand types for which a small, contiguous example becomes a kernel. `float`
stands for float32, float16 and bfloat16. Other arguments can change the answer: `x ** 2` fuses on
an NPU, but `x ** y` does not. On an NPU a kernel is used only if it saves launches or traffic.

`python tests/support/operator_table.py` writes this page, and a test checks that it is current.
"""

# An example is made from the operator's schema. Its arguments are these, by name or else by type;
# a tuple is the shape of a tensor.
X, ROW, COLUMN = (4, 8), (8,), (4, 1)
BY_NAME = {"dim": 1, "reduction": 1, "ignore_index": -100, "index": 0, "normalized_shape": [8]}
BY_NAME |= {"dims": [0], "shifts": [1], "pad": [1, 1], "repeats": [2, 1], "size": [4, 8]}
BY_NAME |= {"input_sizes": [4, 8], "output_mask": [True] * 3, "total_weight": (), "N": 4, "C": 8}
BY_NAME |= {"HxW": 1, "group": 2, "mean": COLUMN, "rstd": COLUMN, "split_sizes": [2, 2]}
BY_NAME |= {"half_to_float": False, "start": 0, "end": 8, "dtype": torch.bfloat16}
BY_TYPE = {"Tensor": X, "Optional[Tensor]": ROW, "List[Tensor]": [X, X], "number": 2, "int": 1}
BY_TYPE |= {"float": 1.0, "bool": True, "List[int]": [1], "Optional[List[int]]": [1]}
BY_OPERATOR = {
    "_fused_rms_norm_backward": {"output_mask": [True] * 2},
    "_native_batch_norm_legit_functional": {"running_mean": ROW, "running_var": ROW},
    "_native_batch_norm_legit_no_training": {"running_mean": ROW, "running_var": ROW},
    "glu_backward": {"grad_output": (4, 4)},
    "lerp": {"end": X},
    "native_group_norm_backward": {"mean": (4, 2), "rstd": (4, 2)},
    "nll_loss2d_backward": {"grad_output": (), "self": (4, 8, 2, 2), "target": (4, 2, 2)},
    "nll_loss2d_forward": {"self": (4, 8, 2, 2), "target": (4, 2, 2)},
    "nll_loss_backward": {"grad_output": (), "target": (4,)},
    "nll_loss_forward": {"target": (4,)},
    "permute_copy": {"dims": [1, 0]},
    "select_backward": {"grad_output": (4,)},
    "select_scatter": {"src": (4,)},
    "clamp": {"min": 0},
    "roll": {"dims": [1]},
}


def _example(op, dtype):
    """The arguments of one call, by name."""
    name = op.overloadpacket.__name__
    chosen = BY_OPERATOR.get(name, {})
    return {
        formal.name: _argument(name, formal, dtype)
        for formal in op._schema.arguments
        if not formal.has_default_value() or formal.name in chosen
    }


def _argument(operator_name, formal, dtype):
    kind = str(formal.real_type).replace("SymInt", "int")
    if kind == "ScalarType" and formal.name != "dtype":
        return dtype
    by_name = BY_NAME | BY_OPERATOR.get(operator_name, {})
    found = by_name.get(formal.name, BY_TYPE.get(str(formal.type)))
    if "List" in kind and isinstance(found, int):
        found = [found]
    if formal.name in ("condition", "mask"):
        dtype = torch.bool
    elif formal.name == "target" and operator_name.startswith("nll"):
        dtype = torch.int64
    if kind == "List[Tensor]":
        return [torch.ones(shape, dtype=dtype) for shape in found]
    return torch.ones(found, dtype=dtype) if isinstance(found, tuple) else found


def _graph(op, dtype):
    """A graph of one call, or None if eager does not take this type."""
    example = _example(op, dtype)
    positional = [f.name for f in op._schema.arguments if not f.kwarg_only and f.name in example]

    def call(given):
        options = {name: value for name, value in example.items() if name not in positional}
        return op(*((example | given)[name] for name in positional), **options)

    tensors = {name: value for name, value in example.items() if _holds_tensors(value)}
    try:
        if op.name() != "aten::_fused_rms_norm_backward" or not dtype.is_floating_point:
            call(tensors)  # That one has no CPU kernel.
    except RuntimeError:
        return None
    return make_fx(call, tracing_mode="fake")(tensors)


def _holds_tensors(value):
    return isinstance(value[0] if isinstance(value, list) else value, torch.Tensor)


def _fuses(module, target):
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    shapes = private.shapes_of(module)
    context = Context("forward", shapes, lambda _: target, {}, Options(strict=True))
    with whatever_it_gains():
        return any(isinstance(node.target, FusedCall) for node in fuse.run(graph, context).nodes)


def _overloads():
    """The first functional overload of each operator that has a rule, by name."""
    found = {}
    for key in rules.RULES:
        packet = getattr(key, "overloadpacket", key)
        overloads = [getattr(key, name) for name in key.overloads()] if key is packet else [key]
        first = next(op for op in overloads if not _writes_to_out(op))
        if first.namespace == "aten":
            found.setdefault(packet.__name__, first)
    return dict(sorted(found.items(), key=lambda item: item[0].lstrip("_")))


def _writes_to_out(op):
    return any(formal.is_out for formal in op._schema.arguments)


def _row(name, op):
    graphs = {label: graph for label, dtype in TYPES.items() if (graph := _graph(op, dtype))}
    # The examples are on the CPU, so the fuser does not see what torch_npu's quirks rule out.
    stays_eager_on_npu = quirks.TABLE.get(f"aten.{name}", quirks.NONE).stays_eager
    entries = []
    for target in TARGETS.values():
        fused = [label for label, graph in graphs.items() if _fuses(graph, target)]
        if stays_eager_on_npu and isinstance(target, NpuTarget):
            fused = []
        entries.append(", ".join(fused) or "no")
    assert set(entries) != {"no"}, f"the example of {op} makes no kernel: add one to BY_OPERATOR"
    return f"| `{name}` | {' | '.join(entries)} |"


def page():
    operators = _overloads()
    free = [
        name
        for name, op in operators.items()
        if rules.is_listed(op, rules.VIEWS) or rules.is_listed(op, rules.GENERATORS)
    ]
    lines = [
        INTRODUCTION,
        "## Views, fills and ranges\n",
        "These cost nothing: they become addresses or constants in the kernel that reads them.\n",
        textwrap.fill(", ".join(f"`{name}`" for name in free), 100),
        "\n## Computed in kernels\n",
        f"| Operator | {' | '.join(TARGETS)} |",
        "|---" * (len(TARGETS) + 1) + "|",
        *(_row(name, op) for name, op in operators.items() if name not in free),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
