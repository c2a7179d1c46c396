"""A budget trades matmuls for memory, and changes no result and no random number."""

import gc

import pytest
import torch
from budget_support import WIDTH, Block, Stack, with_budget
from support import compiled, leaf, reporting
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from versions import needs_torch

from torch_ascend_backend._compile import graph_cache
from torch_ascend_backend._runtime.budget import calls, forecast
from torch_ascend_backend._runtime.budget.ledger import ledger_of

ROWS = 64
UP = ROWS * 4 * WIDTH * 4  # The bytes of a block's first product.
PLENTY = 2**30
slow = pytest.mark.slow
sees_checkpoints = needs_torch("2.9", "a checkpoint around a graph cannot be seen")


def observed(step, *modules):
    """The gradients and the next random numbers; and how many linear layers ran."""
    torch.manual_seed(1)
    x = leaf(ROWS, WIDTH)
    weights = [weight for module in modules for weight in module.parameters()]
    for weight in weights:
        weight.grad = None
    with torch.autograd.profiler.profile() as profile:
        step(x)
    count = sum(event.name == "aten::addmm" for event in profile.function_events)
    return [x.grad, *(weight.grad for weight in weights), torch.rand(3)], count


def linear_layers(checkpoints, way, budget, step=lambda model, x: model(x).backward(), **sizes):
    """How many a step runs, once it is compiled. It must agree with eager."""
    eager = Stack(checkpoints, **sizes)
    model = with_budget(Stack(checkpoints, **sizes), way, budget)
    for _ in range(2):
        wanted, _ = observed(lambda x: step(eager, x), eager)
        got, count = observed(lambda x: step(model, x), model)
        torch.testing.assert_close(got, wanted)
    return count


@pytest.mark.parametrize(
    ("checkpoints", "way"),
    [
        ("plain", "line"),
        pytest.param("reentrant", "line", marks=slow),
        pytest.param(None, "line", marks=slow),
        pytest.param("plain", "optimize", marks=sees_checkpoints),
        ("reentrant", "optimize"),
        pytest.param(None, "optimize", marks=slow),
        pytest.param("plain", "blocks", marks=[slow, sees_checkpoints]),
        pytest.param("reentrant", "blocks", marks=slow),
    ],
)
def test_with_room_no_matmul_is_repeated_and_masks_are_eagers(checkpoints, way):
    assert linear_layers(checkpoints, way, PLENTY, dropout=0.5) == 6


@slow
@sees_checkpoints
@pytest.mark.parametrize("way", ["line", "optimize"])
@pytest.mark.parametrize("checkpoints", ["plain", None])
def test_one_budget_serves_all_blocks(checkpoints, way):
    counts = [linear_layers(checkpoints, way, kept * UP) for kept in range(4)]
    assert counts == [9, 8, 7, 6]


@slow
def test_with_no_room_a_checkpoint_is_as_with_no_budget():
    assert linear_layers("plain", "line", 0) == linear_layers("plain", "line", None) == 9


@slow
def test_auto_on_the_host():
    assert linear_layers("plain", "line", "auto") == 6


def two_forwards(model, x):
    (model(x) + 2 * model(x)).backward()


def two_backwards(model, x):
    loss = model(x)
    loss.backward(retain_graph=True)
    loss.backward()


def a_forward_that_is_abandoned(model, x):
    model(2 * x)
    model(x).backward()


@slow
@sees_checkpoints
@pytest.mark.parametrize("step", [two_forwards, two_backwards, a_forward_that_is_abandoned])
@pytest.mark.parametrize(
    ("checkpoints", "way"), [("plain", "line"), ("plain", "optimize"), ("reentrant", "optimize")]
)
def test_each_backward_takes_only_from_its_own_forward(checkpoints, way, step):
    repeated_once = 6 if checkpoints == "reentrant" else 3
    wanted = 6 + repeated_once if step is two_backwards else 12
    assert linear_layers(checkpoints, way, PLENTY, step, dropout=0.5) == wanted


@slow
def test_a_step_does_not_inherit_from_a_forward_with_no_backward():
    with_budget(Stack("plain"), "line", 0)(leaf(ROWS, WIDTH))
    model = with_budget(Stack("plain"), "line", PLENTY)
    model(leaf(ROWS, WIDTH))
    assert observed(lambda x: model(x).backward())[1] == 6


def require_eagers(step):
    """Of `step(call, block, x)`, where `call` runs the block. Gives the compiled count."""
    torch._dynamo.reset()
    found = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        block = Block(dropout=0.0)
        call = compiled(block, activation_memory=PLENTY) if is_compiled else block
        seen, count = observed(lambda x, call=call, block=block: step(call, block, x), block)
        found.append(seen)
    torch.testing.assert_close(*found)
    return count


