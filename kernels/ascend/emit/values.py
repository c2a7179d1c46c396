"""Spells a nest's values, loads and stores in Triton, with the types that the IR gives them."""

import math
from collections.abc import Sequence

from ...ir import Affine, Apply, Constant, Index, Load, Nest, Scalar, Store, Value, Write
from ...ir.ops import CONDITIONS, FLOAT32_MAX, OPS
from ...ir.printer import Code
from .forms import Patch, Picked
from .integers import Integers
from .tile import TYPES, Dims, Term, Tile, product

_OF_BOOLS = {"maximum": "or", "minimum": "and"}
# Of float32. Triton takes a bare number outside this range for a float64, which Ascend lacks.
_SMALLEST_NORMAL, _ROUNDS_TO_INFINITY = 2.0**-126, 2.0**128 - 2.0**103


class ValueEmitter:
    def __init__(self, nest: Nest, tile: Tile, integers: Integers, code: Code) -> None:
        self._nest, self._tile, self._integers, self._code = nest, tile, integers, code
        self._tiling = tile.tiling
        self._terms: dict[Value, Term] = {}
        written = {write.buffer for write in nest.all_writes()}
        self._steady = [load for load in nest.loads() if load.buffer not in written]

    def _define(self, text: str, dtype: str, dims: Dims, prefix: str = "v") -> Term:
        self._code.add(f"{(name := self._code.name(prefix))} = {text}")
        return Term(name, dtype, dims)

    def _compute(self, value: Value) -> None:
        if value in self._terms or isinstance(value, Constant):
            return
        dtype, dims = self._integers.held_type(value), self._tiling.dims(value.axes)
        if isinstance(value, Load):
            if value in self._steady and (strands := self._tiling.strands(value, self._steady)):
                return self._load_strands(strands)
            text = self._load(self._base(value), value.buffer.dtype, value.at, dtype)
        elif isinstance(value, Index):
            offset = f"tl.full((), {value.at.offset}, {TYPES[dtype]})"
            text = self._tile.affine(value.at, dims, dtype) if value.at.terms else offset
            text = text if dims or not value.at.terms else f"tl.cast({text}, {TYPES[dtype]})"
        elif isinstance(value, Scalar):
            is_flag = dtype == "bool"  # It arrives as an int32.
            text = f"tl.full((), {value.name}, {TYPES['int32' if is_flag else dtype]})"
            text += " != 0" * is_flag
        else:
            assert isinstance(value, Apply)
            text = self._apply(value, dtype, dims)
        self._terms[value] = self._define(text, dtype, dims)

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
        condition = CONDITIONS.get(value.op)
        types = ["bool" if n == condition else common for n in range(len(value.operands))]
        # A bare number takes the type of the variable beside it.
        pairs = list(zip(value.operands, types))
        has_variable = any(own == common and not isinstance(x, Constant) for x, own in pairs)
        beside = common if has_variable and common != "bool" else None
        bare = (own == beside and _bare_constant(x, own) for x, own in pairs)
        texts = [text or self._term(*pair).within(dims) for text, pair in zip(bare, pairs)]
        if common == "int64" and value.op in ("eq", "ne"):
            texts = [f"({texts[0]} ^ {texts[1]}).to(tl.float32)", "0.0"]
        return str(op.triton).format(*texts, type=TYPES[dtype])

    def _spread(self, term: Term, dims: Dims) -> str:
        if len(term.dims) == len(dims):
            return term.within(dims)
        return f"tl.broadcast_to({term.within(dims)}, {self._tile.shape(dims)})"

    def _base(self, access: Load | Store) -> str:
        if not isinstance(access, Picked | Patch):
            return access.buffer.name
        position = access.position if isinstance(access, Patch) else access.operands[0]
        step = "" if access.step == 1 else f" * {access.step}"
        return f"{access.buffer.name} + {self._term(position, self._tile.offset_type).text}{step}"

    def _load(self, base: str, stored_type: str, at: Affine, dtype: str) -> str:
        dims = self._tiling.memory_dims(at)
        pointers, mask = self._tile.place(base, at, dims)
        return self._widened(Term(_loading(pointers, mask), stored_type, dims), dtype)

    def _widened(self, loaded: Term, dtype: str) -> str:
        text = loaded.within(self._tiling.dims(loaded.dims))
        # triton-ascend loads a bool as an int8.
        return f"{text} != 0" if dtype == "bool" else Term(text, loaded.dtype).to(dtype).text

    def _store(self, base: str, at: Affine, term: Term) -> None:
        dims = self._tiling.memory_dims(at)
        pointers, mask = self._tile.place(base, at, dims)
        self._code.add(f"tl.store({pointers}, {term.within(dims)}{mask and f', mask={mask}'})")

    def _stored(self, store: Store) -> Term:
        return self._term(store.value, self._integers.held_type(store.value)).to(store.buffer.dtype)

    def _write(self, store: Store, fellows: Sequence[Write]) -> None:
        if isinstance(store, Patch):
            self._code.add("tl.debug_barrier()")  # The row's own store must have landed.
        if not (strands := self._tiling.strands(store, fellows)):
            self._store(self._base(store), store.at, self._stored(store))
        elif store is strands[0]:
            self._store_strands(strands)

    def _place_run(self, strands: Sequence[Load | Store]) -> tuple[Dims, str, str]:
        first = strands[0]
        dims = self._tiling.memory_dims(first.at)
        run = self._define(self._tile.run(dims[-1], len(strands)), "int32", dims[-1:], "run")
        return dims, *self._tile.place_run(first.buffer.name, first.at, dims, run)

    def _store_strands(self, strands: Sequence[Store]) -> None:
        dims, pointers, mask = self._place_run(strands)
        texts = [self._spread(self._stored(store), dims) for store in strands]
        while half := len(texts) // 2:
            texts = [f"tl.interleave({a}, {b})" for a, b in zip(texts[:half], texts[half:])]
        self._code.add(f"tl.store({pointers}, {texts[0]}{mask and f', mask={mask}'})")

    def _load_strands(self, strands: Sequence[Load]) -> None:
        dims, pointers, mask = self._place_run(strands)
        stored_type, blocks = strands[0].buffer.dtype, [self._tile.block(axis) for axis in dims]
        texts = [_loading(pointers, mask)]
        while len(texts) < len(strands):
            width = len(strands) // len(texts) // 2
            shape = ", ".join([*blocks[:-1], product([blocks[-1], width]), "2"])
            pairs = [(self._code.name("even"), self._code.name("odd")) for _ in texts]
            for (even, odd), text in zip(pairs, texts):
                self._code.add(f"{even}, {odd} = tl.split(tl.reshape({text}, ({shape})))")
            texts = [name for names in zip(*pairs) for name in names]
        for load, text in zip(strands, texts):
            text = self._widened(Term(text, stored_type, dims), load.dtype)
            self._terms[load] = self._define(text, load.dtype, self._tiling.dims(dims))


