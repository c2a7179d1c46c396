"""What each pass makes of a small graph.

Run with `EXPECTTEST_ACCEPT=1` to rewrite the snapshots, and read the difference.
"""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from head_cases import slicing_everything
from snapshots import after
from support import assert_same, compiled, leaf, observe
from torch.utils.checkpoint import checkpoint
from versions import needs_torch

import torch_ascend_backend as ascend
from torch_ascend_backend._tiles.tile import CAN_TRACE
from torch_ascend_backend.fx_passes.head import slicing
from torch_ascend_backend.fx_passes.pipeline import PASSES


def test_every_pass_has_a_snapshot():
    here = Path(__file__)
    text = here.read_text() + (here.parents[1] / "npu/passes/test_npu_snapshots.py").read_text()
    assert [name for name in PASSES if f"def test_{name}(" not in text] == []


@needs_torch("2.9", "it has no nested_compile_region")
def test_inline_regions():
    region = torch.compiler.nested_compile_region(lambda x: x.sin() + 1)
    graph = after("inline_regions", lambda x: region(region(x)), torch.randn(3))
    assert_expected_inline(
        graph,
        """\
sin: float32[3] = sin(l_x_)
add: float32[3] = add(sin, 1)
sin_1: float32[3] = sin(add)
add_1: float32[3] = add(sin_1, 1)
return (add_1,)
""",
    )


def test_adapters():
    def adapted(x, *weights):
        return [F.linear(F.linear(x, a), b).relu() for a, b in (weights[:2], weights[2:])]

    graph = after("adapters", adapted, *map(torch.randn, [(3, 16), *[(2, 16), (5, 2)] * 2]))
    assert_expected_inline(
        graph,
        """\
cat: float32[4, 16] = cat([l_weights_0_, l_weights_2_])
flatten: float32[3, 16] = flatten(l_x_, 0, -2)
t: float32[16, 3] = t(flatten)
mm: float32[4, 3] = mm(cat, t)
split = split(mm, [2, 2])
getitem: float32[2, 3] = getitem(split, 0)
t_1: float32[3, 2] = t(getitem)
getitem_1: float32[2, 3] = getitem(split, 1)
t_2: float32[3, 2] = t(getitem_1)
t_3: float32[2, 5] = t(l_weights_1_)
mm_1: float32[3, 5] = mm(t_1, t_3)
size = size(l_x_, 0)
view: float32[3, 5] = view(mm_1, size, 5)
relu: float32[3, 5] = relu(view)
t_4: float32[2, 5] = t(l_weights_3_)
mm_2: float32[3, 5] = mm(t_2, t_4)
size_1 = size(l_x_, 0)
view_1: float32[3, 5] = view(mm_2, size_1, 5)
relu_1: float32[3, 5] = relu(view_1)
return (relu, relu_1)
""",
    )


def test_padding():
    def loss(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight), labels)

    labels = torch.tensor([1, -100, 2, -100])
    graph = after("padding", loss, torch.randn(4, 2), torch.randn(512, 2), labels)
    assert_expected_inline(
        re.sub(r"\[s\d+", "[live", graph),
        """\
size = size(batch_extent, 0)
size_1 = size(batch_extent, 1)
movedim: float32[4, 2] = movedim(l_hidden_, (-2,), (0,))
mul = mul(size, size_1)
expand: float32[4, 2] = expand(movedim, mul, -1)
gather_rows_default: float32[live, 2] = ascend.gather_rows(expand, live_index)
movedim_1: float32[live, 2] = movedim(gather_rows_default, (0,), (-2,))
linear_1: float32[live, 512] = linear(movedim_1, l_weight_)
cross_entropy_1: float32[] = cross_entropy(linear_1, live_labels)
return (cross_entropy_1,)
""",
    )


def test_repeated_layers():
    def layers(x, *weights):
        for weight in weights:
            x = x @ weight
            for _ in range(16):
                x = x.sin() * 0.5
        return x

    graph = after("repeated_layers", layers, *map(torch.randn, [(2, 2)] * 4))
    assert_expected_inline(
        graph,
        """\
piece_0 = piece_0(l_x_, l_weights_0_)
getitem: float32[2, 2] = getitem(piece_0, 0)
piece_1 = piece_0(getitem, l_weights_1_)
getitem_1: float32[2, 2] = getitem(piece_1, 0)
piece_2 = piece_0(getitem_1, l_weights_2_)
getitem_2: float32[2, 2] = getitem(piece_2, 0)
return (getitem_2,)
""",
    )


