"""Compares a kernel with the operators that it replaces, leaving their arguments as they were.

The device runs only the kernel, so a check takes no more of its memory than the call itself. The
reference runs on the host in fp32. Where terms cancel, rounding can be most of a result, so one
that is not close gets second opinions: operands moved slightly, and then eager on the device.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._codegen.program import KernelPlan
from . import npu_device, reference
from .reference import Arguments, Function, Reference, moved
from .support import distinct_cells

Tensors = list[Tensor]
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_NUDGES = {torch.float32: 2.0**-21, torch.float16: 2.0**-13, torch.bfloat16: 2.0**-10}
_NOISE_ALLOWED = 4
_COMPARED = 1 << 21  # Of a larger result, this many elements are compared, evenly spread.
_TYPICAL_FROM = 4096
_SKIPS_ROUNDING = "it skips a rounding to half precision that the program asks for"
_MOST_CASTS = 8
_MOST_PROBES = 3
_EXTREMA = "max min amax amin aminmax maximum minimum clamp clamp_min clamp_max relu hardtanh"


class KernelRaised(Exception):
    """The function under test raised, and not the check. Its argument is what was raised."""


def fault_in(
    function: Function, original: Function, plan: KernelPlan, args: Arguments, loosely: bool = False
) -> str | None:
    """How `function` differs from the original operators, if by more than rounding can.

    `loosely` lets it round less often than the program asks.
    """
    call = _Call(original, plan, args)
    try:
        got = call.effects_of(function)
    except Exception as error:
        raise KernelRaised(error) from error
    probed = (dropped_nan(probe.effects_of(function), probe) for probe in _with_a_nan(call))
    return disagreement(got, call, loosely) or next(filter(None, probed), None)


class _Call:
    """A kernel's arguments, on the device and on the host."""

    def __init__(self, original: Function, plan: KernelPlan, args: Arguments) -> None:
        self.original, self.plan, self.args = original, plan, list(args)
        self.tensors = {n: x for n, x in enumerate(args) if isinstance(x, Tensor)}
        reference.require_room_for(list(self.tensors.values()))
        copied = (n for n, x in self.tensors.items() if n in plan.updated or not x.is_cpu)
        self.on_host = self.tensors | {n: moved(self.tensors[n]) for n in copied}
        on_host = [self.on_host.get(n, x) for n, x in enumerate(args)]
        self.reference = Reference(original, plan, on_host)

    def effects_of(self, function: Function) -> Tensors:
        """Samples of the results, and then of the arguments that it overwrites, which are reset."""
        try:
            effects = [*function(*self.args), *(self.tensors[n] for n in self.plan.updated)]
            reference.require_room_for(effects)
            return [_sample(moved(x)) for x in effects]
        finally:
            for n in self.plan.updated:
                now, before = self.tensors[n], self.on_host[n]
                distinct_cells(now, now.stride()).copy_(distinct_cells(before, now.stride()))


