"""Spells a nest's values, loads and stores in Triton, with the types that the IR gives them."""

import math
from collections.abc import Sequence

from ...ir import Affine, Apply, Constant, Index, Load, LoopNest, Scalar, Store, Value, Write
from ...ir.ops import CONDITIONS, FLOAT32_MAX, FLOAT32_OVERFLOW, OPS
from ...ir.printer import Code, product_text
from ..chips import Chip
from .forms import PatchStore, PickedLoad
from .integers import IntegerRanges
from .tile import Dims
from .tile_text import TYPES, Place, Term, TileText

_FOR_BOOLS = {"maximum": "or", "minimum": "and"}
_ROUNDS_TO = {"round_float16": "float16", "round_bfloat16": "bfloat16"}
# Of float32. Triton takes a bare number outside this range for a float64, which Ascend lacks.
_SMALLEST_NORMAL = 2.0**-126


class ValueEmitter:
    """The part of `NestEmitter` that knows nothing of loops."""

    def __init__(
        self, nest: LoopNest, tile: TileText, integers: IntegerRanges, chip: Chip, code: Code
    ) -> None:
        self._nest = nest
        self._tile = tile
        self._tiling = tile.tiling
        self._integers = integers
        self._chip = chip
        self._code = code
        self._terms: dict[Value, Term] = {}  # The variable of each value that is in scope.
        written = {write.buffer for write in nest.all_writes()}
        # A strand is loaded with the first of its run, which is safe only if nothing writes it.
        self._unchanging_loads = [load for load in nest.loads() if load.buffer not in written]

    def _define(self, text: str, dtype: str, dims: Dims, prefix: str = "v") -> Term:
        name = self._code.name(prefix)
        self._code.add(f"{name} = {text}")
        return Term(name, dtype, dims)

    def _term(self, value: Value, dtype: str) -> Term:
        """A value that has been computed, or a constant, as `dtype`."""
        if isinstance(value, Constant):
            return Term(typed_constant(value.number, dtype), dtype)
        return self._terms[value].to(dtype)

    def _held(self, value: Value) -> Term:
        """The value in the type of its own variable, which for an int64 may be int32."""
        return self._term(value, self._integers.held_type(value))

    def _spread(self, term: Term, dims: Dims) -> str:
        """The term as a whole block of `dims`."""
        if len(term.dims) == len(dims):
            return term.within(dims)
        return f"tl.broadcast_to({term.within(dims)}, {self._tile.shape(dims)})"

    # Values

    def _compute(self, value: Value) -> None:
        """Give the value a variable, unless it has one or is a constant."""
        if value in self._terms or isinstance(value, Constant):
            return
        if isinstance(value, Load) and value in self._unchanging_loads:
            strands = self._tiling.strands(value, self._unchanging_loads)
            if strands:
                self._load_strands(strands)
                return

        dtype = self._integers.held_type(value)
        dims = self._tiling.dims(value.axes)
        if isinstance(value, Load):
            text = self._load(self._base(value), value.buffer.dtype, value.at, dtype)
        elif isinstance(value, Index):
            text = self._index(value.at, dtype, dims)
        elif isinstance(value, Scalar):
            text = _scalar(value.name, dtype)
        else:
            assert isinstance(value, Apply)
            text = self._apply(value, dtype, dims)
        self._terms[value] = self._define(text, dtype, dims)

    def _index(self, at: Affine, dtype: str, dims: Dims) -> str:
        if not at.terms:
            return f"tl.full((), {at.offset}, {TYPES[dtype]})"
        text = self._tile.affine(at, dims, dtype)
        return text if dims else f"tl.cast({text}, {TYPES[dtype]})"

    def _apply(self, value: Apply, dtype: str, dims: Dims) -> str:
        if value.op == "cast":
            return self._held(value.operands[0]).to(dtype).text
        if value.op in _ROUNDS_TO and dims and not self._chip.is_950:
            block = self._held(value.operands[0])
            return f"rounded_block({block.text}, {TYPES[_ROUNDS_TO[value.op]]})"
        name = _FOR_BOOLS.get(value.op, value.op) if dtype == "bool" else value.op
        op = OPS[name]
        common_type = self._integers.compared_type(value) if op.gives_bool else dtype
        texts = self._operand_texts(value, common_type, dims)
        if common_type == "int64" and value.op in ("eq", "ne"):
            # Comparing int64 is scalar code, but `^` and a cast are not.
            texts = [f"({texts[0]} ^ {texts[1]}).to(tl.float32)", "0.0"]
        return str(op.triton).format(*texts, type=TYPES[dtype])

    def _operand_texts(self, value: Apply, common_type: str, dims: Dims) -> list[str]:
        """Each operand but a condition is given `common_type`."""
        types = [common_type] * len(value.operands)
        if value.op in CONDITIONS:
            types[CONDITIONS[value.op]] = "bool"
        # A bare number takes the type of the variable beside it, if there is one.
        typed = list(zip(value.operands, types))
        variable_types = {dtype for operand, dtype in typed if not isinstance(operand, Constant)}
        allows_bare = common_type != "bool" and common_type in variable_types
        texts = []
        for operand, dtype in typed:
            bare = None
            if allows_bare and dtype == common_type:
                bare = _bare_constant(operand, dtype)
            texts.append(bare or self._term(operand, dtype).within(dims))
        return texts

    # Loads and stores

    def _base(self, access: Load | Store) -> str:
        """The pointer to which the access's affine offset is added."""
        if not isinstance(access, PickedLoad | PatchStore):
            return access.buffer.name
        position = access.position if isinstance(access, PatchStore) else access.operands[0]
        offset = self._term(position, self._tile.offset_type).text
        if access.step != 1:
            offset += f" * {access.step}"
        return f"{access.buffer.name} + {offset}"

    def _load(self, base: str, stored_type: str, at: Affine, dtype: str) -> str:
        dims = self._tiling.memory_dims(at)
        place = self._tile.place(base, at, dims)
        return self._widened(Term(place.load(), stored_type, dims), dtype)

    def _widened(self, loaded: Term, dtype: str) -> str:
        """What was loaded, in the tile's order of dimensions and as `dtype`."""
        text = loaded.within(self._tiling.dims(loaded.dims))
        if dtype == "bool":
            return f"{text} != 0"  # triton-ascend loads a bool as an int8.
        return Term(text, loaded.dtype).to(dtype).text

    def _store(self, base: str, at: Affine, term: Term) -> None:
        dims = self._tiling.memory_dims(at)
        place = self._tile.place(base, at, dims)
        self._code.add(place.store(term.within(dims)))

    def _stored(self, store: Store) -> Term:
        return self._held(store.value).to(store.buffer.dtype)

    def _write(self, store: Store, neighbours: Sequence[Write]) -> None:
        """`neighbours` are the writes of the same loop, among which its other strands may be."""
        if isinstance(store, PatchStore):
            self._code.add("tl.debug_barrier()")  # The row's own store must have landed.
        strands = self._tiling.strands(store, neighbours)
        if not strands:
            self._store(self._base(store), store.at, self._stored(store))
        elif store is strands[0]:
            self._store_strands(strands)

    # Strands: `x[0::2]` and `x[1::2]` move as one dense run, which is split or interleaved on chip.

    def _place_run(self, strands: Sequence[Load | Store], dims: Dims) -> Place:
        first = strands[0]
        run = self._define(self._tile.run(dims[-1], len(strands)), "int32", dims[-1:], "run")
        return self._tile.place_run(first.buffer.name, first.at, dims, run)

    def _store_strands(self, strands: Sequence[Store]) -> None:
        dims = self._tiling.memory_dims(strands[0].at)
        place = self._place_run(strands, dims)
        texts = [self._spread(self._stored(store), dims) for store in strands]
        while len(texts) > 1:  # Of four, the first is joined with the third, and then the pairs.
            half = len(texts) // 2
            texts = [f"tl.interleave({a}, {b})" for a, b in zip(texts[:half], texts[half:])]
        self._code.add(place.store(texts[0]))

    def _load_strands(self, strands: Sequence[Load]) -> None:
        dims = self._tiling.memory_dims(strands[0].at)
        *outer_blocks, last_block = map(self._tile.block, dims)
        texts = [self._place_run(strands, dims).load()]
        while len(texts) < len(strands):  # Each round splits every run into its evens and odds.
            strands_in_half = len(strands) // len(texts) // 2
            shape = ", ".join([*outer_blocks, product_text([last_block, strands_in_half]), "2"])
            evens = []
            odds = []
            for text in texts:
                evens.append(self._code.name("even"))
                odds.append(self._code.name("odd"))
                self._code.add(f"{evens[-1]}, {odds[-1]} = tl.split(tl.reshape({text}, ({shape})))")
            texts = evens + odds
        for load, text in zip(strands, texts):
            widened = self._widened(Term(text, load.buffer.dtype, dims), load.dtype)
            self._terms[load] = self._define(widened, load.dtype, self._tiling.dims(dims))


