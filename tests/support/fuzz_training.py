"""Trains random programs compiled and in eager, and shrinks those that differ.

`make fuzz-training` runs this. After each comparison the compiled run takes eager's values, so
every forward, backward and update is judged alone, to within its own rounding.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import os
import random
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import torch
from random_training import OPTIONS, STEPS, Program, Run, generate
from support import reporting

from torch_ascend_backend._compile import graph_cache
from torch_ascend_backend._runtime import kernel_site
from torch_ascend_backend.fx_passes.head import region
from torch_ascend_backend.kernels.host import c_compiler

# Errors are lengths of differences, relative to the length of eager's tensor.
_FLOAT32_ERROR = 5e-4  # Eager's own smoothed cross entropy can be 2e-4 from float64's.
_UPDATE_ERROR = 1e-5
_HALF_ERROR = 2e-2
_TIMES_EAGERS_ERROR = 3  # Both being measured from a run in float32.
_NOISE = 0.01  # A gradient that cancels to nothing is judged by this part of the largest one.


def _length(x):
    return x.nan_to_num(0, 0, 0).norm().item()


def _difference(got, want, tolerance, floor=0.0, precise=None):
    """How `got` differs from eager's `want`, or None."""
    if not (torch.is_tensor(got) and torch.is_tensor(want)):
        kinds = ["a tensor" if torch.is_tensor(x) else repr(x) for x in (got, want)]
        return None if kinds[0] == kinds[1] else f"{kinds[0]}, where eager has {kinds[1]}"
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{list(got.shape)}, where eager has {want.dtype}{list(want.shape)}"
    got = got.detach().cpu().double()
    want = want.detach().cpu().double()
    if not torch.equal(got.isfinite(), want.isfinite()):
        return "it is NaN or infinite in other places than eager's"
    allowed = tolerance * max(_length(want), floor)
    if (error := _length(got - want)) <= allowed:
        return None
    if torch.is_tensor(precise):
        precise = precise.detach().cpu().double()
        if _length(got - precise) <= allowed + _TIMES_EAGERS_ERROR * _length(want - precise):
            return None
    return f"it is {error:.2g} from eager's, whose length is {_length(want):.2g}"


def _differences(got, want, tolerance, precise=None):
    if got.keys() != want.keys():
        return [f"only one run has {sorted(got.keys() ^ want.keys())}"]
    gradients = [x for name, x in want.items() if name.startswith("gradient") and x is not None]
    largest = max((_length(x.cpu().double()) for x in gradients), default=0.0)
    found = []
    for name in want:
        floor = _NOISE * largest if name.startswith("gradient") else 0.0
        if name == "output loss":  # Terms of about 1 may cancel.
            floor = 0.1
        if text := _difference(got[name], want[name], tolerance, floor, precise and precise[name]):
            found.append(f"{name}: {text}")
    return found


def _first_differences(program, device):
    # On an NPU `verify` is on, as it is for users, so a false alarm fails too.
    ours = Run(program, device, {"strict": True, "tune": False} | OPTIONS[program.options])
    eager = Run(program, device)
    wide = Run(program, device, precision="float32") if program.is_half else None
    update_error = _HALF_ERROR if program.precision == "bfloat16" else _UPDATE_ERROR
    for step in range(STEPS):
        precise = None
        if wide:
            wide.take_from(eager)
            wide.before_step(step if program.event != "forget" else 0)
            precise = wide.forward_and_backward(step)
        eager.before_step(step)
        want = eager.forward_and_backward(step)
        try:
            ours.before_step(step)
            got = ours.forward_and_backward(step)
            tolerance = _HALF_ERROR if wide else _FLOAT32_ERROR
            if not (found := _differences(got, want, tolerance, precise)):
                ours.take_from(eager, gradients_only=True)
                got, want = ({"norm": run.update(), **run.after_update()} for run in (ours, eager))
                found = _differences(got, want, update_error)
        except Exception:
            found = [traceback.format_exc(limit=-8)]
        if found:
            return [f"step {step}, {text}" for text in found]
        ours.take_from(eager)
    return []


def compare(program, device="cpu"):
    """How it differs from eager, as text; and the names of what fired."""
    with mock.patch.dict(kernel_site.verdicts):  # Programs share kernels, which are checked once.
        torch._dynamo.reset()
    sliced = mock.patch.object(region, "_WORTH_SLICING", 0)
    with (
        warnings.catch_warnings(),
        sliced if program.slices else contextlib.nullcontext(),
        mock.patch.object(graph_cache, "key_for", lambda *_: None),  # Its key lacks the threshold.
        reporting() as report,
    ):
        warnings.simplefilter("ignore")
        found = _first_differences(program, device)
    report = report()
    fired = {rewrite.pass_name for rewrite in report.rewrites} - {"padding"}
    for start, name in (("all row-wise work", "layers"), ("the head runs on", "head")):
        if any(rewrite.description.startswith(start) for rewrite in report.rewrites):
            fired.add(f"padding in the {name}")
    for name in ("adam_step", "sgd_step", "clip"):
        fired |= {f"{name} kernel" for kernel in report.kernels if f"{name}_" in kernel.name}
    if any(op.op.startswith("ascend.flash_attention") for op in report.eager_ops):
        fired.add("flash attention")
    return "\n".join([repr(program), *found[:5]]) if found else "", fired - {""}


def shrunk(program, device="cpu"):
    """A program that fails too, with as many of its choices as can be at their plainest."""
    for name in reversed(program.choices()):
        others = {key: value for key, value in program.choices().items() if key != name}
        simpler = Program(program.seed, **others)
        if simpler.is_valid and compare(simpler, device)[0]:
            program = simpler
    return program


@contextlib.contextmanager
def unoptimised_c():
    with mock.patch.object(c_compiler, "_REQUIRED", (*c_compiler._REQUIRED, "-O0")):
        yield


def check_seeds(seeds, device="cpu"):
    """Require that every program agrees with eager. Gives the names of what fired."""
    with unoptimised_c():
        results = [compare(generate(seed, device), device) for seed in seeds]
    failures = [text for text, _ in results if text]
    assert not failures, "\n\n".join(failures)
    return set().union(*(fired for _, fired in results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many programs")
    parser.add_argument("--first", type=int, help="the first seed; by default a fresh one")
    parser.add_argument("--device", choices=["cpu", "npu"], default="cpu")
    parser.add_argument("--no-shrink", action="store_true")
    args = parser.parse_args()
    first = random.randrange(10**9) if args.first is None else args.first
    if args.device == "npu":
        import torch_npu  # noqa: F401
    faulthandler.enable()
    gc.freeze()  # Dynamo collects after each compile, and would walk all of torch's objects.

    failures = 0
    counts = collections.Counter()
    with tempfile.TemporaryDirectory(prefix="fuzz-") as folder, unoptimised_c():
        if args.device == "cpu":  # The simulator lives in the usual cache.
            os.environ["TORCH_ASCEND_CACHE_DIR"] = folder
        for seed in range(first, first + args.count):
            program = generate(seed, args.device)
            text, fired = compare(program, args.device)
            print(f"seed {seed} fired {', '.join(sorted(fired))}", file=sys.stderr, flush=True)
            counts.update(fired)
            if text and not args.no_shrink:
                text = compare(shrunk(program, args.device), args.device)[0] or text
            if text:
                failures += 1
                print(f"FAILED {text}\n", flush=True)
    print(f"{args.count} programs from seed {first} on {args.device}: {failures} failed")
    for name, count in counts.most_common():
        print(f"{count:6} fired {name}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
