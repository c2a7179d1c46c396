"""Turns one stage of a kernel into a Triton function. `docs/triton.md` gives the reasons."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...ir import (
    Accumulate,
    Affine,
    Apply,
    Axis,
    Constant,
    Index,
    Kernel,
    Load,
    Nest,
    Reduce,
    Scalar,
    Store,
    Sweep,
    Value,
)
from ...ir.ops import OPS, REDUCTIONS, identity
from ..chips import Chip
from .constants import bare_constant, literal, typed_constant
from .helpers import helpers_for
from .integers import Integers, Sizes, number, points
from .tile import TYPES, Dims, Term, Tile, product
from .tiling import choose_tiling

_POINTERS = {
    "bool": "*i1",
    "int32": "*i32",
    "int64": "*i64",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float32": "*fp32",
}
_SCALARS = {"bool": "i32", "int32": "i32", "int64": "i64", "float32": "fp32"}
_OF_BOOLS = {"maximum": "or", "minimum": "and"}
_LONGEST_NAME = 49  # Ascend keeps only that many of the last characters.


@dataclass(frozen=True)
class Program:
    """One launch: a Triton function, for one choice of tiles."""

    name: str
    signature: dict[str, str]  # Triton's types of the kernel's buffers, sizes and scalars.
    constants: dict[str, int]
    body: str
    grid: int

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for programs that can share one compile."""
        return self.body, *self.signature.items(), *self.constants.items()

    @property
    def function(self) -> str:
        parameters = [*self.signature, *(f"{name}: tl.constexpr" for name in self.constants)]
        return f"@triton.jit\ndef {self.name}({', '.join(parameters)}):\n{self.body}"

    @property
    def source(self) -> str:
        return module_text([self.function])


def module_text(functions: Sequence[str]) -> str:
    imports = "import triton\nimport triton.language as tl"
    return "\n\n\n".join([imports, *helpers_for("\n".join(functions)), *functions]) + "\n"


