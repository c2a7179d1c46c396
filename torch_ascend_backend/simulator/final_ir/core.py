"""One program on one vector core: its control flow, and the addresses that it works out."""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from . import scalars, vector
from .memory import Array, Number, View, dense_strides, number
from .syntax import FinalIrError, Statement, parse
from .vector import Step, hivm_operation, library_call


class Pointer(NamedTuple):
    storage: Array  # Of bytes.
    at: int

    @classmethod
    def into(cls, address: int, size: int, at: int) -> Pointer:
        """To byte `at` of the `size` bytes that lie at `address` in this process."""
        storage = memoryview((ctypes.c_char * size).from_address(address))
        return cls(numpy.frombuffer(storage, "u1"), at)


Argument = Pointer | Number | None
# Takes the core and the operands. Gives the result, or a list if there are several.
Action = Callable[..., Any]
Block = list[tuple[Action, list[str], tuple[str, ...]]]  # Each with its operands and its results.

# Every operation here completes at once, so these have nothing to do.
_IGNORED = r"hivm\.hir\.((set|wait)_flag|pipe_barrier|set_mask_norm|dcci)|annotation\.mark"


Function = tuple[list[tuple[str, str]], Block]  # Its parameters with their types, and its body.
Buffer = Array | None
Others = Sequence[Pointer]
Perform = Callable[[Step], Number | None]


class Core:
    def __init__(self, program: int, buffer: Buffer, perform: Perform, others: Others = ()) -> None:
        """`others` has the storages to which a loaded address may lead."""
        self.program, self.buffer, self.perform = program, buffer, perform
        self._storages = [(own.storage.ctypes.data, own.storage) for own in others]
        self.values: dict[str, Any] = {}

    def launch(self, function: Function, grid: int, arguments: Sequence[Argument]) -> None:
        # The launcher puts three addresses before the arguments, and the grid after them.
        (parameters, body), given = function, [0, None, None, *arguments, grid, 1, 1]
        if len(given) != len(parameters):
            raise FinalIrError(f"the kernel takes {len(parameters) - 6} arguments")
        for (name, dtype), value in zip(parameters, given):
            if value is None or isinstance(value, Pointer):
                storage, at = value or (None, 0)
                self.values[name] = View("gm", dtype, (0,), (1,), 0, at, storage)
            else:
                self.values[name] = number(value, dtype)
        self.run(body)

    def run(self, block: Block) -> Any:
        """Gives what the block yields."""
        values, result = self.values, None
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
                return View("gm", dtype, (0,), (1,), 0, address - start, storage)
        nothing = None if self.buffer is None else self.buffer[:0]  # Any access will fail.
        return View("gm", dtype, (0,), (1,), 0, 0, nothing)

    def integers(self, items: Sequence[str]) -> tuple[int, ...]:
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
            own = _defined_by(statement)
            operands = [name for name in statement.operands if name not in own]
            block.append((_action(statement), operands, statement.results))
    return block


def _defined_by(statement: Statement) -> list[str]:
    """A loop's counter and the values that it carries."""
    return re.findall(r"(%\w+) = ", statement.text) if statement.op == "scf.for" else []


def _action(statement: Statement) -> Action:
    if action := _ACTIONS.get(statement.op):
        return functools.partial(action, statement)
    if builder := _BUILDERS.get(statement.op):
        return builder(statement)
    if statement.op.startswith(("arith.", "math.", "affine.")):
        function = scalars.function_of(statement)
        return lambda _, *operands: function(*operands)
    decode = (library_call if statement.op.endswith("call") else hivm_operation)(statement)
    return lambda core, *operands: core.perform(decode(core.program, operands))


def _loop(statement: Statement) -> Action:
    (counter, *names), body = _defined_by(statement), _block(statement.regions[0])

    def loop(core: Core, start: int, stop: int, step: int, *first: vector.Value) -> object:
        carried = list(first)
        for count in core.iterations(range(start, stop, step)):
            core.values.update(zip([counter, *names], [count, *carried]))
            yielded = core.run(body)
            carried = yielded if names else []
        return carried

    return loop


def _branch(statement: Statement) -> Action:
    then, otherwise = [*map(_block, statement.regions), []][:2]
    return lambda core, condition: core.run(then if condition else otherwise)


