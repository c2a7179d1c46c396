"""Seeded random programs, as source text, with the calls to make of each."""

import contextlib
import dataclasses
import math
import random
import re
import warnings
from dataclasses import dataclass, field

import torch

# 17, 33 and 65 are just past a vector; 130 and 1030 are past a tile and a block of a sum.
EXTENTS = [0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 8, 8, 9, 12, 12, 16, 17, 17, 33, 65, 130, 1030]
SMALL_EXTENTS = [1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 9]  # So that half of one often comes to 1.
MOST_CELLS = 20_000
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
TYPES |= {"i64": torch.int64, "i32": torch.int32, "b8": torch.bool}

# In a step, x is a recent value, y and z broadcast with it, d and e are dimensions of it, k is a
# small count, c is a number, which may be an argument, and t is a type.
# These give the same bits compiled and in eager:
MOVES = """
x.transpose(d, e) | x.movedim(d, e) | x.unsqueeze(d) | x.squeeze(d) | x.flatten()
x.flatten(d) | x.flatten(0, d) | x.reshape(-1, x.shape[d]) | x.reshape(x.shape[d], -1)
x.unflatten(d, (k, -1)) | x.unflatten(d, (-1, k)) | x.reshape(k, -1) | x.reshape(x.shape[::-1])
x.transpose(d, e).reshape(x.shape) | x.unflatten(d, (k, -1)).transpose(d, d + 1).flatten(d, d + 1)
x[k:] | x[:-k] | x[::k] | x[..., k:] | x[..., :k] | x[..., 1::2] | x[..., -k:] | x[:, 1:-1]
x.select(d, -1) | x.select(d, k - 1) | x.narrow(d, 1, x.shape[d] // 2) | x.chunk(k, d)[-1]
x.unsqueeze(d).expand(*x.shape[:d], k, *x.shape[d:]) | x.contiguous() | x.flip(d) | x.roll(k, d)
torch.cat([x, x.flip(e)], d) | torch.cat([x, y], d) | torch.cat([y, x, z], d) | x.detach()
torch.cat(x.chunk(2, d)[::-1], d) | torch.stack([x, y], d) | torch.stack([x, -x], -1).flatten(-2)
F.pad(x, (k, 1), value=c) | F.pad(x, (0, k, 1, 0)) | F.pad(x, (-1, k)) | x.repeat_interleave(k, d)
x.tile(k) | x.tril(k - 2) | x.triu(1) | x.diagonal(0, d, e) | x.clone() | -x | x.unbind(d)[0]
""".strip()
DERIVED = """
x[: x.shape[0] // 2] | x.narrow(d, 0, x.shape[d] - k) | x[..., x.shape[-1] // 2 :] | x.flip(d)
x[..., : (x.shape[-1] + 1) // 3] | x.narrow(d, 0, x.shape[d] // k).expand_as(x) | x.flip(d, e)
x.flatten().roll(k).view(x.shape) | x.tile(2).reshape(-1, x.shape[-1]).flip(0) | x.split(k, d)[0]
x.flatten().flip(0).view(x.shape) | x.reshape(-1, x.shape[d]).flip(0) | x.clone().fill_(c)
x.flatten().clone().as_strided((x.numel() // 2,), (2,), 0) | x.unfold(d, 2, 1)
x.flatten().clone().as_strided((2, 2), (1, 2), k - 1) | torch.cat([x, -y, z] * 6, d)
""".strip()
# These jump, or their gradients do, so that they are given only operands with the same bits.
JUMPS = """
x > y | x == y | x <= c | x.isnan() | x.to(t) | x.relu() | x.abs() | x.floor() | x.sign()
torch.where(x > y, x, z) | x.masked_fill(y < 0, c) | torch.maximum(x, y) | x.clamp(-1, k)
x.amax(d) | x.amin((d, e), keepdim=True) | x.max(d).values | x.argmax(d) | x.min() | x.any(d)
torch.logical_and(x, y) | x % k | x // k | x.all()
""".strip()
ROUNDS = """
x + y | x - y | x * y | x * y + z | x + c | c - x | x * c | x / k | x / (y * y + 1) | x**2
x + y | x * y | torch.add(x, y, alpha=k) | x.tanh() | x.sigmoid() | x.tanh().exp() | F.gelu(x)
(x * x + 1).log() | (x * x + 1).rsqrt() | F.silu(x) | x.float() | x * x.shape[d]
x + torch.arange(x.shape[-1], device=x.device) | x.sum(d) | x.sum(d, keepdim=True) | x.sum()
x.sum((d, e)) | x.mean(d, keepdim=True) | x.mean() | x - x.mean(d, keepdim=True) | x.var(d)
x * y.sum(-1, keepdim=True) | x.softmax(d) | x.log_softmax(d) | x.logsumexp(d) | x.cumsum(d)
F.layer_norm(x, x.shape[-1:]) | x @ x.mT | x.sum(d) + x.sum()
""".strip()
UPDATES = """
x.add_(y) | x.mul_(c) | x.copy_(y) | x[k:].zero_() | x[..., :k].mul_(2) | x[..., ::2].fill_(c)
x.select(d, 0).add_(1) | x.transpose(d, e).sub_(k) | x.copy_(x.flip(d)) | x.view(-1)[1:].neg_()
x.sub_(x.sum(d, keepdim=True)) | x[1:].copy_(x[:-1].clone()) | x.add_(x.transpose(d, e) * 2)
""".strip()
# Each is one rounding, in a store. A program of these and of moves must give eager's very bits.
STORES = """
x.add_(y) | x.sub_(y) | x.mul_(y) | x.mul_(1.5) | x.copy_(y) | x[k:].add_(1) | x[..., ::2].mul_(3)
x.clone().add_(y) | x.clone().sub_(y) | x.clone().mul_(y) | x.clone().add_(y).sub_(x)
""".strip()
SCALARS = "x * c | x + c | x.clamp(-c, c) | torch.add(x, y, alpha=c) | F.leaky_relu(x, c) | x / c"
LAYOUTS = ["dense", "transposed", "strided", "expanded"]
# What a saved tensor, or a gradient, may be by the time that the backward gets it.
DISGUISES = {
    None: lambda x: x,
    "contiguous": torch.Tensor.contiguous,
    "spread out": lambda x: x.new_zeros(*x.shape, 2)[..., 1].copy_(x),
    "negative bit": lambda x: torch._neg_view(-x) if x.is_floating_point() else x,
    "zeros": torch.zeros_like,
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
}


