"""Mistakes that tensor compilers are known to make, and that this one must not."""

import importlib
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_same, check, compiled, leaf, observe, reporting
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from training_support import graph_count

aten = torch.ops.aten


def softmax_gradient(upstream, probabilities):
    return aten._softmax_backward_data(upstream, probabilities, -1, probabilities.dtype)


def softmax_gradient_by_hand(upstream, probabilities):
    return probabilities * (upstream - (upstream * probabilities).sum(-1, keepdim=True))


def test_argmax_over_no_rows_is_an_empty_index_tensor():
    result = compiled(lambda x: x.argmax(-1).view(5, 0))(torch.zeros(0, 5))
    assert (result.shape, result.dtype) == ((5, 0), torch.int64)


def test_an_extent_is_inferred_for_an_empty_tensor_only_where_eager_infers_it():
    nothing = torch.zeros(0, 6)
    assert compiled(lambda x: x.neg().reshape(-1, 3))(nothing).shape == (0, 3)
    with pytest.raises(RuntimeError, match="cannot reshape tensor of 0 elements"):
        compiled(lambda x: x.neg().reshape(-1, 0))(nothing)


def test_sampling_from_no_rows_ends_as_in_eager():
    def sample(logits):
        return torch.distributions.Categorical(logits=logits, validate_args=False).sample()

    def ending(fn):
        try:
            return fn(torch.zeros(0, 6)).shape
        except RuntimeError:
            return RuntimeError

    assert ending(compiled(sample)) == ending(sample)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.reshape(0, 7).cos(),
        lambda x: x.reshape(4, 0).sum(-1),
        lambda x: x.flatten() - 1,
        lambda x: x.flatten(1).tanh(),
    ],
)
def test_zero_in_a_shape_does_not_mean_keep_the_extent(fn):
    args = (leaf(3, 0, 2),)
    assert_same(observe(compiled(fn), args), observe(fn, args))


def test_a_flat_index_counts_along_the_shape_and_not_the_storage():
    x = torch.tensor([[0.0, 9.0, 1.0], [2.0, 3.0, 4.0]])
    assert compiled(lambda x: (x.t() * 2).argmax())(x) == 2


def test_a_tensor_can_be_overwritten_with_its_own_transpose():
    check(lambda x: x.copy_(x.mT + 1), torch.randn(33, 7, 7), tol=0, eager=None)


@pytest.mark.parametrize("fn", [softmax_gradient, softmax_gradient_by_hand])
def test_softmax_backward_survives_a_large_common_offset(fn):
    upstream, probabilities = torch.randn(24, 640) + 1000, torch.randn(24, 640).softmax(-1)
    exact = softmax_gradient(upstream.double(), probabilities.double())
    ours, eagers = ((f(upstream, probabilities) - exact).norm() for f in (compiled(fn), fn))
    assert ours <= 8 * eagers


def test_scores_that_overflow_spoil_only_their_own_row():
    scores = torch.tensor([[1e-12, 0.0, 3e-12], [1e28, 0.0, 1.0], [1e28, 2e28, -1e28]])
    result = compiled(lambda x: F.softmax(x * 1e12, -1))(scores)
    torch.testing.assert_close(result[0], torch.tensor([1.0, 0.0, 3.0]).softmax(0))
    assert result[1:].isnan().all()


@pytest.mark.parametrize("temperature", [2e-4, -2e-4, -3.0])
def test_attention_takes_a_temperature_of_any_sign_and_size(temperature):
    def attend(q, k, v):
        return F.softmax(q @ k.mT / temperature, -1) @ v

    check(attend, *torch.randn(3, 2, 12, 8).unbind(), tol=1e-4, eager=None)


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    "lay_out",
    [lambda x: x[:9, :5].t(), lambda x: x[2:7, ::2], lambda x: x[3, :9].expand(5, 9)],
    ids=["transposed", "sliced", "expanded"],
)
def test_softmax_backward_follows_its_operands_strides(lay_out, position):
    operands = [torch.rand(5, 9), torch.rand(5, 9)]
    operands[position] = lay_out(torch.rand(18, 18))
    want = softmax_gradient_by_hand(*operands)
    torch.testing.assert_close(compiled(softmax_gradient)(*operands), want)


def test_padding_beside_a_long_sum_stays_zero():
    count = compiled(lambda flags: F.pad(flags.sum(1), (1, 1)))
    assert count(torch.ones(1, 20_000, dtype=torch.bool)).tolist() == [0, 20_000, 0]


def test_storing_part_of_a_reshaped_tile_leaves_the_other_rows():
    def store(tile, out):
        out[:3] = (rows := tile[:, :3].reshape(3, 24).sigmoid())
        return rows.mean(0)

    check(store, torch.randn(1, 8, 24), torch.full((8, 24), 7.0), eager=None)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="this Dynamo guards on max()")
def test_a_size_with_a_floor_compiles_once_for_both_sides_of_it():
    def fn(x):
        return x.new_full((max(len(x), 8), 3), 2.0) + x.mean()

    run, before = compiled(fn, dynamic=True), graph_count()
    for x in (torch.randn(5), torch.randn(11)):
        torch.testing.assert_close(run(x), fn(x))
    assert graph_count() - before == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
def test_a_quotient_of_integers_is_a_float_at_any_size(dtype):
    def shares(counts):
        return counts / 3, (counts / (counts | 1)) * 2, counts / counts.sum(), counts / counts

    check(shares, torch.arange(1, 8).to(dtype), dynamic=True)