def picked(h, weight, labels):
    return (h @ weight).log_softmax(1).gather(1, labels)


@needs_torch("2.13", "older releases trace each detach twice")
def test_head_and_loss():
    inputs = leaf(3, 4), torch.randn(4, 512), torch.randint(512, (3, 1))
    graph = after("head_and_loss", picked, *inputs)
    assert_expected_inline(
        graph,
        """\
mm: float32[3, 512] = aten.mm(primals_1, primals_2)
softmax_moments_default = ascend.softmax_moments(mm, 1)
getitem: float32[3, 1] = getitem(softmax_moments_default, 0)
getitem_1: float32[3, 1] = getitem(softmax_moments_default, 1)
log_default: float32[3, 1] = aten.log(getitem_1)
counted_default: float32[3, 1] = ascend.counted(primals_3, 512, None)
pick_default: float32[3, 1] = ascend.pick(mm, primals_3, 1, 0)
sub_tensor_1: float32[3, 1] = aten.sub(pick_default, getitem)
sub_tensor_2: float32[3, 1] = aten.sub(sub_tensor_1, log_default)
mul_tensor: float32[3, 1] = aten.mul(sub_tensor_2, counted_default)
place_default: float32[3, 512] = ascend.place(tangents_1, primals_3, 1, 0, 512)
centred_default_1: float32[3, 512] = ascend.centred(mm, getitem)
exp_default: float32[3, 512] = aten.exp(centred_default_1)
exp_default_1: float32[3, 1] = aten.exp(log_default)
div_tensor_1: float32[3, 1] = aten.div(tangents_1, exp_default_1)
mul_tensor_1: float32[3, 512] = aten.mul(exp_default, div_tensor_1)
sub_tensor_3: float32[3, 512] = aten.sub(place_default, mul_tensor_1)
t: float32[512, 4] = aten.t(primals_2)
mm_1: float32[3, 4] = aten.mm(sub_tensor_3, t)
return [mul_tensor, mm_1, None, None]
""",
    )


@needs_torch("2.13", "older releases trace each detach twice")
def test_inner_copies():
    graph = after("inner_copies", lambda x: x.exp().clone().sin(), leaf(4))
    assert_expected_inline(
        graph,
        """\
exp: float32[4] = aten.exp(primals_1)
detach: float32[4] = aten.detach(exp)
sin: float32[4] = aten.sin(exp)
cos: float32[4] = aten.cos(exp)
mul: float32[4] = aten.mul(tangents_1, cos)
detach_1: float32[4] = aten.detach(detach)
mul_1: float32[4] = aten.mul(mul, detach_1)
return [sin, mul_1]
""",
    )


@needs_torch("2.13", "older releases trace each detach twice")
def test_missing_gradients():
    def loss_and_features(x):
        loss, features = (y := x.exp()).sum(), y * 2
        torch._dynamo.graph_break()
        return loss, features.detach()

    graph = after("missing_gradients", loss_and_features, leaf(4))
    assert_expected_inline(
        graph,
        """\
expand: float32[4] = aten.expand(tangents_2, [4])
clone_default: float32[4] = aten.clone(expand, memory_format=torch.contiguous_format)
mul_2: float32[4] = aten.mul(clone_default, detach_1)
return (mul_2,)
""",
    )


def test_unroll_foreach():
    graph = after("unroll_foreach", lambda *x: torch._foreach_mul(x, 2), *map(torch.ones, (3, 4)))
    assert_expected_inline(
        graph,
        """\
mul_scalar: float32[3] = aten.mul(arg0_1, 2)
mul_scalar_1: float32[4] = aten.mul(arg1_1, 2)
return (mul_scalar, mul_scalar_1)
""",
    )


def test_tidy_views():
    graph = after("tidy_views", lambda x: x.view(2, 3).view(3, 2).t().t().exp(), torch.ones(6))
    assert_expected_inline(
        graph,
        """\
view_default: float32[3, 2] = aten.view(arg0_1, [3, 2])
exp: float32[3, 2] = aten.exp(view_default)
return (exp,)
""",
    )


