"""A host kernel writes over a matmul's result if that is dead, and only then."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compiled, leaf
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ascend_backend._codegen import dead_products
from torch_ascend_backend._runtime import support as runtime
from torch_ascend_backend._torch_private import aot_settings


@pytest.fixture
def overwritten(monkeypatch):
    """The shape of each product whose memory a result has taken, however small it is."""
    shapes = []
    in_place_of = runtime.in_place_of

    def noting(dead, *layout):
        result = in_place_of(dead, *layout)
        if result.data_ptr() == dead.data_ptr():
            shapes.append(tuple(dead.shape))
        return result

    monkeypatch.setattr(runtime, "in_place_of", noting)
    monkeypatch.setattr(dead_products, "_SMALLEST_BYTES", 0)
    with aot_settings(check_custom_op_aliasing=False):  # Or each first call is under a mode.
        yield shapes


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_softmax_and_its_gradient_take_the_place_of_their_operands(dynamic, overwritten):
    # Rows of 37 end in a strip that steps back, which must not read what it has overwritten.
    q, k, v = (leaf(2, 3, 37, 8) for _ in range(3))
    check(attention, q, k, v, eager=["bmm"], dynamic=dynamic)
    assert overwritten == [(6, 37, 37)] * 2


def read_by_a_later_kernel(x, w):
    product = x @ w
    return product.sin() @ w * product


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, w: (x @ w).exp(), 1),
        (lambda x, w: ((y := x @ w).exp(), y.sin()), 1),
        (lambda x, w: F.layer_norm(x @ w, [20]), 1),
        (read_by_a_later_kernel, 1),
        (lambda x, w: ((y := x @ w).exp(), y), 0),
        (lambda x, w: ((y := x @ w).exp(), y[0]), 0),
        (lambda x, w: (y := x @ w) + y.t(), 0),
        (lambda x, w: (y := x @ w) - y[:1], 0),
        (lambda x, w: (x @ w).roll(1, 1) * 2, 0),
        (lambda x, w: (x @ w)[:10].exp(), 0),
        (lambda x, w: (x @ w).exp().half(), 0),
        (lambda x, w: ((y := x @ w) * 2, y.softmax(-1).sum(-1)), 0),
    ],
    ids=[
        "pointwise",
        "two results",
        "several loops",
        "only its last reader",
        "returned",
        "a view is returned",
        "also read transposed",
        "a row is read by all",
        "shifted",
        "a smaller result",
        "another type",
        "read after the store",
    ],
)
def test_what_is_overwritten(function, count, overwritten):
    check(function, torch.randn(20, 20) / 4, torch.randn(20, 20) / 4, eager=["mm"])
    assert len(overwritten) == count


def exponentials(x, w):
    return (x @ w).exp()


def test_the_result_is_no_view_and_may_be_updated(overwritten):
    result = compiled(lambda x, w: (x @ w).view(2, 2, 4) * 3)(leaf(4, 4), leaf(4, 4))
    assert overwritten and not result._is_view()
    result.mul_(2).sum().backward()


def test_verification_gets_its_inputs_unchanged(overwritten):
    check(exponentials, torch.randn(4, 4), torch.randn(4, 4), eager=["mm"], verify="always")
    assert not overwritten


@pytest.mark.skipif(
    not hasattr(TorchDispatchMode, "ignore_compile_internals"), reason="a mode turns compiling off"
)
def test_a_product_that_a_mode_has_kept_is_left_alone(overwritten):
    kept = []

    class Keeping(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten.mm.default:
                kept.append(result)
            return result

    x, w = torch.randn(4, 4), torch.randn(4, 4)
    step = compiled(exponentials)
    step(x, w)
    with Keeping():
        step(x, w)
    assert len(overwritten) == 1 and kept[-1].equal(x @ w)
