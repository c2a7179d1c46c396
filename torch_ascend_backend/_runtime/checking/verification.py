"""Compares a kernel with the operators that it replaces, leaving their arguments as they were.

The device runs only the kernel, so a check takes no more of its memory than the call itself. The
reference runs on the host in fp32. Three things are asked:

1. Is each result close to the reference? Where terms cancel, rounding can be most of a result, so
   one that is not close gets second opinions: operands moved slightly, then eager on the device.
2. Does the kernel round where the program casts to a half type? No tolerance would show that.
3. Does a NaN come through a maximum? Real inputs seldom hold one, so one is planted.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._codegen.program import KernelPlan
from .. import npu_device
from ..support import distinct_elements
from . import closeness, reference
from .reference import Arguments, Function, Reference, moved

Effects = list[Tensor]  # Flat samples of a call's results, and then of what it updates.

_NUDGES = {torch.float32: 2.0**-21, torch.float16: 2.0**-13, torch.bfloat16: 2.0**-10}
_NUDGED_PAIRS = 2
_COMPARED = 1 << 21  # Of a larger result, this many elements are compared.

_MOST_CASTS = 8  # That are left out one by one.
_ORDER_OF_OPERATIONS = 2.0**-16  # The most that it changes a result in fp32.
_NEARLY_ALL = 0.9
_FEWEST_AFFECTED = 8
_SKIPS_ROUNDING = "it skips a rounding to half precision that the program asks for"

_MOST_PROBES = 3
_EXTREMA = {"max", "min", "amax", "amin", "aminmax", "maximum", "minimum"}
_EXTREMA |= {"clamp", "clamp_min", "clamp_max", "relu", "hardtanh"}


class KernelRaised(Exception):
    """The function under test raised, and not the check. Its argument is what was raised."""


def find_mismatch(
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
    if mismatch := disagreement(got, call, loosely):
        return mismatch
    for probe in _calls_with_a_nan(call):
        if mismatch := dropped_nan(probe.effects_of(function), probe):
            return mismatch
    return None


class _Call:
    """A kernel's arguments, on the device and on the host."""

    def __init__(self, original: Function, plan: KernelPlan, args: Arguments) -> None:
        self.original = original
        self.plan = plan
        self.args = list(args)
        self.tensors = {n: x for n, x in enumerate(args) if isinstance(x, Tensor)}
        reference.require_room_for(list(self.tensors.values()))
        self.on_host = {
            position: moved(x) if position in plan.updated or not x.is_cpu else x
            for position, x in self.tensors.items()
        }
        host_args = [self.on_host.get(position, x) for position, x in enumerate(args)]
        self.reference = Reference(original, plan, host_args)

    def effects_of(self, function: Function) -> Effects:
        """Run it on the device, and put back the arguments that it overwrites."""
        try:
            effects = [*function(*self.args), *(self.tensors[n] for n in self.plan.updated)]
            reference.require_room_for(effects)
            return [_sample(moved(x)) for x in effects]
        finally:
            for position in self.plan.updated:
                strides = self.tensors[position].stride()
                before = distinct_elements(self.on_host[position], strides)
                distinct_elements(self.tensors[position], strides).copy_(before)

    def expected(self, nudge: float = 0, seed: int = 0, unrounded: Collection[int] = ()) -> Effects:
        return [_sample(x) for x in self.reference.run(nudge, seed, unrounded)]


def _sample(x: Tensor) -> Tensor:
    return closeness.evenly_spread(x.reshape(-1), _COMPARED).clone()


# Closeness


class _Opinions(NamedTuple):
    nudged: list[Effects]
    eager: list[Effects]


def disagreement(got: Effects, call: _Call, loosely: bool) -> str | None:
    plain = call.expected()
    tolerance = closeness.TOLERANCES[call.plan.coarsest]
    suspects: Collection[int] = range(len(got))
    for opinions in _more_and_more_opinions(call):
        wrong: dict[int, Tensor] = {}
        for n in suspects:
            nudged = [effects[n] for effects in opinions.nudged]
            eager = [effects[n] for effects in opinions.eager]
            positions = closeness.wrong_elements(got[n], plain[n], nudged, eager, tolerance)
            if len(positions):
                wrong[n] = positions
        if not wrong:
            return None if loosely else _skipped_rounding(got, plain, call)
        suspects = wrong.keys()

    n, positions = next(iter(wrong.items()))
    ours = got[n][positions[0]].item()
    theirs = opinions.eager[0][n][positions[0]].item()
    where = f"{len(positions)} of the {len(got[n])} elements compared in result {n}"
    return f"{where} differ, such as {ours:.6g} where eager gives {theirs:.6g}"


