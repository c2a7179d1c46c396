"""Dynamic sizes, storage and rounding, where a program can see more than values by index."""

import math

import pytest
import torch
from support import check, compiled

BF16 = torch.bfloat16


def counting(*shape):
    """0, 1, 2 and so on, so that a cell read from the wrong place shows."""
    return torch.arange(float(math.prod(shape))).reshape(shape)


def check_each(fn, *calls, **options):
    run = compiled(fn, **options)
    for args in calls:
        torch.testing.assert_close(run(*args), fn(*args))


def test_a_derived_size_of_one_broadcasts():
    def fn(x, y):
        half = (x + 1)[: x.shape[0] // 2]
        return y * half, half * y, half.expand_as(y) - 1, torch.where(half > 2, y, x[-1:])

    check(fn, counting(3, 4).requires_grad_(), counting(5, 4), dynamic=True, eager=None)
    check_each(fn, *((counting(n, 4), counting(5, 4)) for n in (3, 10)), dynamic=True)


FLIPS = {
    "of a reshape": lambda x: x.repeat(1, 2).view(-1, x.shape[1]).flip(0) * 2,
    "of a roll": lambda x: x.flatten().roll(1).view(x.shape).flip(0) * 2,
    "of a concat": lambda x: torch.cat([x, -x]).flatten().view(-1, x.shape[1]).flip(0, 1) + 1,
    "under a reshape": lambda x: (x.flip(0, 1) + 1).flatten().roll(2) * 2,
}


@pytest.mark.parametrize("name", FLIPS)
def test_a_dynamic_flip(name):
    check_each(FLIPS[name], (counting(3, 4),), (counting(5, 7),), dynamic=True)


def test_an_operator_that_is_needed_only_for_its_size():
    def fn(a, b, c):
        joined = torch.cat([a, b, c])
        joined.fill_(2)
        return joined.reshape(-1).float().chunk(2)

    last = torch.randn(5, 4, dtype=BF16, requires_grad=True)
    check(fn, counting(3, 4).long(), counting(2, 4).long(), last, dynamic=True, eager=None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_returned_view_of_an_updated_input(dynamic):
    def fn(x):
        x[1:].mul_(-1.25)
        return x.split([2, x.shape[-1] - 2], -1)[0]

    run = compiled(fn, dynamic=dynamic)
    for row in (1, 0):
        ours, eager = counting(6, 12), counting(6, 12)
        got, want = run(ours[row:][:5, 1::2]), fn(eager[row:][:5, 1::2])
        torch.testing.assert_close((got, ours), (want, eager))
        assert got.storage_offset() == want.storage_offset()


def test_a_clone_starts_its_own_storage_wherever_its_source_starts():
    def fn(x):
        direct, viewed = x.clone(), x.to(x.dtype, copy=True).view(2, 3).t()
        return direct.as_strided((2, 2), (1, 2), 0) * 2, viewed.as_strided((3,), (2,), 1) + 1

    buffer = counting(12)
    check_each(fn, (buffer[:6],), (buffer[3:9],))


def test_an_empty_view_still_has_its_storage():
    check(lambda x: (x + 1)[:0].as_strided((3,), (2,), 1) * 2, counting(8), eager=None)


KEPT = []


@torch.library.custom_op("edges_test::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x + 1


keep.register_fake(torch.empty_like)


def test_a_clone_that_a_users_operator_keeps_is_not_the_input():
    x = torch.zeros(4)
    compiled(lambda x: keep(x.clone()))(x)
    x += 1
    assert not KEPT.pop().any()


def test_a_clone_holds_the_values_from_before_an_update():
    def fn(x, y):
        before, doubled = x.clone(), y * 2
        copy = doubled.clone()
        x.add_(1)
        doubled[1:].zero_()
        return before * x, copy, doubled

    check(fn, counting(3, 4), counting(3, 4).requires_grad_(), eager=None)


def kahan_in_place(weight, error, update):
    corrected, before = update - error, weight.clone()
    weight.add_(corrected)
    error.copy_((weight - before) - corrected)
    return weight, error


def kahan_by_lists(weight, error, update):
    before = weight.clone()
    torch._foreach_sub_([error], [update])
    torch._foreach_sub_([weight], [error])
    torch._foreach_add_([error], torch._foreach_sub([weight], [before]))
    return weight, error


def kahan_on_a_copy(weight, error, update):
    total = weight.clone()
    total += update - error
    return total.float().to(BF16), (-weight + total) + (error - update)


def kahan_as_a_function(weight, error, update):
    total = weight + (update - error)
    return total, (total - weight) - (update - error)


@pytest.mark.parametrize(
    "step", [kahan_in_place, kahan_by_lists, kahan_on_a_copy, kahan_as_a_function]
)
def test_a_compensated_sum_in_bfloat16_keeps_its_small_updates(step):
    def train(call):
        weight, error, update = (torch.full((8,), value, dtype=BF16) for value in (1, 0, 1e-3))
        for _ in range(200):
            weight, error = call(weight, error, update)
        return weight

    assert train(step)[0] > 1.18
    torch.testing.assert_close(train(compiled(step)), train(step))


def test_each_update_in_place_is_rounded():
    def fn(x, y):
        inner = x * 1
        inner.add_(y).sub_(y)
        x.add_(y).mul_(3).sub_(y, alpha=3)
        return inner

    check(fn, torch.randn(64).to(BF16), torch.full((64,), 300, dtype=BF16), tol=0)


def test_all_that_leads_to_the_update_of_an_input_is_rounded():
    def fn(weight, update):
        weight.copy_((weight * 0.99 + update) * 1.7)

    check(fn, torch.randn(256).to(BF16), torch.randn(256).to(BF16), tol=0)


def test_all_that_leads_to_a_discontinuous_operator_is_rounded():
    operators = [
        torch.sign,
        torch.sgn,
        torch.frac,
        torch.Tensor.long,
        torch.Tensor.bool,
        lambda y: y.sum(1, dtype=torch.int64),
        lambda y: torch.zeros(y.shape, dtype=torch.int32).copy_(y),
        lambda y: torch.div(y, torch.full(y.shape, 0.25), rounding_mode="floor"),
        lambda y: y.sort(stable=True).indices,
        lambda y: y.topk(3).values,
    ]

    def fn(xs, shift):
        # An input for each, or one operator's rounding would serve them all.
        return [operator(x * 3 + shift) for operator, x in zip(operators, xs)]

    x = (torch.randn(8, 32) * 20).to(BF16)
    shift = -(x * 3) + torch.randint(3, x.shape)  # Eager's sums are whole, and many are 0.
    xs = [x.clone() for _ in operators]
    for got, expected in zip(compiled(fn)(xs, shift), fn(xs, shift), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_both_sides_of_a_difference_are_rounded(dtype):
    def fn(x, y, product):
        return x * y - product, product + -(x * y), torch.rsub(x / y, product)

    x, y = torch.randn(2, 256).to(dtype)
    check(fn, x, y, x * y, tol=0)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_gradients_that_cancel_in_eager_cancel(dtype):
    x = (torch.randn(256) * 9).to(dtype).requires_grad_()
    result = compiled(lambda x: (x - x) * x)(x)
    (gradient,) = torch.autograd.grad(result, x, torch.randn_like(x))
    assert not gradient.any()


def test_a_sum_that_is_subtracted_from_has_lost_its_low_bits():
    def fn(x, big):
        return (
            (x + 1536) - 1536,
            (x + big) + (-big),
            torch.add(big + x, big, alpha=-1),
            (x + 1024) + -1024,
        )

    check(fn, (counting(9) / 4).half(), torch.full((9,), 1536).half(), tol=0)


@pytest.mark.parametrize("view", [torch.flatten, torch.t, lambda x: x[0], lambda x: x.unbind()[1]])
def test_a_view_of_a_detached_result_needs_no_gradient(view):
    def fn(x):
        y = x.sin()
        return view(y.detach()), y

    detached, attached = compiled(fn)(counting(3, 4).requires_grad_())
    assert (detached.requires_grad, attached.requires_grad) == (False, True)
    torch.testing.assert_close(detached, view(counting(3, 4).sin()))


def updated_through_a_reshape(x, weight):
    y = x.transpose(0, 2).reshape(-1, 2)
    y[:, ::2].mul_(3)
    return y


def loss_of_each_token(x, weight):
    logits = torch.nn.functional.linear(x, weight).view(-1, len(weight))
    return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)), reduction="none")


@pytest.mark.parametrize("fn", [updated_through_a_reshape, loss_of_each_token])
def test_a_result_that_is_no_view_in_eager_can_be_updated_in_place(fn):
    def gradient(run):
        torch.manual_seed(0)
        x = torch.randn(2, 6, 8, requires_grad=True)
        run(x, torch.randn(5000, 8)).mul_(2).sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(compiled(fn)), gradient(fn))