def literal(constant: float) -> str:
    return repr(constant) if math.isfinite(constant) else f'float("{constant}")'


def typed_constant(constant: float, dtype: str) -> str:
    if dtype == "bool":  # Triton's interpreter cannot fill an int1.
        return f"(tl.full((), {int(constant)}, tl.int32) != 0)"
    if dtype != "float32":
        return f"tl.full((), {int(constant)}, {TYPES[dtype]})"
    if abs(constant) >= _ROUNDS_TO_INFINITY:
        constant *= math.inf
    if constant == 0 and math.copysign(1, constant) < 0:
        return "(tl.full((), 0.0, tl.float32) * -1)"  # Triton drops the sign of a zero.
    return f"tl.full((), {literal(constant)}, tl.float32)"


def _bare_constant(value: Value, dtype: str) -> str | None:
    """The value as a Python number, if it is one that Triton gives no wider a type."""
    if not isinstance(value, Constant):
        return None
    if dtype != "float32":
        return str(int(value.number)) if abs(value.number) < 2**31 else None
    constant = float(value.number)
    is_plain = _SMALLEST_NORMAL <= abs(constant) <= FLOAT32_MAX or repr(constant) == "0.0"
    return literal(constant) if is_plain or not math.isfinite(constant) else None


def _loading(pointers: str, mask: str) -> str:
    return f"tl.load({pointers}, mask={mask}, other=0)" if mask else f"tl.load({pointers})"
