"""Estimates, from above, the on-chip buffer that Huawei's compiler plans for a tiled nest."""

from __future__ import annotations

from collections.abc import Collection

from ...ir import ITEM_BYTES, Accumulate, Apply, Axis, Load, Nest, Reduce, Store, Sweep, Value
from .tile import Access, Dims, Tiling

_ALIGNMENT = 32  # Bytes, to which the last dimension of every block is padded.
# Float32 blocks that an operator needs while it runs, besides its operands and its result.
_SCRATCH_BLOCKS = {
    **dict.fromkeys(("sin", "cos"), 11),
    **dict.fromkeys(("tanh", "log1p", "round"), 4),
    **dict.fromkeys(("erf", "expm1", "trunc"), 3),
}
_WOVEN_BYTES = {Load: 20, Store: 40}  # For each element of each strand.


class Footprint:
    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._accesses = nest.accesses()
        # Padding spreads from the narrowest type to all that is computed with it.
        narrowest = min(ITEM_BYTES[access.buffer.dtype] for access in self._accesses)
        self._shortest_row = _ALIGNMENT // min(4, narrowest)
        self._steps: list[Value | Store | Accumulate] = []
        for step in nest.body:
            if isinstance(step, Sweep):
                self._steps += [*step.values, *step.writes, *step.reductions]
            else:
                self._steps.append(step)
        self._steps += nest.writes
        last_uses = {
            operand: position
            for position, step in enumerate(self._steps)
            for operand in (step.operands if isinstance(step, Value) else [step.value])
        }
        self._last_used: list[list[Value]] = [[] for _ in self._steps]
        for value, position in last_uses.items():
            self._last_used[position].append(value)

    def bytes(self, tiling: Tiling) -> int:
        nest = self._nest
        looped = [sweep for sweep in nest.sweeps if not tiling.holds(sweep)]
        transfers = 0
        for access in self._accesses:
            loops = sum(access in sweep.values for sweep in looped)
            transfers += self._transfer(access, tiling) * max(1, loops)
        running = [total.axes | total.over for sweep in looped for total in sweep.reductions]
        running += [frozenset(nest.axes) for write in nest.writes if isinstance(write, Accumulate)]
        # Masking a tail before it is reduced takes its positions and a comparison.
        reduced = {axis for sweep in nest.sweeps if sweep.reductions for axis in sweep.axes}
        reduced.update(nest.axes if nest.workers else ())
        masks = [[axis] for axis in reduced if tiling.has_tail(axis)]
        # What a loop carries exists twice, as its old and its new value.
        lasting = 2 * sum(self._block(tiling, axes) for axes in [*running, *masks])
        return (transfers + lasting + self._temporaries(tiling)) * self._dilution(tiling)

    def _dilution(self, tiling: Tiling) -> int:
        """A strided lane has each element padded on its own, and so has all that it meets."""
        lanes = self._lanes(tiling)
        strided = [access for access in self._accesses if self._is_strided(access, tiling)]
        types = [a.buffer.dtype for a in strided if tiling.memory_dims(a.at)[-1] in lanes]
        return max((_ALIGNMENT // min(4, ITEM_BYTES[dtype]) for dtype in types), default=1)

    def _is_strided(self, access: Access, tiling: Tiling) -> bool:
        dims = tiling.memory_dims(access.at)
        is_dense = not dims or access.at.stride(dims[-1]) == 1
        return not is_dense and not tiling.strands(access, self._accesses)

    def _lanes(self, tiling: Tiling) -> list[Axis]:
        nest = self._nest
        scopes = [nest.axes + sweep.axes for sweep in nest.sweeps] or [nest.axes]
        return [lane for scope in scopes for lane in tiling.dims(scope)[-1:]]

    def _transfer(self, access: Access, tiling: Tiling) -> int:
        dims, item = tiling.memory_dims(access.at), ITEM_BYTES[access.buffer.dtype]
        size = self._bytes(tiling, dims, item)
        if tiling.strands(access, self._accesses):
            return size + tiling.cells(dims) * _WOVEN_BYTES[type(access)]
        if self._is_strided(access, tiling) and dims[-1] not in self._lanes(tiling):
            size = tiling.cells(dims) * _ALIGNMENT * 4
        if dims != tiling.dims(dims):
            size += self._bytes(tiling, dims[::-1], max(4, item))
        return size * (4 if isinstance(access, Accumulate) else 2)

    def _temporaries(self, tiling: Tiling) -> int:
        live: dict[Value, int] = {}
        peak = 0
        for step, last_used in zip(self._steps, self._last_used):
            if isinstance(step, Value):
                item = max(4, ITEM_BYTES[step.dtype])
                axes = step.axes.union(*(operand.axes for operand in step.operands))
                # A float32 load is used where it lands.
                if not (isinstance(step, Load) and step.buffer.dtype == "float32"):
                    live[step] = self._block(tiling, step.axes, item)
            else:
                item, axes = 4, step.at.axes | step.value.axes
            # One block more for a broadcast operand or a mask.
            scratch = 1 + (_SCRATCH_BLOCKS.get(step.op, 0) if isinstance(step, Apply) else 0)
            if isinstance(step, Reduce) and any(map(tiling.has_tail, step.over)):
                scratch += 1
            peak = max(peak, sum(live.values()) + scratch * self._block(tiling, axes, item))
            for operand in last_used:
                live.pop(operand, None)
        return peak

    def _block(self, tiling: Tiling, axes: Collection[Axis], item_bytes: int = 4) -> int:
        return self._bytes(tiling, tiling.dims(axes), item_bytes)

    def _bytes(self, tiling: Tiling, dims: Dims, item_bytes: int) -> int:
        row = max(self._shortest_row, tiling.cells(dims[-1:]))
        return tiling.cells(dims[:-1]) * row * item_bytes
