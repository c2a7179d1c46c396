"""First-run verification, on both devices, mostly with kernels made wrong on purpose."""

import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from device_support import notices_given, on_npu, simulated_only
from support import check, compiled, reporting

from torch_ascend_backend._codegen import generate
from torch_ascend_backend._options import Options
from torch_ascend_backend._runtime.checking import reference, verification
from torch_ascend_backend._runtime.kernel_site import VerificationError
from torch_ascend_backend._runtime.loading import LoadedProgram
from torch_ascend_backend.kernels.ascend.emit import helpers
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.kernels.ir import Apply, Constant
from torch_ascend_backend.simulator import installation, record_launches

on_both = pytest.mark.parametrize("device", ["cpu", "npu"])


@pytest.fixture
def wrong_kernels(monkeypatch):
    """Every kernel has 3.01 where it should have 3."""
    plan = generate._plan

    def wrong_plan(call, *args, **kwargs):
        for nest in call.built.kernel.nests():
            for value in nest.all_values():
                if isinstance(value, Constant) and value.number == 3:
                    value.number = 3.01
        return plan(call, *args, **kwargs)

    monkeypatch.setattr(generate, "_plan", wrong_plan)


@pytest.fixture
def comparisons():
    with mock.patch.object(verification, "disagreement", wraps=verification.disagreement) as spy:
        yield spy


@pytest.fixture
def lenient(tmp_path):
    def compile_(fn, **options):
        return compiled(fn, **{"strict": False, "tune": False, "dump_dir": tmp_path, **options})

    return compile_


def triple(x):
    return x.relu() * 3 + x


def test_the_sabotage_shows_without_verification(wrong_kernels, lenient):
    x = on_npu(4, 40)
    assert not torch.allclose(lenient(triple, verify="off")(x), triple(x), rtol=1e-3)


@on_both
def test_a_wrong_kernel_is_replaced_with_one_warning(device, wrong_kernels, lenient, comparisons):
    def layers(x):
        return triple(triple(x).cumsum(0))

    x = torch.randn(4, 40).to(device)
    fn = lenient(layers, **({"verify": "first"} if device == "cpu" else {}))
    with notices_given() as notices, reporting() as report:
        for _ in range(3):
            torch.testing.assert_close(fn(x), layers(x))
    assert len(notices) == 1 and "differs from eager" in notices[0]
    assert comparisons.call_count == 1 and not report().kernels
    assert "failed verification" in str(report())


@on_both
def test_strict_raises_before_anything_is_changed(device, wrong_kernels, lenient):
    x = torch.randn(4, 40).to(device)
    before = x.clone()
    with pytest.raises(VerificationError, match=r"reproduce\.py"):
        lenient(lambda x: x.copy_(triple(x)), verify="first", strict=True)(x)
    assert x.equal(before)


@on_both
@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_update_is_applied_once(device, is_wrong, lenient, request):
    if is_wrong:
        request.getfixturevalue("wrong_kernels")
    x = torch.randn(4, 40).to(device)
    expected = triple(triple(x))
    fn = lenient(lambda x: x.copy_(triple(x)), verify="first", tune=is_wrong)
    with notices_given() as notices, reporting() as report:
        fn(x), fn(x)
    torch.testing.assert_close(x, expected)
    assert (len(notices), len(report().kernels)) == ((1, 0) if is_wrong else (0, 2))


@pytest.mark.slow
def test_the_saved_script_reproduces_the_mismatch(wrong_kernels, lenient):
    with notices_given() as notices:
        lenient(triple, dynamic=True)(on_npu(40, 6).t())
    found, _, script = notices[0].partition(
        ". Please report this, with the script that reproduces it: "
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd="/")
    assert done.returncode == 1, done.stderr
    assert found.partition("run in eager: ")[2] in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("device", "verify", "expected"),
    [("cpu", None, 0), ("npu", None, 1), ("npu", "off", 0), ("npu", "always", 3)],
)
def test_how_often_a_kernel_is_compared(device, verify, expected, comparisons):
    fn, x = compiled(triple, verify=verify, tune=False), torch.randn(4, 40).to(device)
    with reporting() as report:
        for _ in range(3):
            torch.testing.assert_close(fn(x), triple(x))
    assert (comparisons.call_count, len(report().kernels)) == (expected, 3)


