"""Compares random programs with eager, and shrinks those that fail. `make fuzz` runs this."""

import argparse
import collections
import contextlib
import faulthandler
import functools
import math
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from dataclasses import replace
from unittest import mock

import torch
from agreement import differences
from random_programs import MOST_CELLS, TYPES, Call, generate
from support import reporting, whatever_it_gains

from torch_ascend_backend._codegen import dead_products
from torch_ascend_backend._compile import graph_cache
from torch_ascend_backend._torch_private import aot_settings
from torch_ascend_backend.fx_passes.pipeline import PASSES
from torch_ascend_backend.kernels.host import c_compiler

WIDE_TYPES = {name: torch.float64 if t.is_floating_point else t for name, t in TYPES.items()}
CELLS = {"cpu": MOST_CELLS, "npu": 3000}  # Triton's interpreter is slow.
_MOST_ROUNDING = 1e-4


def _unequal(got, want):
    """For a program that must give eager's bits, apart from those of NaN and the sign of 0."""
    pairs = {name: (got[name].cpu(), x) for name, x in want.items()}
    return {
        name: "its bits differ"
        for name, (a, b) in pairs.items()
        if a.shape == b.shape and not ((a == b) | (a.isnan() & b.isnan())).all()
    }


def _unlike_to_autograd(got, want):
    """Autograd refuses to update in place a view that a compiled function made."""
    found = {}
    for name in (name for name in want if name.startswith("output")):
        if got[name].requires_grad != want[name].requires_grad:
            found[f"requires_grad of {name}"] = f"it is {got[name].requires_grad}"
        if got[name]._is_view() and not want[name]._is_view():
            found[f"base of {name}"] = "it is a view, where eager's is none"
    return found


class _Casts(torch.overrides.TorchFunctionMode):
    """Notes which casts make a new tensor. Given such notes, it makes the same ones do so."""

    def __init__(self, copies=()):
        super().__init__()
        self.copies = []
        self._wanted = iter(copies)

    def __torch_function__(self, func, _, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.Tensor.to, torch.Tensor.float, torch.Tensor.double):
            result = result.clone() if next(self._wanted, False) else result
            self.copies.append(result is not args[0])
        return result


def in_float64(program, call):
    """Its results with every float in float64, those made of integers too."""
    narrow = _Casts()

    def noted(fn):
        def run(*args):
            with narrow:
                return fn(*args)

        return run

    def widened(fn):
        def run(*args):
            torch.set_default_dtype(torch.float64)
            try:
                with _Casts(narrow.copies):
                    return fn(*args)
            finally:
                torch.set_default_dtype(torch.float32)

        return run

    program.observe(noted)(call)
    return program.observe(widened, WIDE_TYPES)(call)


def _is_eagers_own_rounding(name, got, precise, program, call):
    """Whether eager is as far from float64 on other inputs, as in a sum that cancels.

    Its error on one input may be small by luck. An error beyond `_MOST_ROUNDING` is never excused.
    """

    def error(x, exact):
        if x is None or exact is None or x.shape != exact.shape or not x.is_floating_point():
            return math.nan
        return (x.detach().cpu().double() - exact.detach()).abs().max().item() if x.numel() else 0

    if name not in got or not (ours := error(got[name], precise()[name])) <= _MOST_ROUNDING:
        return False
    others = (replace(program, seed=program.seed + n) for n in range(1, 9))
    pairs = ((x.observe()(call), in_float64(x, call)) for x in others if x.runs_in_eager(call))
    return any(ours <= 2 * error(eager[name], exact[name]) for eager, exact in pairs)


def _failures(program, device, **backend):
    """What differs from eager, by name."""
    torch._dynamo.reset()
    compile_it = functools.partial(torch.compile, dynamic=program.dynamic or None, **backend)
    run = program.observe(compile_it, device=device)
    eager = program.observe()
    found = {}
    for number, call in enumerate(program.calls):
        if not program.runs_in_eager(call):
            continue
        if call.restarts:
            torch._dynamo.reset()
        if device != "cpu" and call.gradient:
            call = replace(call, gradient=None)  # torch_npu has no such flags.
        try:
            with torch.compiler.set_stance("default" if call.may_compile else "eager_on_recompile"):
                got = run(call)
        except Exception:
            return found | {f"exception in call {number}": traceback.format_exc(limit=-6)}
        plain = replace(call, saved=None)  # Some of eager's own gradients trust saved strides.
        if call.gradient == "zero tensor":  # Times NaN it gives 0 in eager: a known difference.
            plain = replace(plain, gradient="zeros")
        want = eager(plain)
        precise = functools.cache(functools.partial(in_float64, program, plain))
        # An NPU's own operators do not keep the CPU's strides, and a disguise changes a gradient's.
        strides = device == "cpu" and not (call.saved or call.gradient)
        wrong = _unequal(got, want) if program.is_exact else {}
        wrong |= _unlike_to_autograd(got, want)
        for name, text in differences(got, want, precise, program.coarsest, strides).items():
            is_values = " cells; " in text  # Not another shape or type.
            if not (is_values and _is_eagers_own_rounding(name, got, precise, program, plain)):
                wrong[name] = text
        found |= {f"{name} in call {number}": text for name, text in wrong.items()}
    return found


