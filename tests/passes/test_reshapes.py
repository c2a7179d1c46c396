import math
import random

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import RESHAPE_CASES, SOFTMAX_SPELLINGS, softmax_inputs
from support import check, leaf
from torch.fx.experimental.proxy_tensor import make_fx

from torch_ascend_backend import _torch_private
from torch_ascend_backend.fx_passes.graph.context import Context
from torch_ascend_backend.fx_passes.pipeline import PASSES
from torch_ascend_backend.kernels.host.target import HostTarget


@pytest.mark.parametrize("case", RESHAPE_CASES)
def test_is_one_kernel(case):
    fn, inputs = case()
    check(fn, *inputs, kernels=1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", RESHAPE_CASES)
def test_is_right_with_its_gradient(case, dynamic):
    fn, inputs = case()
    check(fn, *(x.requires_grad_() for x in inputs), dynamic=dynamic)


MOVES = {
    "slice": lambda x: x.exp()[1:, 2:9:3] * 2,
    "select": lambda x: x.exp()[:, 3] * 2,
    "chunk": lambda x: math.prod(x.sin().chunk(2, 1)),
    "split": lambda x: torch.cat(x.sin().split([5, 7], 1)[::-1], 1) + 1,
    "pad": lambda x: F.pad(x.exp(), (1, 2, 3, 0, 0, 1), value=2.0) * 3,
    "crop": lambda x: F.pad(x.exp(), (-1, 2)) * 3,
    "concat first": lambda x: torch.cat([x.exp(), x * 2], 0).tanh(),
    "concat middle": lambda x: torch.cat([x.exp(), x * 2], 1).tanh(),
    "stack": lambda x: torch.stack([x.exp(), x * 2], -1).flatten(2) + 1,
    "softmax of a concat": lambda x: torch.cat([x.exp(), x[..., :3]], -1).softmax(-1),
    "split an axis": lambda x: (x + 1).unflatten(1, (3, 4)).exp(),
    "merge axes": lambda x: (x + x[0, 0]).flatten(0, 1).exp(),
    "dense with no common factor": lambda x: (x * 2).reshape(10, -1, 6).exp(),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MOVES)
def test_moves_fuse_forward_and_backward(name, dynamic):
    if dynamic:
        check(MOVES[name], leaf(6, 12, 10), dynamic=True, eager=None)
    else:
        check(MOVES[name], leaf(6, 12, 10), kernels=2)


def test_one_dynamic_graph_serves_other_sizes():
    def run(a, b):
        return torch.cat([a.exp(), b * 2], -1).flatten(0, 1).softmax(-1)

    fused = torch.compile(run, backend="ascend", dynamic=True, options={"strict": True})
    fused(torch.randn(3, 4, 5), torch.randn(3, 4, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, left, right in ((2, 9, 2), (17, 2, 1500), (5, 33, 33)):
            a, b = torch.randn(rows, 7, left), torch.randn(rows, 7, right)
            torch.testing.assert_close(fused(a, b), run(a, b))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.exp().t() + x,
        lambda x: x.exp().t().reshape(8, 8) + x.reshape(64).reshape(8, 8),
        lambda x: x.exp().reshape(8, 1, 8).permute(2, 1, 0).reshape(8, 8) - x,
        lambda x: x.exp().t().t().unsqueeze(1).transpose(0, 1) - x,
    ],
)
def test_a_transposed_square_is_not_a_reshape(fn):
    check(fn, torch.randn(8, 8), kernels=1)


def test_a_reshape_that_cannot_be_refined_says_so():
    report = check(lambda x: x.exp().t().reshape(4, 6).tanh(), torch.randn(4, 6), kernels=2)
    assert "a reshape of [6, 4] cannot be refined" in " ".join(str(report).split())


def test_chains_of_views_collapse(tmp_path):
    def run(x):
        y = x.view(4, 6).unsqueeze(0).view(2, 3, 4).permute(2, 0, 1).transpose(0, 1)
        return torch.cumsum(y, 0) + 1

    check(run, torch.randn(24), eager=["cumsum"], dump_dir=tmp_path)
    [text] = (path.read_text() for path in tmp_path.glob("*/*_tidy_views.txt"))
    operators = [line.split(" = ")[1].split("(")[0] for line in text.splitlines()[1:-1]]
    assert operators == ["aten.view", "aten.permute", "aten.cumsum", "aten.add"]


def touches_every_pass(grad, y, scale):
    nothing = (grad * 3)[:0].sum(0)
    table = torch.arange(21.0).sin().view(1, 21).view(21)
    result = SOFTMAX_SPELLINGS["(s*y)*d"](grad, y, scale, -1).clone()
    return (result + nothing).view(30, 21).view(3, 10, 21).transpose(0, 1).transpose(0, 1) * table


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_can_be_disabled(name, tmp_path):
    inputs = softmax_inputs((3, 10, 21), -1)
    inputs[0].requires_grad_()  # Or there would be no joint graph.
    kernels = 0 if name == "fuse" else None
    options = {"disable": [name], "dump_dir": tmp_path}
    report = check(touches_every_pass, *inputs, kernels=kernels, eager=None, **options)
    ran = {path.stem.partition("_")[2] for path in tmp_path.glob("*/*.txt")}
    parts = {"tidy_views": ["inner_copies"], "head_and_loss": ["head_slices"]}
    parts["fuse"] = ["many_tensors", "recompute"]
    assert PASSES.keys() - ran == {name, *parts.get(name, [])}
    assert name not in {rewrite.pass_name for rewrite in report.rewrites}


@pytest.mark.parametrize(
    "name", ["tidy_views", "zero_size", "fold_constants", "softmax_backward", "fuse"]
)
def test_each_pass_is_idempotent(name):
    module = make_fx(touches_every_pass, tracing_mode="fake")(*softmax_inputs((3, 10, 21), -1))
    context = Context("forward", _torch_private.shapes_of(module), lambda _: HostTarget(), {})

    def operators(graph):
        return [getattr(node.target, "__name__", node.op) for node in graph.nodes]

    captured = operators(module.graph)
    graph = PASSES[name](module.graph, context)
    once = operators(graph)
    assert once != captured
    assert operators(PASSES[name](graph, context)) == once


def random_shape(rng, elements):
    shape = []
    while elements > 1:
        shape.append(rng.choice([n for n in range(1, elements + 1) if elements % n == 0]))
        elements //= shape[-1]
    return shape or [1]


def random_step(rng, x):
    dim, order = rng.randrange(x.dim()), rng.sample(range(x.dim()), x.dim())
    shape, start = random_shape(rng, x.numel()), rng.randrange(x.shape[dim])
    bias = torch.randn([rng.choice([1, size]) for size in x.shape])
    return rng.choice(
        [
            lambda x: x.reshape(shape),
            lambda x: x.reshape(shape),
            lambda x: x.permute(order),
            lambda x: x.unsqueeze(dim),
            lambda x: x.narrow(dim, start, x.shape[dim] - start),
            lambda x: torch.cat([x, x.narrow(dim, start, 1) * 2], dim),
            lambda x: F.pad(x, (start % 3, 1)),
            lambda x: (x + bias).tanh(),
            lambda x: x * bias,
            lambda x: x - x.mean(dim, keepdim=True),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_chains_of_views_and_arithmetic(seed):
    rng = random.Random(seed)
    start = leaf(*random_shape(rng, rng.choice([24, 60, 144])))
    steps, x = [], start.detach()
    for _ in range(7):
        steps.append(random_step(rng, x))
        x = steps[-1](x)

    def run(x):
        for step in steps:
            x = step(x)
        return x + 1

    report = check(run, start, eager=None)
    assert all(kernel.ends_because for kernel in report.kernels)


def test_a_tensor_and_its_copy_are_not_both_saved():
    def attend(scores, values):
        return F.dropout(scores.softmax(-1), 0.0) @ values

    report = check(attend, leaf(5, 7), leaf(7, 3), kernels=2, eager=["mm"])
    assert report.kernels[0].ops == ["aten._softmax"]


def test_a_returned_copy_can_be_changed_before_the_backward():
    x = leaf(5)
    y = torch.compile(lambda x: x.softmax(0).clone(), backend="ascend")(x)
    got, want = (z.mul_(x.detach()).sum() for z in (y, x.softmax(0).clone()))
    torch.testing.assert_close(torch.autograd.grad(got, x), torch.autograd.grad(want, x))
