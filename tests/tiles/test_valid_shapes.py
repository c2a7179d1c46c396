"""Padded tiles under torch.compile."""

import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import compiled, kernels_of, leaf, reporting
from tile_cases import ANY_TAIL, ROW_TAIL, TOKENS, check_mhc_pre, random_program
from tile_support import UNTOUCHED, Counting, assert_agrees, on_tiles, padded, valid_elements
from versions import needs_torch

import torch_ascend_backend as ascend
from torch_ascend_backend import _targets
from torch_ascend_backend._tiles.tile import CAN_TRACE
from torch_ascend_backend.kernels import ir

pytestmark = pytest.mark.skipif(not CAN_TRACE, reason="this torch runs tiles in eager")
slow = pytest.mark.slow
# The only operators that a program on tiles may leave to eager.
LIBRARY = {"ascend.tile_matmul", "aten.mm", "aten.bmm", "as_extent"}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def eager_ops(report):
    return {op.op for op in report.eager_ops}


def reported_case(x, rows, out):
    tile = ascend.view(x, [8, 16], [0, 0], valid_shape=[rows, 16])
    ascend.assemble(ascend.reshape(tile.exp(), [8, 4, 4]), [0, 0, 0], out)


def test_the_reported_case_is_one_kernel_that_writes_two_rows():
    x, memory = torch.randn(8, 16), torch.full((8, 4, 4), float(UNTOUCHED))
    with reporting() as report:
        compiled(reported_case, fullgraph=True)(x, 2, memory[:2])
    torch.testing.assert_close(memory[:2], x[:2].exp().view(2, 4, 4))
    assert (memory[2:] == UNTOUCHED).all()
    assert (len(report().kernels), report().eager_ops) == (1, [])


def test_explain_shows_each_valid_shape():
    text = " ".join(
        str(ascend.explain(reported_case, leaf(8, 16), 2, torch.zeros(2, 4, 4))).split()
    )
    assert "shape [8, 16] has valid shape [2, 16]" in text
    assert "shape [8, 4, 4] has valid shape [2, 4, 4]" in text


@slow
def test_the_names_load_while_dynamo_traces():
    script = (
        "import torch_ascend_backend as ascend, torch\n"
        "f = lambda x: ascend.view(x, [4], [1]).mean()\n"
        "assert torch.compile(f, backend='ascend', fullgraph=True)(torch.arange(3.0)) == 1.5"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("reshape", "attention", "norm") else pytest.param(name, marks=slow)
        for name in (*ROW_TAIL, *ANY_TAIL)
    ],
)
def test_one_graph_equals_the_operator_on_the_valid_elements(name):
    fn, backend = {**ROW_TAIL, **ANY_TAIL}[name], Counting()
    tiled = on_tiles(torch.compile(fn, backend=backend, fullgraph=True), [8, 12], [8, 12])
    with reporting() as report:
        for valid in [(8, 12), (5, 12), *([(3, 7), (8, 2)] if name in ANY_TAIL else [])]:
            assert_agrees(tiled, fn, (leaf(*valid), leaf(*valid), leaf(12, 12)))
    assert backend.graphs == 1
    assert report().kernels
    assert not {op for op in eager_ops(report()) - LIBRARY if op.startswith("ascend.")}


def layer(tile, w):
    return F.layer_norm(tile.exp() @ w, [8]).reshape(-1, 2, 4).softmax(-1) - tile.sum() * 0.01


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("ascend", {"verify": "always"}),
        ("eager", {}),
        ("aot_eager", {}),
        pytest.param("ascend", {"disable": ["valid_shapes"]}, marks=slow),
        pytest.param("ascend", {"disable": ["fuse"]}, marks=slow),
    ],
)
def test_one_graph_serves_every_tail(backend, options):
    counting = Counting(backend, **options)
    step = torch.compile(layer, backend=counting, fullgraph=True)
    for rows in (8, 0, 1, 2, 3, 4, 5, 6, 7):
        assert_agrees(on_tiles(step, [8, 6]), layer, (leaf(rows, 6), leaf(6, 8)))
    assert counting.graphs == 1


def shifted(x, row, column, out):
    tile = ascend.view(x, [4, 4], [row, column])
    ascend.assemble(tile - tile.mean(), [row, column], out)


def check_shifted(step, x, out):
    for row in range(0, 16, 4):
        for column in range(0, 12, 4):
            step(x, row, column, out)
            part = x[row : row + 4, column : column + 4]
            torch.testing.assert_close(out[row : row + 4, column : column + 4], part - part.mean())


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), pytest.param(None, 3, marks=slow)])
def test_changing_offsets_do_not_keep_recompiling(dynamic, graphs):
    backend = Counting()
    step = torch.compile(shifted, backend=backend, fullgraph=True, dynamic=dynamic)
    with reporting() as report:
        check_shifted(step, torch.randn(9, 10), torch.zeros(9, 10))
    assert backend.graphs == graphs
    assert eager_ops(report()) == set()


