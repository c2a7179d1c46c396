"""One program on one vector core: its control flow, and the values that it works out.

The text is turned once into a list of actions, and every program then runs that list.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from . import decoding, memrefs, scalars
from .memory import Array, Number, View, global_pointer, number
from .memrefs import Action
from .syntax import FinalIrError, Statement, parse
from .vector import Instruction

# Every operation here completes at once, so these have nothing to do.
_IGNORED = r"hivm\.hir\.((set|wait)_flag|pipe_barrier|set_mask_norm|dcci)|annotation\.mark"


class Pointer(NamedTuple):
    storage: Array  # Of bytes.
    at: int

    @classmethod
    def into(cls, address: int, size: int, at: int) -> Pointer:
        """To byte `at` of the `size` bytes that lie at `address` in this process."""
        storage = memoryview((ctypes.c_char * size).from_address(address))
        return cls(numpy.frombuffer(storage, "u1"), at)


Argument = Pointer | Number | None  # None is a pointer to nothing.
Block = list[tuple[Action, list[str], tuple[str, ...]]]  # Each with its operands and its results.
Function = tuple[list[tuple[str, str]], Block]  # Its parameters with their types, and its body.


class Core:
    """`perform` carries out each operation on memory. With no `buffer`, it must touch no data.

    `others` has the storages to which an address that is loaded from a table may lead.
    """

    def __init__(
        self,
        program: int,
        buffer: Array | None,
        perform: Callable[[Instruction], Number | None],
        others: Sequence[Pointer] = (),
    ) -> None:
        self.program = program
        self.buffer = buffer
        self.perform = perform
        self.values: dict[str, Any] = {}
        self._storages = [(other.storage.ctypes.data, other.storage) for other in others]

    def launch(self, function: Function, grid: int, arguments: Sequence[Argument]) -> None:
        parameters, body = function
        # The launcher puts three addresses before the arguments, and the grid after them.
        given = [0, None, None, *arguments, grid, 1, 1]
        if len(given) != len(parameters):
            raise FinalIrError(f"the kernel takes {len(parameters) - 6} arguments")
        for (name, dtype), value in zip(parameters, given):
            if value is None:
                self.values[name] = global_pointer(dtype, None, 0)
            elif isinstance(value, Pointer):
                self.values[name] = global_pointer(dtype, value.storage, value.at)
            else:
                self.values[name] = number(value, dtype)
        self.run(body)

    def run(self, block: Block) -> Any:
        """Gives what the block yields."""
        values = self.values
        result = None
        for action, operands, results in block:
            result = action(self, *[values[name] for name in operands])
            if isinstance(result, list):
                values.update(zip(results, result))
            elif results:
                values[results[0]] = result
        return result

    def iterations(self, counters: range) -> Iterable[int]:
        """Those that a loop runs. The measure follows only a sample of a long loop's."""
        return counters

    def at_address(self, address: int, dtype: str) -> View:
        for start, storage in self._storages:
            if start <= address < start + len(storage):
                return global_pointer(dtype, storage, address - start)
        nothing = None if self.buffer is None else self.buffer[:0]  # Any access will fail.
        return global_pointer(dtype, nothing, 0)

    def integers(self, items: Sequence[str]) -> tuple[int, ...]:
        """The values of a list such as `[%3, 8]`."""
        return tuple(self.values[item] if item[0] == "%" else int(item) for item in items)


@functools.lru_cache(256)
def compiled(text: str) -> Function:
    """Raises for an unknown operation, even if no launch would reach it."""
    parameters, body = parse(text)
    return parameters, _block(body)


def _block(statements: Sequence[Statement]) -> Block:
    block = []
    for statement in statements:
        if not re.fullmatch(_IGNORED, statement.op):
            defined = _defined_by(statement)
            operands = [name for name in statement.operands if name not in defined]
            block.append((_action(statement), operands, statement.results))
    return block


def _defined_by(statement: Statement) -> list[str]:
    """A loop's counter and the values that it carries."""
    return re.findall(r"(%\w+) = ", statement.text) if statement.op == "scf.for" else []


def _action(statement: Statement) -> Action:
    op = statement.op
    if op in _FIXED_ACTIONS:
        return _FIXED_ACTIONS[op]
    if op == "scf.for":
        return _loop(statement)
    if op == "scf.if":
        return _branch(statement)
    if op in memrefs.ACTIONS:
        return memrefs.ACTIONS[op](statement)
    if op.startswith(("arith.", "math.", "affine.")):
        function = scalars.function_of(statement)
        return lambda core, *operands: function(*operands)
    decode = decoding.decoder_for(statement)
    return lambda core, *operands: core.perform(decode(core.program, operands))


def _loop(statement: Statement) -> Action:
    counter, *carried_names = _defined_by(statement)
    body = _block(statement.regions[0])

    def loop(core: Core, start: int, stop: int, step: int, *initial: View | Number) -> object:
        carried = list(initial)
        for count in core.iterations(range(start, stop, step)):
            core.values[counter] = count
            core.values.update(zip(carried_names, carried))
            yielded = core.run(body)
            carried = yielded if carried_names else []
        return carried

    return loop


def _branch(statement: Statement) -> Action:
    then = _block(statement.regions[0])
    otherwise = _block(statement.regions[1]) if len(statement.regions) > 1 else []
    return lambda core, condition: core.run(then if condition else otherwise)


def _load(core: Core, view: View, *position: int) -> Number:
    loaded = core.perform(Instruction(core.program, "scalar_load", (view.element(position),), None))
    return 0 if loaded is None else loaded


def _store(core: Core, value: Number, view: View, *position: int) -> None:
    core.perform(Instruction(core.program, "scalar_store", (value,), view.element(position)))


# These need nothing from their statement's text.
_FIXED_ACTIONS: dict[str, Action] = {
    "scf.yield": lambda core, *values: list(values),
    "return": lambda core, *values: None,
    "hivm.hir.get_block_idx": lambda core: core.program,
    "memref.load": _load,
    "memref.store": _store,
}
