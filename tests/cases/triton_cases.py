"""What the Triton emitter is tried on, both in the interpreter and in Huawei's compiler."""

import torch
from torch.nn import functional

from torch_ascend_backend.kernels import ir
from torch_ascend_backend.kernels.ir.ops import REDUCTIONS

F, I32, I64, BOOL = "float32", "int32", "int64", "bool"

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
FLOAT_FUNCTIONS = ("abs", "floor", "ceil", "trunc", "round", "sqrt", "rsqrt", "exp", "expm1")
FLOAT_FUNCTIONS += ("log", "log1p", "tanh", "erf", "sin", "cos", "round_float16", "round_bfloat16")
# A row of the operator table, its operands as `handmade_ir.pointwise` takes them, and its type.
OPERATORS = [
    *((op, (t, t), t) for op in ("add", "sub", "mul", "maximum", "minimum") for t in (F, I32)),
    *((op, (t, t), t) for op in ("and", "or", "xor") for t in (BOOL, I32, I64)),
    *((op, (t, t), BOOL) for op in COMPARISONS for t in (F, I32, BOOL)),
    *((op, (I64, I64), BOOL) for op in ("eq", "ne")),
    *((op, (I64, (I64, 7)), BOOL) for op in COMPARISONS),
    *((op, (F,), F) for op in FLOAT_FUNCTIONS),
    *(("neg", (t,), t) for t in (F, I32)),
    *(("where", (BOOL, t, t), t) for t in (F, I32, I64, BOOL)),
    *(("cast", (a,), b) for a in (BOOL, I32, I64) for b in (F, I32, I64) if a != b),
    *(("add", (t, t), t) for t in ir.HALF_TYPES),
    ("where", (BOOL, (I64, 2**40), (I64, 1)), I64),
    ("where", (BOOL, (I64, 2), (I64, 1)), I64),
    *((op, (BOOL, BOOL), BOOL) for op in ("maximum", "minimum")),
    ("div", (F, F), F),
    ("not", (BOOL,), BOOL),
    ("valid_label", (F, BOOL), F),
]
REDUCED = [(op, dtype) for op in REDUCTIONS for dtype in (F, I32) if (op, dtype) != ("prod", I32)]


def x(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def w(*shape, dtype=torch.float32):
    """An input that needs a gradient, so that the backward's kernels are tried too."""
    return x(*shape, dtype=dtype).requires_grad_()


def _softmax_grad(dim):
    return lambda grad, y: y * (grad - (grad * y).sum(dim, keepdim=True)) * 0.125


def _group_norm(x, gain):
    groups = x.reshape(len(x), 4, -1)
    centred = groups - groups.mean(-1, keepdim=True)
    scaled = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    return functional.silu(scaled.reshape(x.shape) * gain[:, None, None])


def _stack_scaled(*pieces):
    columns = [(piece * (n + 2)).reshape(22, 150, 1) for n, piece in enumerate(pieces)]
    return torch.cat(columns, -1) + 1


def _rotate_halves(query, cos, sin):
    heads = query.view(2, 13, 3, 20).transpose(1, 2)
    return heads * cos + torch.cat((-heads[..., 10:], heads[..., :10]), -1) * sin


def _rotate_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1)


def _layer_norm(x, gain, bias):
    return functional.layer_norm(x, gain.shape, gain, bias)


def _update_in_place(x, step):
    x.sub_(x.mean(-1, keepdim=True)).add_(step)
    return x.exp()


def _labels(classes, rows):
    return torch.randint(classes, (rows,)).index_fill(0, torch.tensor([1]), -100)


