"""Spells one nest in Triton: its loops, and its reductions."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from ...ir import Accumulate, Axis, Nest, Reduce, Store, Sweep, Write
from ...ir.ops import FLOAT32_MAX, OPS, REDUCTIONS, identity
from ...ir.printer import Code
from .forms import Peak, Rescaled, SharedSweep, Step, in_order
from .integers import Integers
from .tile import TYPES, Dims, Term, Tile, movable_values, product, reads_zeros
from .values import ValueEmitter, literal, typed_constant


class NestEmitter(ValueEmitter):
    def __init__(self, nest: Nest, tile: Tile, integers: Integers, code: Code) -> None:
        super().__init__(nest, tile, integers, code)
        self._partials: dict[Accumulate, Term] = {}  # Those that stay in the buffer.
        self._running: dict[Reduce, Term] = {}  # Those of the sweep that is being looped over.

    def emit(self) -> None:
        nest, tile = self._nest, self._tile
        for axis in filter(self._tiling.spans, tile.numbers):
            self._code.add(*tile.lanes(axis))
        self._start_partials()
        with self._tile_loops():
            body = [*nest.body, *nest.writes]
            for step in body if nest.sweeps else in_order(nest, nest.all_values(), nest.writes):
                if isinstance(step, Sweep):
                    self._sweep(step)
                else:
                    self._step(step, nest.writes)
        for write, partial in self._partials.items():
            self._store(_own_row(write), write.at, self._fold(write.op, partial, nest.axes))

    def _step(self, step: Step, writes: Sequence[Write]) -> None:
        if isinstance(step, Accumulate):
            self._accumulate(step)
        elif isinstance(step, Store):
            self._write(step, writes)
        elif isinstance(step, Peak):
            self._raise_peak(step)
        elif isinstance(step, Reduce):
            self._reduce(step)
        else:
            self._compute(step)

    # Loops

    @contextlib.contextmanager
    def _tile_loops(self) -> Iterator[None]:
        """Each program takes its share of the tiles. Only their number is ever divided."""
        nest, tile, tiling, code = self._nest, self._tile, self._tiling, self._code
        early = [value for value in movable_values(nest) if tiling.is_early(value, nest)]
        for value in early:
            if all(map(tiling.spans, value.axes)):
                self._compute(value)
        cut = [axis for axis in nest.axes if not tiling.spans(axis)]
        # An empty nest still runs if it accumulates, and must then visit no tile.
        spanned = [axis.size for axis in nest.axes if axis not in cut and nest.workers]
        any_point = [f"tl.minimum({size}, 1)" for size in spanned if not isinstance(size, int)]
        total = product([*map(tile.count, cut), *any_point, *(n for n in spanned if n == 0)])
        if not tiling.inner:
            with code.under(f"for tile in range(tl.program_id(0), {total}, tl.num_programs(0)):"):
                self._locate("tile", cut)
                yield
            return
        inner = [axis for axis in cut if axis in tiling.inner]
        run, first, last = code.name("run"), code.name("first"), code.name("last")
        share, extra = (f"{total} {sign} tl.num_programs(0)" for sign in ("//", "%"))
        code.add(
            f"{run} = tl.maximum({product([*map(tile.count, inner)])}, 1)",
            f"{first} = {share} * tl.program_id(0) + tl.minimum(tl.program_id(0), {extra})",
            f"{last} = {first} + {share} + (tl.program_id(0) < {extra}).to(tl.int32)",
        )
        with code.under(f"for group in range({first} // {run}, tl.cdiv({last}, {run})):"):
            self._locate("group", [axis for axis in cut if axis not in inner])
            for value in early:
                self._compute(value)
            low, high = (f"{end} - {run} * group" for end in (first, last))
            with code.under(f"for tile in range(tl.maximum({low}, 0), tl.minimum({high}, {run})):"):
                self._locate("tile", inner)
                yield

    def _locate(self, number: str, axes: Sequence[Axis]) -> None:
        tile = self._tile
        for depth, axis in enumerate(axes):
            step = number
            if inner := [tile.count(own) for own in axes[depth + 1 :]]:
                step += f" // ({below})" if "*" in (below := product(inner)) else f" // {below}"
            if depth:
                step += f" % {tile.count(axis)}"
            step = Term(step, "int32").cast(tile.position(axis).dtype).text
            if self._tiling.blocks[axis] == 1:
                self._code.add(f"{tile.position(axis).text} = {step}")
            else:
                start = f"{tile.start(axis)} = {step} * {tile.block(axis)}"
                self._code.add(start, *tile.lanes(axis))

    def _sweep_loops(self, sweep: Sweep, peeled: Axis | None = None) -> Iterator[None]:
        """Yields inside the loops: once more for the tail of `peeled`, which alone is masked."""
        tile, outside = self._tile, dict(self._terms)
        dealt = sweep.dealt if isinstance(sweep, SharedSweep) else None
        for is_tail in (False, True) if peeled else (False,):
            tile.whole = {peeled} if peeled and not is_tail else set()
            with contextlib.ExitStack() as loops:
                for axis in itertools.filterfalse(self._tiling.spans, sweep.axes):
                    is_scalar = self._tiling.blocks[axis] == 1
                    low, high, step = "0", tile.size(axis), "1" if is_scalar else tile.block(axis)
                    if axis is peeled:
                        whole = f"{high} // {step} * {step}"
                        low, high = (whole, high) if is_tail else (low, whole)
                    if axis is dealt and isinstance(sweep, SharedSweep):
                        part = tile.position(sweep.part).text
                        turn = f"({sweep.part.size - 1} - {part})" if is_tail else part
                        low = f"{low} + {turn} * {step}".removeprefix("0 + ")
                        step = f"{sweep.part.size} * {step}"
                    name = tile.position(axis).text if is_scalar else tile.start(axis)
                    header = f"for {name} in range({low}, {high}, {step}):"
                    loops.enter_context(self._code.under(header))
                    self._code.add(*([] if is_scalar else tile.lanes(axis)))
                yield
            if not self._tiling.holds(sweep):
                self._terms = dict(outside)

    def _sweep(self, sweep: Sweep) -> None:
        # A loop keeps a running result for each lane, which also blocks a long sum. A running
        # peak is of whole blocks, so then every result is.
        by_block = any(isinstance(value, Peak) for value in sweep.values)
        is_looped = not self._tiling.holds(sweep)
        self._running = {}
        for total in sweep.reductions if is_looped or by_block else ():
            dims = self._tiling.dims(total.axes if by_block else total.axes | total.over)
            self._running[total] = self._neutral(total.op, self._integers.held_type(total), dims)
        ragged = [axis for total in sweep.reductions for axis in self._ragged(total, total.over)]
        peeled = next((axis for axis in ragged if not self._tiling.spans(axis)), None)
        peaks = [value.total for value in sweep.values if isinstance(value, Peak)]
        ends = [*sweep.writes, *(total for total in sweep.reductions if total not in peaks)]
        for _ in self._sweep_loops(sweep, peeled):
            for step in in_order(self._nest, sweep.values, ends):
                self._step(step, sweep.writes)
        for total, lanes in self._running.items():
            self._terms[total] = self._fold(total.op, lanes, total.over)

    # Reductions

    def _neutral(self, op: str, dtype: str, dims: Dims) -> Term:
        text = f"tl.full({self._tile.shape(dims)}, {literal(identity(op, dtype))}, {TYPES[dtype]})"
        return self._define(text, dtype, dims, "total")

    def _reduce(self, total: Reduce) -> None:
        term = self._term(total.operands[0], self._integers.held_type(total))
        term = self._padded(total, term, total.over)
        if (running := self._running.get(total)) is None:
            self._terms[total] = self._fold(total.op, term, total.over)
        else:
            folded = [axis for axis in total.over if axis not in running.dims]
            self._combine(total.op, running, self._fold(total.op, term, folded))

    def _raise_peak(self, peak: Peak) -> None:
        running = self._running[peak.total]
        text = f"minimum(maximum({running.text}, {-FLOAT32_MAX}), {FLOAT32_MAX})"
        old = self._define(text, peak.dtype, running.dims, "peak")
        self._reduce(peak.total)
        new = self._terms[peak] = self._define(text, peak.dtype, running.dims, "peak")
        factor = Term(f"tl.exp({old.text} - {new.text})", peak.dtype, running.dims)
        for total, term in self._running.items():
            if isinstance(total, Rescaled) and total.peak is peak.total:
                self._code.add(f"{term.text} = {term.text} * {factor.within(term.dims)}")

    def _ragged(self, total: Reduce | Accumulate, over: Iterable[Axis]) -> list[Axis]:
        """The axes past whose ends the operand is not the reduction's identity."""
        tails = filter(self._tile.has_tail, self._tiling.dims(set(over)))
        return [axis for axis in tails if not reads_zeros(total, axis)]

    def _padded(self, total: Reduce | Accumulate, term: Term, over: frozenset[Axis]) -> Term:
        """`term` along all of `over`, with the reduction's identity past their ends."""
        dims = self._tiling.dims(over.union(term.dims))
        text = self._spread(term, dims)
        if mask := self._tile.choice(self._ragged(total, over), dims):
            neutral = identity(total.op, term.dtype)
            filler = typed_constant(neutral, "int64") if term.dtype == "int64" else literal(neutral)
            self._code.add(f"{(kept := self._code.name('kept'))} = {mask}")
            text = f"tl.where({kept}, {text}, {filler})"
        return Term(text, term.dtype, dims)

    def _combine(self, op: str, running: Term, term: Term) -> None:
        template = str(OPS[REDUCTIONS[op].combine].triton)
        self._code.add(f"{running.text} = {template.format(running.text, term.text)}")

    def _fold(self, op: str, term: Term, over: Collection[Axis]) -> Term:
        """Outer dimensions go first: they fold by plain vector operations."""
        text, dims = term.text, list(term.dims)
        for axis in term.dims:
            if axis in over:
                text = REDUCTIONS[op].triton.format(text, dims.index(axis))
                dims.remove(axis)
        return term if text == term.text else self._define(text, term.dtype, tuple(dims))

    def _start_partials(self) -> None:
        nest = self._nest
        for write in (write for write in nest.accumulates() if write in nest.writes):
            self._partials[write] = self._partial(write, nest.axes)
        for sweep in nest.sweeps:
            writes = [write for write in sweep.writes if isinstance(write, Accumulate)]
            if self._tiling.holds(sweep):
                self._partials |= {write: self._partial(write, sweep.axes) for write in writes}
            elif writes:
                for _ in self._sweep_loops(sweep):
                    for write in writes:
                        self._store(_own_row(write), write.at, self._partial(write, sweep.axes))

    def _partial(self, write: Accumulate, axes: Dims) -> Term:
        dtype = self._integers.accumulated_type(write)
        return self._neutral(write.op, dtype, self._tiling.dims(axes))

    def _accumulate(self, write: Accumulate) -> None:
        own, dtype = frozenset(self._nest.axes), self._integers.accumulated_type(write)
        term = self._term(write.value, dtype)
        dims = self._tiling.dims(write.at.axes.union(term.dims))
        term = self._padded(write, Term(self._spread(term, dims), dtype, dims), own)
        if write not in self._nest.writes:
            term = self._fold(write.op, term, own)
        if write in self._partials:
            self._combine(write.op, self._partials[write], term)
            return
        # Too long for the buffer, so it lives in this worker's own row of the output.
        text = self._load(_own_row(write), write.buffer.dtype, write.at, dtype)
        partial = self._define(text, dtype, term.dims, "total")
        self._combine(write.op, partial, term)
        self._store(_own_row(write), write.at, partial)


def _own_row(write: Accumulate) -> str:
    step = "" if write.worker_stride == 1 else f" * {write.worker_stride}"
    return f"{write.buffer.name} + tl.program_id(0){step}"