def test_a_tile_crosses_graph_breaks_and_gives_its_valid_shape():
    def fn(x):
        tile = ascend.view(x, [8, 4], [0, 0]).exp()
        torch._dynamo.graph_break()
        tile = tile.reshape(8, 2, 2).log1p()
        return tile.sum(0) / ascend.valid_shape(tile)[0]

    with reporting() as report:
        step = on_tiles(compiled(fn))
        assert_agrees(step, lambda x: x.exp().view(3, 2, 2).log1p().mean(0), (leaf(3, 4),))
    assert len(report().kernels) >= 4


@needs_torch("2.13", "this Dynamo breaks the graph at item()")
def test_valid_shape_inside_one_graph():
    def fn(tile):
        return tile.sum() / ascend.valid_shape(tile)[0], ascend.valid_shape(tile)

    step = compiled(fn, fullgraph=True)
    for rows in (3, 1):
        mean, shape = step(padded(torch.ones(rows, 2), [4, 4]))
        assert (mean.item(), shape) == (2, (rows, 2))


def test_a_function_that_dynamo_gives_up_on_still_runs_each_operator():
    def fn(tile):
        for _ in range(1):
            torch._dynamo.graph_break()
        return tile.exp().log1p().tanh().mean()

    x = torch.randn(3, 4)
    torch.testing.assert_close(compiled(fn)(padded(x, [4, 4])), fn(x))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


other_backend = pytest.param("aot_eager", marks=needs_torch("2.13", "only ours notices the tile"))


@pytest.mark.parametrize("backend", [None, "ascend", other_backend])
def test_a_custom_function_keeps_the_gradient(backend):
    def fn(x):
        return Doubled.apply(x.exp()).log().mean()

    step = torch.compile(fn, backend=backend) if backend else fn
    assert_agrees(on_tiles(step, [4, 4]), fn, (leaf(3, 2),))


def nests_of(fn, *args):
    kernels = kernels_of(fn, *args, target=_targets.target_for(torch.device("cpu"), strict=True))
    return [nest for kernel in kernels for nest in kernel.nests()]


@needs_torch("2.13", "this AOTAutograd refuses a tile as a gradient")
def test_padding_is_not_computed_and_masks_fuse_away():
    nests = nests_of(lambda t, b: (t * 2 + b).exp(), padded(leaf(3, 16), [8, 16]), leaf(16))
    computing = [nest for nest in nests if any(v.axes for v in nest.all_values())]
    assert 2 <= len(computing) < len(nests)
    for nest in computing:
        assert not any(isinstance(value, ir.Index) for value in nest.all_values())
        for load in (value for value in nest.all_values() if isinstance(value, ir.Load)):
            assert load.buffer.name.startswith("partial") or not any(
                isinstance(axis.size, int) for axis in load.axes
            )


def test_matmul_computes_only_the_valid_rows():
    step, args = compiled(torch.matmul), (padded(torch.ones(3, 16), [8, 16]), torch.ones(16, 4))
    step(*args)
    with torch.profiler.profile(record_shapes=True) as profile:
        step(*args)
    products = [event.input_shapes[:2] for event in profile.events() if event.name == "aten::mm"]
    assert products == [[[3, 16], [16, 4]]]


def twice(tile, at, out):
    ascend.assemble(tile * 2, [at, 0], out)
    ascend.assemble(tile * 3, [at + 10, 0], out)


def read_back(tile, at, out):
    ascend.assemble(ascend.view(out, [4, 4], [at + 1, 0]) + tile, [at, 0], out)
    return out[:12].sum()


WRITERS = {
    "once": lambda tile, at, out: ascend.assemble(tile * 2, [at, 0], out),
    "twice": twice,
    "read_back": read_back,
    "into_a_view": lambda tile, at, out: ascend.assemble(tile * 2, [at, 0], out[5:]),
    "one_row": lambda tile, at, out: ascend.assemble(tile[2:3] * 2, [at, 0], out),
}


@pytest.mark.parametrize("name", WRITERS)
def test_out_is_not_copied(name):
    fn, out = WRITERS[name], torch.randn(4096, 4)
    step, want = compiled(fn, fullgraph=True), out.clone()
    for rows in (3, 0, 4):
        tile = padded(torch.randn(rows, 4), [4, 4])
        step(tile, 2, out.clone())
        with torch.profiler.profile(profile_memory=True) as profile, reporting() as report:
            result = step(tile, 2, out)
        torch.testing.assert_close((result, out), (fn(tile, 2, want), want))
        assert max(event.cpu_memory_usage for event in profile.events()) < out.nbytes / 8
        assert report().kernels


def test_a_kernel_stores_nothing_outside_the_box():
    tile, out = padded(torch.ones(3, 4), [4, 4]), torch.zeros(64, 4)
    (nest,) = nests_of(WRITERS["once"], tile, 2, out)
    (store,) = nest.all_writes()
    assert store.value.op == "mul"