def test_empty_tensors_prove_nothing(wrong_kernels, lenient):
    def positives(x):
        return triple(x[x > 0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fn, x = lenient(positives, fullgraph=True), on_npu(50).abs()
        with notices_given() as early:
            for _ in range(10):
                assert fn(-x).numel() == 0
        with notices_given() as late:
            torch.testing.assert_close(fn(x), positives(x))
    assert not early and len(late) == 1


def test_nothing_is_compared_or_trusted_during_a_capture(wrong_kernels, lenient, comparisons):
    fn, x, graph = lenient(triple, tune=True), on_npu(4, 40), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = fn(x)
    graph.replay()
    torch.testing.assert_close(result, triple(x))
    assert comparisons.call_count == 0
    with notices_given() as notices:
        fn(x)
    assert len(notices) == 1


def test_a_large_mask_value_excuses_nothing(wrong_kernels, lenient):
    x = on_npu(16, 16)
    with notices_given() as notices:
        lenient(lambda x, mask: (x * 3).masked_fill(mask, -1e9))(x, x > 0)
    assert len(notices) == 1


ROUNDED_DIFFERENTLY = {
    "a sum that cancels": lambda x: (x - x.mean(0, keepdim=True)).sum(0),
    "a long chain": lambda x: ((x + 40) * 1.7 - 68).tanh().softmax(-1),
    "a threshold": lambda x: (x * 1.1 + 0.3).sigmoid() > 0.6,
    "overflow": lambda x: (x * 300).square().mean(-1).sqrt(),
    "not finite": lambda x: (x.log() + 1 / x.round()) * 2,
    "rounded on the way": lambda x: (x.bfloat16() * 1.3 + 0.1).tanh().sum(0).float(),
    "gelu": lambda x: F.gelu(x * 2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rounding_is_not_a_mismatch(dtype, comparisons):
    with reporting() as report:
        for fn in ROUNDED_DIFFERENTLY.values():
            compiled(fn, tune=False)(on_npu(96, 72, dtype=dtype))
    assert comparisons.call_count >= len(ROUNDED_DIFFERENTLY)
    assert len(report().kernels) >= len(ROUNDED_DIFFERENTLY)  # Strict, so a mismatch would raise.


def test_the_saved_mean_of_a_row_that_overflowed_is_not_a_mismatch():
    x = torch.randn(4, 8).index_fill(1, torch.tensor([2]), torch.inf).requires_grad_()
    check(lambda x: F.layer_norm(x, (8,)) + 1, x, verify="first")


def test_nor_is_that_mean_a_dropped_nan():
    def fn(x, y):
        return F.layer_norm(x, (3,)) - y, x.clamp(-1, 2)

    x = torch.tensor([torch.inf, -1.25, 0.25], requires_grad=True)
    check(fn, x, torch.randn(3, 3), verify="first")


def test_running_out_of_memory_to_compare_is_explained(lenient):
    x, full = on_npu(4, 40), torch.OutOfMemoryError("NPU out of memory")
    with mock.patch.object(verification, "disagreement", side_effect=full):
        with notices_given() as notices, reporting() as report:
            torch.testing.assert_close(lenient(triple)(x), triple(x))
        assert "too little free memory" in notices[0] and len(report().kernels) == 1
        with pytest.raises(VerificationError, match="too little free memory"):
            check(triple, x, tune=False)


def test_a_host_too_small_for_the_reference_leaves_the_kernel_unchecked(lenient):
    x = on_npu(4, 40)
    small_host = mock.patch.object(reference.host_memory, "available_bytes", return_value=1000)
    with small_host, notices_given() as notices:
        torch.testing.assert_close(lenient(triple)(x), triple(x))
    assert len(notices) == 1 and "runs unchecked" in notices[0]


def test_a_bug_in_the_check_stops_nothing_and_updates_once(lenient):
    x = on_npu(4, 40)
    expected = triple(x)
    planted = mock.patch.object(reference.Reference, "run", side_effect=KeyError("planted"))
    with planted, notices_given() as notices, reporting() as report:
        lenient(lambda x: x.copy_(triple(x)))(x)
    torch.testing.assert_close(x, expected)
    assert len(notices) == 1 and "planted" in notices[0] and len(report().kernels) == 1


def test_a_preference_loss_trains():
    def loss(chosen, rejected):
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    check(loss, *(on_npu(64).requires_grad_() for _ in range(2)), eager=None)


@simulated_only
def test_like_layers_and_new_lengths_are_not_tried_again(comparisons):
    def layers(x, depth):
        for _ in range(depth):
            x = triple(x).cumsum(0)
        return x

    fn = compiled(layers, dynamic=True)
    fn(on_npu(6, 40), 2)
    for x, depth in ((on_npu(7, 40), 2), (on_npu(6, 40), 3)):
        with record_launches() as names:
            fn(x, depth)
        assert len(names) == 2 * depth
    assert comparisons.call_count == 1


def test_each_tiling_of_dynamic_sizes_is_checked_once(comparisons):
    fn = compiled(triple, dynamic=True, tune=False)
    counts = []
    for rows in (6, 7, 900, 901, 6):
        x = on_npu(rows, 40)
        torch.testing.assert_close(fn(x), triple(x))
        counts.append(comparisons.call_count)
    assert counts == [1, 1, 2, 2, 2]


def test_a_kernel_that_is_wrong_only_in_a_later_tiling_is_replaced(lenient, monkeypatch):
    load = NpuTarget.load

    def wrong_when_large(target, kernels):
        def spoiling(launcher, kernel):
            def launch(*arguments):
                launcher(*arguments)
                result = arguments[len(kernel.buffers) - 1]
                result.add_(result.numel() > 10_000)

            return launch

        return list(map(spoiling, load(target, kernels), kernels))

    monkeypatch.setattr(NpuTarget, "load", wrong_when_large)
    fn = lenient(triple, dynamic=True)
    for rows, warnings in ((6, 0), (900, 1)):
        x = on_npu(rows, 40)
        with notices_given() as notices:
            torch.testing.assert_close(fn(x), triple(x))
        assert len(notices) == warnings


def test_the_first_step_needs_no_more_memory_than_later_ones(tmp_path, monkeypatch, comparisons):
    def loss(logits, scale):
        return ((logits * scale).softmax(-1).square().sum(-1) + logits.tanh().mean(-1)).mean()

    def peak(fn):
        torch.npu.reset_peak_memory_stats()
        torch.autograd.grad(fn(logits, 0.5), logits)
        return torch.npu.max_memory_allocated()

    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(tmp_path))
    logits, fn = on_npu(128, 8192).requires_grad_(), compiled(loss)
    first, later = peak(fn), peak(fn)
    assert comparisons.call_count >= 2
    assert first <= later + 2**16 < peak(loss)


def sabotage(monkeypatch, change):
    plan = generate._plan

    def wrong_plan(call, *args, **kwargs):
        for nest in call.built.kernel.nests():
            for value in nest.all_values():
                if isinstance(value, Apply):
                    change(value, nest)
        return plan(call, *args, **kwargs)

    monkeypatch.setattr(generate, "_plan", wrong_plan)


def rounds_twice(x):
    return (x * 3).bfloat16().float() + (x * 5).half().float()


def norm_in_half(x):
    wide = x.float()
    return x[0] * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True))).to(x.dtype)


