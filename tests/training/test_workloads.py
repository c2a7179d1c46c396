import pytest
import torch
import workloads
from support import compiled, reporting
from torch.profiler import profile

KERNELS = {
    "softmax_grad": 1,
    "masked_softmax": 2,
    "reshape_chain": 1,
    "add_rms_norm": 2,
    "swiglu": 2,
    "rotary": 2,
    "cross_entropy": 2,
    "small_chain": 1,
    "gpt2": 56,
    "llama": 62,
    "bert": 71,
}
ARITHMETIC_WORDS = ("softmax", "norm", "nll_loss")
REDUCTIONS = ("sum", "mean", "amax", "max", "any", "all", "cumsum")


def is_arithmetic(name):
    name = name.removeprefix("aten::").rstrip("_")
    if name in REDUCTIONS or any(word in name for word in ARITHMETIC_WORDS):
        return True
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if packet else ()
    return name != "clone" and any(
        torch.Tag.pointwise in getattr(packet, o).tags for o in overloads
    )


def arithmetic_run_one_by_one(step):
    """The elementwise, reduction, softmax and normalisation operators that a profile shows."""
    with profile() as recorded:
        step()

    def counts(event):
        return event is not None and event.name.startswith("aten::") and is_arithmetic(event.name)

    return [
        event.name for event in recorded.events() if counts(event) and not counts(event.cpu_parent)
    ]


def run(workload, **options):
    function = compiled(workload.function, **options)
    with reporting() as report:
        results = workload.step(function)
    return function, results, report()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("build", workloads.KERNELS)
def test_kernel_workloads_match_eager(build, dynamic):
    workload = build()
    _, results, report = run(workload, dynamic=dynamic)
    for got, want in zip(results, workload.step(), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5 * max(1, want.abs().max()))
    assert report.kernels
    if not dynamic:
        assert len(report.kernels) == KERNELS[build.__name__]
        assert not report.eager_ops


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(build, marks=() if build is workloads.llama else pytest.mark.slow)
        for build in workloads.MODELS
    ],
)
def test_models_give_eagers_loss_and_gradients(build):
    workload = build()
    function, results, report = run(workload)
    torch.testing.assert_close(results, workload.step(), rtol=1e-3, atol=1e-5)
    assert len(report.kernels) == KERNELS[build.__name__]
    assert all(kernel.ends_because for kernel in report.kernels)
    left = arithmetic_run_one_by_one(lambda: workload.step(function))
    in_eager = arithmetic_run_one_by_one(workload.step)
    print(f"{build.__name__}: {len(left)} of {len(in_eager)} operators still run one by one")
    assert len(in_eager) > 50
    # Autograd adds the two gradients of a tied embedding, which come from different graphs.
    assert [name.rstrip("_") for name in left] == (
        [] if build is workloads.llama else ["aten::add"]
    )
