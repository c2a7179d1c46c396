"""Estimates the on-chip buffer that Huawei's compiler needs for a tiled nest.

Transfers are counted in blocks of their own, twice over. The compiler can squeeze a larger tile in
by lending those blocks out, but then one tile's transfers must wait for another's arithmetic.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection

from ... import ir
from ...ir import Access, Accumulate, Apply, Axis, Load, Nest, Reduce, Store, Sweep, Value
from .forms import Peak, Piece, Step, in_order, operands_of
from .tile import Dims, Tiling, movable_values, reads_zeros

_ALIGNMENT = 32  # Bytes, to which the last dimension of every block is padded.
_RESERVE = 1024  # Bytes, for single numbers.
# Float32 blocks that an operator needs while it runs, besides its operands and its result.
_SCRATCH_BLOCKS = {
    **dict.fromkeys(("sin", "cos"), 12),
    **dict.fromkeys(("tanh", "log1p", "round"), 5),
    **dict.fromkeys(("erf", "expm1", "trunc"), 4),
    **dict.fromkeys(("round_float16", "round_bfloat16"), 0.5),
    **dict.fromkeys(("add", "sub", "mul", "div", "neg", "abs", "exp", "log", "sqrt"), 0),
}
_WOVEN_BYTES = {Load: 20, Store: 40}  # For each element of each strand.


class Footprint:
    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._accesses = nest.accesses()
        # Padding spreads from the narrowest type to all that is computed with it.
        narrowest = min(ir.ITEM_BYTES[access.buffer.dtype] for access in self._accesses)
        self._shortest_row = _ALIGNMENT // min(4, narrowest)
        self._movable = movable_values(nest)
        self._steps = {s: in_order(nest, s.values, [*s.writes, *s.reductions]) for s in nest.sweeps}
        self._body: list[Step | Sweep] = [*nest.body, *nest.writes]
        if not nest.sweeps:
            self._body = [*in_order(nest, nest.all_values(), nest.writes)]

    def bytes(self, tiling: Tiling) -> int:
        nest = self._nest
        early = [value for value in self._movable if tiling.is_early(value, nest)]
        looped = [sweep for sweep in nest.sweeps if not tiling.holds(sweep)]
        # Loops and pieces come one after another, so each can have the same blocks.
        transfers: Counter[object] = Counter()
        for access in self._accesses:
            turns: list[object] = [sweep for sweep in looped if access in self._steps[sweep]]
            turns = turns or [axis for axis in access.at.axes if isinstance(axis, Piece)]
            is_loaded_once = access in early and all(map(tiling.spans, access.at.axes))
            if not is_loaded_once and (turns or not isinstance(access, Accumulate)):
                for turn in turns or [None]:
                    transfers[turn] += self._transfer(access, tiling)
        moving = transfers.pop(None, 0) + max(transfers.values(), default=0)
        needed = moving + self._lasting(tiling) + self._temporaries(tiling, early)
        # A strided lane has each element padded on its own, and so has all that it meets.
        strided = [access for access in self._accesses if self._is_strided(access, tiling)]
        in_lanes = (x for x in strided if tiling.memory_dims(x.at)[-1] in self._lanes(tiling))
        items = [ir.ITEM_BYTES[access.buffer.dtype] for access in in_lanes]
        return math.ceil(needed * (_ALIGNMENT // min(4, *items) if items else 1)) + _RESERVE

    def _lasting(self, tiling: Tiling) -> int:
        """Partial results, and the blocks that the compiler fills once, before the loops."""
        nest = self._nest
        blocks: dict[object, Collection[Axis]] = {}
        for step in (*nest.all_values(), *nest.all_writes()):
            if isinstance(step, ir.Index):
                blocks[step] = step.axes
            elif isinstance(step, Apply) and _spreads_a_number(step):
                blocks[step.axes, tuple(x for x in step.operands if not x.axes)] = step.axes
            elif isinstance(step, Accumulate):
                blocks[step] = step.at.axes or nest.axes
                blocks[step, "at first"] = () if step.at.axes else nest.axes
            if isinstance(step, Reduce | Accumulate):
                over = step.over if isinstance(step, Reduce) else nest.axes
                for axis in filter(tiling.has_tail, over):
                    if not reads_zeros(step, axis):
                        blocks[axis] = blocks[axis, "limit"] = [axis]
        return sum(self._block(tiling, axes) for axes in blocks.values())

    def _is_strided(self, access: Access, tiling: Tiling) -> bool:
        dims = tiling.memory_dims(access.at)
        is_dense = not dims or access.at.stride(dims[-1]) == 1
        return not is_dense and not tiling.strands(access, self._accesses)

    def _lanes(self, tiling: Tiling) -> list[Axis]:
        nest = self._nest
        scopes = [nest.axes + sweep.axes for sweep in nest.sweeps] or [nest.axes]
        return [lane for scope in scopes for lane in tiling.dims(scope)[-1:]]

    def _transfer(self, access: Access, tiling: Tiling) -> int:
        dims, item = tiling.memory_dims(access.at), ir.ITEM_BYTES[access.buffer.dtype]
        size = self._bytes(tiling, dims, item)
        if tiling.strands(access, self._accesses):
            return size + tiling.cells(dims) * _WOVEN_BYTES[type(access)]
        if self._is_strided(access, tiling) and dims[-1] not in self._lanes(tiling):
            size = tiling.cells(dims) * _ALIGNMENT * 4
        if dims != tiling.dims(dims):
            size += self._bytes(tiling, dims[::-1], max(4, item))
        if isinstance(access, Accumulate) and all(map(tiling.spans, access.at.axes)):
            return 0
        return size * (4 if isinstance(access, Accumulate) else 2)

    def _temporaries(self, tiling: Tiling, early: list[Value]) -> float:
        """The most that is alive at once. What is computed early and used later never dies."""
        steps: list[tuple[Step, Sweep | None]] = []  # Each with its loop.
        seen: set[Step] = set(early)
        for item in self._body:
            own = self._steps[item] if isinstance(item, Sweep) else [item]
            loop = item if isinstance(item, Sweep) and not tiling.holds(item) else None
            steps += [(step, loop) for step in own if step not in seen]
            seen.update(() if loop else own)
        ends = {loop: position for position, (_, loop) in enumerate(steps)}
        dying: dict[tuple[Value, Sweep | None], int] = {}
        for position, (step, loop) in enumerate(steps):
            for operand in operands_of(step):
                is_local = loop is None or operand in loop.values
                dying[operand, loop if is_local else None] = position if is_local else ends[loop]
        used = {value for value, _ in dying}
        kept = sum(self._size(tiling, value) for value in early if value in used)
        freed, live, peak = defaultdict(list), dict[Step, int](), 0.0
        for (value, _), position in dying.items():
            freed[position].append(value)
        for position, (step, _) in enumerate(steps):
            dead = sum(live.pop(value, 0) for value in freed[position])
            # A float32 load is used where it lands.
            is_in_place = isinstance(step, Load) and step.buffer.dtype == "float32"
            if isinstance(step, Value) and not is_in_place:
                live[step] = 0 if isinstance(step, Peak) else self._size(tiling, step)
            scratch = self._scratch(tiling, step)
            # Plain arithmetic writes over an operand that is no longer needed.
            peak = max(peak, sum(live.values()) + (scratch and scratch + dead))
        loops = (x for x in ends if x and not any(isinstance(value, Peak) for value in x.values))
        running = (sum(self._block(tiling, r.axes | r.over) for r in x.reductions) for x in loops)
        return kept + peak + 2 * max(running, default=0)

    def _scratch(self, tiling: Tiling, step: Step) -> float:
        operands = operands_of(step)
        axes = frozenset[Axis]().union(*(operand.axes for operand in operands))
        if isinstance(step, Apply):
            blocks = _SCRATCH_BLOCKS.get(step.op, 1)
            if step.dtype != "float32" or step.op == "where":  # Broadcasts are made in full.
                rank = len(tiling.dims(axes))
                blocks += sum(0 < len(tiling.dims(x.axes)) < rank for x in operands)
        elif isinstance(step, Reduce | Accumulate | Peak):
            over = getattr(step, "over", self._nest.axes) if not isinstance(step, Peak) else axes
            is_masked = any(tiling.has_tail(i) and not reads_zeros(step, i) for i in over)
            axes |= frozenset(over if not isinstance(step, Accumulate) else step.at.axes)
            folds = tiling.dims(over)
            blocks = (0.5 if folds == tiling.dims(axes)[-1:] else bool(folds)) + 2 * is_masked
        else:
            axes |= step.at.axes if isinstance(step, Load | Store) else frozenset()
            blocks = isinstance(step, Load | Store) and step.buffer.dtype in ("bool", "int64")
        items = [ir.ITEM_BYTES[x.dtype] for x in (*operands, step) if isinstance(x, Value)]
        return blocks * self._block(tiling, axes, max(4, *items))

    def _size(self, tiling: Tiling, value: Value) -> int:
        return self._block(tiling, value.axes, max(2, ir.ITEM_BYTES[value.dtype]))

    def _block(self, tiling: Tiling, axes: Collection[Axis], item_bytes: int = 4) -> int:
        return self._bytes(tiling, tiling.dims(axes), item_bytes)

    def _bytes(self, tiling: Tiling, dims: Dims, item_bytes: int) -> int:
        row = -(-tiling.cells(dims[-1:]) // self._shortest_row) * self._shortest_row
        return tiling.cells(dims[:-1]) * row * item_bytes


def _spreads_a_number(value: Apply) -> bool:
    """Whether the instruction has no form that takes a single number there."""
    is_number = [not x.axes for x in value.operands]
    if value.op == "div":
        return is_number[0]
    return value.op == "rsqrt" or (value.dtype == "bool" and any(is_number))