class Residual(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = x + layer(x).sigmoid()
        return x


@pytest.fixture
def single_rank():
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # Registers "fake".
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=1)
    yield
    nn.parallel.DistributedDataParallel._active_ddp_module = None  # Left set by a failed forward.
    dist.destroy_process_group()


def test_ddp_buckets_stop_compiling_once_the_length_is_dynamic(single_rank):
    model, twin = (Residual(*(nn.Linear(512, 512) for _ in range(3))) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    replicated = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    replicated.register_comm_hook(None, noop_hook)
    run, counts = compiled(replicated, dynamic=None), []
    for length in (3, 4, 6, 7):
        x = torch.randn(2, length, 512)
        with reporting() as report:
            run(x).mean().backward()
        twin(x).mean().backward()
        counts.append(graph_count())
    assert counts[1:] == [counts[1]] * 3
    assert len(report().kernels) >= 6  # Three buckets, each with a forward and a backward.
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("source_first", [True, False])
def test_a_copy_keeps_the_values_that_its_source_had(source_first):
    def remember_then_double(a, b):
        source, memory = (a, b) if source_first else (b, a)
        memory[:] = source
        source.mul_(2)

    check(remember_then_double, torch.randn(9), torch.randn(9), tol=0, eager=None)


def add_one_then_multiply(a, b):
    return a.add_(1) * b


@pytest.mark.parametrize(
    "pair, overlaps",
    [
        (lambda x: (x[:4], x[1:5]), True),
        (lambda x: (x[3:7], x[:4]), True),
        (lambda x: (x[:4], x[4:]), False),
        (lambda x: (torch.from_numpy(x.numpy()[:4]), torch.from_numpy(x.numpy()[2:6])), True),
        (lambda x: (x[:4], torch.from_numpy(x.numpy()[2:6])), True),
        (lambda x: (torch.from_numpy(x.numpy()[:4]), torch.from_numpy(x.numpy()[4:])), False),
    ],
    ids=["ahead", "behind", "adjacent", "numpy", "tensor and numpy", "adjacent in numpy"],
)
def test_inputs_may_share_memory_on_a_later_call(pair, overlaps):
    run, ours, eagers = compiled(add_one_then_multiply), torch.arange(8.0), torch.arange(8.0)
    run(torch.randn(4), torch.randn(4))
    with reporting() as report:
        got = run(*pair(ours))
    torch.testing.assert_close((got, ours), (add_one_then_multiply(*pair(eagers)), eagers))
    assert bool(report().kernels) != overlaps


def test_inputs_that_are_only_read_may_overlap_and_still_run_in_a_kernel():
    def accumulate(total, a, b):
        total.add_(a * b)

    x, total = torch.arange(5.0), torch.zeros(4)
    with reporting() as report:
        compiled(accumulate)(total, x[:4], x[1:])
    assert total.tolist() == [0, 2, 6, 12]
    assert report().kernels


def test_a_graph_can_be_retained_after_a_step_that_did_not_retain_it():
    def cubed(x):
        return (x @ x @ x).cos().mean()

    def three_backwards(fn, x):
        fn(x).backward()
        loss = fn(x)
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad

    x = torch.randn(5, 5) / 3
    got, want = (three_backwards(f, x.clone().requires_grad_()) for f in (compiled(cubed), cubed))
    torch.testing.assert_close(got, want)


def test_a_float64_scalar_tensor_is_rounded_to_bf16_as_in_eager():
    x, shift = torch.full((4,), 0.3, dtype=torch.bfloat16), torch.tensor(-0.3, dtype=torch.float64)
    assert torch.equal(compiled(lambda x, shift: x + shift)(x, shift), x + shift)


def test_a_region_outside_autocast_has_its_backward_outside_too():
    def project(x, weight):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    weight = leaf(6, 5)
    with torch.autocast("cpu", torch.float16):
        projected = compiled(project)(torch.full((10, 6), 8.0), weight)
    projected.backward(torch.full((10, 5), 4096.0))
    assert (weight.grad == 10 * 8 * 4096).all()  # Five times the largest fp16.


@pytest.mark.parametrize("budget", [0.0, 0.4])
def test_a_memory_budget_does_not_draw_the_dropout_mask_again(budget):
    def fn(x, weight):
        return F.dropout(x @ weight, 0.4)

    def seeded(fn):
        torch.manual_seed(3)
        return observe(fn, args)

    args = leaf(12, 12), leaf(12, 12)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_same(seeded(compiled(fn)), seeded(fn))


@torch.library.custom_op("pitfalls::descending", mutates_args=())
def descending(x: torch.Tensor) -> torch.Tensor:
    return x.sort(descending=True).values


descending.register_fake(torch.empty_like)


def test_an_unknown_operator_runs_between_kernels_and_later_calls_are_silent():
    def fn(x, classes, chosen):
        return descending(x.exp() * torch.isin(classes * 2, chosen)).sqrt() + 1

    args = torch.randn(10), torch.arange(10) % 4, torch.tensor([0, 6])
    run = compiled(fn)
    run(*args)
    with warnings.catch_warnings(), reporting() as report:
        warnings.simplefilter("error")
        torch.testing.assert_close(run(*args), fn(*args))
    assert len(report().kernels) >= 2
    assert any("descending" in operator.op for operator in report().eager_ops)


def test_asking_whether_a_device_has_autocast_breaks_no_graph():
    """As the linear layer of ZeRO-3 does at each call."""

    def fn(x):
        return x.sin() * 2 if torch.amp.is_autocast_available(x.device.type) else x

    x = torch.randn(3)
    torch.testing.assert_close(torch.compile(fn, backend="ascend", fullgraph=True)(x), fn(x))