def _sample(x: Tensor) -> Tensor:
    return x.reshape(-1)[:: x.numel() // _COMPARED | 1].clone()


def disagreement(got: Sequence[Tensor], call: _Call, loosely: bool) -> str | None:
    def opinion(nudge: float = 0.0, seed: int = 0) -> Tensors:
        return [_sample(x) for x in call.reference.run(nudge, seed)]

    def rounds() -> Iterator[tuple[list[Tensors], list[Tensors]]]:
        yield [], []
        step = _NUDGES[call.plan.coarsest]
        for seed in range(2):
            nudged.extend(opinion(sign * step, seed) for sign in (1, -1))
            yield nudged, []
        yield nudged, [call.effects_of(call.original)]

    plain, nudged = opinion(), list[Tensors]()
    least, suspects = _TOLERANCES[call.plan.coarsest], {n: torch.empty(0) for n in range(len(got))}
    for moved_slightly, eager in rounds():
        for n in list(suspects):
            others = [own[n] for own in moved_slightly], [own[n] for own in eager]
            suspects[n] = _wrong_cells(got[n], plain[n], *others, least)
            if not len(suspects[n]):
                del suspects[n]
        if not suspects:
            return None if loosely else _skipped_rounding(got, plain, call)
    number, cells = next(iter(suspects.items()))
    ours, theirs = (own[number][cells[0]].item() for own in (got, eager[0]))
    where = f"{len(cells)} of the {len(got[number])} elements compared in result {number}"
    return f"{where} differ, such as {ours:.6g} where eager gives {theirs:.6g}"


def _wrong_cells(got: Tensor, plain: Tensor, nudged: Tensors, eager: Tensors, least: float) -> Any:
    """The positions of the elements that no reference accounts for."""
    others = torch.stack([x.to(got.dtype) for x in (plain, *nudged, *eager)])
    if not got.is_floating_point():
        return (got != others).all(0).nonzero().flatten()
    tolerance, tiny = max(least, _TOLERANCES.get(got.dtype, 0.0)), torch.finfo(got.dtype).tiny
    got, others = got.float(), others.float()
    allowed = tolerance * (others.abs().nan_to_num(0, 0) + _typical_magnitude(plain)) + tiny
    if nudged:
        # The spread of one element may be small by chance, so that of a typical one is added.
        spread = (others[1 : 1 + len(nudged)] - others[0]).abs().nan_to_num(0, 0).amax(0)
        allowed += _NOISE_ALLOWED * (spread + 4 * _typical_magnitude(spread, zeros=True))
    is_lost = ~got.isfinite() & others.isnan()  # Eager's running mean makes NaN of an infinity.
    is_close = ((got - others).abs() <= allowed) | (got == others) | is_lost
    return (~is_close).all(0).nonzero().flatten()


def _typical_magnitude(flat: Tensor, zeros: bool = False) -> float:
    """A low quantile: a mean or a maximum would be that of a mask's -1e9, and excuse anything."""
    sample = flat[:: len(flat) // _TYPICAL_FROM | 1].float().abs()
    sample = sample[sample.isfinite() & ((sample > 0) | zeros)]
    return float(sample.quantile(0.75 if zeros else 0.25)) if len(sample) else 0.0


def _skipped_rounding(got: Sequence[Tensor], plain: Tensors, call: _Call) -> str | None:
    """Leaving out a cast is within any tolerance, so ask which of the two the result follows."""
    if not any(op in reference.CASTS for op, _ in call.plan.operators):
        return None
    floats = [n for n, own in enumerate(got) if own.is_floating_point()]
    astray = {n: got[n] != plain[n].to(got[n].dtype) for n in floats}
    casts = range(call.reference.roundings)
    if not casts or not any(cells.any() for cells in astray.values()):
        return None
    for skipped in [casts, *([n] for n in casts[:_MOST_CASTS] if len(casts) > 1)]:
        unrounded, is_in_doubt = call.reference.run(unrounded=skipped), False
        for n in floats:
            three = got[n], plain[n], _sample(unrounded[n])
            ours, asked, without = (x.to(got[n].dtype).float() for x in three)
            # Where the cast changes the result by more than the order of fp32 operations could.
            gap = (asked - without).abs()
            telling = gap.isfinite() & (gap > 2.0**-16 * (asked.abs() + _typical_magnitude(asked)))
            near = [telling & ((ours - other).abs() < gap / 8) for other in (asked, without)]
            follows, strays, count = (int(cells.sum()) for cells in (*near, telling))
            is_in_doubt |= follows < 0.9 * count
            if count >= 8 and strays > 0.9 * count:
                effect = f"changes {strays} of the {len(ours)} elements compared in result {n}"
                return f"{_SKIPS_ROUNDING}, which {effect}"
        if not is_in_doubt and skipped is casts:
            break
    return None


def _with_a_nan(call: _Call) -> Iterator[_Call]:
    """Real inputs seldom hold a NaN, so a maximum that drops one needs calls of its own."""
    names = {op.rpartition(".")[2].rstrip("_") for op, _ in call.plan.operators}
    if names.isdisjoint(_EXTREMA.split()):
        return
    floats = [n for n, x in call.on_host.items() if x.is_floating_point() and x.numel()]
    for position in sorted(floats, key=lambda n: call.on_host[n].numel())[:_MOST_PROBES]:
        source, device = call.on_host[position], call.tensors[position].device
        if source.untyped_storage().nbytes() <= npu_device.spare_bytes(device):
            spoilt = moved(source)
            spoilt[(0,) * spoilt.dim()] = math.nan
            args = [moved(spoilt, device) if n == position else x for n, x in enumerate(call.args)]
            yield _Call(call.original, call.plan, args)


def dropped_nan(got: Sequence[Tensor], probe: _Call) -> str | None:
    def first_that_drops(expected: Sequence[Tensor]) -> int | None:
        pairs = enumerate(zip(got, expected))  # An infinity passes, as in `_wrong_cells`.
        return next((n for n, (a, b) in pairs if (b.isnan() & a.isfinite()).any()), None)

    if first_that_drops([_sample(x) for x in probe.reference.run()]) is None:
        return None
    if (number := first_that_drops(probe.effects_of(probe.original))) is None:
        return None
    return f"given a NaN, result {number} has a number where eager gives NaN"