@pytest.mark.parametrize(
    ("fn", "dtype", "skipped"),
    [
        (rounds_twice, torch.float32, "round_"),
        (rounds_twice, torch.float32, "round_float16"),
        (norm_in_half, torch.bfloat16, "round_"),
    ],
)
def test_a_rounding_that_the_kernel_skips_is_seen(fn, dtype, skipped, lenient, monkeypatch):
    def skip(value, _):
        if value.op.startswith(skipped):
            value.op, value.operands = "maximum", value.operands * 2

    x = on_npu(8, 64, dtype=dtype)
    lenient(fn, strict=True)(x)
    torch._dynamo.reset()
    sabotage(monkeypatch, skip)
    with notices_given() as notices:
        assert lenient(fn)(x).equal(fn(x))
    assert len(notices) == 1 and "skips a rounding" in notices[0]


def clipping_factor(x, floor):
    return 1 / torch.maximum(x.square().sum(), floor)


def test_a_maximum_that_drops_nan_is_seen_on_inputs_that_hold_none(lenient, monkeypatch):
    def drop(value, nest):
        if value.op == "maximum":
            is_larger = Apply("bool", value.axes, value.operands, "gt")
            nest.body.insert(nest.body.index(value), is_larger)
            value.op, value.operands = "where", (is_larger, *value.operands)

    x, floor = on_npu(40), on_npu(1)[0]
    before = x.clone()
    sabotage(monkeypatch, drop)
    fn = lenient(clipping_factor)
    with notices_given() as notices:
        torch.testing.assert_close(fn(x, floor), clipping_factor(x, floor))
    assert len(notices) == 1 and "given a NaN" in notices[0] and x.equal(before)
    assert fn(x * torch.nan, floor).isnan()


