"""The programs whose generated code `make diff-kernels` compares between two commits."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import fusion_cases
import random_programs
import tile_cases
import torch
import torch.nn.functional as F
import triton_cases
import workloads
from torch.utils._pytree import tree_leaves
from triton_cases import w, x

import torch_ascend_backend as ascend

FUZZER_SEEDS = range(24)  # The odd ones are dynamic.


class Case(NamedTuple):
    function: Callable
    inputs: Sequence
    dynamic: bool = False


def activations(a):
    names = "relu silu gelu mish elu softplus hardswish hardtanh leaky_relu logsigmoid glu"
    results = [getattr(F, name)(a) for name in names.split()]
    return *results, F.gelu(a, approximate="tanh"), F.softshrink(a), F.prelu(a, a[0])


def arithmetic(a, b, n):
    divisions = a // b, a % b, a.fmod(b), n // 3, n.div(3, rounding_mode="trunc")
    powers = a.exp2(), a.log2(), a.log10(), a**3, a**-0.5, a**-2, a**b, a.logaddexp(b), a.xlogy(b)
    sums = a.addcmul(b, b, value=2), a.addcdiv(b, b), a.lerp(b, 0.3), a.sub(b, alpha=2), 1 - a
    choices = a.fmax(b), a.fmin(b), a.sign(), a.clamp(0, 1), a.round(), n.floor(), a.nan_to_num()
    logic = a.isinf() | b.isnan(), a.logical_xor(b), ~n, a.logical_not(), n.abs() & 3
    return *divisions, *powers, *sums, *choices, *logic


def statistics(a):
    extremes = *a.max(1), a.argmin(), *a.aminmax(dim=0), a.norm(1, 1), a.norm(dim=0)
    moments = *torch.var_mean(a, 1), a.std(0), a.nansum(1), a.prod(1), a.logsumexp(1)
    return *extremes, *moments, a.count_nonzero(1), (a > 0).all(1)


def norms(a, gain, bias, mean, variance):
    training = F.batch_norm(a, mean, variance, gain, bias, training=True)
    frozen = F.batch_norm(a, mean.clone(), variance.clone(), gain, bias)
    plain = F.batch_norm(a, None, None, gain, bias, training=True)
    return training, frozen, plain, F.group_norm(a, 2, gain, bias), F.rms_norm(a, [5])


def losses(a, b, weight, labels):
    distances = F.mse_loss(a, b), F.huber_loss(a, b), F.smooth_l1_loss(a, b, reduction="none")
    binary = F.soft_margin_loss(a, b), F.binary_cross_entropy_with_logits(a, b, pos_weight=weight)
    return *distances, *binary, F.nll_loss(a, labels, weight, reduction="none")


def movement(a):
    scattered = a.slice_scatter(a[:, :3], 1, 1, 8, 3), a.select_scatter(a[0] * 2, 0, 2)
    moved = a.roll(2, 1), a.roll(3), a.repeat(2, 1, 2), a.triu(1), F.pad(a, (-1, 2)), *a.unbind()
    return [result.exp() for result in (*scattered, *moved)]


def empty_and_constant(a, empty):
    table = torch.arange(9.0).sin().cumsum(0)
    from_nothing = empty.sum(0), empty.t() @ empty, torch.cat([empty, a]), empty.softmax(1)
    return a * table, *from_nothing, empty.mean(0), (empty > 0).all(0), empty.prod(0)


def many_tensors(weights, grads):
    norm = torch.stack(torch._foreach_norm(grads)).norm()
    torch._foreach_mul_(grads, 1 / norm)
    torch._foreach_add_(weights, grads, alpha=-0.1)
    return norm


def long_concat(*pieces):
    return torch.cat([piece * 2 for piece in pieces], 1).exp()


def weighted_mean(a, b):
    weight = (a - a.amax(-1, keepdim=True)).exp()
    return (weight * b).sum(-1) / weight.sum(-1)


def softmax_spellings(grad, y, scale):
    spellings = fusion_cases.SOFTMAX_SPELLINGS.values()
    return [spelling(grad + n, y, scale, -1) for n, spelling in enumerate(spellings)]


def decoder_block(hidden, gain, bias, up, down):
    wide = hidden.float()
    normal = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(hidden.dtype)
    gate, value = F.linear(normal * gain, up, bias).chunk(2, -1)
    return hidden + F.linear(F.silu(gate) * value, down)


def _decoder_inputs():
    shapes = (4, 256, 512), (512,), (1024,), (1024, 512), (512, 512)
    return [w(*shape, dtype=torch.bfloat16) for shape in shapes]


def _labels(classes, rows):
    return torch.randint(classes, (rows,))


# Each is a function and a maker of its arguments, as in `triton_cases`.
OPERATORS = {
    "activations": (activations, lambda: [w(6, 8)]),
    "arithmetic": (arithmetic, lambda: (x(6, 8), x(8), _labels(9, 8).int())),
    "statistics": (statistics, lambda: [x(6, 80)]),
    "norms": (norms, lambda: (w(3, 4, 5), w(4), w(4), x(4), x(4))),
    "losses": (losses, lambda: (w(6, 8), x(6, 8), x(8), _labels(8, 6))),
    "movement": (movement, lambda: [w(3, 9)]),
    "empty and constant": (empty_and_constant, lambda: (x(4, 9), x(0, 9))),
    "many tensors": (many_tensors, lambda: [[x(n, 3) for n in range(2, 14)] for _ in range(2)]),
    "decoder block": (decoder_block, _decoder_inputs),
    "long concat": (long_concat, lambda: [x(3, 2) for _ in range(70)]),
    "softmax spellings": (softmax_spellings, lambda: fusion_cases.softmax_inputs((2, 8, 16), -1)),
}
LONG_ROWS = {
    "pieces": (lambda a, b: F.layer_norm(a, [7168], b), lambda: (w(512, 7168), w(7168))),
    "one pass": (weighted_mean, lambda: torch.empty(2, 96, 60_000).unbind()),
    "picks": (F.cross_entropy, lambda: (w(400, 4100), _labels(4100, 400))),
    "shared softmax": (lambda a: (a * 2).softmax(-1), lambda: [torch.empty(2, 2_000_000)]),
    "shared columns": (lambda a: (a * 2).softmax(0), lambda: [torch.empty(200_000, 16)]),
    "shared std": (lambda a: (a + 100).std(), lambda: [torch.empty(3001, 3333)]),
}
# Each is some of `tile_cases`, the number of valid columns, and whether the rows' is symbolic.
TILES = {
    "row tail": (["reshape", "columns", "cat", "linear"], 12, False),
    "any tail": (["broadcast", "mean", "layer_norm"], 7, False),
    "dynamic": (["attention"], 7, True),
}


def _written(function, make_inputs, dynamic=False):
    return Case(function, make_inputs(), dynamic)


def _workload(make, dtype, dynamic):
    workload = make(workloads.Setting(dtype=dtype))
    return Case(workload.function, workload.inputs, dynamic)


def _random(seed):
    program = random_programs.generate(seed)
    functions = []
    program.observe(functions.append)
    call = program.calls[0]
    return Case(functions[0], [*program.arguments(call), call.number], program.dynamic)


def _tiled(names, columns, dynamic):
    programs = tile_cases.ROW_TAIL | tile_cases.ANY_TAIL

    def run(a, b, weight):
        a = ascend.view(a, (8, 12), (0, 0), valid_shape=(len(a), columns))
        b = ascend.view(b, (8, 12), (0, 0), valid_shape=(len(b), columns))
        outputs = []
        for tile in tree_leaves([programs[name](a, b, weight) for name in names]):
            outputs.append(torch.zeros(tile.shape))
            ascend.assemble(tile, [0] * tile.dim(), outputs[-1])
        return outputs

    inputs = w(5, 12), x(5, 12), x(12, 12)
    if dynamic:
        for tensor in inputs[:2]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return Case(run, inputs)


def _named_cases():
    for make in (*workloads.KERNELS, workloads.head_and_loss):
        yield f"workload {make.__name__}", partial(_workload, make, torch.bfloat16, False)
    for make in (workloads.reshape_chain, workloads.rotary, workloads.cross_entropy):
        yield f"workload {make.__name__} dynamic", partial(_workload, make, torch.float32, True)

    for seed in FUZZER_SEEDS:
        yield f"random {seed}", partial(_random, seed)

    groups = {"operators": OPERATORS, "long rows": LONG_ROWS, "shapes": triton_cases.SHAPES}
    for group, programs in groups.items():
        for name, (function, make_inputs) in programs.items():
            yield f"{group} {name}", partial(_written, function, make_inputs)
    for name, (function, make_inputs) in triton_cases.DYNAMIC.items():
        yield f"dynamic {name}", partial(_written, function, partial(make_inputs, 70, 130), True)

    for name, settings in TILES.items():
        yield f"tiles {name}", partial(_tiled, *settings)


def cases():
    """Each case's name, which suits a folder, and a function that makes it."""
    for name, make_case in _named_cases():
        yield re.sub(r"\W+", "_", name), make_case