def _steps(text):
    return [step.strip() for line in text.splitlines() for step in line.split("|")]


@dataclass(frozen=True)
class Call:
    """How one call differs from the inputs' description."""

    growth: tuple[int, int] = (1, 0)  # Each size above 1 is multiplied, and then added to.
    offset: int = 0  # Of each input in its storage.
    layout: str | None = None  # Of the first input.
    number: float = 0.5
    saved: str | None = None  # Of DISGUISES.
    gradient: str | None = None
    may_compile: bool = True  # If not, it tests that the guards let through only what fits.
    restarts: bool = False  # Dynamo forgets, so that only the graph cache remembers.


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str
    layout: str
    has_specials: bool
    requires_grad: bool

    def make(self, generator, earlier, types, device, call):
        layout = self.layout if earlier else call.layout or self.layout
        if layout == "alias":
            return earlier[0].detach()[..., 1:]
        times, plus = call.growth
        shape = [size * times + plus if size > 1 else size for size in self.shape]
        stored = {
            "transposed": shape[::-1],
            "strided": [*shape[:-1], 2 * shape[-1] + 1] if shape else [],
            "expanded": [1, *shape[1:]] if shape else [],
        }.get(layout, shape)
        data = torch.randn(call.offset + math.prod(stored), generator=generator)
        if not TYPES[self.dtype].is_floating_point:
            data = data > 0 if self.dtype == "b8" else data * 4
        elif self.has_specials and data.numel():
            places = torch.randint(data.numel(), (3,), generator=generator)
            data[places] = torch.tensor([math.nan, math.inf, -math.inf])
        data = data.to(TYPES[self.dtype]).to(types[self.dtype]).to(device)
        data = data[call.offset :].view(stored)
        if shape and layout == "transposed":
            data = data.permute(*reversed(range(len(shape))))
        elif shape and layout == "strided":
            data = data[..., 1::2]
        elif layout == "expanded":
            data = data.expand(shape)
        return data.detach()


