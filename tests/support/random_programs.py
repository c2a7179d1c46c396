"""Seeded random programs, as source text, and their comparison with eager.

`python tests/random_programs.py FIRST LAST` checks the seeds in that range and prints each failure.
"""

import contextlib
import functools
import math
import random
import re
import sys
import traceback
import warnings
from dataclasses import dataclass

import torch
from agreement import differences
from support import reporting

# 17, 33 and 65 are just past a vector; 130 and 1030 are past a tile and a block of a sum.
EXTENTS = [0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 8, 8, 9, 12, 12, 16, 17, 17, 33, 65, 130, 1030]
MOST_CELLS = 20_000
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
TYPES |= {"i64": torch.int64, "i32": torch.int32, "b8": torch.bool}

# In a step, x is a recent value, y and z broadcast with it, d and e are dimensions of it, k is a
# small count, c is a number and t a type. These give the same bits compiled and in eager:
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


def _steps(text):
    return [step.strip() for line in text.splitlines() for step in line.split("|")]


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str
    layout: str
    has_specials: bool
    requires_grad: bool

    def make(self, generator, earlier, types, device, scale):
        if self.layout == "alias":
            return earlier[0].detach()[..., 1:]
        shape = [size * scale if size > 1 else size for size in self.shape]
        stored = {
            "transposed": shape[::-1],
            "strided": [*shape[:-1], 2 * shape[-1] + 1] if shape else [],
            "expanded": [1, *shape[1:]] if shape else [],
        }.get(self.layout, shape)
        data = torch.randn(stored, generator=generator)
        if not TYPES[self.dtype].is_floating_point:
            data = data > 0 if self.dtype == "b8" else data * 4
        elif self.has_specials and data.numel():
            places = torch.randint(data.numel(), (3,), generator=generator)
            data.view(-1)[places] = torch.tensor([math.nan, math.inf, -math.inf])
        data = data.to(TYPES[self.dtype]).to(types[self.dtype]).to(device)
        if shape and self.layout == "transposed":
            data = data.permute(*reversed(range(len(shape))))
        elif shape and self.layout == "strided":
            data = data[..., 1::2]
        elif self.layout == "expanded":
            data = data.expand(shape)
        return data.detach()


@dataclass
class Program:
    seed: int
    inputs: list[Input]
    source: str = ""
    dynamic: bool = False
    differentiates: bool = False
    coarsest: torch.dtype = torch.float32

    def __str__(self):
        head = f"seed {self.seed}, dynamic={self.dynamic}, differentiates={self.differentiates}"
        return "\n".join([head, *map(str, self.inputs), self.source])

    def arguments(self, types=TYPES, device="cpu", scale=1):
        generator, made = torch.Generator().manual_seed(self.seed), []
        for spec in self.inputs:
            made.append(spec.make(generator, made, types, device, scale))
            made[-1].requires_grad_(spec.requires_grad and self.differentiates)
        return made

    def observe(self, wrap=lambda fn: fn, types=TYPES, **where):
        """A function that runs the program on new inputs, and gives all that can be seen of it."""
        scope = _scope(types)
        source = self.source if types is TYPES else self.source.replace(".float()", ".double()")
        exec(compile(source, f"<program {self.seed}>", "exec"), scope)
        function = wrap(scope["program"])

        def run(scale=1):
            args = self.arguments(types, scale=scale, **where)
            leaves = {f"gradient {n}": x for n, x in enumerate(args) if x.requires_grad}
            outputs = function(*args)
            seen = {f"output {n}": x for n, x in enumerate(outputs)}
            seen |= {f"input {n}": x for n, x in enumerate(args)}
            if roots := [x for x in outputs if x.requires_grad]:
                generator = torch.Generator().manual_seed(1)
                upstream = [torch.randn(x.shape, generator=generator).bfloat16() for x in roots]
                torch.autograd.backward(roots, [g.to(x) for g, x in zip(upstream, roots)])
            return seen | {name: x.grad for name, x in leaves.items()}

        return run


def _scope(types):
    return {"__name__": __name__, "torch": torch, "F": torch.nn.functional, **types}


def _draw_inputs(rng, most_cells):
    shape = [most_cells + 1]
    while math.prod(max(size, 1) for size in shape) > most_cells:
        shape = rng.choices(EXTENTS, k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
    usual, inputs = rng.choice(["f32"] * 6 + ["bf16", "f16", "i64"]), []
    has_specials = rng.random() < 0.15
    for number in range(rng.randint(1, 3)):
        own = shape
        if number and rng.random() < 0.5:
            own = [rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) :]]
        dtype = usual if rng.random() < 0.8 else rng.choice(list(TYPES))
        layouts = ["dense"] * 5 + ["transposed", "strided", "expanded"] + ["alias"] * (number > 0)
        layout = rng.choice(layouts)
        needs_grad = TYPES[dtype].is_floating_point and layout != "alias" and rng.random() < 0.7
        inputs.append(Input(tuple(own), dtype, layout, has_specials, needs_grad))
    return inputs


