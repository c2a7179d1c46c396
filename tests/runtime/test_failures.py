"""Compiled functions when something fails. Those of the cache itself are in test_cache.py."""

# ruff: noqa: F811  (a fixture is imported, and then named as an argument)

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import workloads
from failure_support import cache_folder, wrapped_compiler  # noqa: F401
from support import assert_same, check, compiled, kernels_of, leaf, observe, reporting
from torch import nn
from training_support import LanguageModel, batches

from torch_ascend_backend.kernels.host import c_compiler
from torch_ascend_backend.kernels.host.c_emitter import emit_c
from torch_ascend_backend.kernels.host.target import HostTarget

BROKEN = "echo 'kernel.c:1: error: out of luck' >&2; exit 1"


def gated(x, gain):
    return (x * gain).softmax(-1) * x.tanh()


def operands():
    return leaf(6, 19), leaf(19)


@contextlib.contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [
        str(warning.message) for warning in caught if "ascend backend" in str(warning.message)
    ]


def run_two_graphs_without_strict():
    """Require eager's results; return the kernels that ran and the warnings."""
    with reporting() as report, our_warnings() as messages:
        for fn in (gated, lambda x, gain: (x - gain).exp().sum(0)):
            args = operands()
            assert_same(observe(compiled(fn, strict=False), args), observe(fn, args))
    return report().kernels, messages


@pytest.mark.slow
def test_a_second_process_runs_no_compiler(wrapped_compiler):
    script = """if True:
        import torch, torch_ascend_backend as ascend
        fn = lambda x: x.softmax(-1) * x.tanh()
        run = torch.compile(fn, backend="ascend", options={"strict": True})
        x = torch.randn(6, 19, requires_grad=True)
        assert {k.phase for k in ascend.explain(run, x).kernels} == {"forward", "backward"}
        torch.testing.assert_close(run(x), fn(x))
    """
    exec(script, {})
    runs = wrapped_compiler.runs()
    subprocess.run([sys.executable, "-c", script], check=True)
    assert wrapped_compiler.runs() == runs > 0


def test_truncated_kernels_are_built_again(cache_folder, wrapped_compiler):
    check(gated, *operands())
    entries = [path for path in (cache_folder / "c").iterdir() if path.is_file()]
    for path in entries:
        half = path.read_bytes()[:5000]
        path.unlink()  # This process has the whole file mapped.
        path.write_bytes(half)
    runs = wrapped_compiler.runs()
    check(gated, *operands())
    assert wrapped_compiler.runs() - runs == len(entries) > 0


def test_kernels_still_run_when_the_cache_cannot_be_trusted(cache_folder):
    cache_folder.mkdir()
    cache_folder.chmod(0o777)
    with our_warnings() as messages:
        check(gated, *operands())
    [message] = messages
    assert "other users can write" in message
    assert not list(cache_folder.iterdir())


@pytest.mark.parametrize("setting", [{"CC": "", "PATH": ""}, {"CC": "no-such-cc"}], ids=str)
def test_without_a_compiler_all_runs_in_eager_and_one_warning_says_how_to_get_one(
    setting, monkeypatch
):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    kernels, [message] = run_two_graphs_without_strict()
    assert not kernels
    assert "apt install gcc" in message and setting["CC"] in message
    with pytest.raises(RuntimeError, match="not found"):
        compiled(gated)(*operands())


def test_kernels_that_fail_to_build_are_replaced_with_one_warning(wrapped_compiler):
    wrapped_compiler.first_does(BROKEN)
    kernels, [message] = run_two_graphs_without_strict()
    assert not kernels
    assert "out of luck" in message
    with pytest.raises(RuntimeError, match="out of luck"):
        compiled(gated)(*operands())


def test_a_backward_that_fails_to_build_is_replaced_and_the_forward_is_kept(wrapped_compiler):
    run, args = compiled(gated, strict=False), operands()
    with reporting() as report, our_warnings() as messages:
        output = run(*args)
        wrapped_compiler.first_does(BROKEN)
        got = torch.autograd.grad(output.sum(), args)
        assert_same(observe(run, args), observe(gated, args))
    torch.testing.assert_close(got, torch.autograd.grad(gated(*args).sum(), args))
    assert {kernel.phase for kernel in report().kernels} == {"forward"}
    assert all("failed to build" in operator.reason for operator in report().eager_ops)
    [message] = messages
    assert "out of luck" in message


def test_strict_raises_for_a_backward_that_fails_to_build(wrapped_compiler):
    output = compiled(gated)(*operands())
    wrapped_compiler.first_does(BROKEN)
    with pytest.raises(RuntimeError, match="out of luck"):
        output.sum().backward()


def test_the_replacement_of_a_kernel_updates_its_inputs_too(wrapped_compiler):
    def decay(average, x):
        return average.mul_(0.9).add_(x.t(), alpha=0.1).sum(-1)

    wrapped_compiler.first_does(BROKEN)
    args = torch.randn(4, 5), torch.randn(5, 4)
    with pytest.warns(UserWarning, match="failed to build"):
        assert_same(observe(compiled(decay, strict=False), args), observe(decay, args))


def test_a_compiler_that_hangs_gives_eager_and_one_warning(wrapped_compiler, monkeypatch):
    wrapped_compiler.first_does("sleep 100")
    monkeypatch.setattr(c_compiler, "TIMEOUT_SECONDS", 0.5)
    kernels, [message] = run_two_graphs_without_strict()
    assert not kernels
    assert "did not finish" in message