def compare(program, device="cpu"):
    """The failures that `aot_eager` does not share, as text; and the report."""
    # On an NPU `verify` is on, as it is for users, so a false alarm fails too.
    options = {"strict": True, "tune": False}
    smallest = 0 if any(call.restarts for call in program.calls) else graph_cache._SMALLEST
    with (
        warnings.catch_warnings(),
        mock.patch.object(graph_cache, "_SMALLEST", smallest),
        # So that kernels overwrite even small products, from the first call on.
        mock.patch.object(dead_products, "_SMALLEST_BYTES", 0),
        aot_settings(check_custom_op_aliasing=False),
        contextlib.nullcontext() if device == "cpu" else whatever_it_gains(),
    ):
        warnings.simplefilter("ignore")
        with reporting() as report:
            ours = _failures(program, device, backend="ascend", options=options)
        shared = _failures(program, device, backend="aot_eager") if ours else {}
        if any(name.startswith("strides") and name not in shared for name in ours):
            # With no pass at all, results have the strides that tracing gave: a known difference.
            bare = _failures(program, device, backend="ascend", options={"disable": list(PASSES)})
            shared |= {
                name: text
                for name, text in bare.items()
                if text == ours.get(name) and name.startswith("strides")
            }
    # After aot_eager has raised, it says nothing about that call or any later one.
    ends = [_call_of(name) for name in shared if name.startswith("exception")]
    first_raising = min(ends, default=math.inf)
    only_ours = [name for name in ours if name not in shared and _call_of(name) < first_raising]
    lines = [f"{name}: {ours[name]}" for name in only_ours]
    return "\n".join([str(program), *lines]) if lines else "", report()


def _call_of(name):
    return int(name.rpartition(" ")[2])


def _simpler(program):
    """Programs one step simpler than this one, the boldest first."""
    lines = program.lines
    calls = program.calls
    inputs = program.inputs

    def without(items, n):
        return [*items[:n], *items[n + 1 :]]

    for name in ("dynamic", "differentiates"):
        if getattr(program, name):
            yield replace(program, **{name: False})
    if len(calls) > 2:
        yield replace(program, calls=calls[:1])
        yield from (replace(program, calls=[calls[0], call]) for call in calls[1:])
    for n in range(len(calls)) if len(calls) > 1 else ():
        yield replace(program, calls=without(calls, n))
    for n in range(len(program.returned)) if len(program.returned) > 1 else ():
        yield replace(program, returned=without(program.returned, n))
    for n, line in reversed(list(enumerate(lines))):
        name, *operands = re.findall(r"\b[av]\d+\b", line)
        rename = functools.partial(re.sub, rf"\b{name}\b", operands[0]) if " = " in line else str
        other_lines = list(map(rename, without(lines, n)))
        yield replace(program, lines=other_lines, returned=list(map(rename, program.returned)))
    if len(calls) == 1 and calls != [Call()]:
        yield replace(program, calls=[Call()])
    for n, spec in enumerate(inputs):
        if (plain := replace(spec, layout="dense", has_specials=False)) != spec:
            yield replace(program, inputs=[*inputs[:n], plain, *inputs[n + 1 :]])
    for size in sorted({size for spec in inputs for size in spec.shape if size > 2}):
        shapes = [tuple(max(n // 2, 2) if n == size else n for n in x.shape) for x in inputs]
        yield replace(program, inputs=[replace(x, shape=s) for x, s in zip(inputs, shapes)])


def shrunk(program, device="cpu"):
    """A program that fails too, and that no single step makes simpler."""
    while True:
        for simpler in _simpler(program):
            if simpler.runs_in_eager(simpler.calls[0]) and compare(simpler, device)[0]:
                program = simpler
                break
        else:
            return program


def check_seeds(seeds, device="cpu"):
    """Require that every program agrees, and that most of them run generated kernels."""
    results = [compare(generate(seed, CELLS[device]), device) for seed in seeds]
    failures = [text for text, _ in results if text]
    assert not failures, "\n\n".join(failures)
    assert 2 * sum(bool(report.kernels) for _, report in results) > len(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many programs; every other one is dynamic")
    parser.add_argument("--first", type=int, help="the first seed; by default a fresh one")
    parser.add_argument("--device", choices=CELLS, default="cpu")
    parser.add_argument("--quick", action="store_true", help="build C without optimisation")
    parser.add_argument("--no-shrink", action="store_true")
    args = parser.parse_args()
    first = random.randrange(10**9) if args.first is None else args.first
    flags = (*c_compiler._REQUIRED, *["-O0"] * args.quick)
    if args.device == "npu":
        import torch_npu  # noqa: F401
    faulthandler.enable()
    counts = collections.Counter()
    with tempfile.TemporaryDirectory(prefix="fuzz-") as folder:
        if args.device == "cpu":  # The simulator lives in the usual cache.
            os.environ["TORCH_ASCEND_CACHE_DIR"] = folder
        for seed in range(first, first + args.count):
            print(f"\rseed {seed} ", end="", file=sys.stderr, flush=True)  # In case of a crash.
            program = generate(seed, CELLS[args.device])
            with mock.patch.object(c_compiler, "_REQUIRED", flags):
                text, report = compare(program, args.device)
            if text and args.quick:  # Without vector lanes, a sum is less accurate.
                text = compare(program, args.device)[0]
            facts = {"dynamic": program.dynamic, "kernels": report.kernels, "failed": text}
            counts.update(name for name, holds in facts.items() if holds)
            if text and not args.no_shrink:
                text = compare(shrunk(program, args.device), args.device)[0] or text
            if text:
                print(f"FAILED {text}\n", flush=True)
    print(
        f"{args.count} programs from seed {first} on {args.device}: {counts['dynamic']} dynamic, "
        f"{counts['kernels']} ran kernels, {counts['failed']} failed"
    )
    return int(bool(counts["failed"]))


if __name__ == "__main__":
    sys.exit(main())
