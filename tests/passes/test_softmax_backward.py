import pytest
import torch
from fusion_cases import SOFTMAX_SPELLINGS, softmax_inputs
from support import check, leaf

import torch_ascend_backend  # noqa: F401  Registers the operator.

softmax_grad_ext = torch.ops.ascend.softmax_grad_ext


def rewrites(report):
    return sum(rewrite.pass_name == "softmax_backward" for rewrite in report.rewrites)


def spelled(name, dim):
    return lambda *args: SOFTMAX_SPELLINGS[name](*args, dim)


def difference(grad, y):
    return grad - (grad * y).sum(-1, keepdim=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("name", SOFTMAX_SPELLINGS)
def test_every_spelling_is_one_kernel(name, dim, dynamic):
    report = check(
        spelled(name, dim), *softmax_inputs((3, 10, 21), dim), kernels=1, dynamic=dynamic
    )
    assert rewrites(report) == 1
    assert "ascend.softmax_grad_ext" in report.kernels[0].ops
    assert "aten.sum" not in report.kernels[0].ops


@pytest.mark.parametrize("name", ["s*(y*d)", "unsqueeze"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 32, 128), -1), ((1, 64, 256), 1), ((1, 64, 256), 2)]
)
def test_huaweis_cases(shape, dim, dtype, name):
    assert rewrites(check(spelled(name, dim), *softmax_inputs(shape, dim, dtype), kernels=1)) == 1


TWINS = {
    "swapped": lambda g, y, z: y * ((g * y).sum(-1, keepdim=True) - g),
    "swapped distributed": lambda g, y, z: y * (g * y).sum(-1, keepdim=True) - g * y,
    "alpha": lambda g, y, z: y * torch.sub(g, (g * y).sum(-1, keepdim=True), alpha=2),
    "added": lambda g, y, z: y * (g + (g * y).sum(-1, keepdim=True)),
    "another tensor in the sum": lambda g, y, z: y * (g - (g * z).sum(-1, keepdim=True)),
    "a third factor in the sum": lambda g, y, z: y * (g - (g * y * z).sum(-1, keepdim=True)),
    "another factor outside": lambda g, y, z: z * difference(g, y),
    "divided by y": lambda g, y, z: difference(g, y) / y,
    "dropped axis": lambda g, y, z: y * (g - (g * y).sum(-1)),
    "restored elsewhere": lambda g, y, z: y * (g - (g * y).sum(-1).unsqueeze(0)),
    "two axes": lambda g, y, z: y * (g - (g * y).sum((0, 1), keepdim=True)),
    "one term scaled": lambda g, y, z: g * y * z - y * (g * y).sum(-1, keepdim=True),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins_are_left_alone(name):
    assert not rewrites(check(TWINS[name], *(torch.rand(9, 9) + 0.1 for _ in range(3))))


def test_a_dropped_leading_axis_broadcasts_back():
    report = check(lambda g, y: y * (g - (g * y).sum(0)), torch.randn(9, 9), torch.rand(9, 9))
    assert rewrites(report) == 1


def outside_user(g, y, z):
    d = difference(g, y)
    return y * d * z, d + 1


def shared_scale(g, y, z):
    scale = z * 2
    return scale * y * difference(g, y), scale * g * difference(y, g)


def chain(g, y, z):
    return z * difference(y * difference(g, y), z)


def scale_from_an_intermediate(g, y, z):
    d = difference(g, y)
    return y * d * d.abs().amax(-1, keepdim=True)


def scale_from_the_result(g, y, z):
    plain = y * difference(g, y)
    return plain * plain.tanh()


@pytest.mark.parametrize(
    ("fn", "matches"),
    [
        (outside_user, 1),
        (shared_scale, 2),
        (chain, 2),
        (scale_from_an_intermediate, 1),
        (scale_from_the_result, 1),
    ],
)
def test_shared_intermediates(fn, matches):
    assert rewrites(check(fn, *(torch.rand(6, 11) for _ in range(3)), kernels=1)) == matches


def test_a_mask_and_a_cast_join_the_kernel():
    def attend(scores, hidden):
        return (scores.float() * 0.125).masked_fill(hidden, -torch.inf).softmax(-1).bfloat16()

    hidden = torch.ones(12, 12, dtype=torch.bool).triu(1)
    report = check(attend, leaf(2, 12, 12, dtype=torch.bfloat16), hidden, kernels=2)
    assert {"ascend.softmax_grad_ext", "aten.masked_fill"} <= set(report.kernels[1].ops)


def test_disabled_it_gives_the_same():
    inputs = softmax_inputs((3, 10, 21), -1)
    report = check(spelled("(y*d)*s", -1), *inputs, disable=["softmax_backward"])
    assert not rewrites(report)


def test_without_fusion_the_operator_runs_in_eager():
    inputs = softmax_inputs((3, 10, 21), 1)
    report = check(spelled("(y*d)*s", 1), *inputs, kernels=0, eager=None, disable=["fuse"])
    assert [op.op for op in report.eager_ops] == ["ascend.softmax_grad_ext"]


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("scale_shape", [None, "number", (), (4, 1), (2, 4, 5)])
def test_the_operator(scale_shape, dim):
    def make(*shape):
        return leaf(*shape, dtype=torch.float64)

    scale = {None: None, "number": 0.5}.get(scale_shape, scale_shape)
    grad, y, scale = make(4, 5), make(4, 5), make(*scale) if isinstance(scale, tuple) else scale
    want = (1 if scale is None else scale) * y * (grad - (grad * y).sum(dim, keepdim=True))
    torch.testing.assert_close(softmax_grad_ext(grad, y, scale, dim), want)
    assert torch.autograd.gradcheck(softmax_grad_ext, (grad, y, scale, dim))
    overload = softmax_grad_ext.Scalar if scale_shape == "number" else softmax_grad_ext.default
    assert set(torch.library.opcheck(overload, (grad, y, scale, dim)).values()) == {"SUCCESS"}


def test_the_operator_compiles_with_its_gradient():
    check(lambda *xs: softmax_grad_ext(*xs, -1), leaf(7, 9), leaf(7, 9), leaf(7, 1), kernels=2)


def test_the_operator_rejects_bad_input():
    with pytest.raises(TypeError, match="takes floats"):
        softmax_grad_ext(torch.ones(2, dtype=torch.int64), torch.ones(2), None, 0)
    with pytest.raises(IndexError):
        softmax_grad_ext(torch.ones(2), torch.ones(2), None, 1)
