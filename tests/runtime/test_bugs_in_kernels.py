"""A bug in one rule, group or emitted kernel leaves only that in eager. Ctrl-C is no bug."""

import os
import signal
import warnings

import pytest
import torch
from failure_support import cache_folder, wrapped_compiler  # noqa: F401
from support import check, compiled

from torch_ascend_backend._compile import graph_cache
from torch_ascend_backend.fx_passes.fusion import groups
from torch_ascend_backend.fx_passes.lowering import rules
from torch_ascend_backend.kernels.host import target as host


def fn(x):
    return (x.tanh() @ x).exp() + 1


def broken(*_):
    raise KeyError("planted")


def break_rule(monkeypatch):
    monkeypatch.setitem(rules.RULES, torch.ops.aten.tanh, broken)


def break_group(monkeypatch):
    def build(outputs, computed, *rest, right=groups.build_kernel):
        return (broken if "tanh" in map(str, computed) else right)(outputs, computed, *rest)

    monkeypatch.setattr(groups, "build_kernel", build)


def break_emitter(monkeypatch):
    def emit(kernel, right=host.emit_c):
        return (broken if "tanh" in kernel.name else right)(kernel)

    monkeypatch.setattr(host, "emit_c", emit)


@pytest.mark.parametrize("plant", [break_rule, break_group, break_emitter])
def test_the_other_kernel_still_runs(plant, monkeypatch):
    monkeypatch.setattr(graph_cache, "_SMALLEST", 0)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        plant(patch)
        warnings.simplefilter("always")
        check(fn, torch.randn(4, 4), kernels=1, eager=["mm", "tanh"], strict=False)
        [text] = (
            str(warning.message) for warning in caught if "ascend backend" in str(warning.message)
        )
        assert "KeyError('planted')" in text
        assert "please report it" in text
        torch._dynamo.reset()
        with pytest.raises(Exception, match="planted"):
            compiled(fn)(torch.randn(4, 4))
    check(fn, torch.randn(4, 4), kernels=2, eager=["mm"], strict=False)  # It was not stored.


@pytest.mark.skipif(torch.__version__.startswith("2.9."), reason="its Dynamo raises another error")
def test_ctrl_c_ends_the_compilers_and_starts_no_more(wrapped_compiler, tmp_path):  # noqa: F811
    def many_kernels(x):
        for n in range(20):
            x = (x @ x) / (n + 2)
        return x

    started, ended = tmp_path / "started", tmp_path / "ended"
    interrupt = f"mkdir {tmp_path}/once && kill -INT {os.getpid()}"
    wrapped_compiler.first_does(f"echo $$ >> {started}; {interrupt}; sleep 30; touch {ended}")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(many_kernels, strict=False)(torch.randn(4, 4))
    finally:
        signal.signal(signal.SIGINT, before)
    pids = started.read_text().split()
    assert len(pids) <= 16
    assert not ended.exists()
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}")]
