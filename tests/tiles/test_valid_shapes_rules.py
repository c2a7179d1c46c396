"""The valid-shape rules, in eager."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import leaf
from tile_cases import ANY_TAIL, ROW_TAIL
from tile_support import UNTOUCHED, assert_agrees, on_tiles, padded, valid_elements

import torch_ascend_backend as ascend
from torch_ascend_backend.fx_passes.ops.tile_algebra import apply_rule


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def shapes_of_24(ranks):
    sizes = (1, 2, 3, 4, 6, 8, 12, 24)
    every = (shape for rank in ranks for shape in itertools.product(sizes, repeat=rank))
    return [shape for shape in every if math.prod(shape) == 24]


def boxes_in(shape):
    """Each valid shape, with the row-major positions of its elements."""
    positions = torch.arange(math.prod(shape)).view(shape)
    return {
        box: frozenset(positions[tuple(map(slice, box))].flatten().tolist())
        for box in itertools.product(*(range(size + 1) for size in shape))
    }


def outcome(function, *args):
    try:
        return tuple(function(*args))
    except ascend.ValidShapeError:
        return None


@pytest.mark.parametrize("step", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_reshape_rule_agrees_with_a_mask_for_shapes_of_24_elements(step):
    boxes = {shape: boxes_in(shape) for shape in shapes_of_24([1, 2, 3, 4])}
    assert len(boxes) == 119
    for old, new in list(itertools.product(boxes, boxes))[::step]:
        possible = set(boxes[new].values())
        for valid, elements in boxes[old].items():
            got = outcome(apply_rule, "reshape", valid, old, new)
            want = elements if elements in possible else None
            assert (got and boxes[new][got]) == want, (old, valid, new)


@pytest.mark.parametrize("step", [401, pytest.param(41, marks=pytest.mark.slow)])
def test_reshaping_a_tile_agrees_with_a_mask(step):
    boxes = {shape: boxes_in(shape) for shape in shapes_of_24([1, 2, 3, 4])}
    for old, new in list(itertools.product(boxes, boxes))[::step]:
        possible = set(boxes[new].values())
        for valid, elements in boxes[old].items():
            tile = ascend.view(torch.empty(old), old, [0] * len(old), valid)
            got = outcome(lambda x, shape: ascend.valid_shape(x.reshape(shape)), tile, new)
            assert (got and boxes[new][got]) == (elements if elements in possible else None)


def test_an_explicit_valid_shape_is_accepted_exactly_when_its_elements_are_valid():
    boxes = {shape: boxes_in(shape) for shape in [*shapes_of_24([1, 2]), (2, 3, 4), (4, 1, 6)]}
    for old, new in list(itertools.product(boxes, boxes))[::2]:
        for valid, wanted in itertools.product(boxes[old], boxes[new]):
            got = outcome(apply_rule, "reshape_within", valid, old, [*new, *wanted])
            assert got == (wanted if boxes[new][wanted] <= boxes[old][valid] else None)


def test_the_reported_case_writes_two_rows_and_no_more():
    x, memory = torch.randn(8, 16), torch.full((8, 4, 4), float(UNTOUCHED))
    tile = ascend.reshape(ascend.view(x, [8, 16], [0, 0], valid_shape=[2, 16]), [8, 4, 4])
    assert (tile.shape, ascend.valid_shape(tile)) == ((8, 4, 4), (2, 4, 4))
    ascend.assemble(tile, [0, 0, 0], memory[:2])
    assert torch.equal(memory[:2], x[:2].view(2, 4, 4))
    assert (memory[2:] == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("offsets", "valid"), [((0, 0), (4, 4)), ((3, 4), (2, 2)), ((5, 0), (0, 4)), ((9, 9), (0, 0))]
)
def test_view_takes_what_lies_inside(offsets, valid):
    x = torch.randn(5, 6)
    tile = ascend.view(x, [4, 4], offsets)
    assert (tile.shape, ascend.valid_shape(tile)) == ((4, 4), valid)
    assert torch.equal(valid_elements(tile), x[offsets[0] :, offsets[1] :][:4, :4])


def test_view_of_a_tile_takes_only_its_valid_elements():
    tile = ascend.view(padded(torch.ones(3, 8), [8, 8]), [4, 4], [2, 6])
    assert ascend.valid_shape(tile) == (1, 2)
    assert ascend.valid_shape(torch.ones(2, 3)) == (2, 3)


@pytest.mark.parametrize("name", [*ROW_TAIL, *ANY_TAIL])
def test_operator_equals_itself_on_the_valid_elements(name):
    fn = {**ROW_TAIL, **ANY_TAIL}[name]
    tails = [(8, 12), (5, 12), (2, 12), *([(3, 7), (8, 2)] if name in ANY_TAIL else [])]
    for valid in tails:
        args = (leaf(*valid), leaf(*valid), leaf(12, 12))
        assert_agrees(on_tiles(fn, [8, 12], [8, 12]), fn, args)


def test_compiling_without_fullgraph_is_right_on_every_supported_torch():
    def fn(x, w):
        return (x @ w).softmax(0), w @ x.T

    tiled = torch.compile(on_tiles(fn, [4, 4]), backend="aot_eager")
    assert_agrees(tiled, fn, (leaf(3, 4), leaf(4, 4)))


def test_operands_are_intersected_and_the_rest_gets_no_gradient():
    def tiled(a, b, plain):
        return (a * b.log()) / plain, a @ b.T, torch.cat([a[:, :3], plain], 1)

    def direct(a, b, plain):
        joined = torch.cat([a[:, :3], plain[:5]], 1)
        return (a[:3] * b[:, :4].log()) / plain[:3, :4], a @ b[:, :4].T, joined

    args = (leaf(5, 4), torch.rand(3, 6).requires_grad_(), leaf(8, 6))
    assert_agrees(on_tiles(tiled, [8, 6], [8, 6]), direct, args)


def test_an_empty_unit_dimension_empties_what_it_is_broadcast_to():
    row = padded(torch.ones(0, 4), [1, 4])
    assert ascend.valid_shape(row + torch.ones(3, 4)) == (0, 4)
    assert ascend.valid_shape(row.expand(2, 3, 4)) == (2, 0, 4)
    assert ascend.valid_shape(row.squeeze(0)) == (0,)


def test_indices_are_physical():
    tile = padded(torch.arange(12.0).view(3, 4), [8, 6])
    assert ascend.valid_shape(tile[-6:, 3:]) == (1, 1)
    assert ascend.valid_shape(tile[-1]) == (0,)
    assert ascend.valid_shape(tile[::2, 1::3]) == (2, 1)
    assert [ascend.valid_shape(x) for x in tile.chunk(4)] == [(2, 4), (1, 4), (0, 4), (0, 4)]
    assert tile[2, 3].item() == 11
    with pytest.raises(ascend.ValidShapeError, match="this element of the tile is padding"):
        tile[3, 0]


def test_reducing_no_elements_gives_the_identity():
    tile = padded(torch.ones(0, 2), [4, 2])
    assert (tile.sum().item(), tile.prod().item(), tile.max().item()) == (0, 1, -math.inf)
    assert tile.mean().isnan()


def test_integer_padding_is_never_a_divisor_or_an_extreme():
    def fn(a, b):
        return a // b, a % b, 7 // b, (-b).amax(0), b.min(), (b > 0).all(), (b == 0).any(1)

    args = (torch.randint(-9, 9, (3, 2)), torch.randint(1, 9, (3, 2)))
    assert_agrees(on_tiles(fn, [4, 4], [4, 4]), fn, args)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_kept_and_summed_in_float32(dtype):
    def fn(x, scale):
        return (x.abs() + 500).mean(), x * scale, F.rms_norm(x, [200]), x.var(0)

    assert_agrees(on_tiles(fn, [4, 200]), fn, (leaf(3, 200, dtype=dtype), leaf()))


def test_second_derivatives():
    def fn(x, w):
        return ((x.exp() + 1).log() @ w).softmax(0).mean(1)

    args = [leaf(*shape, dtype=torch.float64) for shape in ((3, 2), (2, 2))]
    assert torch.autograd.gradgradcheck(lambda *inputs: on_tiles(fn, [4, 2])(*inputs)[0], args)


def test_gradient_with_respect_to_a_tile_is_a_tile():
    x = torch.rand(3, 2).requires_grad_()
    tile = padded(x, [4, 4])
    (grad,) = torch.autograd.grad(tile.log().sum(), tile)
    torch.testing.assert_close(valid_elements(grad), 1 / x)
    tile.log().backward(torch.ones(4, 4))
    torch.testing.assert_close(x.grad, 1 / x)


def test_printing_and_copying_keep_the_valid_shape():
    tile = padded(torch.ones(1, 2), [4, 4])
    assert "shape=(4, 4), valid_shape=(1, 2)" in f"{copy.deepcopy(tile)}"


def test_a_reshape_that_leaves_no_box_says_what_to_do():
    tile = padded(torch.ones(2, 6), [8, 16])
    message = r"\[8, 16\] with valid shape \[2, 6\] to \[8, 4, 4\].*valid_shape="
    with pytest.raises(ascend.ValidShapeError, match=message):
        tile.reshape(8, 4, 4)
    assert ascend.valid_shape(ascend.reshape(tile, [8, 4, 4], valid_shape=[2, 1, 4])) == (2, 1, 4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda t: t.cumsum(0), "cumsum has no valid-shape rule"),
        (lambda t: torch.sort(t), "sort has no valid-shape rule"),
        (lambda t: F.pad(t, [1, 1]), "pad has no valid-shape rule"),
        (lambda t: t.tolist(), "tolist has no valid-shape rule"),
        (lambda t: t.data, "data has no valid-shape rule"),
        (lambda t: t.add_(1), "add_ .* in place"),
        (lambda t: F.relu(t, inplace=True), "relu .* in place"),
        (lambda t: torch.add(t, 1, out=torch.empty(8, 4)), "add .* in place"),
        (lambda t: torch.empty(8, 4).copy_(t), "copy_ .* in place"),
        (lambda t: t[torch.tensor([0])], "only for integers"),
        (lambda t: t.view(torch.int32), r"view\(dtype\)"),
        (lambda t: torch.cat([t, t]), "padding would lie between"),
        (lambda t: ascend.reshape(t, [8, 2, 2], valid_shape=[3, 2, 2]), "cannot widen"),
        (lambda t: ascend.view(t, [8, 4], [0, 0], valid_shape=[3, 4]), "cannot widen"),
        (lambda t: ascend.view(torch.ones(2), [8], [1], valid_shape=[2]), "cannot widen"),
        (lambda t: ascend.view(torch.ones(2), [8], [-1]), "negative"),
    ],
)
def test_what_would_lose_the_valid_shape_is_an_error(misuse, message):
    with pytest.raises(ascend.ValidShapeError, match=message):
        misuse(padded(torch.ones(2, 4), [8, 4]))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: ascend.view(x, [8], [0, 0]), ValueError, "shape needs one entry for each of 2"),
        (lambda x: ascend.view(x, [8, -1], [0, 0]), ValueError, "cannot be negative"),
        (lambda x: ascend.view(x, [8, 4], [0.5, 0]), TypeError, "offsets must hold integers"),
        (lambda x: ascend.view(x, 8, [0, 0]), TypeError, "list or tuple"),
        (lambda x: ascend.valid_shape([1]), TypeError, "takes a tensor or a tile"),
        (lambda x: ascend.assemble(x, [0, 0], padded(x, [2, 4])), TypeError, "plain tensor"),
    ],
)
def test_bad_arguments(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(torch.ones(2, 4))


@pytest.mark.parametrize("offsets", [(3, 0), (0, 1), (-1, 0)])
def test_a_box_that_does_not_fit_writes_nothing(offsets):
    out = torch.zeros(4, 4)
    with pytest.raises(ascend.ValidShapeError, match="does not fit"):
        ascend.assemble(padded(torch.ones(2, 4), [8, 4]), offsets, out)
    assert not out.any()