def test_the_old_value_of_out_survives_where_it_is_still_needed():
    def fn(tile, out):
        before = out.clone()
        ascend.assemble(tile, [0], out)
        between = out.clone()
        ascend.assemble(tile * 2, [1], out)
        return before, between

    out = torch.zeros(4)
    before, between = compiled(fn, fullgraph=True)(padded(torch.ones(2), [4]), out)
    assert [x.tolist() for x in (before, between, out)] == [[0] * 4, [1, 1, 0, 0], [1, 2, 2, 0]]


def test_a_box_that_does_not_fit_raises_before_writing():
    step, out = compiled(WRITERS["once"], dynamic=True, fullgraph=True), torch.zeros(6, 4)
    for at in (4, -1):
        with pytest.raises(ascend.ValidShapeError, match="does not fit"):
            step(padded(torch.ones(3, 4), [4, 4]), at, out)
    with pytest.raises(ascend.ValidShapeError, match="does not fit"):
        compiled(reported_case, fullgraph=True)(
            torch.ones(8, 16), 2, out.view(-1)[:16].view(1, 4, 4)
        )
    assert not out.any()


def test_a_box_does_not_fit_in_an_empty_tensor():
    with pytest.raises(ascend.ValidShapeError, match="does not fit"):
        compiled(WRITERS["once"])(padded(torch.ones(3, 4), [4, 4]), 0, torch.zeros(0, 4))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_inference_mode_and_autocast(mode):
    def fn(x, w):
        return F.linear(x, w, w[0]).mean(0)

    x, w = torch.randn(3, 4), torch.randn(4, 4)
    with mode():
        got = valid_elements(compiled(fn, fullgraph=True)(padded(x, [8, 4]), w))
        torch.testing.assert_close(got, fn(x, w), rtol=3e-2, atol=3e-2)


def test_a_reshape_that_leaves_no_box_raises_from_the_same_graph():
    backend = Counting()
    step = torch.compile(lambda t: t.reshape(8, 4, 4) + 1, backend=backend, fullgraph=True)
    assert valid_elements(step(padded(torch.ones(2, 8), [8, 16]))).shape == (2, 2, 4)
    with pytest.raises(ascend.ValidShapeError, match=r"valid shape \[2, 6\] to \[8, 4, 4\]"):
        step(padded(torch.ones(2, 6), [8, 16]))
    assert backend.graphs == 1


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_operator_with_no_rule_is_named(fullgraph):
    with pytest.raises(Exception, match="cumsum has no valid-shape rule"):
        compiled(lambda t: t.cumsum(0), fullgraph=fullgraph)(padded(torch.ones(2), [4]))


@pytest.mark.parametrize("fn", [lambda t: abs(t - 1), lambda t: torch.stack((t, t), 1)])
def test_what_dynamo_traces_past_the_rules_keeps_its_valid_shape(fn):
    assert_agrees(on_tiles(compiled(fn), [4]), fn, (leaf(2),))


def test_a_tuple_of_tiles_is_an_error_in_one_graph():
    with pytest.raises(Exception, match="Pass tiles in a list"):
        compiled(lambda t: torch.stack((t, t)), fullgraph=True)(padded(torch.ones(2), [4]))


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_in_eager(seed):
    program, rows = random_program(seed), random.Random(seed).randrange(9)
    assert_agrees(on_tiles(program, [8, 12]), program, (leaf(rows, 12), leaf(12, 12)), tol=2e-4)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=slow) for n in range(1, 9))])
def test_random_programs_compiled(seed):
    program = random_program(seed)

    def made_inside(x, rows, w):
        return program(ascend.view(x, [8, 12], [0, 0], [rows, 12]), w)

    def tiled(x, w):
        if seed % 2 == 0:
            return on_tiles(step, [8, 12])(x, w)
        memory = F.pad(x, [0, 0, 0, 9 - len(x)], value=torch.nan)
        return [valid_elements(tile) for tile in step(memory, len(x), w)]

    step = compiled(made_inside if seed % 2 else program, dynamic=None, fullgraph=True)
    with reporting() as report:
        for rows in (5, 0, 1, 8):
            assert_agrees(tiled, program, (leaf(rows, 12), leaf(12, 12)), tol=2e-4)
    assert report().kernels


def test_mhc_pre_in_eager():
    check_mhc_pre(None, TOKENS)


@pytest.mark.parametrize("counts", [[77], pytest.param(TOKENS, marks=slow)])
@needs_torch("2.13", "this Dynamo breaks the graph at sym_min of two constants")
def test_mhc_pre_compiled(counts):
    backend = Counting()
    with reporting() as report:
        check_mhc_pre(lambda fn: torch.compile(fn, backend=backend, fullgraph=True), counts)
    assert backend.graphs <= 4, backend.graphs
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}
    # A result with one row has no loop to bound, so torch copies the tile into it.
    assert eager_ops(report()) <= LIBRARY | ({"ascend.tile_place"} if 1 in counts else set())