class _Writer:
    """Adds steps that eager accepts, running each to learn the shape of its result."""

    def __init__(self, rng, program, most_cells):
        self.rng, self.most_cells, self.lines = rng, most_cells, []
        self.values = {f"a{n}": x for n, x in enumerate(program.arguments())}
        self.unused, self.rounded = [], set()

    def _is_rounded(self, name):
        return self.values[name].untyped_storage()._cdata in self.rounded

    def _partner(self, x):
        def fits(shape):
            return all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], x.shape[::-1]))

        return self.rng.choice([name for name, y in self.values.items() if fits(y.shape)])

    def try_step(self):
        rng = self.rng
        kind = rng.choices([MOVES, JUMPS, ROUNDS, UPDATES], [8, 3, 8, 2])[0]
        x = rng.choice(list(self.values)[-2:] if rng.random() < 0.7 else list(self.values))
        value, step = self.values[x], rng.choice(_steps(kind))
        words = {"x": x, "y": self._partner(value), "z": self._partner(value)}
        words |= {name: rng.randrange(max(value.dim(), 1)) for name in "de"}
        words |= {"k": rng.randint(1, 4), "c": rng.choice([2, -1, 0, 0.5, 1.5, -0.75])}
        words["t"] = rng.choice(["f32", "bf16", "f16", "b8", "i32", "i64"])
        operands = [words[name] for name in re.findall(r"\b[xyz]\b", step)]
        is_rounded = any(map(self._is_rounded, operands))
        overflows = "(t)" in step and words["t"][0] == "i" and not value.isfinite().all()
        if (kind is JUMPS and is_rounded) or overflows:
            return
        text = re.sub(r"\b[xyzdekct]\b", lambda word: str(words[word[0]]), step)
        try:
            result = eval(text, _scope(TYPES) | self.values)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return
        if result.numel() > 4 * self.most_cells or result.dim() > 5:
            return
        if (is_rounded or kind in (ROUNDS, UPDATES) or "%" in step) and result.is_floating_point():
            self.rounded.add(result.untyped_storage()._cdata)
        if kind is UPDATES:
            self.lines.append(text)
            return
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.values[name] = result
        self.unused = [*(own for own in self.unused if own not in operands), name]


def generate(seed, most_cells=MOST_CELLS):
    rng = random.Random(seed)
    while True:
        program = Program(seed, _draw_inputs(rng, most_cells), dynamic=rng.random() < 0.35)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if _write(program, _Writer(rng, program, most_cells), rng):
                return program


def _write(program, writer, rng):
    length = rng.randint(3, 12)
    while len(writer.lines) < length or not writer.unused:
        writer.try_step()
    returned = dict.fromkeys([*writer.unused, rng.choice(list(writer.values))])
    parameters = ", ".join(f"a{n}" for n in range(len(program.inputs)))
    body = [*writer.lines, f"return [{', '.join(returned)}]"]
    program.source = "\n    ".join([f"def program({parameters}):", *body])
    types = {x.dtype for x in writer.values.values()}
    program.coarsest = next((t for t in (torch.bfloat16, torch.float16) if t in types), None)
    for program.differentiates in (True, False):  # Autograd refuses some updates.
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            return program.observe()()
    return None


def _failures(program, device, **backend):
    """What differs from eager, by name. A dynamic program runs again with larger sizes."""
    torch._dynamo.reset()
    compile_it = functools.partial(torch.compile, dynamic=program.dynamic, **backend)
    run, found = program.observe(compile_it, device=device), {}
    wide = {name: torch.float64 if t.is_floating_point else t for name, t in TYPES.items()}
    for scale in (1, 2) if program.dynamic else (1,):
        try:
            want = program.observe()(scale)
        except (RuntimeError, IndexError, ValueError):
            continue  # The larger sizes do not suit it.
        try:
            with torch.compiler.set_stance("default" if scale == 1 else "eager_on_recompile"):
                got = run(scale)
        except Exception:
            return found | {"exception": traceback.format_exc(limit=-6)}
        precise = functools.cache(functools.partial(program.observe(types=wide), scale))
        # An NPU's own operators do not keep the CPU's strides.
        wrong = differences(got, want, precise, program.coarsest, strides=device == "cpu")
        found |= {f"{name} at scale {scale}": text for name, text in wrong.items()}
    return found


def compare(program, device="cpu", **options):
    """The failures that `aot_eager` does not share, as text; and the report."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with reporting() as report:
            ours = _failures(program, device, backend="ascend", options={"strict": True, **options})
        shared = _failures(program, device, backend="aot_eager") if ours else {}
    lines = [f"{name}: {text}" for name, text in ours.items() if name not in shared]
    return "\n".join([str(program), *lines]) if lines else "", report()


def check_seeds(seeds, device="cpu", most_cells=MOST_CELLS, **options):
    """Require that every program agrees, and that most of them run generated kernels."""
    results = [compare(generate(seed, most_cells), device, **options) for seed in seeds]
    failures = [text for text, _ in results if text]
    assert not failures, "\n\n".join(failures)
    assert 2 * sum(bool(report.kernels) for _, report in results) > len(results)


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        text, ran = compare(generate(number))
        print(f"FAILED {text}\n" if text else f"ok {number}: {ran.summary()}", flush=True)