@dataclass
class Program:
    seed: int
    inputs: list[Input]
    lines: list[str] = field(default_factory=list)
    returned: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=lambda: [Call()])
    dynamic: bool = False
    differentiates: bool = False
    is_exact: bool = False
    coarsest: torch.dtype | None = None

    @property
    def source(self):
        parameters = ", ".join(f"a{n}" for n in range(len(self.inputs)))
        body = [*self.lines, f"return [{', '.join(self.returned)}]"]
        return "\n    ".join([f"def program({parameters}, number):", *body])

    def __str__(self):
        flags = [name for name in ("dynamic", "differentiates", "is_exact") if getattr(self, name)]
        head = ", ".join([f"seed {self.seed}", *flags])
        return "\n".join([head, *map(str, self.inputs), *map(str, self.calls), self.source])

    def arguments(self, call, types=TYPES, device="cpu"):
        generator = torch.Generator().manual_seed(self.seed)
        made = []
        for spec in self.inputs:
            made.append(spec.make(generator, made, types, device, call))
            made[-1].requires_grad_(spec.requires_grad and self.differentiates)
        return made

    def observe(self, wrap=lambda fn: fn, types=TYPES, device="cpu"):
        """A function that makes one call on new inputs, and gives all that can be seen of it."""
        scope = _scope(types)
        source = self.source if types is TYPES else self.source.replace(".float()", ".double()")
        exec(compile(source, f"<program {self.seed}>", "exec"), scope)
        function = wrap(scope["program"])

        def run(call):
            args = self.arguments(call, types, device)
            leaves = {f"gradient {n}": x for n, x in enumerate(args) if x.requires_grad}
            hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, DISGUISES[call.saved])
            with hooks if call.saved else contextlib.nullcontext():
                outputs = function(*args, call.number)
            seen = {f"output {n}": x for n, x in enumerate(outputs)}
            seen |= {f"input {n}": x for n, x in enumerate(args)}
            if roots := [x for x in outputs if x.requires_grad]:
                generator = torch.Generator().manual_seed(1)
                disguise = DISGUISES[call.gradient]
                upstream = [torch.randn(x.shape, generator=generator).bfloat16() for x in roots]
                torch.autograd.backward(roots, [disguise(g.to(x)) for g, x in zip(upstream, roots)])
            return seen | {name: x.grad for name, x in leaves.items()}

        return run

    def runs_in_eager(self, call):
        """With no hook too, since one turns off autograd's check of updates to saved tensors."""
        try:
            for variant in {call, dataclasses.replace(call, saved=None)}:
                self.observe()(variant)
        except (RuntimeError, IndexError, ValueError, TypeError, NameError):
            return False
        return True


def _scope(types):
    return {"__name__": __name__, "torch": torch, "F": torch.nn.functional, **types}


def _draw_inputs(rng, most_elements, extents, usual):
    shape = [most_elements + 1]
    while math.prod(max(size, 1) for size in shape) > most_elements:
        shape = rng.choices(extents, k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
    inputs = []
    has_specials = rng.random() < 0.15
    for number in range(rng.randint(1, 3)):
        sizes = shape
        if number and rng.random() < 0.5:  # One that broadcasts against the first.
            sizes = [rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) :]]
        dtype = usual if rng.random() < 0.8 else rng.choice(list(TYPES))
        layout = rng.choice(["dense"] * 4 + LAYOUTS + ["alias"] * (number > 0))
        needs_grad = TYPES[dtype].is_floating_point and layout != "alias" and rng.random() < 0.7
        inputs.append(Input(tuple(sizes), dtype, layout, has_specials, needs_grad))
    return inputs


def _draw_calls(rng, dynamic, takes_number):
    def disguised(**changes):
        saved = rng.choice([None] * 5 + ["contiguous", "spread out", "negative bit"])
        gradient = rng.choice([None] * 10 + ["negative bit", "zero tensor"])
        return Call(saved=saved, gradient=gradient, **changes)

    calls = [disguised(offset=rng.choice([0, 0, 0, 3]))]
    calls += [disguised(offset=rng.choice([0, 1, 5]), may_compile=False)]
    if dynamic:
        growths = [(2, 0), (1, 1), (1, 4), (1, -1)]
        calls += [disguised(growth=g, offset=calls[0].offset, may_compile=False) for g in growths]
    if takes_number:
        calls += [Call(number=number) for number in (0.75, 1.25)]
    elif rng.random() < 0.1:
        calls += [disguised(layout=rng.choice(LAYOUTS))]
    if rng.random() < 0.15:
        again = dataclasses.replace(rng.choice(calls), restarts=True, may_compile=True)
        calls += [again, *(dataclasses.replace(call, may_compile=False) for call in calls)]
    return calls