def _scalar(name: str, dtype: str) -> str:
    if dtype == "bool":  # It arrives as an int32.
        return f"tl.full((), {name}, tl.int32) != 0"
    return f"tl.full((), {name}, {TYPES[dtype]})"


def literal(constant: float) -> str:
    return repr(constant) if math.isfinite(constant) else f'float("{constant}")'


def typed_constant(constant: float, dtype: str) -> str:
    if dtype == "bool":  # Triton's interpreter cannot fill an int1.
        return f"(tl.full((), {int(constant)}, tl.int32) != 0)"
    if dtype != "float32":
        return f"tl.full((), {int(constant)}, {TYPES[dtype]})"
    if abs(constant) >= FLOAT32_OVERFLOW:
        constant *= math.inf
    if _is_negative_zero(constant):
        return "(tl.full((), 0.0, tl.float32) * -1)"  # Triton drops the sign of a zero.
    return f"tl.full((), {literal(constant)}, tl.float32)"


def _is_negative_zero(constant: float) -> bool:
    return constant == 0 and math.copysign(1, constant) < 0


def _bare_constant(value: Value, dtype: str) -> str | None:
    """The value as a Python number, if it is one that Triton gives no wider a type."""
    if not isinstance(value, Constant):
        return None
    if dtype != "float32":
        return str(int(value.number)) if abs(value.number) < 2**31 else None
    constant = float(value.number)
    if _is_negative_zero(constant):
        return None
    is_normal = _SMALLEST_NORMAL <= abs(constant) <= FLOAT32_MAX
    if is_normal or constant == 0 or not math.isfinite(constant):
        return literal(constant)
    return None