# Each is a function and a maker of its arguments. These must be one kernel each.
FUSED_WHOLE = {
    "softmax gradient, last axis": (_softmax_grad(-1), lambda: (x(2, 32, 128), x(2, 32, 128))),
    "softmax gradient, middle axis": (_softmax_grad(1), lambda: (x(2, 67, 250), x(2, 67, 250))),
    "concat of four columns": (_stack_scaled, lambda: [x(1, 22, 150) for _ in range(4)]),
    "split into four columns": (lambda a: _stack_scaled(*a.split(1, -1)), lambda: [x(22, 150, 4)]),
    "concat of widths 1 and 1": (
        lambda a, b: torch.cat((a.exp(), b * 2), -1),
        lambda: (x(3001, 1), x(3001, 1)),
    ),
    "concat of widths 37 and 50": (
        lambda a, b: torch.cat((a.exp(), b * 2), -1),
        lambda: (x(61, 37), x(61, 50)),
    ),
    "refined reshape": (lambda a, b: (a + b).reshape(35, 9).exp(), lambda: (x(5, 7, 9), x(7, 1))),
    "group norm": (_group_norm, lambda: (x(3, 12, 5, 7), x(12))),
}
BF16 = torch.bfloat16
SHAPES = {
    **FUSED_WHOLE,
    "no axes": (lambda a, b: (a * b).tanh(), lambda: (w(), w())),
    "one axis with a tail": (lambda a: functional.gelu(a) + 1, lambda: [w(5003, dtype=BF16)]),
    "five broadcast axes": (
        lambda a, b, c: a * b + c,
        lambda: (x(3, 1, 5, 1, 9), x(4, 1, 6, 1), x(3, 4, 1, 6, 9)),
    ),
    "transposed operand": (lambda a, b: a.t() * b + 1, lambda: (x(70, 45), x(45, 70))),
    "transposed mask": (lambda m, b: b.where(m.t(), 2.0) + 1, lambda: (x(70, 45) > 0, x(45, 70))),
    "distant axes transposed": (
        lambda a, b, c: a.permute(2, 1, 0) * b + c.permute(0, 2, 1),
        lambda: (x(11, 5, 19), x(19, 5, 11), x(19, 11, 5)),
    ),
    "strided operands": (lambda a: a[1:, ::3] * a[:-1, 1::3] + 1, lambda: [w(21, 90)]),
    "a lone stride of two": (lambda a: a[:, 1::2].exp() + 1, lambda: [w(8, 128)]),
    "rows reversed": (lambda a: a.flip(0).exp() + 1, lambda: [x(9, 70)]),
    "concat of three columns": (lambda a: torch.stack((a, a * 2, a.exp()), -1), lambda: [w(777)]),
    "pad": (lambda a: functional.pad(a * 2, (3, 2, 1, 0), value=7.0), lambda: [w(13, 21)]),
    "rotary by halves": (_rotate_halves, lambda: (w(2, 13, 60), x(13, 20), x(13, 20))),
    "rotary by pairs": (_rotate_pairs, lambda: (x(3, 13, 20), x(13, 10), x(13, 10))),
    "positions": (lambda a: a.tril(2) + torch.arange(45) * 3, lambda: [x(37, 45)]),
    "softmax, held": (lambda a: (a * 2).softmax(-1), lambda: [w(29, 100, dtype=torch.float16)]),
    "softmax, looped": (lambda a: (a * 2).softmax(-1), lambda: [w(4, 4097)]),
    "softmax down columns": (lambda a: (a * 2).softmax(0), lambda: [w(150, 70)]),
    "softmax of a transpose": (
        lambda a, b: (a.t() + b).softmax(-1),
        lambda: (x(90, 21), x(21, 90)),
    ),
    "norm with column sums, held": (_layer_norm, lambda: (w(23, 70), w(70), w(70))),
    "norm with column sums, looped": (_layer_norm, lambda: (w(19, 1100), w(1100), w(1100))),
    "group norm, looped": (_group_norm, lambda: (w(2, 12, 23, 29), w(12))),
    "outer and inner axes reduced": (lambda a: (a * a).sum((0, 2)), lambda: [x(9, 5, 33)]),
    "full reduction": (lambda a: (a.abs().amax(), a.square().mean()), lambda: [x(601, 777)]),
    "count": (lambda a: (a > 0).sum(-1), lambda: [x(11, 300)]),
    "count in two stages": (lambda a: (a > 0).sum(), lambda: [x(2_000_003)]),
    "any": (lambda a: (a > 2).any(-1), lambda: [x(50, 30)]),
    "cross entropy": (functional.cross_entropy, lambda: (w(21, 333), _labels(333, 21))),
    "update in place": (_update_in_place, lambda: (x(7, 2100), x(2100))),
}
# Run with symbolic sizes, at each of these.
DYNAMIC_SIZES = ((3, 7), (70, 130), (5, 2100))
DYNAMIC = {
    "pointwise": (lambda a, b: a.t() * b[:, None], lambda m, n: (x(n, m).t(), x(n))),
    "softmax": (lambda a: (a * 2).softmax(-1), lambda m, n: [w(m, n)]),
    "norm": (_layer_norm, lambda m, n: (w(m, n), w(n), w(n))),
    "mean": (lambda a: a.square().mean(), lambda m, n: [w(m, n)]),
    "concat": (lambda a, b: torch.cat((a.exp(), b * 2), -1), lambda m, n: (x(m, n), x(m, n + 2))),
    "stack": (lambda a: torch.stack((a.exp(), a * 2), -1), lambda m, n: [w(m, n)]),
}