@pytest.mark.parametrize("name", ["g++", "clang", "clang++"])
def test_cc_may_be_another_compiler_or_one_for_cpp(name, monkeypatch):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    monkeypatch.setenv("CC", name)
    check(gated, *operands())
    assert os.path.basename(c_compiler.find_compiler().command[0]) == name


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_threads_can_call_one_compiled_function_at_once(two_threads):
    def fn(x, gain):  # Its backward sums columns, through a buffer of partial results.
        return F.layer_norm(x, gain.shape, gain)

    def call_repeatedly(args):
        together.wait()
        return [observe(run, args) for _ in range(5)]

    # An explicit `dynamic` patches a setting that torch 2.7.1 shares between threads.
    run, together = compiled(fn, dynamic=None), threading.Barrier(4)
    inputs = [(leaf(512, 256), leaf(256)) for _ in range(4)]
    if torch.__version__ < "2.13":  # Its Dynamo cannot compile a forward beside a backward.
        observe(run, inputs[0])
    with reporting() as report, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call_repeatedly, inputs))  # The first calls race to compile.
    for args, of_thread in zip(inputs, results):
        for got in of_thread:
            assert_same(got, observe(fn, args))
    assert len(report().kernels) >= 4 * 5 * 2


def test_forked_data_loader_workers_can_call_and_compile(two_threads):
    def standardise(x):
        return (x - x.mean(-1, keepdim=True)).tanh()

    def collate(samples):
        with reporting() as report:
            batch = compiled_in_worker(compiled_before(samples[0]))
        return batch, len(report().kernels)

    compiled_before, compiled_in_worker = compiled(standardise), compiled(lambda x: x * 2 + 1)
    data = [torch.randn(1024, 512) for _ in range(4)]  # Enough to start OpenMP's threads.
    compiled_before(data[0])
    loader = torch.utils.data.DataLoader(
        data, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=300
    )
    for x, (batch, launches) in zip(data, loader, strict=True):
        torch.testing.assert_close(batch, standardise(x) * 2 + 1)
        torch.testing.assert_close(compiled_before(x), standardise(x))
        assert launches == 2


AWKWARD_TEXTS = {
    "ends a comment": "*/ not C /*",
    "new lines": "one\n#error two\rthree\u2028four",
    "continues a line": "folder\\",
    "trigraph": "what??/",
    "quotes": "'''\"\"\" {x} %s $HOME",
    "not ascii": "模型 é",
}


@pytest.mark.parametrize("text", AWKWARD_TEXTS.values(), ids=AWKWARD_TEXTS)
def test_names_and_paths_stay_text(text, tmp_path, monkeypatch):
    comment = " ".join(text.splitlines())
    source = f"def forward(self, x):\n    return self.layers[NAME](x).softmax(-1)  # {comment}\n"
    (folder := tmp_path / text.replace("/", "|")).mkdir()
    (path := folder / "model.py").write_text(source, encoding="utf-8")
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(folder / "cache"))
    scope = {"NAME": text if text.isprintable() and not set(text) & set("\"'\\") else "plain"}
    exec(compile(source, str(path), "exec"), scope)
    model = type("Model", (nn.Module,), {"forward": scope["forward"]})()
    model.layers = nn.ModuleDict({scope["NAME"]: nn.LayerNorm(7)})
    report = check(lambda model, x: model(x), model, leaf(3, 7), dump_dir=folder / "dump")

    is_cited = any("model.py" in line for kernel in report.kernels for line in kernel.lines)
    assert is_cited or "\n" in text  # A traceback is read line by line, so such a path is lost.
    dumped = sorted(folder.glob("dump/*/*.c"))
    assert len(dumped) == len(report.kernels)
    for file in dumped:
        command = [*c_compiler.find_compiler().command, "-xc", "-trigraphs", "-E", "-P", file]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "model.py" not in code and "layers" not in code
    for file in folder.glob("dump/*/graph.py"):
        compile(file.read_text(encoding="utf-8"), "graph.py", "exec")


@torch.library.custom_op("faults::scale_by_length", mutates_args=())
def scale_by_length(x: torch.Tensor, text: str) -> torch.Tensor:
    return x * len(text)


scale_by_length.register_fake(lambda x, text: torch.empty_like(x))


def test_a_string_argument_reaches_its_operator_unchanged():
    text = "".join(AWKWARD_TEXTS.values())
    check(lambda x: scale_by_length(x + 1, text).cos(), torch.randn(5) / 100, eager=None)


def test_variables_may_have_the_names_that_generated_code_uses():
    def fn(args, graph, runtime, kernel_0, s0, float, threads):
        math = args * graph + runtime
        return math.sum(0) * kernel_0 + s0 * float - threads

    check(fn, *(leaf(3, 5) for _ in range(7)), dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_generated_c_cross_compiles_for_aarch64(dtype, monkeypatch):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs aarch64-linux-gnu-gcc (apt install gcc-aarch64-linux-gnu)")
    host = HostTarget()
    kernels = kernels_of(LanguageModel().to(dtype), *next(batches()), target=host, dynamic=True)
    for make in workloads.KERNELS:
        workload = make(workloads.Setting(dtype=dtype))
        kernels += kernels_of(workload.function, *workload.inputs, target=host)
    assert len(kernels) > 2 * len(workloads.KERNELS)
    monkeypatch.setenv("CC", "aarch64-linux-gnu-gcc -Werror=implicit-function-declaration")
    for code in set(map(emit_c, kernels)):
        header = c_compiler.find_compiler().library(code).read_bytes()
        assert int.from_bytes(header[18:20], "little") == 183  # ELF's number for aarch64.