class _Writer:
    """Adds steps that eager accepts, running each to learn the shape of its result."""

    def __init__(self, rng, program, most_elements, takes_number):
        self.rng = rng
        self.most_elements = most_elements
        self.lines = program.lines
        self.values = {f"a{n}": x for n, x in enumerate(program.arguments(Call()))}
        self.kinds = {
            MOVES: 7,
            DERIVED: 4 if program.dynamic else 1,
            JUMPS: 3,
            ROUNDS: 8,
            UPDATES: 2,
        }
        self.kinds[SCALARS] = 6 * takes_number
        if program.is_exact:
            self.kinds = {MOVES: 2, STORES: 5}
        self.unused = []  # The names of the values that no step has read.
        self.rounded = set()  # The storages whose bits may differ from eager's.

    def _is_rounded(self, name):
        return self.values[name].untyped_storage()._cdata in self.rounded

    def _partner(self, x):
        def fits(shape):
            return all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], x.shape[::-1]))

        return self.rng.choice([name for name, y in self.values.items() if fits(y.shape)])

    def try_step(self):
        rng = self.rng
        kind = rng.choices(list(self.kinds), list(self.kinds.values()))[0]
        x = rng.choice(list(self.values)[-2:] if rng.random() < 0.7 else list(self.values))
        value = self.values[x]
        step = rng.choice(_steps(kind))
        words = {"x": x, "y": self._partner(value), "z": self._partner(value)}
        words |= {name: rng.randrange(max(value.dim(), 1)) for name in "de"}
        words |= {"k": rng.randint(1, 4), "c": rng.choice([2, -1, 0, 0.5, 1.5, -0.75])}
        words["t"] = rng.choice(["f32", "bf16", "f16", "b8", "i32", "i64"])
        words["c"] = "number" if kind is SCALARS else words["c"]
        operands = [words[name] for name in re.findall(r"\b[xyz]\b", step)]
        is_rounded = any(map(self._is_rounded, operands))
        overflows = "(t)" in step and words["t"][0] == "i" and not value.isfinite().all()
        jumps = kind is JUMPS or "clamp" in step or "relu" in step
        if (jumps and is_rounded) or overflows:
            return
        text = re.sub(r"\b[xyzdekct]\b", lambda word: str(words[word[0]]), step)
        try:
            result = eval(text, _scope(TYPES) | self.values | {"number": Call.number})
        except (RuntimeError, IndexError, ValueError, TypeError):
            return
        if result.numel() > 4 * self.most_elements or result.dim() > 5:
            return
        rounds = kind in (ROUNDS, UPDATES, SCALARS) or "%" in step
        if (is_rounded or rounds) and result.is_floating_point():
            self.rounded.add(result.untyped_storage()._cdata)
        if kind is UPDATES or (kind is STORES and "clone" not in step):
            self.lines.append(text)
            return
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.values[name] = result
        self.unused = [other for other in self.unused if other not in operands] + [name]


def generate(seed, most_elements=MOST_CELLS):
    """The programs of odd seeds are dynamic."""
    rng = random.Random(seed)
    dynamic = bool(seed % 2)
    (kind,) = rng.choices(["plain", "exact", "takes a number"], weights=[8, 1, 1])
    is_exact = kind == "exact"
    takes_number = kind == "takes a number"
    types = ["bf16", "f16"] if is_exact else ["f32"] * 6 + ["bf16", "f16", "i64"]
    while True:
        extents = SMALL_EXTENTS if dynamic and rng.random() < 0.6 else EXTENTS
        inputs = _draw_inputs(rng, most_elements // (1 + 3 * dynamic), extents, rng.choice(types))
        program = Program(seed, inputs, dynamic=dynamic, is_exact=is_exact)
        program.calls = _draw_calls(rng, dynamic, takes_number)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if _write(program, _Writer(rng, program, most_elements, takes_number), rng):
                return program


def _write(program, writer, rng):
    length = rng.randint(3, 8 if program.dynamic else 12)
    while len(writer.lines) < length or not writer.unused:
        writer.try_step()
    program.returned = list(dict.fromkeys([*writer.unused, rng.choice(list(writer.values))]))
    types = {x.dtype for x in writer.values.values()}
    program.coarsest = next((t for t in (torch.bfloat16, torch.float16) if t in types), None)
    for differentiates in (not program.is_exact, False):  # Autograd refuses some updates.
        program.differentiates = differentiates
        if program.runs_in_eager(program.calls[0]):
            return True
    return False