@slow
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_two_like_calls_in_one_checkpoint_are_not_confused(is_reentrant):
    def step(call, block, x):
        checkpoint(lambda x: call(call(x)), x, use_reentrant=is_reentrant).sum().backward()

    require_eagers(step)


@slow
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_second_run_sees_a_changed_weight_as_in_eager(is_reentrant):
    def step(call, block, x):
        loss = checkpoint(call, x, use_reentrant=is_reentrant).square().sum()
        with torch.no_grad():
            block.up.weight.mul_(2)
        loss.backward()

    require_eagers(step)


@slow
def test_a_function_that_is_no_checkpoint_computes_again():
    class AtAnotherPoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, call, x):
            ctx.call = call
            ctx.point = x + 1
            return call(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.call(ctx.point.requires_grad_()).backward(grad)
            return None, ctx.point.grad

    require_eagers(lambda call, block, x: AtAnotherPoint.apply(call, x).sum().backward())


@slow
def test_a_result_that_the_caller_changes_is_not_kept():
    def product_and_more(x, block):
        product = block.up(x)
        return product, product.sin()

    def checkpointed(x, block):
        return checkpoint(product_and_more, x, block, use_reentrant=False)

    def step(call, block, x):
        run = checkpointed if call is block else compiled(checkpointed, activation_memory=PLENTY)
        product, more = run(x, block)
        product.data.zero_()
        more.sum().backward()

    require_eagers(step)


@slow
@pytest.mark.parametrize(
    ("route", "loses_routing", "count"),
    [
        (lambda scores: scores.sort(0).indices[:, 0], False, 2),
        (lambda scores: scores.sort(0).indices[:, 0], True, 3),
        (lambda scores: scores.argmax(1), False, 3),
    ],
)
def test_routed_rows_are_taken_only_with_their_routing(route, loses_routing, count, monkeypatch):
    """Were the routing computed again, it might put the rows elsewhere."""
    offer = calls._Call.offer

    def offer_some(call, result, value):
        if not (loses_routing and result.is_routing):
            offer(call, result, value)

    monkeypatch.setattr(calls._Call, "offer", offer_some)
    block = Block(dropout=0.0)

    def experts(x):
        hidden = block.up(x)
        return block.down(hidden[route(hidden[:, :ROWS])]).sin()

    def loss(x):
        return checkpoint(experts, x, use_reentrant=False).sum()

    run = compiled(loss, activation_memory=PLENTY)
    wanted, _ = observed(lambda x: loss(x).backward(), block)
    observed(lambda x: run(x).backward(), block)
    got, found = observed(lambda x: run(x).backward(), block)
    torch.testing.assert_close(got, wanted)
    assert found == count


@slow
@sees_checkpoints
@pytest.mark.parametrize(
    ("checkpoints", "way"), [("plain", "line"), ("plain", "optimize"), ("reentrant", "optimize")]
)
def test_what_is_kept_goes_with_its_forward(checkpoints, way):
    model = with_budget(Stack(checkpoints), way, PLENTY)
    model(leaf(ROWS, WIDTH)).backward()
    ledger = ledger_of(torch.device("cpu"))
    gc.disable()
    try:
        loss = model(leaf(ROWS, WIDTH))
        assert ledger._kept_bytes >= 3 * UP
        del loss
        assert ledger._kept_bytes == 0
    finally:
        gc.enable()


@slow
@needs_torch("2.13", "graphs are not cached")
def test_layers_are_shared_and_graphs_are_cached_for_any_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(graph_cache, "_SMALLEST", 0)
    stack = Stack(None, depth=18)
    layers = [torch.nn.Sequential(*stack.blocks[first : first + 3]) for first in range(0, 18, 3)]

    def loss(x):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x.sum()

    hits = []
    for budget in (PLENTY, PLENTY // 2):
        torch._dynamo.reset()
        counters.clear()
        run = compiled(loss, activation_memory=budget)
        with reporting() as report:
            run(leaf(ROWS, WIDTH)).backward()
        assert "one compiled graph serves" in str(report())
        assert observed(lambda x, run=run: run(x).backward())[1] == 36
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits[0] == 0 < hits[1]


def usage(size, rise, graph="block"):
    return forecast.Usage({graph: (size, 7)}, least_rise=rise, most_rise=rise)


def test_a_rise_is_foreseen_from_the_nearest_step_and_is_never_below_the_worst():
    history = forecast.History()
    history.add(usage(100, 50))
    assert history.rise_to_expect(usage(300, 0)) == 9 * 50
    assert history.rise_to_expect(usage(100, 0, "another")) == float("inf")
    history.add(usage(300, 150))
    assert history.rise_to_expect(usage(300, 0)) == 150
    for _ in range(100):
        history.add(usage(300, 10))
    assert history.rise_to_expect(usage(300, 0)) == 150
