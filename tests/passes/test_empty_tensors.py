import pytest
import torch
import torch.nn.functional as F
from support import check, compiled, leaf, reporting

from torch_ascend_backend.kernels.host.target import HostTarget

EMPTY_RESULTS = {
    "zero means zero": (lambda x: (x + 1).reshape(0, 4), (2, 0, 4)),
    "view": (lambda x: x.exp().view(3, 0, 5), (0, 3)),
    "inferred": (lambda x: (x * 2).reshape(-1, 4), (0, 2)),
    "flatten": (lambda x: x.flatten().exp(), (2, 3, 0)),
    "flatten from 1": (lambda x: x.flatten(1) * 2, (2, 3, 0)),
    "softmax": (lambda x: x.softmax(-1), (0, 5)),
    "matmul": (lambda x: (x @ x.t()).relu(), (0, 5)),
    "cast": (lambda x: x.bfloat16().reshape(7, 0), (0, 5)),
}


@pytest.mark.parametrize("name", EMPTY_RESULTS)
def test_an_empty_result_takes_no_work(name):
    fn, shape = EMPTY_RESULTS[name]
    check(fn, leaf(*shape), kernels=0)


@pytest.mark.parametrize("shape", [(0, -1), (2, 3), (-1, 0)])
def test_a_bad_reshape_is_an_error(shape):
    def run(x):
        return (x + 1).reshape(shape)

    for fn in (run, compiled(run)):
        with pytest.raises(RuntimeError):
            fn(torch.empty(0, 2))


def test_the_work_that_fed_an_empty_tensor_is_removed():
    report = check(lambda x: (x @ x).exp()[:0] * 2, torch.randn(4, 4), kernels=0)
    assert any(rewrite.pass_name == "zero_size" for rewrite in report.rewrites)
    assert compiled(lambda x: x.exp()[:0])(torch.randn(99)).untyped_storage().nbytes() == 0


FROM_NOTHING = {
    "sum": lambda x, y: x.sum(1)[:, None] + y,
    "full sum": lambda x, y: x.sum() + y,
    "prod": lambda x, y: x.detach().prod(1, keepdim=True) * y,
    "mean": lambda x, y: x.mean(1, keepdim=True) + y.detach(),
    "any and all": lambda x, y: y * (x > 0).all() + (x > 0).any(),
    "logsumexp": lambda x, y: torch.maximum(x.detach().logsumexp(1, keepdim=True), y),
    "matmul": lambda x, y: x @ x.t() + y[:, :3],
    "pad": lambda x, y: F.pad(x, (2, 3), value=7.0) * y,
    "concat": lambda x, y: torch.cat([x, y.exp(), x], 1),
    "concat promotes": lambda x, y: torch.cat([x, (y * 9).int()], 1),
}


@pytest.mark.parametrize("disable", [[], ["zero_size"]])
@pytest.mark.parametrize("name", FROM_NOTHING)
def test_what_comes_from_nothing_is_eagers(name, disable):
    eager = None if disable else ["full"]
    check(FROM_NOTHING[name], leaf(3, 0), leaf(3, 5), eager=eager, disable=disable)


def test_a_linear_layer_with_no_inputs_gives_its_bias():
    check(lambda *xs: F.linear(*xs).tanh(), leaf(3, 0), leaf(5, 0), leaf(5), eager=["addmm"])


def test_constants_are_folded_empty_ones_included():
    def run(x):
        nothing = torch.ones(2, 0, 4).exp() + torch.zeros(4)
        table = torch.arange(4).cumsum(0) * torch.tensor([1.0, 2.0, 3.0, 4.0])
        return x * table + nothing.sum((0, 1)), nothing

    report = check(run, torch.randn(3, 4), kernels=1)
    assert set(report.kernels[0].ops) == {"aten.mul", "aten.add"}


def test_a_returned_constant_is_new_on_every_call():
    fused = compiled(lambda x: (x + 1, (torch.arange(4.0) * 2)[1:]))
    fused(torch.ones(2))[1].zero_()
    assert fused(torch.ones(2))[1].tolist() == [2, 4, 6]


def test_a_size_that_is_zero_only_at_run_time(monkeypatch):
    launches, load = [], HostTarget.load

    def counting(target, kernels):
        def counted(launcher):
            return lambda *arguments: (launches.append(1), launcher(*arguments))

        return [counted(launcher) for launcher in load(target, kernels)]

    monkeypatch.setattr(HostTarget, "load", counting)

    def rows(x, keep):
        return (x[keep] * 2).softmax(-1)

    def totals(x, keep):
        chosen = x[keep].exp()
        return chosen.sum(0), chosen.sum(), chosen.mean(0)

    x, fused = torch.randn(40, 6), [compiled(fn, fullgraph=True) for fn in (rows, totals)]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), reporting() as report:
        for count in (40, 0, 1, 0, 7):
            keep = torch.arange(40) < count
            launches.clear()
            torch.testing.assert_close(fused[0](x, keep), rows(x, keep))
            assert len(launches) == (count > 0)
            torch.testing.assert_close(fused[1](x, keep), totals(x, keep), equal_nan=True)
    assert {op.op for op in report().eager_ops} == {"aten.index"}


def test_experts_with_no_tokens_train_as_in_eager():
    import mixture_of_experts

    run = mixture_of_experts.compare(steps=4)
    torch.testing.assert_close(run.compiled_losses, run.eager_losses, rtol=1e-4, atol=1e-5)
    assert run.graphs == 1
    assert any(0 in counts for counts in run.tokens_per_expert)
    assert run.kernels > 0