@pytest.mark.skipif(not CAN_TRACE, reason="this torch runs tiles in eager")
def test_valid_shapes():
    def tail(x, out):
        ascend.assemble(ascend.view(x, [4, 2], [4, 0]).exp(), [4, 0], out)

    graph = after("valid_shapes", tail, torch.randn(6, 2), torch.zeros(6, 2))
    assert_expected_inline(
        graph,
        """\
tile_window: float32[4, 2] = ascend.tile_window(arg0_1, [4, 2], [4, 0], [2, 2])
exp: float32[4, 2] = aten.exp(tile_window)
tile_mask: float32[4, 2] = ascend.tile_mask(exp, 0, [2, 2])
tile_place: float32[6, 2] = ascend.tile_place(arg1_1, tile_mask, [4, 0], [2, 2])
copy: float32[6, 2] = aten.copy(arg1_1, tile_place)
copy_: float32[6, 2] = aten.copy_(arg1_1, copy)
return ()
""",
    )


def test_zero_size():
    graph = after("zero_size", lambda x: x.exp()[:0].sum(0) + x, torch.ones(2, 3))
    assert_expected_inline(
        graph,
        """\
full_default: float32[3] = aten.full([3], 0, dtype=torch.float32, device=device(type='cpu'))
add: float32[2, 3] = aten.add(full_default, arg0_1)
return (add,)
""",
    )


def test_fold_constants():
    graph = after("fold_constants", lambda x: x * torch.arange(3.0).cumsum(0), torch.ones(3))
    assert_expected_inline(
        graph,
        """\
folded_0: float32[3] = constant
mul: float32[3] = aten.mul(arg0_1, folded_0)
return (mul,)
""",
    )


def test_head_slices():
    def total(h, weight):
        return (h @ weight).logsumexp(1)

    with slicing_everything(), mock.patch.object(slicing, "_FEWEST_SLICES", 2):
        graph = after("head_slices", total, torch.randn(3, 4), torch.randn(4, 512))
    assert_expected_inline(
        graph,
        """\
slice_tensor: float32[4, 256] = aten.slice(arg1_1, 1, 0, 256)
mm_default: float32[3, 256] = aten.mm(arg0_1, slice_tensor)
softmax_moments_default_1 = ascend.softmax_moments(mm_default, 1)
slice_tensor_1: float32[4, 256] = aten.slice(arg1_1, 1, 256, 512)
mm_default_1: float32[3, 256] = aten.mm(arg0_1, slice_tensor_1)
softmax_moments_default_2 = ascend.softmax_moments(mm_default_1, 1)
getitem_3: float32[3, 1] = getitem(softmax_moments_default_1, 0)
getitem_4: float32[3, 1] = getitem(softmax_moments_default_2, 0)
maximum_default: float32[3, 1] = aten.maximum(getitem_3, getitem_4)
sub_tensor: float32[3, 1] = aten.sub(getitem_3, maximum_default)
eq_tensor: bool[3, 1] = aten.eq(getitem_3, maximum_default)
masked_fill_scalar: float32[3, 1] = aten.masked_fill(sub_tensor, eq_tensor, 0)
exp_default: float32[3, 1] = aten.exp(masked_fill_scalar)
getitem_5: float32[3, 1] = getitem(softmax_moments_default_1, 1)
mul_tensor: float32[3, 1] = aten.mul(getitem_5, exp_default)
sub_tensor_1: float32[3, 1] = aten.sub(getitem_4, maximum_default)
eq_tensor_1: bool[3, 1] = aten.eq(getitem_4, maximum_default)
masked_fill_scalar_1: float32[3, 1] = aten.masked_fill(sub_tensor_1, eq_tensor_1, 0)
exp_default_1: float32[3, 1] = aten.exp(masked_fill_scalar_1)
getitem_7: float32[3, 1] = getitem(softmax_moments_default_2, 1)
mul_tensor_3: float32[3, 1] = aten.mul(getitem_7, exp_default_1)
add_tensor_3: float32[3, 1] = aten.add(mul_tensor, mul_tensor_3)
log_default: float32[3, 1] = aten.log(add_tensor_3)
add_tensor: float32[3, 1] = aten.add(maximum_default, log_default)
view_default: float32[3] = aten.view(add_tensor, [3])
return (view_default,)
""",
    )


def test_softmax_backward():
    def spelled(grad, y):
        return 0.5 * y * (grad - (y * grad).sum(-1, keepdim=True))

    graph = after("softmax_backward", spelled, torch.randn(2, 3), torch.rand(2, 3))
    assert_expected_inline(
        graph,
        """\
softmax_grad_ext_scalar: float32[2, 3] = ascend.softmax_grad_ext(arg1_1, arg0_1, 0.5, 1)
return (softmax_grad_ext_scalar,)
""",
    )