def _more_and_more_opinions(call: _Call) -> Iterator[_Opinions]:
    """Each is computed only if those before it have left a doubt."""
    yield _Opinions([], [])
    step = _NUDGES[call.plan.coarsest]
    nudged: list[Effects] = []
    for seed in range(_NUDGED_PAIRS):
        nudged += [call.expected(step, seed), call.expected(-step, seed)]
        yield _Opinions(nudged, [])
    yield _Opinions(nudged, [call.effects_of(call.original)])


# Rounding


class _Tally(NamedTuple):
    """Counts of one result's elements."""

    affected: int  # Those that change when some casts are left out.
    rounded: int  # Those in which the kernel follows the program.
    unrounded: int  # Those in which it follows the program without the casts.


def _skipped_rounding(got: Effects, plain: Effects, call: _Call) -> str | None:
    """Leaving out a cast is within any tolerance, so ask which of the two the result follows."""
    if not any(op in reference.CASTS for op, _ in call.plan.operators):
        return None
    floats = [n for n, result in enumerate(got) if result.is_floating_point()]
    every_cast = range(call.reference.roundings)
    if not every_cast or all(got[n].equal(plain[n].to(got[n].dtype)) for n in floats):
        return None

    # All the casts are left out first. Only if the answer is mixed is each left out alone.
    trials: list[Sequence[int]] = [every_cast]
    if len(every_cast) > 1:
        trials += [[cast] for cast in every_cast[:_MOST_CASTS]]
    for skipped in trials:
        without = call.expected(unrounded=skipped)
        tallies = {n: _tally(got[n], plain[n], without[n]) for n in floats}
        for n, tally in tallies.items():
            follows_unrounded = tally.unrounded > _NEARLY_ALL * tally.affected
            if follows_unrounded and tally.affected >= _FEWEST_AFFECTED:
                changed = f"{tally.unrounded} of the {len(got[n])} elements compared in result {n}"
                return f"{_SKIPS_ROUNDING}, which changes {changed}"
        is_clear = all(x.rounded >= _NEARLY_ALL * x.affected for x in tallies.values())
        if is_clear and skipped is every_cast:
            break
    return None


def _tally(got: Tensor, rounded: Tensor, unrounded: Tensor) -> _Tally:
    rounded = rounded.to(got.dtype).float()
    unrounded = unrounded.to(got.dtype).float()
    gap = (rounded - unrounded).abs()
    noise = _ORDER_OF_OPERATIONS * (rounded.abs() + closeness.typical_magnitude(rounded))
    is_affected = gap.isfinite() & (gap > noise)

    def following(expected: Tensor) -> int:
        is_near = (got.float() - expected).abs() < gap / 8
        return int((is_affected & is_near).sum())

    return _Tally(int(is_affected.sum()), following(rounded), following(unrounded))


# NaN


def _calls_with_a_nan(call: _Call) -> Iterator[_Call]:
    """The call again, with a NaN as the first element of one of its smaller tensors."""
    names = {op.rpartition(".")[2].rstrip("_") for op, _ in call.plan.operators}
    if names.isdisjoint(_EXTREMA):
        return
    floats = [n for n, x in call.on_host.items() if x.is_floating_point() and x.numel()]
    floats.sort(key=lambda position: call.on_host[position].numel())
    for position in floats[:_MOST_PROBES]:
        source = call.on_host[position]
        device = call.tensors[position].device
        if source.untyped_storage().nbytes() > npu_device.spare_bytes(device):
            continue
        with_nan = moved(source)
        with_nan[(0,) * with_nan.dim()] = math.nan
        args = list(call.args)
        args[position] = moved(with_nan, device)
        yield _Call(call.original, call.plan, args)


def dropped_nan(got: Effects, probe: _Call) -> str | None:
    """The reference is asked first, and the device only if that disagrees."""
    if _first_to_drop_a_nan(got, probe.expected()) is None:
        return None
    if (n := _first_to_drop_a_nan(got, probe.effects_of(probe.original))) is None:
        return None
    return f"given a NaN, result {n} has a number where eager gives NaN"


def _first_to_drop_a_nan(got: Effects, expected: Sequence[Tensor]) -> int | None:
    for n, (ours, theirs) in enumerate(zip(got, expected)):
        if (theirs.isnan() & ours.isfinite()).any():  # An infinity passes, as it does elsewhere.
            return n
    return None
