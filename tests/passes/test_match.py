"""The pattern matcher, on ATen's graphs and on Dynamo's."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torch_ascend_backend.fx_passes.graph import match
from torch_ascend_backend.fx_passes.graph.match import Op, Var

GATED = Op("mul", Op("sigmoid", Var("x")), Var("x"))


def in_aten(fn, *args):
    return make_fx(fn, tracing_mode="fake")(*args).graph


def in_dynamo(fn, *args):
    graphs = []
    torch.compile(fn, backend=lambda module, _: graphs.append(module.graph) or module)(*args)
    return graphs[0]


@pytest.fixture(params=[in_aten, in_dynamo])
def traced(request):
    def inputs_and_result(fn):
        graph = request.param(fn, *torch.ones(2, 3, 4, dtype=torch.bfloat16).clone().unbind())
        return graph.find_nodes(op="placeholder"), graph.output_node().all_input_nodes[0]

    return inputs_and_result


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, y: x * x.sigmoid(), True),
        (lambda x, y: torch.multiply(torch.sigmoid(x), x), True),
        (lambda x, y: x.float().sigmoid().clone().mul(x.view(3, 4)), True),
        (lambda x, y: x.sigmoid() * y, False),
        (lambda x, y: x.half().sigmoid() * x, False),  # That cast rounds.
        (lambda x, y: x.sigmoid() / x, False),
    ],
)
def test_spellings_match_and_near_misses_do_not(traced, fn, expected):
    inputs, result = traced(fn)
    found = match.match(GATED, result, through=match.is_same_values)
    assert found == ({"x": inputs[0]} if expected else None)


def test_a_detach_is_not_seen_through_before_autograd():
    graph = in_dynamo(lambda x: x.sigmoid() * x.detach(), torch.ones(3))
    [result] = graph.output_node().all_input_nodes
    assert match.match(GATED, result, through=match.is_same_values) is None


def test_only_operands_that_commute_are_swapped(traced):
    pattern = Op(("add", "sub"), Op("exp", Var("x")), 1)
    assert match.match(pattern, traced(lambda x, y: 1 + x.exp())[1])
    assert not match.match(pattern, traced(lambda x, y: 1 - x.exp())[1])
    assert not match.match(pattern, traced(lambda x, y: x.exp().add(1, alpha=2))[1])


def test_a_product_is_a_bag_of_factors(traced):
    (x, y), result = traced(lambda x, y: (x * 3).pow(2) * (y / 2) * x)
    product = match.product_of(result)
    assert (product.coefficient(), product.tensors()) == (4.5, {x: 3, y: 1})
    assert product.without([y, y]) is None
    assert match.product_of(traced(lambda x, y: x * y / y)[1]).tensors() is None
