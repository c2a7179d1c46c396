import subprocess
import sys

import pytest
import torch
from support import check, compiled, leaf
from torch._dynamo.utils import counters

from torch_ascend_backend._compile import graph_cache, graph_key
from torch_ascend_backend._torch_private import features

pytestmark = pytest.mark.skipif(
    not features.GRAPH_CACHE.is_available, reason="needs bundled_autograd_cache as in torch 2.13"
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(tmp_path / "ours"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductors"))
    monkeypatch.setattr(graph_cache, "_SMALLEST", 1)
    counters.clear()


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def model(x, weight):
    return (x @ weight * torch.arange(6.0).cos()).softmax(-1)


def run(**options):
    return check(model, leaf(5, 4), leaf(4, 6), kernels=2, eager=["mm"], **options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_compile_is_served_whole(dynamic, tmp_path):
    assert run(dynamic=dynamic) == run(dynamic=dynamic)
    assert hits() == 1
    assert not list((tmp_path / "inductors").rglob("aotautograd/*"))


def test_the_small_pieces_of_a_large_graph_are_served_too(monkeypatch):
    def layer():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), *(torch.nn.Tanh() for _ in range(18)))

    monkeypatch.setattr(graph_cache, "_SMALLEST", 48)
    stack = torch.nn.Sequential(*(layer() for _ in range(6)), torch.nn.Linear(4, 2))
    x = leaf(3, 4)
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        torch.testing.assert_close(compiled(stack)(x), stack(x))
    assert hits() == counters["aot_autograd"]["total"] == 2


PROGRAM = """
import sys
import torch

def deep(x):
    for _ in range(30):
        x = (x * 1.5).tanh()
    return x

x = torch.randn(4, requires_grad=True)
got, want = torch.compile(deep, backend="ascend", options={"strict": True})(x), deep(x)
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
assert not (hits and "torch._inductor.codegen.cpp" in sys.modules), "a warm start imports Inductor"
print(hits)
"""


def test_a_new_process_is_served():
    served = [subprocess.check_output([sys.executable, "-c", PROGRAM]) for _ in range(2)]
    assert list(map(int, served)) == [0, 1]


def test_other_options_or_other_source_miss(monkeypatch):
    run()
    run(disable=["softmax_backward"])
    monkeypatch.setattr(graph_key, "_source_hash", lambda: "edited")
    run()
    assert hits() == 0


def test_a_corrupt_entry_is_rebuilt(tmp_path):
    run()
    [entry] = (path for path in (tmp_path / "ours/graphs").iterdir() if path.is_file())
    entry.write_bytes(entry.read_bytes().replace(b"aten.mm", b"aten.mv"))
    run()
    assert hits() == 0
    run()
    assert hits() == 1


def test_a_served_graph_still_guards_against_overlap():
    def update(a, b):
        return a.mul_(2) + b

    for _ in range(2):
        torch._dynamo.reset()
        fused = compiled(update)
        fused(torch.ones(4), torch.ones(4))
    assert hits() == 1
    ours, eager = torch.arange(6.0), torch.arange(6.0)
    torch.testing.assert_close(fused(ours[:4], ours[2:]), update(eager[:4], eager[2:]))


@torch.library.custom_op("graph_cache_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def test_a_graph_with_a_users_operator_is_not_stored():
    for _ in range(2):
        check(lambda x: double(x) + 1, torch.randn(3), eager=None)
    assert hits() == 0


def test_autograd_gets_the_known_functions_in_one_order(monkeypatch):
    """A set's order changes with the process, and would change AOTAutograd's own key."""
    vouch, given = graph_cache.assumptions.vouching_for, []
    monkeypatch.setattr(
        graph_cache.assumptions, "vouching_for", lambda names: given.append(names) or vouch(names)
    )
    run()
    assert given and all(names == sorted(names) for names in given)
