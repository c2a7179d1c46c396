"""Estimates the on-chip buffer that Huawei's compiler needs for a tiled nest.

The estimate has three parts:

- *transfers*: a block for each load and store, twice over, so that one tile can move while another
  is computed. The compiler can fit a larger tile by reusing those blocks for other values, but then
  one tile's transfers must wait for another's arithmetic;
- *persistent* blocks: partial results, and what the compiler fills once before the loops;
- *temporaries*: the most values that are alive at once, with the scratch of the running operator.

For `exp(x) * 2` in bfloat16, each element of a tile takes 8 bytes of transfers: 2 in and 2 out,
twice over. It takes 4 more for one float32 temporary, which each step overwrites.

`tests/npu/kernels/test_compiler_sweep.py` checks the estimate against the compiler.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ... import ir
from ...ir import Access, Accumulate, Apply, Axis, Load, Reduce, ReductionLoop, Store, Value
from ...ir.sizes import round_up
from .forms import RowPiece, RunningMax, Statement, operands_of, ordered_statements
from .tile import Dims, Tiling, hoistable_values, reads_zeros

ALIGNMENT = 32  # Bytes, to which the last dimension of every block is padded.
_RESERVE = 1024  # Bytes, for single numbers.
# Float32 blocks that an operator needs while it runs, besides its operands and its result.
# One that is not listed needs one.
_SCRATCH_BLOCKS = {
    **dict.fromkeys(("sin", "cos"), 12),
    **dict.fromkeys(("tanh", "log1p", "round"), 5),
    **dict.fromkeys(("erf", "expm1", "trunc"), 4),
    **dict.fromkeys(("round_float16", "round_bfloat16"), 0.5),
    **dict.fromkeys(("add", "sub", "mul", "div", "neg", "abs", "exp", "log", "sqrt"), 0),
}
_INTERLEAVED_BYTES = {Load: 20, Store: 40}  # For each element of each strand.


class _Timed(NamedTuple):
    """A statement of the nest, with the loop that it is in, unless the tile holds that loop."""

    statement: Statement
    loop: ReductionLoop | None


class Footprint:
    """The estimate for one nest. What no tiling changes is worked out once, as many are tried."""

    def __init__(self, nest: ir.LoopNest) -> None:
        self._nest = nest
        self._accesses = nest.accesses()
        # Padding spreads from the narrowest type to all that is computed with it.
        narrowest = min(ir.ITEM_BYTES[access.buffer.dtype] for access in self._accesses)
        self._shortest_row = ALIGNMENT // min(4, narrowest)
        self._hoistable = hoistable_values(nest)
        self._statements_of = {
            loop: ordered_statements(nest, loop.values, [*loop.writes, *loop.reductions])
            for loop in nest.reduction_loops
        }
        self._body: list[Statement | ReductionLoop]
        if nest.reduction_loops:
            self._body = [*nest.body, *nest.writes]
        else:
            self._body = [*ordered_statements(nest, nest.all_values(), nest.writes)]

    def bytes(self, tiling: Tiling) -> int:
        hoisted = [value for value in self._hoistable if tiling.is_hoisted(value, self._nest)]
        needed = self._transfers(tiling, hoisted) + self._persistent(tiling)
        needed_in_all = needed + self._temporaries(tiling, hoisted)
        return math.ceil(needed_in_all * self._padding_factor(tiling)) + _RESERVE

    def _padding_factor(self, tiling: Tiling) -> int:
        """How many times larger blocks are because the lane of some access is strided.

        Each of its elements is then padded to `ALIGNMENT`, and so is all that is computed with it.
        """
        items = [
            ir.ITEM_BYTES[access.buffer.dtype]
            for access in self._accesses
            if self._is_strided(access, tiling) and self._runs_along_lanes(access, tiling)
        ]
        return ALIGNMENT // min(4, *items) if items else 1

    def _is_strided(self, access: Access, tiling: Tiling) -> bool:
        dims = tiling.memory_dims(access.at)
        is_dense = not dims or access.at.stride(dims[-1]) == 1
        return not is_dense and not tiling.strands(access, self._accesses)

    def _runs_along_lanes(self, access: Access, tiling: Tiling) -> bool:
        """Whether its last dimension is the last of a whole tile."""
        nest = self._nest
        last = tiling.memory_dims(access.at)[-1]
        scopes = [nest.axes + loop.axes for loop in nest.reduction_loops] or [nest.axes]
        return any(tiling.dims(scope)[-1:] == (last,) for scope in scopes)

    # Transfers

    def _transfers(self, tiling: Tiling, hoisted: list[Value]) -> int:
        """Loops, and pieces of a row, run one after another, so only the largest of them counts."""
        real_loops = tiling.real_loops(self._nest)
        throughout = 0
        by_section: Counter[ReductionLoop | Axis] = Counter()
        for access in self._accesses:
            if access in hoisted and all(map(tiling.spans, access.at.axes)):
                continue  # It is loaded once, and counted among the temporaries.
            loops = [loop for loop in real_loops if access in self._statements_of[loop]]
            pieces = [axis for axis in access.at.axes if isinstance(axis, RowPiece)]
            if loops or pieces:
                for section in loops or pieces:
                    by_section[section] += self._transfer(access, tiling)
            elif not isinstance(access, Accumulate):
                throughout += self._transfer(access, tiling)
        return throughout + max(by_section.values(), default=0)

    def _transfer(self, access: Access, tiling: Tiling) -> int:
        dims = tiling.memory_dims(access.at)
        item_bytes = ir.ITEM_BYTES[access.buffer.dtype]
        size = self._bytes(tiling, dims, item_bytes)
        if tiling.strands(access, self._accesses):
            return size + tiling.elements(dims) * _INTERLEAVED_BYTES[type(access)]
        if self._is_strided(access, tiling) and not self._runs_along_lanes(access, tiling):
            size = tiling.elements(dims) * ALIGNMENT * 4
        if dims != tiling.dims(dims):  # It is transposed into a second block.
            size += self._bytes(tiling, dims[::-1], max(4, item_bytes))
        if not isinstance(access, Accumulate):
            return 2 * size
        if all(map(tiling.spans, access.at.axes)):
            return 0  # It stays in the buffer, and is counted as persistent.
        return 4 * size  # It is both loaded and stored.

    # Persistent blocks

    def _persistent(self, tiling: Tiling) -> int:
        """Partial results, and the blocks that the compiler fills once, before the loops."""
        nest = self._nest
        blocks: dict[object, Collection[Axis]] = {}  # Equal keys share one block.
        for statement in (*nest.all_values(), *nest.all_writes()):
            if isinstance(statement, ir.Index):  # A block of positions.
                blocks[statement] = statement.axes
            elif isinstance(statement, Apply) and _spreads_a_number(statement):
                numbers = tuple(operand for operand in statement.operands if not operand.axes)
                blocks[statement.axes, numbers] = statement.axes
            elif isinstance(statement, Accumulate):  # The running result, and its first value.
                blocks[statement] = statement.at.axes or nest.axes
                blocks[statement, "at first"] = () if statement.at.axes else nest.axes

            if isinstance(statement, Reduce | Accumulate):
                over = statement.over if isinstance(statement, Reduce) else nest.axes
                for axis in over:
                    if _needs_mask(statement, axis, tiling):
                        blocks[axis, "positions"] = [axis]
                        blocks[axis, "limit"] = [axis]
        return sum(self._block(tiling, axes) for axes in blocks.values())

    # Temporaries

    def _temporaries(self, tiling: Tiling, hoisted: list[Value]) -> float:
        """The most that is alive at once. A hoisted value that the tiles use is always alive."""
        timeline = self._timeline(tiling, hoisted)
        freed_at = _last_uses(timeline)
        used = {value for values in freed_at.values() for value in values}
        kept = sum(self._size(tiling, value) for value in hoisted if value in used)

        live: dict[Value, int] = {}
        most = 0.0
        for position, (statement, _) in enumerate(timeline):
            just_freed = sum(live.pop(value, 0) for value in freed_at[position])
            if isinstance(statement, Value) and _takes_a_block(statement):
                live[statement] = self._size(tiling, statement)
            in_use: float = sum(live.values())
            # Plain arithmetic writes over an operand that is no longer needed. Nothing else can.
            scratch = self._scratch(tiling, statement)
            if scratch:
                in_use += scratch + just_freed
            most = max(most, in_use)
        return kept + most + 2 * self._running_results(tiling, timeline)

    def _timeline(self, tiling: Tiling, hoisted: list[Value]) -> list[_Timed]:
        """The statements of one tile, in the order in which they run."""
        timeline = []
        available: set[Statement] = set(hoisted)
        for step in self._body:
            real_loop = None
            if isinstance(step, ReductionLoop):
                statements = self._statements_of[step]
                if not tiling.holds(step):
                    real_loop = step
            else:
                statements = [step]
            timeline += [_Timed(each, real_loop) for each in statements if each not in available]
            if real_loop is None:  # What a real loop computes is lost when it ends.
                available.update(statements)
        return timeline

    def _running_results(self, tiling: Tiling, timeline: list[_Timed]) -> int:
        """A real loop keeps a whole block for each reduction, unless it has a `RunningMax`."""
        most = 0
        for loop in {loop for _, loop in timeline if loop}:
            if not any(isinstance(value, RunningMax) for value in loop.values):
                blocks = [self._block(tiling, total.axes | total.over) for total in loop.reductions]
                most = max(most, sum(blocks))
        return most

    def _scratch(self, tiling: Tiling, statement: Statement) -> float:
        """The bytes that a statement needs only while it runs."""
        operands = operands_of(statement)
        axes = ir.axes_of(operands)
        blocks: float = 0
        if isinstance(statement, Apply):
            blocks = _SCRATCH_BLOCKS.get(statement.op, 1)
            if statement.dtype != "float32" or statement.op == "where":
                # These have no form that broadcasts, so each smaller operand is made in full.
                rank = len(tiling.dims(axes))
                for operand in operands:
                    if 0 < len(tiling.dims(operand.axes)) < rank:
                        blocks += 1
        elif isinstance(statement, Reduce):
            axes |= statement.over
            blocks = _blocks_to_reduce(statement, axes, statement.over, tiling)
        elif isinstance(statement, Accumulate):
            axes |= statement.at.axes
            blocks = _blocks_to_reduce(statement, axes, self._nest.axes, tiling)
        elif isinstance(statement, RunningMax):
            blocks = _blocks_to_reduce(statement, axes, axes, tiling)
        elif isinstance(statement, Load | Store) and statement.buffer.dtype in ("bool", "int64"):
            axes |= statement.at.axes
            blocks = 1
        values = [value for value in (*operands, statement) if isinstance(value, Value)]
        item_bytes = max(4, *(ir.ITEM_BYTES[value.dtype] for value in values))
        return blocks * self._block(tiling, axes, item_bytes)

    # The bytes of one block

    def _size(self, tiling: Tiling, value: Value) -> int:
        return self._block(tiling, value.axes, max(2, ir.ITEM_BYTES[value.dtype]))

    def _block(self, tiling: Tiling, axes: Collection[Axis], item_bytes: int = 4) -> int:
        return self._bytes(tiling, tiling.dims(axes), item_bytes)

    def _bytes(self, tiling: Tiling, dims: Dims, item_bytes: int) -> int:
        row = round_up(tiling.elements(dims[-1:]), self._shortest_row)
        return tiling.elements(dims[:-1]) * row * item_bytes


def _last_uses(timeline: list[_Timed]) -> dict[int, list[Value]]:
    """For each position, the values that are used there for the last time."""
    end_of = {loop: position for position, (_, loop) in enumerate(timeline)}
    last_use: dict[tuple[Value, ReductionLoop | None], int] = {}  # Each loop has its own copy.
    for position, (statement, loop) in enumerate(timeline):
        for operand in operands_of(statement):
            if loop is None or operand in loop.values:
                last_use[operand, loop] = position
            else:  # It comes from outside, so every turn needs it.
                last_use[operand, None] = end_of[loop]
    freed_at = defaultdict(list)
    for (value, _), position in last_use.items():
        freed_at[position].append(value)
    return freed_at


def _takes_a_block(value: Value) -> bool:
    """A float32 load is used where it lands, and a running maximum is one number for each row."""
    if isinstance(value, Load):
        return value.buffer.dtype != "float32"
    return not isinstance(value, RunningMax)


def _needs_mask(total: Statement, axis: Axis, tiling: Tiling) -> bool:
    return tiling.has_tail(axis) and not reads_zeros(total, axis)


def _blocks_to_reduce(
    total: Statement, axes: Collection[Axis], over: Collection[Axis], tiling: Tiling
) -> float:
    """The scratch for reducing a block of `axes` along `over`, and for masking its tail first."""
    folded = tiling.dims(over)
    blocks: float = 0
    if folded == tiling.dims(axes)[-1:]:  # Along the last dimension alone.
        blocks = 0.5
    elif folded:
        blocks = 1
    if any(_needs_mask(total, axis, tiling) for axis in over):
        blocks += 2
    return blocks


def _spreads_a_number(value: Apply) -> bool:
    """Whether the compiler fills a block with a number, as the instruction cannot take a scalar."""
    is_number = [not operand.axes for operand in value.operands]
    if value.op == "div":
        return is_number[0]
    return value.op == "rsqrt" or (value.dtype == "bool" and any(is_number))
