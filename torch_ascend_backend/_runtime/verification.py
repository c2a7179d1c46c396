"""Compares a kernel with the operators that it replaces, leaving their arguments as they were.

A kernel rounds differently from eager, and where terms cancel that can be most of a result. So a
result that is not close to eager's gets a second opinion: the same operators in fp32, on the inputs
and on inputs moved slightly. It is wrong only if rounding cannot account for the difference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .. import _torch_private as private
from .._codegen.program import KernelPlan
from .support import copied, distinct_cells

Function = Callable[..., Sequence[Tensor]]

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# Before the 950, torch_npu's gelu is the tanh approximation, whatever was asked for.
_GELU_TOLERANCE = 2e-2
_HALVES = (torch.float16, torch.bfloat16)
_NUDGES = {torch.float32: 2.0**-21, torch.float16: 2.0**-13, torch.bfloat16: 2.0**-10}
_NOISE_ALLOWED = 4
_SAMPLE = 4096
_CHUNK = 1 << 22  # Elements compared at once, so that checking takes little device memory.


def with_spare_outputs(plan: KernelPlan, args: Sequence[Any]) -> list[Any]:
    """`args`, with a copy in place of each that the kernel overwrites."""
    return [copied(x, x.stride(), x.device) if n in plan.updated else x for n, x in enumerate(args)]


def effects_of(function: Function, plan: KernelPlan, args: Sequence[Any]) -> list[Tensor]:
    """The results of a call, and then the new values of the arguments that it would overwrite."""
    args = with_spare_outputs(plan, args)
    return [*function(*args), *(args[position] for position in plan.updated)]


def disagreement(
    got: Sequence[Tensor], original: Function, plan: KernelPlan, args: Sequence[Any]
) -> str | None:
    """How the effects `got` differ from those of the original operators, if by too much."""
    eager = effects_of(original, plan, args)
    has_gelu = plan.device.type == "npu" and any("gelu" in op for op, _ in plan.operators)
    least = _GELU_TOLERANCE if has_gelu else _TOLERANCES[plan.coarsest]
    suspects = [n for n in range(len(got)) if _count_wrong(got[n], [eager[n]], least)[0]]
    if not suspects:
        return None
    opinions = [eager]
    for others in _second_opinions(original, plan, args):
        opinions += others
        verdicts = {n: _count_wrong(got[n], [own[n] for own in opinions], least) for n in suspects}
        if not (suspects := [n for n in suspects if verdicts[n][0]]):
            return None
    number = suspects[0]
    count, position = verdicts[number]
    ours, theirs = (own[number].reshape(-1)[position].item() for own in (got, eager))
    return (
        f"{count} of the {got[number].numel()} elements of result {number} differ, "
        f"such as {ours:.6g} where eager gives {theirs:.6g}"
    )


def _second_opinions(
    original: Function, plan: KernelPlan, args: Sequence[Any]
) -> Iterator[list[list[Tensor]]]:
    def in_fp32(seed: int, step: float) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        nudged = [_nudged(x, step, generator) for x in args]
        with _InFloat32():
            return effects_of(original, plan, nudged)

    if plan.coarsest in _HALVES:
        yield [in_fp32(0, 0.0)]
    for seed in range(2):
        yield [in_fp32(seed, sign * _NUDGES[plan.coarsest]) for sign in (1, -1)]


def _nudged(x: Any, step: float, generator: torch.Generator) -> Any:
    """In fp32, with each element larger or smaller by the fraction `step`."""
    if not isinstance(x, Tensor) or x.dtype not in _TOLERANCES:
        return x
    wide = copied(x, x.stride(), x.device, torch.float32)
    if step and (count := (cells := distinct_cells(wide, x.stride())).numel()):
        signs = torch.randint(2, [min(count, 65521)], generator=generator, device="cpu") * 2 - 1
        factors = (1 + step * signs.float()).to(x.device).repeat(math.ceil(count / len(signs)))
        cells.copy_(cells * factors[:count].view(cells.shape))
    return wide


class _InFloat32(private.TorchDispatchMode):
    """Computes as kernels do: half types are rounded to only where the graph casts to them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._to_copy.default:
            result = func(*args, **kwargs or {})
            return result.float() if result.dtype in _HALVES else result
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        if func is torch.ops.aten._softmax.default or func is torch.ops.aten._log_softmax.default:
            args = (*args[:2], False)  # `half_to_float`, which now has no half to start from.
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _count_wrong(got: Tensor, references: list[Tensor], least: float) -> tuple[int, int]:
    """How many elements no reference accounts for, and the position of the first."""
    if not got.numel():
        return 0, 0
    flat = [x.reshape(-1) for x in (got, *references)]
    floor, tolerance = 0.0, max(least, _TOLERANCES.get(got.dtype, 0.0))
    if got.is_floating_point():
        floor = tolerance * _typical_magnitude(flat[1]) + torch.finfo(got.dtype).tiny
    count = first = 0
    for start in range(0, got.numel(), _CHUNK):
        ours, *theirs = (x[start : start + _CHUNK].to(got.dtype) for x in flat)
        wrong = ~_accounted_for(ours, theirs, tolerance, floor)
        if bool(wrong.any()):
            positions = wrong.cpu().nonzero()
            first, count = first if count else start + int(positions[0]), count + len(positions)
    return count, first


def _accounted_for(got: Tensor, references: list[Tensor], tolerance: float, floor: float) -> Tensor:
    if not got.is_floating_point():
        return torch.stack([got == other for other in references]).any(0)
    got, others = got.float(), torch.stack(references).float()
    allowed = tolerance * _finite(others.abs()) + floor
    if len(references) > 2:
        # The spread of one element may be small by chance, so that of a typical one is added.
        spread = _finite((others[2:] - others[1]).abs()).amax(0)
        allowed = allowed + _NOISE_ALLOWED * (spread + 4 * _typical_magnitude(spread, zeros=True))
    both_nan = (got != got) & (others != others)
    return (((got - others).abs() <= allowed) | (got == others) | both_nan).any(0)


def _finite(magnitudes: Tensor) -> Tensor:
    return magnitudes.masked_fill(~(magnitudes < math.inf), 0.0)


def _typical_magnitude(flat: Tensor, zeros: bool = False) -> float:
    """A low quantile: a mean or a maximum would be that of a mask's -1e9, and excuse anything."""
    sample = flat[:: len(flat) // _SAMPLE | 1].cpu().float().abs()
    sample = sample[sample.isfinite() & ((sample > 0) | zeros)]
    return float(sample.quantile(0.75 if zeros else 0.25)) if len(sample) else 0.0