UNCURED = {
    "rounded_block": "def rounded_block(x, to: tl.constexpr):\n    return x.to(to).to(tl.float32)",
    "maximum": "def maximum(a, b):\n    return larger(a, b)",
}


@pytest.mark.slow
@simulated_only
@pytest.mark.parametrize(
    ("helper", "words"), [("rounded_block", "skips a"), ("maximum", "given a NaN")]
)
def test_the_bugs_of_cann_8_5_are_seen_if_left_unfixed(helper, words, lenient, monkeypatch):
    if not installation.has_compiler("8.5"):
        pytest.skip("needs `ascend-backend simulate --setup --cann 8.5`")
    monkeypatch.setenv("_TORCH_ASCEND_SIMULATED_MODE", "final-ir")
    monkeypatch.setenv("_TORCH_ASCEND_SIMULATED_CANN", "8.5")
    monkeypatch.setitem(helpers._HELPERS, helper, UNCURED[helper])
    with notices_given() as notices:
        if helper == "rounded_block":
            lenient(rounds_twice)(on_npu(8, 64))
        else:
            lenient(clipping_factor)(on_npu(40), on_npu(1)[0])
    assert len(notices) == 1 and words in notices[0]


def test_with_verification_off_the_host_calls_the_kernel_directly():
    with mock.patch.object(LoadedProgram, "__call__", autospec=True, return_value=[None]) as run:
        compiled(triple)(torch.randn(4, 40))
    namespace = run.call_args.args[0]._graph.__globals__
    assert namespace["kernel_0"] is namespace["launch_0"]


def test_a_device_program_survives_pickling():
    x, weight = on_npu(4, 40), on_npu(40)
    with mock.patch.object(LoadedProgram, "__call__", autospec=True, return_value=[x]) as run:
        compiled(lambda x, weight: F.rms_norm(x, (40,), weight, 1e-6))(x, weight)
    program = pickle.loads(pickle.dumps(run.call_args.args[0].program))
    loaded = LoadedProgram(program, Options(strict=True, replay=True))
    for _ in range(2):
        torch.testing.assert_close(loaded([x, weight])[0], F.rms_norm(x, (40,), weight, 1e-6))
    assert loaded.replayer.reason is None and program.kernels[0].vendor == "npu_rms_norm"
