"""Spells one nest in Triton: its loops, and its reductions.

One program runs on each core, and loops over its share of the tiles:

    i1 = tl.arange(0, BLOCK1)                     # An axis that one block spans.
    v0 = tl.load(in1 + i1)                        # What is the same in every tile.
    for tile in range(tl.program_id(0), 512, tl.num_programs(0)):
        start0 = tile * BLOCK0
        i0 = start0 + tl.arange(0, BLOCK0)
        ...                                       # The nest's body.

A reduction loop that the tile holds is no loop here, only a `tl.sum` or the like.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence

from ...ir import Accumulate, Axis, LoopNest, Reduce, ReductionLoop, Size, Store, Value, Write
from ...ir.ops import FLOAT32_MAX, OPS, REDUCTIONS, identity
from ...ir.printer import Code, product_text
from ..chips import Chip
from .forms import RescaledSum, RunningMax, SharedLoop, Statement, ordered_statements
from .integers import IntegerRanges
from .tile import Dims, hoistable_values, reads_zeros
from .tile_text import TYPES, Term, TileText
from .values import ValueEmitter, literal, typed_constant


class NestEmitter(ValueEmitter):
    def __init__(
        self, nest: LoopNest, tile: TileText, integers: IntegerRanges, chip: Chip, code: Code
    ) -> None:
        super().__init__(nest, tile, integers, chip, code)
        self._partials: dict[Accumulate, Term] = {}  # Those that stay in the buffer.
        self._running: dict[Reduce, Term] = {}  # Those of the loop that is being written.

    def emit(self) -> None:
        nest = self._nest
        for axis in filter(self._tiling.spans, self._tiling.blocks):
            self._code.add(*self._tile.lanes(axis))
        self._start_partials()

        body: Sequence[Statement | ReductionLoop]
        if nest.reduction_loops:
            body = [*nest.body, *nest.writes]
        else:
            body = ordered_statements(nest, nest.all_values(), nest.writes)
        with self._tile_loops():
            for step in body:
                if isinstance(step, ReductionLoop):
                    self._reduction_loop(step)
                else:
                    self._statement(step, nest.writes)

        for write, partial in self._partials.items():
            self._store(_worker_row(write), write.at, self._fold(write.op, partial, nest.axes))

    def _statement(self, statement: Statement, neighbours: Sequence[Write]) -> None:
        if isinstance(statement, Accumulate):
            self._accumulate(statement)
        elif isinstance(statement, Store):
            self._write(statement, neighbours)
        elif isinstance(statement, RunningMax):
            self._update_maximum(statement)
        elif isinstance(statement, Reduce):
            self._reduce(statement)
        else:
            self._compute(statement)

    # Loops over tiles

    @contextlib.contextmanager
    def _tile_loops(self) -> Iterator[None]:
        """Each program takes its share of the tiles. Only their number is ever divided."""
        nest = self._nest
        tiling = self._tiling
        hoisted = [value for value in hoistable_values(nest) if tiling.is_hoisted(value, nest)]
        for value in hoisted:
            if all(map(tiling.spans, value.axes)):
                self._compute(value)

        if tiling.inner:
            with self._grouped_tile_loops(hoisted):
                yield
            return
        header = f"for tile in range(tl.program_id(0), {self._tile_count()}, tl.num_programs(0)):"
        with self._code.under(header):
            self._locate("tile", tiling.looped_axes(nest.axes))
            yield

    @contextlib.contextmanager
    def _grouped_tile_loops(self, hoisted: list[Value]) -> Iterator[None]:
        """Two loops over the tiles, of which the inner one is along `Tiling.inner`.

        The tiles of one inner loop are a *group*, for which `hoisted` is computed once. Each
        program takes an equal run of tiles, which may start or end in the middle of a group.
        """
        code = self._code
        looped = self._tiling.looped_axes(self._nest.axes)
        inner = [axis for axis in looped if axis in self._tiling.inner]
        outer = [axis for axis in looped if axis not in inner]
        inner_tiles = product_text(self._tile.count(axis) for axis in inner)

        group_size = code.name("run")
        first = code.name("first")
        last = code.name("last")
        share = f"{self._tile_count()} // tl.num_programs(0)"
        extra = f"{self._tile_count()} % tl.num_programs(0)"  # So many programs take one more.
        code.add(
            f"{group_size} = tl.maximum({inner_tiles}, 1)",
            f"{first} = {share} * tl.program_id(0) + tl.minimum(tl.program_id(0), {extra})",
            f"{last} = {first} + {share} + (tl.program_id(0) < {extra}).to(tl.int32)",
        )
        groups = f"range({first} // {group_size}, tl.cdiv({last}, {group_size}))"
        with code.under(f"for group in {groups}:"):
            self._locate("group", outer)
            for value in hoisted:
                self._compute(value)
            low = f"tl.maximum({first} - {group_size} * group, 0)"
            high = f"tl.minimum({last} - {group_size} * group, {group_size})"
            with code.under(f"for tile in range({low}, {high}):"):
                self._locate("tile", inner)
                yield

    def _tile_count(self) -> str:
        nest = self._nest
        factors: list[Size] = [
            self._tile.count(axis) for axis in self._tiling.looped_axes(nest.axes)
        ]
        if nest.workers:
            # An empty nest still runs if it accumulates, and must then visit no tile.
            for axis in filter(self._tiling.spans, nest.axes):
                is_static = isinstance(axis.size, int)
                factors.append(min(axis.size, 1) if is_static else f"tl.minimum({axis.size}, 1)")
        return product_text(factors)

    def _locate(self, counter: str, axes: Sequence[Axis]) -> None:
        """Define the positions along `axes`, from a `counter` that counts the last fastest."""
        tile = self._tile
        for depth, axis in enumerate(axes):
            number = counter
            if depth + 1 < len(axes):
                below = product_text([tile.count(inner) for inner in axes[depth + 1 :]])
                number += f" // ({below})" if "*" in below else f" // {below}"
            if depth:
                number += f" % {tile.count(axis)}"
            position = tile.position(axis)
            number = Term(number, "int32").cast(position.dtype).text
            if self._tiling.blocks[axis] == 1:
                self._code.add(f"{position.text} = {number}")
            else:
                self._code.add(f"{tile.start(axis)} = {number} * {tile.block(axis)}")
                self._code.add(*tile.lanes(axis))

    # Reduction loops

    def _reduction_loop(self, loop: ReductionLoop) -> None:
        tiling = self._tiling
        maxima = [value.total for value in loop.values if isinstance(value, RunningMax)]
        # A real loop keeps a running result for each lane, and folds the lanes at its end. But a
        # running maximum is needed at every turn, so beside one each block is folded at once.
        self._running = {}
        if maxima or not tiling.holds(loop):
            for total in loop.reductions:
                dims = tiling.dims(total.axes if maxima else total.axes | total.over)
                dtype = self._integers.held_type(total)
                self._running[total] = self._neutral(total.op, dtype, dims)

        # The tail of one axis is peeled off, so that the whole blocks before it need no mask.
        masked = []
        for total in loop.reductions:
            masked += self._axes_to_mask(total, total.over)
        peeled = next(iter(tiling.looped_axes(masked)), None)

        other_reductions = [total for total in loop.reductions if total not in maxima]
        statements = ordered_statements(self._nest, loop.values, [*loop.writes, *other_reductions])
        for _ in self._loop_bodies(loop, peeled):
            for statement in statements:
                self._statement(statement, loop.writes)
        for total, lanes in self._running.items():
            self._terms[total] = self._fold(total.op, lanes, total.over)

    def _loop_bodies(self, loop: ReductionLoop, peeled: Axis | None = None) -> Iterator[None]:
        """Writes the loops over the blocks, and yields wherever the caller is to write their body.

        With `peeled` that is twice: for the whole blocks of that axis, and then for its tail.
        """
        outside = dict(self._terms)
        sections = (False, True) if peeled else (False,)
        for is_tail in sections:
            self._tile.unmasked = {peeled} if peeled and not is_tail else set()
            with contextlib.ExitStack() as scopes:
                for axis in self._tiling.looped_axes(loop.axes):
                    header = self._loop_header(loop, axis, axis is peeled, is_tail)
                    scopes.enter_context(self._code.under(header))
                    if self._tiling.blocks[axis] > 1:
                        self._code.add(*self._tile.lanes(axis))
                yield
            if not self._tiling.holds(loop):
                self._terms = dict(outside)  # What the loop defined is out of scope.

    def _loop_header(self, loop: ReductionLoop, axis: Axis, is_peeled: bool, is_tail: bool) -> str:
        tile = self._tile
        is_scalar = self._tiling.blocks[axis] == 1
        counter = tile.position(axis).text if is_scalar else tile.start(axis)
        step = "1" if is_scalar else tile.block(axis)
        low = "0"
        high = tile.size(axis)
        if is_peeled:
            whole_blocks = f"{high} // {step} * {step}"
            if is_tail:
                low = whole_blocks
            else:
                high = whole_blocks
        if isinstance(loop, SharedLoop) and axis is loop.shared_axis:
            part = tile.position(loop.part).text
            # The tail goes to the last part, which has had the fewest blocks.
            turn = f"({loop.part.size - 1} - {part})" if is_tail else part
            low = f"{low} + {turn} * {step}".removeprefix("0 + ")
            step = f"{loop.part.size} * {step}"
        return f"for {counter} in range({low}, {high}, {step}):"

    # Reductions

    def _neutral(self, op: str, dtype: str, dims: Dims) -> Term:
        """A new variable that holds the reduction's identity."""
        text = f"tl.full({self._tile.shape(dims)}, {literal(identity(op, dtype))}, {TYPES[dtype]})"
        return self._define(text, dtype, dims, "total")

    def _reduce(self, total: Reduce) -> None:
        term = self._term(total.operands[0], self._integers.held_type(total))
        term = self._padded(total, term, total.over)
        running = self._running.get(total)
        if running is None:
            self._terms[total] = self._fold(total.op, term, total.over)
        else:
            folded = [axis for axis in total.over if axis not in running.dims]
            self._combine(total.op, running, self._fold(total.op, term, folded))

    def _update_maximum(self, peak: RunningMax) -> None:
        """Take this block into the running maximum, and scale the sums so far to the new one."""
        running = self._running[peak.total]
        finite = f"minimum(maximum({running.text}, {-FLOAT32_MAX}), {FLOAT32_MAX})"
        old = self._define(finite, peak.dtype, running.dims, "peak")
        self._reduce(peak.total)
        new = self._define(finite, peak.dtype, running.dims, "peak")
        self._terms[peak] = new
        factor = Term(f"tl.exp({old.text} - {new.text})", peak.dtype, running.dims)
        for total, term in self._running.items():
            if isinstance(total, RescaledSum) and total.peak is peak.total:
                self._code.add(f"{term.text} = {term.text} * {factor.within(term.dims)}")

    def _axes_to_mask(self, total: Reduce | Accumulate, over: Iterable[Axis]) -> list[Axis]:
        """The axes past whose ends the operand is not the reduction's identity."""
        tails = filter(self._tile.has_tail, self._tiling.dims(set(over)))
        return [axis for axis in tails if not reads_zeros(total, axis)]

    def _padded(self, total: Reduce | Accumulate, term: Term, over: frozenset[Axis]) -> Term:
        """`term` along all of `over`, with the reduction's identity past their ends."""
        dims = self._tiling.dims(over.union(term.dims))
        text = self._spread(term, dims)
        mask = self._tile.select_mask(self._axes_to_mask(total, over), dims)
        if mask:
            neutral = identity(total.op, term.dtype)
            filler = typed_constant(neutral, "int64") if term.dtype == "int64" else literal(neutral)
            kept = self._define(mask, "bool", dims, "kept")
            text = f"tl.where({kept.text}, {text}, {filler})"
        return Term(text, term.dtype, dims)

    def _combine(self, op: str, running: Term, term: Term) -> None:
        template = str(OPS[REDUCTIONS[op].combine].triton)
        self._code.add(f"{running.text} = {template.format(running.text, term.text)}")

    def _fold(self, op: str, term: Term, over: Collection[Axis]) -> Term:
        """Reduce a block along `over`. Outer dimensions go first: they are plain vector work."""
        text = term.text
        dims = list(term.dims)
        for axis in term.dims:
            if axis in over:
                text = REDUCTIONS[op].triton.format(text, dims.index(axis))
                dims.remove(axis)
        if text == term.text:
            return term
        return self._define(text, term.dtype, tuple(dims))

    # Partial results

    def _start_partials(self) -> None:
        """Set each to its identity: in the buffer if it fits there, and else in memory."""
        nest = self._nest
        for write in nest.writes:
            if isinstance(write, Accumulate):
                self._partials[write] = self._new_partial(write, nest.axes)
        for loop in nest.reduction_loops:
            writes = [write for write in loop.writes if isinstance(write, Accumulate)]
            if self._tiling.holds(loop):
                for write in writes:
                    self._partials[write] = self._new_partial(write, loop.axes)
            elif writes:
                for _ in self._loop_bodies(loop):
                    for write in writes:
                        start = self._new_partial(write, loop.axes)
                        self._store(_worker_row(write), write.at, start)

    def _new_partial(self, write: Accumulate, axes: Dims) -> Term:
        dtype = self._integers.accumulated_type(write)
        return self._neutral(write.op, dtype, self._tiling.dims(axes))

    def _accumulate(self, write: Accumulate) -> None:
        rows = frozenset(self._nest.axes)
        dtype = self._integers.accumulated_type(write)
        term = self._term(write.value, dtype)
        dims = self._tiling.dims(write.at.axes.union(term.dims))
        term = self._padded(write, Term(self._spread(term, dims), dtype, dims), rows)
        if write not in self._nest.writes:  # A single number is folded only after the last tile.
            term = self._fold(write.op, term, rows)
        if write in self._partials:
            self._combine(write.op, self._partials[write], term)
            return
        # Too long for the buffer, so it lives in this worker's own row of the output.
        text = self._load(_worker_row(write), write.buffer.dtype, write.at, dtype)
        partial = self._define(text, dtype, term.dims, "total")
        self._combine(write.op, partial, term)
        self._store(_worker_row(write), write.at, partial)


def _worker_row(write: Accumulate) -> str:
    """The pointer to this program's partial results."""
    if write.worker_stride == 1:
        return f"{write.buffer.name} + tl.program_id(0)"
    return f"{write.buffer.name} + tl.program_id(0) * {write.worker_stride}"