def _planned(statement: Statement) -> Action:
    extents, dtype = statement.memref
    if statement.op == "hivm.hir.pointer_cast" and "address_space<gm>" in statement.text:
        return lambda core, address, *_: core.at_address(address, dtype)
    if "address_space<ub>" not in statement.text or "strided" in statement.text:
        raise statement.unknown()

    def planned(core: Core, address: int, *sizes: int) -> View:
        given = iter(sizes)
        shape = tuple(next(given) if extent == "?" else int(extent) for extent in extents)
        return View("ub", dtype, shape, dense_strides(shape), 0, address, core.buffer)

    return planned


def _reinterpreted(statement: Statement, core: Core, view: View, *_: int) -> View:
    (offset,), shape, strides = map(core.integers, statement.lists)
    return view._replace(shape=shape, strides=strides, offset=offset)


def _subview(statement: Statement) -> Action:
    lists, wanted, kept = statement.lists, statement.memref[0], list[int]()
    for axis, size in enumerate(lists[1]):  # The result may lack some extents of 1.
        if wanted[len(kept) :][:1] == ["?" if size[0] == "%" else size]:
            kept.append(axis)
    if len(kept) != len(wanted):
        raise statement.unknown()

    def subview(core: Core, view: View, *_: int) -> View:
        starts, sizes, steps = map(core.integers, lists)
        shape, strides = (sizes[n] for n in kept), (view.strides[n] * steps[n] for n in kept)
        return _cell(view, starts)._replace(shape=tuple(shape), strides=tuple(strides))

    return subview


def _collapsed(statement: Statement, _: Core, view: View) -> View:
    groups = [list(map(int, group)) for group in statement.lists if group]
    shape = tuple(math.prod(view.shape[axis] for axis in group) for group in groups)
    inner = [[group[-1], *(n for n in group if view.shape[n] > 1)][-1] for group in groups]
    return view._replace(shape=shape, strides=tuple(view.strides[axis] for axis in inner))


def _expanded(statement: Statement, core: Core, view: View, *_: int) -> View:
    shape, strides = core.integers(statement.lists[-1]), list[int]()
    for group, step in zip(statement.lists[:-1], view.strides):
        strides += dense_strides(tuple(shape[int(axis)] for axis in group), step)
    return view._replace(shape=shape, strides=tuple(strides) or dense_strides(shape))


def _bytes_viewed(statement: Statement) -> Action:
    planned = _planned(statement)
    return lambda core, view, shift, *sizes: planned(core, view.address + shift, *sizes)


def _cell(view: View, position: Sequence[int]) -> View:
    offset = view.offset + sum(at * step for at, step in zip(position, view.strides))
    return view._replace(shape=(), strides=(), offset=offset)


def _load(_: Statement, core: Core, view: View, *position: int) -> Number:
    loaded = core.perform(Step(core.program, "scalar_load", (_cell(view, position),), None))
    return 0 if loaded is None else loaded


def _store(_: Statement, core: Core, value: Number, view: View, *position: int) -> None:
    core.perform(Step(core.program, "scalar_store", (value,), _cell(view, position)))


def _metadata(_: Statement, core: Core, view: View) -> list[vector.Value]:
    return [view._replace(shape=(), strides=(), offset=0), view.offset, *view.shape, *view.strides]


# These check or decode their statement beforehand.
_BUILDERS = {"scf.for": _loop, "scf.if": _branch, "hivm.hir.pointer_cast": _planned}
_BUILDERS |= {"memref.view": _bytes_viewed, "memref.subview": _subview}
# These take it as their first argument.
_ACTIONS: dict[str, Action] = {
    "scf.yield": lambda _, core, *values: list(values),
    "return": lambda *_: None,
    "hivm.hir.get_block_idx": lambda _, core: core.program,
    "hivm.hir.bitcast": lambda statement, _, view: view._replace(dtype=statement.memref[1]),
    "memref.cast": lambda statement, _, view: view._replace(dtype=statement.memref[1]),
    "memref.reinterpret_cast": _reinterpreted,
    "memref.collapse_shape": _collapsed,
    "memref.expand_shape": _expanded,
    "memref.extract_strided_metadata": _metadata,
    "memref.dim": lambda _, core, view, axis: view.shape[axis],
    "memref.load": _load,
    "memref.store": _store,
}