def emit(kernel: Kernel, sizes: Sizes, chip: Chip) -> list[Program]:
    """A program for each stage that has something to do at these sizes."""
    signature = {
        **{buffer.name: _POINTERS[buffer.dtype] for buffer in kernel.buffers},
        **dict.fromkeys(kernel.sizes, "i32"),
        **{scalar.name: _SCALARS[scalar.dtype] for scalar in kernel.scalars},
    }
    integers = Integers(kernel, sizes)
    programs = []
    for position, stage in enumerate(kernel.stages):
        nests = [nest for nest in stage if _has_work(nest, sizes)]
        if not nests:
            continue
        code = _Code()
        constants: dict[str, int] = {}
        axes = tiles = 0
        for nest in nests:
            tile = Tile(choose_tiling(nest, sizes, chip), axes)
            _NestEmitter(nest, tile, integers, code).emit()
            constants |= tile.constants()
            axes += len(tile.numbers)
            counts = (-(-number(i.size, sizes) // tile.tiling.blocks[i]) for i in nest.axes)
            tiles = max(tiles, math.prod(counts))
        grid = max(nest.workers for nest in nests) or min(tiles, chip.cores)
        programs.append(
            Program(stage_name(kernel, position), signature, constants, code.text, grid)
        )
    return programs


def stage_name(kernel: Kernel, position: int) -> str:
    suffix = "_finish" * position
    return re.sub(r"\W", "_", kernel.name)[: _LONGEST_NAME - len(suffix)] + suffix


def _has_work(nest: Nest, sizes: Sizes) -> bool:
    has_points = points(nest.axes, sizes) > 0
    return any(
        points(write.at.axes, sizes) > 0 and (has_points or isinstance(write, Accumulate))
        for write in nest.all_writes()
    )


class _Code:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def add(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, text: str, dtype: str, dims: Dims, prefix: str = "v") -> Term:
        name = self.name(prefix)
        self.add(f"{name} = {text}")
        return Term(name, dtype, dims)

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1


class _NestEmitter:
    def __init__(self, nest: Nest, tile: Tile, integers: Integers, code: _Code) -> None:
        self._nest, self._tile, self._integers, self._code = nest, tile, integers, code
        self._tiling = tile.tiling
        self._terms: dict[Value, Term] = {}
        self._partials: dict[Accumulate, Term] = {}  # Those that stay in the buffer.
        written = {write.buffer for write in nest.all_writes()}
        loads = [value for value in nest.all_values() if isinstance(value, Load)]
        self._steady = [load for load in loads if load.buffer not in written]  # Can be done early.

    def emit(self) -> None:
        nest, tile = self._nest, self._tile
        for axis in filter(self._tiling.spans, tile.numbers):
            self._code.add(*tile.lanes(axis))
        self._start_partials()
        self._load_invariants()
        with self._tile_loop():
            for step in nest.body:
                if isinstance(step, Sweep):
                    self._sweep(step)
                else:
                    self._compute(step)
            self._write(nest.writes)
        for write, partial in self._partials.items():
            self._store(_own_row(write), write.at, self._fold(write.op, partial, nest.axes))

    # Loops

    @contextlib.contextmanager
    def _tile_loop(self) -> Iterator[None]:
        """Each program takes every so-manyth tile. Only that scalar is ever divided."""
        tile = self._tile
        cut = [axis for axis in self._nest.axes if not self._tiling.spans(axis)]
        counts = [tile.count(axis) for axis in cut]
        # An empty nest still runs if it accumulates, and must then visit no tile.
        spanned = [axis.size for axis in self._nest.axes if axis not in cut and self._nest.workers]
        any_point = [f"tl.minimum({size}, 1)" for size in spanned if not isinstance(size, int)]
        total = product([*counts, *any_point, *(size for size in spanned if size == 0)])
        with self._code.under(f"for tile in range(tl.program_id(0), {total}, tl.num_programs(0)):"):
            for depth, axis in enumerate(cut):
                step = "tile"
                if inner := counts[depth + 1 :]:
                    step += (
                        f" // ({product(inner)})"
                        if "*" in product(inner)
                        else f" // {product(inner)}"
                    )
                if depth:
                    step += f" % {counts[depth]}"
                if self._tiling.blocks[axis] == 1:
                    self._code.add(f"{tile.position(axis).text} = {step}")
                else:
                    self._code.add(
                        f"{tile.start(axis)} = {step} * {tile.block(axis)}", *tile.lanes(axis)
                    )
            yield

    @contextlib.contextmanager
    def _sweep_loops(self, sweep: Sweep) -> Iterator[None]:
        tile, outside = self._tile, dict(self._terms)
        with contextlib.ExitStack() as loops:
            for axis in itertools.filterfalse(self._tiling.spans, sweep.axes):
                if self._tiling.blocks[axis] == 1:
                    header = f"for {tile.position(axis).text} in range({axis.size}):"
                    loops.enter_context(self._code.under(header))
                else:
                    header = f"for {tile.start(axis)} in range(0, {axis.size}, {tile.block(axis)}):"
                    loops.enter_context(self._code.under(header))
                    self._code.add(*tile.lanes(axis))
            yield
        if not self._tiling.holds(sweep):
            self._terms = outside

    def _sweep(self, sweep: Sweep) -> None:
        # A loop keeps a running result for each lane, which also blocks a long sum.
        running = {}
        if not self._tiling.holds(sweep):
            for total in sweep.reductions:
                dims = self._tiling.dims(total.operands[0].axes | total.over)
                running[total] = self._neutral(total.op, self._integers.held_type(total), dims)
        with self._sweep_loops(sweep):
            for value in sweep.values:
                self._compute(value)
            for total, lanes in running.items():
                self._combine(total.op, lanes, self._reduced_operand(total))
            self._write(sweep.writes)
        for total in sweep.reductions:
            lanes = running.get(total) or self._reduced_operand(total)
            self._terms[total] = self._fold(total.op, lanes, total.over)

    def _load_invariants(self) -> None:
        """Load once what every tile would load alike, such as a norm's weight."""
        if not all(map(self._tiling.spans, self._nest.axes)):
            for load in self._steady:
                if load.axes and all(map(self._tiling.spans, load.axes)):
                    self._compute(load)

    # Values

    def _compute(self, value: Value) -> None:
        if value in self._terms or isinstance(value, Constant):
            return
        dtype, dims = self._integers.held_type(value), self._tiling.dims(value.axes)
        if isinstance(value, Load):
            if value in self._steady and (strands := self._tiling.strands(value, self._steady)):
                return self._load_strands(strands)
            text = self._load(value.buffer.name, value.buffer.dtype, value.at, dtype)
        elif isinstance(value, Index):
            offset = f"tl.full((), {value.at.offset}, {TYPES[dtype]})"
            text = self._tile.affine(value.at, dims, dtype) if value.at.terms else offset
        elif isinstance(value, Scalar):
            is_flag = dtype == "bool"  # It arrives as an int32.
            text = f"tl.full((), {value.name}, {TYPES['int32' if is_flag else dtype]})"
            text += " != 0" * is_flag
        else:
            assert isinstance(value, Apply)
            text = self._apply(value, dtype, dims)
        self._terms[value] = self._code.define(text, dtype, dims)

    def _term(self, value: Value, dtype: str) -> Term:
        if isinstance(value, Constant):
            return Term(typed_constant(value.number, dtype), dtype)
        return self._terms[value].to(dtype)

    def _apply(self, value: Apply, dtype: str, dims: Dims) -> str:
        op = OPS[_OF_BOOLS.get(value.op, value.op) if dtype == "bool" else value.op]
        if value.op == "cast":
            (operand,) = value.operands
            return self._term(operand, self._integers.held_type(operand)).to(dtype).text
        common = self._integers.compared_type(value) if op.gives_bool else dtype
        condition = {"where": 0, "valid_label": 1}.get(value.op)
        types = ["bool" if n == condition else common for n in range(len(value.operands))]
        # A bare number takes the type of the variable beside it.
        has_variable = common != "bool" and any(
            own == common and not isinstance(operand, Constant)
            for operand, own in zip(value.operands, types)
        )
        texts = [
            (has_variable and own == common and bare_constant(operand, own))
            or self._term(operand, own).within(dims)
            for operand, own in zip(value.operands, types)
        ]
        if common == "int64" and value.op in ("eq", "ne"):
            texts = [f"({texts[0]} ^ {texts[1]}).to(tl.float32)", "0.0"]
        assert op.triton is not None
        return op.triton.format(*texts, type=TYPES[dtype])

    # Reductions

    def _neutral(self, op: str, dtype: str, dims: Dims) -> Term:
        text = f"tl.full({self._tile.shape(dims)}, {literal(identity(op, dtype))}, {TYPES[dtype]})"
        return self._code.define(text, dtype, dims, "total")

    def _reduced_operand(self, total: Reduce) -> Term:
        term = self._term(total.operands[0], self._integers.held_type(total))
        return self._padded(total.op, term, total.over)

    def _padded(self, op: str, term: Term, over: frozenset[Axis]) -> Term:
        """`term` along all of `over`, with the reduction's identity past their ends."""
        dims = self._tiling.dims(over.union(term.dims))
        text = self._spread(term, dims)
        if mask := self._tile.mask(over, dims):
            neutral = identity(op, term.dtype)
            filler = typed_constant(neutral, "int64") if term.dtype == "int64" else literal(neutral)
            text = f"tl.where({mask}, {text}, {filler})"
        return Term(text, term.dtype, dims)

    def _spread(self, term: Term, dims: Dims) -> str:
        if len(term.dims) == len(dims):
            return term.within(dims)
        return f"tl.broadcast_to({term.within(dims)}, {self._tile.shape(dims)})"

    def _combine(self, op: str, running: Term, term: Term) -> None:
        template = OPS[REDUCTIONS[op].combine].triton
        assert template is not None
        self._code.add(f"{running.text} = {template.format(running.text, term.text)}")

    def _fold(self, op: str, term: Term, over: frozenset[Axis] | Dims) -> Term:
        """Outer dimensions go first: they fold by plain vector operations."""
        text, dims = term.text, list(term.dims)
        for axis in term.dims:
            if axis in over:
                text = REDUCTIONS[op].triton.format(text, dims.index(axis))
                dims.remove(axis)
        return term if text == term.text else self._code.define(text, term.dtype, tuple(dims))

    def _start_partials(self) -> None:
        nest = self._nest
        for write in nest.writes:
            if isinstance(write, Accumulate):
                self._partials[write] = self._partial(write, nest.axes)
        for sweep in nest.sweeps:
            writes = [write for write in sweep.writes if isinstance(write, Accumulate)]
            if self._tiling.holds(sweep):
                self._partials |= {write: self._partial(write, sweep.axes) for write in writes}
            elif writes:
                with self._sweep_loops(sweep):
                    for write in writes:
                        self._store(_own_row(write), write.at, self._partial(write, sweep.axes))

    def _partial(self, write: Accumulate, axes: Dims) -> Term:
        dtype = self._integers.accumulated_type(write)
        return self._neutral(write.op, dtype, self._tiling.dims(axes))

    def _accumulate(self, write: Accumulate) -> None:
        own, dtype = frozenset(self._nest.axes), self._integers.accumulated_type(write)
        term = self._term(write.value, dtype)
        dims = self._tiling.dims(write.at.axes.union(term.dims))
        term = self._padded(write.op, Term(self._spread(term, dims), dtype, dims), own)
        if write not in self._nest.writes:
            term = self._fold(write.op, term, own)
        if write in self._partials:
            self._combine(write.op, self._partials[write], term)
            return
        # Too long for the buffer, so it lives in this worker's own row of the output.
        text = self._load(_own_row(write), write.buffer.dtype, write.at, dtype)
        partial = self._code.define(text, dtype, term.dims, "total")
        self._combine(write.op, partial, term)
        self._store(_own_row(write), write.at, partial)

    # Memory

    def _load(self, base: str, stored_type: str, at: Affine, dtype: str) -> str:
        dims = self._tiling.memory_dims(at)
        pointers, mask = self._tile.place(base, at, dims)
        return self._widened(Term(f"tl.load({pointers}{mask})", stored_type, dims), dtype)

    def _widened(self, loaded: Term, dtype: str) -> str:
        text = loaded.within(self._tiling.dims(loaded.dims))
        # triton-ascend loads a bool as an int8.
        return f"{text} != 0" if dtype == "bool" else Term(text, loaded.dtype).to(dtype).text

    def _store(self, base: str, at: Affine, term: Term) -> None:
        dims = self._tiling.memory_dims(at)
        pointers, mask = self._tile.place(base, at, dims)
        self._code.add(f"tl.store({pointers}, {term.within(dims)}{mask})")

    def _stored(self, store: Store) -> Term:
        return self._term(store.value, self._integers.held_type(store.value)).to(store.buffer.dtype)

    def _write(self, writes: Sequence[Store | Accumulate]) -> None:
        for write in writes:
            if isinstance(write, Accumulate):
                self._accumulate(write)
            elif not (strands := self._tiling.strands(write, writes)):
                self._store(write.buffer.name, write.at, self._stored(write))
            elif write is strands[0]:
                self._store_strands(strands)

    def _place_run(self, strands: Sequence[Load | Store]) -> tuple[Dims, str, str]:
        first = strands[0]
        dims = self._tiling.memory_dims(first.at)
        run = self._code.define(self._tile.run(dims[-1], len(strands)), "int32", dims[-1:], "run")
        return dims, *self._tile.place_run(first.buffer.name, first.at, dims, run)

    def _store_strands(self, strands: Sequence[Store]) -> None:
        dims, pointers, mask = self._place_run(strands)
        texts = [self._spread(self._stored(store), dims) for store in strands]
        while half := len(texts) // 2:
            texts = [f"tl.interleave({a}, {b})" for a, b in zip(texts[:half], texts[half:])]
        self._code.add(f"tl.store({pointers}, {texts[0]}{mask})")

    def _load_strands(self, strands: Sequence[Load]) -> None:
        dims, pointers, mask = self._place_run(strands)
        stored_type, blocks = strands[0].buffer.dtype, [self._tile.block(axis) for axis in dims]
        texts = [f"tl.load({pointers}{mask})"]
        while len(texts) < len(strands):
            width = len(strands) // len(texts) // 2
            shape = ", ".join([*blocks[:-1], product([blocks[-1], width]), "2"])
            pairs = [(self._code.name("even"), self._code.name("odd")) for _ in texts]
            for (even, odd), text in zip(pairs, texts):
                self._code.add(f"{even}, {odd} = tl.split(tl.reshape({text}, ({shape})))")
            texts = [name for names in zip(*pairs) for name in names]
        for load, text in zip(strands, texts):
            text = self._widened(Term(text, stored_type, dims), load.dtype)
            self._terms[load] = self._code.define(text, load.dtype, self._tiling.dims(dims))


def _own_row(write: Accumulate) -> str:
    step = "" if write.worker_stride == 1 else f" * {write.worker_stride}"
    return f"{write.buffer.name} + tl.program_id(0){step}"
