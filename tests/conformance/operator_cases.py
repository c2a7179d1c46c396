"""One case of PyTorch's operator suite: an operator, a type, and static or dynamic shapes."""

import copy
import functools
import itertools
import operator
import random
import traceback
import warnings
from typing import NamedTuple

import numpy
import torch
from agreement import differences
from support import reporting
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from torch_ascend_backend.fx_passes.lowering import rules

OPERATORS = {op.full_name: op for op in op_db}
TYPES = ("float32", "bfloat16", "int64")
CANDIDATES = 200  # Samples are drawn from the first so many: a few operators have thousands.


class Case(NamedTuple):
    operator: str
    dtype: str
    dynamic: bool

    def __str__(self):
        return f"{self.operator}-{self.dtype}-{'dynamic' if self.dynamic else 'static'}"


def all_cases():
    return [
        Case(name, dtype, dynamic)
        for dynamic in (False, True)
        for dtype in TYPES
        for name, op in OPERATORS.items()
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
    ]


def _seed():
    torch.default_generator.manual_seed(0)  # `torch.manual_seed` takes milliseconds.
    random.seed(0)
    numpy.random.seed(0)


def _samples(name, dtype):
    op, dtype = OPERATORS[name], getattr(torch, dtype)
    differentiates = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    _seed()
    for sample in op.sample_inputs("cpu", dtype, requires_grad=differentiates, set_seed=False):
        yield (sample.input, *sample.args), sample.kwargs


class _Watcher(TorchDispatchMode):
    is_lowered = False

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        self.is_lowered |= bool(rules.rule_for(op)) and not rules.is_listed(op, rules.VIEWS)
        return op(*args, **(kwargs or {}))


@functools.cache
def has_rule(name):
    """Whether the operator's first sample, in eager, calls anything that has a lowering rule."""
    try:
        args, kwargs = next(_samples(name, "float32"))
        with _Watcher() as watcher:
            OPERATORS[name].op(*args, **kwargs)
    except Exception:
        return False
    return watcher.is_lowered


def _callable(op):
    """Dynamo compiles nothing under the suite's wrapper that sets a seed, so that is left out."""
    is_wrapped = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_public = op.name.startswith("nn.functional.")
    return operator.attrgetter(op.name)(torch) if is_wrapped and is_public else op.op


def _function(op, samples):
    """One function of the samples' tensors that calls `op` on each, a statement at a time."""
    leaves, structure = tree_flatten(samples)
    scope, tensors, names = {"__name__": __name__, "op": _callable(op)}, [], []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            names.append(_Text(f"t{len(tensors)}"))
            tensors.append(leaf)
        elif type(leaf) in (bool, int, str, type(None)) or (type(leaf) is float and leaf * 0 == 0):
            names.append(leaf)
        else:
            names.append(_Text(f"c{len(scope)}"))
            scope[str(names[-1])] = leaf
    lines = [f"def calls({', '.join(f't{n}' for n in range(len(tensors)))}):"]
    for number, (args, kwargs) in enumerate(tree_unflatten(names, structure)):
        words = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        lines.append(f"    r{number} = op({', '.join(words)})")
    lines.append(f"    return [{', '.join(f'r{n}' for n in range(len(samples)))}]")
    exec(compile("\n".join(lines), f"<{op.full_name}>", "exec"), scope)
    return scope["calls"], tensors


class _Text:
    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return self.text


def _observe(op, samples, wrap=lambda fn: fn):
    function, originals = _function(op, samples)
    tensors = [
        (copy.deepcopy(x.detach()) if x.layout == torch.strided else x.detach().clone())
        for x in originals
    ]
    for tensor, original in zip(tensors, originals):
        tensor.requires_grad_(original.requires_grad)
    _seed()
    outputs = tree_leaves(wrap(function)(*tensors))
    if "empty" in op.name or op.name.startswith("resize"):  # What they hold is undefined.
        outputs = [torch.empty_like(x).zero_() for x in outputs]
    seen = {f"output {n}": x for n, x in enumerate(outputs)}
    if roots := [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in roots]
        torch.autograd.backward(roots, upstream)
    seen |= {f"input {n}": x for n, x in enumerate(tensors) if not op.name.startswith("resize")}
    return seen | {f"gradient {n}": x.grad for n, x in enumerate(tensors) if x.is_leaf}


def _in_float64(op, samples):
    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    try:
        return _observe(op, tree_map_only(torch.Tensor, widen, samples))
    except Exception:
        return {}


def _failures(case, samples, backend):
    op = OPERATORS[case.operator]
    options = {"strict": True} if backend == "ascend" else None
    compile_it = functools.partial(
        torch.compile, backend=backend, dynamic=case.dynamic, options=options
    )
    torch._dynamo.reset()
    try:
        got = _observe(op, samples, compile_it)
    except Exception:
        return {"exception": traceback.format_exc(limit=-4)[-1500:]}
    precise = functools.cache(lambda: _in_float64(op, samples))
    return differences(got, _observe(op, samples), precise)


def _chosen_samples(case, count):
    """Up to `count` samples that eager accepts. Each case of an operator draws its own."""
    candidates = list(itertools.islice(_samples(case.operator, case.dtype), CANDIDATES))
    random.Random(str(case)).shuffle(candidates)

    def is_accepted(sample):
        try:
            return bool(_observe(OPERATORS[case.operator], [sample]))
        except Exception:
            return False

    return list(itertools.islice(filter(is_accepted, candidates), count))


def _described(sample):
    return str(tree_map_only(torch.Tensor, lambda x: _Text(f"{x.dtype}{list(x.shape)}"), sample))


def run_case(case, count, backend="ascend"):
    """The outcome as plain data. `shared` is a failure that `aot_eager` has too."""
    count = -(-count // 2) if case.dynamic else count  # Tracing them is several times slower.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = _chosen_samples(case, count)
        only_ours = []
        shared = []
        with reporting() as report:
            failed = samples and _failures(case, samples, backend)
            for sample in samples if failed else ():
                ours = _failures(case, [sample], backend) if len(samples) > 1 else failed
                theirs = _failures(case, [sample], "aot_eager") if ours else {}
                for name, text in ours.items():
                    failures = shared if name in theirs else only_ours
                    failures.append(f"{_described(sample)}: {name}: {text}")
            if failed and not only_ours and not shared:  # It takes several samples in one graph.
                theirs = _failures(case, samples, "aot_eager")
                for name, text in failed.items():
                    failures = shared if name in theirs else only_ours
                    failures.append(f"all samples: {name}: {text}")
    if only_ours:
        status = "failed"
    elif shared:
        status = "shared"
    else:
        status = "agrees" if samples else "no sample"
    ran = report()
    return {
        "status": status,
        "samples": len(samples),
        "kernels": len(ran.kernels),
        "eager": sorted({op.op for op in ran.eager_ops}),
        "details": only_ours or shared,
    }
