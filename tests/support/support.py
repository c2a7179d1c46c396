"""One way to compare compiled with eager, shared by all tests."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from agreement import value_difference
from torch.utils._pytree import tree_leaves, tree_map

from torch_ascend_backend import _targets
from torch_ascend_backend._compile import graph_cache, graph_key
from torch_ascend_backend._explain.run import report_of
from torch_ascend_backend._runtime import recordings
from torch_ascend_backend.fx_passes.fusion import gain

TOLERANCES = {torch.float32: 2e-5}
_CANCELLED = 0.05  # Of the largest tensor of a kind.
_FLOAT32_NOISE = 1e-6  # What is left when terms of about 1 cancel.
HALVES = (torch.float16, torch.bfloat16)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def compiled(fn, dynamic=False, fullgraph=False, **options):
    options = {"strict": True, **options}
    return torch.compile(
        fn, backend="ascend", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


@contextlib.contextmanager
def reporting():
    """Gives a function that reports on the compiled graphs that have run inside the block."""
    with recordings.record() as recording:
        yield lambda: report_of(recording)


@contextlib.contextmanager
def whatever_it_gains():
    """Make every kernel that can be made. Such graphs are cached apart from the others."""
    software = graph_key._software
    with (
        mock.patch.multiple(gain, counts_launches=lambda _: False, why_not_started=lambda _: None),
        mock.patch.object(graph_key, "_software", lambda *given: [*software(*given), "any gain"]),
    ):
        yield


@contextlib.contextmanager
def use_target(target, must_pay=False):
    """Compile CPU tensors for `target`."""
    torch._dynamo.reset()
    with (
        mock.patch.object(_targets, "HostTarget", lambda: target),
        mock.patch.object(graph_cache, "key_for", lambda *_: None),
        contextlib.nullcontext() if must_pay else whatever_it_gains(),
    ):
        yield
    torch._dynamo.reset()


def observe(fn, args, upstream_like=None):
    """All that a caller can see of `fn(*args)` and its backward. `args` are left as they were."""
    args = copy.deepcopy(args)  # Keeps strides and shared storage.
    outputs = [x for x in tree_leaves(fn(*args)) if isinstance(x, torch.Tensor)]
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    for module in (x for x in args if isinstance(x, torch.nn.Module)):
        inputs += [*module.parameters(), *module.buffers()]
    if roots := [x for x in outputs if x.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        types = [
            like.dtype for x, like in zip(outputs, upstream_like or outputs) if x.requires_grad
        ]
        upstream = [
            torch.randn(x.shape, generator=generator).to(dtype).to(x)
            for x, dtype in zip(roots, types)
        ]
        torch.autograd.backward(roots, upstream)
    return {
        "outputs": [x.detach() for x in outputs],
        "inputs": [x.detach() for x in inputs],
        "gradients": [x.grad for x in inputs if x.requires_grad and x.is_leaf],
    }


def in_float64(fn, args):
    """A function that gives, once, what `observe` sees on the CPU with every float in float64."""

    def widened(x):
        if isinstance(x, torch.nn.Module):
            return copy.deepcopy(x).cpu().double()
        if not isinstance(x, torch.Tensor):
            return x
        wide = x.detach().cpu().to(torch.float64 if x.is_floating_point() else x.dtype)
        return wide.requires_grad_(x.requires_grad)

    @functools.cache
    def observed():
        try:
            return observe(fn, tree_map(widened, args), upstream_like=observe(fn, args)["outputs"])
        except RuntimeError:  # It names a type or a device. Only eager's own result then counts.
            return None

    return observed


def assert_same(got, want, tol=None, precise=lambda: None):
    """Each tensor is judged against its own largest element, however small that is.

    A half value may be two ulp from eager's. Any value may be as far from float64, which
    `precise()` gives, as twice eager's worst.
    """
    for kind in want:
        assert len(got[kind]) == len(want[kind]), kind
        # A gradient may be nothing but rounding, as a key's bias is. Its neighbours give a scale.
        largest = max((_largest(x) for x in want[kind] if x is not None), default=0.0)
        least_scale = _CANCELLED * min(largest, 1.0)
        for number, (a, b) in enumerate(zip(got[kind], want[kind])):
            where = f"{kind}[{number}]"
            if a is None or b is None:
                assert a is b, f"{where}: only {'ours' if a is None else 'eager'} is None"
                continue

            def exact(kind=kind, number=number):
                return precise() and precise()[kind][number]

            if tol is None and b.dtype in HALVES:
                found = value_difference(a, b, exact, least_scale=least_scale)
                assert found is None and a.device == b.device, f"{where}: {found}"
            else:
                limit = TOLERANCES.get(b.dtype, 0) if tol is None else tol
                _assert_close(a, b, limit, least_scale, exact, where)


def _largest(x):
    finite = x[x.isfinite()].abs() if x.is_floating_point() else x.new_zeros(0)
    return finite.max().item() if finite.numel() else 0.0


def _assert_close(a, b, limit, least_scale, exact, where):
    def require(atol):
        settings = {"rtol": limit, "atol": atol, "equal_nan": True}
        torch.testing.assert_close(a, b, **settings, msg=lambda text: f"{where}: {text}")

    atol = max(limit * max(_largest(b), least_scale), min(limit, _FLOAT32_NOISE))
    try:
        require(atol)
    except AssertionError:
        if not limit or (wide := exact()) is None or wide.shape != b.shape:
            raise
        require(atol + 3 * _largest(b.detach().cpu() - wide))


def check(fn, *args, kernels=None, eager=(), tol=None, dynamic=False, **options):
    """Require eager's outputs, updates and gradients; return the report.

    `kernels` is the exact number of launches, forward and backward; None means at least one.
    `eager` names the operators that may stay in eager; None allows any.
    """
    torch._dynamo.reset()
    with reporting() as report:
        got = observe(compiled(fn, dynamic=dynamic, **options), args)
    report = report()
    assert_same(got, observe(fn, args), tol, in_float64(fn, args))
    assert len(report.kernels) == kernels if kernels is not None else report.kernels, str(report)
    if eager is not None:
        assert {op.op.removeprefix("aten.") for op in report.eager_ops} <= set(eager), str(report)
    return report


class _PlansOnly:
    """A target that decides as another does, but whose kernels never run."""

    def __init__(self, target):
        self._target = target
        self.kernels = []

    def __getattr__(self, name):
        return getattr(self._target, name)

    def unavailable(self):
        return None

    def load(self, kernels):
        self.kernels += kernels
        return [lambda *arguments: None for _ in kernels]


def kernels_of(fn, *args, target, dynamic=False, must_pay=False):
    """The kernels to which `fn` and its backward lower for `target`, given CPU tensors."""
    planner = _PlansOnly(target)
    with use_target(planner, must_pay):
        outputs = tree_leaves(compiled(fn, dynamic=dynamic, verify="off", tune=False)(*args))
        if roots := [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]:
            torch.autograd.backward(roots, [torch.ones_like(x) for x in roots])
    return planner.kernels