def test_many_tensors():
    def decay(*tensors):
        for x in tensors:
            x.mul_(0.5)

    graph = after("many_tensors", decay, *map(torch.randn, (2, 3, 4, 5)))
    assert_expected_inline(
        graph,
        """\
fused_mul_copy_each_0 = fused_mul_copy_each_0(arg0_1, columns=[[arg0_1, arg1_1, arg2_1, arg3_1]])
return ()
""",
    )


def test_split_concats():
    def joined(x):
        return torch.cat([(x + n).sin().cos().exp().tanh().abs().sqrt() for n in range(14)])

    graph = after("split_concats", joined, torch.randn(2))
    graph = "".join(line for line in graph.splitlines(True) if "cat" in line)
    assert_expected_inline(
        graph,
        """\
cat_default: float32[14] = aten.cat([sqrt, sqrt_1, sqrt_2, sqrt_3, sqrt_4, sqrt_5, sqrt_6], 0)
cat_default_1: float32[14] = aten.cat([sqrt_7, sqrt_8, sqrt_9, sqrt_10, sqrt_11, sqrt_12, sqrt_13], 0)
cat: float32[28] = aten.cat([cat_default, cat_default_1], 0)
return (cat,)
""",
    )


def test_recompute():
    def around_a_matmul(x, weight):
        wide = x.float()
        return (wide @ weight).relu() * wide

    graph = after("recompute", around_a_matmul, torch.randn(4, 4).bfloat16(), torch.randn(4, 4))
    assert_expected_inline(
        graph,
        """\
_to_copy: float32[4, 4] = aten._to_copy(arg0_1, dtype=torch.float32)
mm: float32[4, 4] = aten.mm(_to_copy, arg1_1)
relu: float32[4, 4] = aten.relu(mm)
_to_copy_1: float32[4, 4] = aten._to_copy(arg0_1, dtype=torch.float32)
mul: float32[4, 4] = aten.mul(relu, _to_copy_1)
return (mul,)
""",
    )


def test_fuse():
    graph = after(
        "fuse", lambda x, w: ((x + 1).relu() @ w).softmax(-1), *map(torch.rand, [(2, 2)] * 2)
    )
    assert_expected_inline(
        graph,
        """\
fused_add_relu_0 = fused_add_relu_0(arg0_1)
relu: float32[2, 2] = getitem(fused_add_relu_0, 0)
mm: float32[2, 2] = aten.mm(relu, arg1_1)
fused_softmax_1 = fused_softmax_1(mm)
_softmax: float32[2, 2] = getitem(fused_softmax_1, 0)
return (_softmax,)
""",
    )


@needs_torch("2.9", "it does not tell whether a checkpoint is around a call")
def test_early_stop(tmp_path):
    def block(x, up, down):
        return x + (x @ up).sigmoid() @ down

    run = compiled(block, dump_dir=tmp_path)
    args = leaf(2, 3), leaf(3, 4), leaf(4, 3)
    got = observe(lambda *xs: checkpoint(run, *xs, use_reentrant=False), args)
    assert_same(got, observe(block, args))
    [dump] = tmp_path.glob("*_forward/*_early_stop.txt")
    assert_expected_inline(
        re.sub(r".* = input\n", "", dump.read_text()),
        """\
mm: float32[2, 4] = aten.mm(primals_1, primals_2)
fused_sigmoid_0 = fused_sigmoid_0(mm)
sigmoid: float32[2, 4] = getitem(fused_sigmoid_0, 0)
t_3: float32[4, 3] = aten.t(primals_2)
t_2: float32[3, 2] = aten.t(primals_1)
t_1: float32[3, 4] = aten.t(primals_3)
empty_strided_default: float32[2, 3] = aten.empty_strided([2, 3], [0, 0], dtype=torch.float32, device=device(type='cpu'))
pause = pause([empty_strided_default, sigmoid, t_1, t_2, t_3])
mm_1: float32[2, 3] = aten.mm(sigmoid, primals_3)
fused_add_1 = fused_add_1(primals_1, mm_1)
add: float32[2, 3] = getitem(fused_add_1, 0)
return (add, sigmoid, t_1, t_2, t_3)
""",
    )
