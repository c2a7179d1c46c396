"""One program on one vector core: its control flow, and the addresses that it works out."""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy

from torch_ascend_backend.simulator.final_ir import scalars, vector
from torch_ascend_backend.simulator.final_ir.memory import (
    Array,
    Number,
    View,
    dense_strides,
    number,
)
from torch_ascend_backend.simulator.final_ir.syntax import FinalIrError, Statement, parse
from torch_ascend_backend.simulator.final_ir.vector import Step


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
_IGNORED = re.compile(
    r"hivm\.hir\.((set|wait)_flag|pipe_barrier|set_mask_norm|dcci)|annotation\.mark"
)


class Function(NamedTuple):
    parameters: list[tuple[str, str]]
    body: Block


class Core:
    def __init__(
        self,
        program: int,
        buffer: Array | None,
        perform: Callable[[Step], Number | None],
        reachable: Sequence[Pointer] = (),  # The storages to which a loaded address may lead.
    ) -> None:
        self.program, self.buffer, self.perform = program, buffer, perform
        self._storages = [(own.storage.ctypes.data, own.storage) for own in reachable]
        self.values: dict[str, Any] = {}

    def launch(self, function: Function, grid: int, arguments: Sequence[Argument]) -> None:
        # The launcher puts three addresses before the arguments, and the grid after them.
        given = [0, None, None, *arguments, grid, 1, 1]
        if len(given) != len(function.parameters):
            raise FinalIrError(f"the kernel takes {len(function.parameters) - 6} arguments")
        for (name, dtype), value in zip(function.parameters, given):
            if value is None or isinstance(value, Pointer):
                storage, at = value or (None, 0)
                self.values[name] = View("gm", dtype, (0,), (1,), 0, at, storage)
            else:
                self.values[name] = number(value, dtype)
        self.run(function.body)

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
    return Function(parameters, _block(body))


def _block(statements: Sequence[Statement]) -> Block:
    block = []
    for statement in statements:
        if not _IGNORED.fullmatch(statement.op):
            own = _defined_by(statement)
            operands = [name for name in statement.operands if name not in own]
            block.append((_action(statement), operands, statement.results))
    return block


def _defined_by(statement: Statement) -> list[str]:
    """A loop's counter and the values that it carries."""
    return re.findall(r"(%\w+) = ", statement.text) if statement.op == "scf.for" else []


def _action(statement: Statement) -> Action:
    if builder := _BUILDERS.get(statement.op):
        return builder(statement)
    if statement.op.startswith(("arith.", "math.", "affine.")):
        function = scalars.function_of(statement)
        return lambda _, *operands: function(*operands)
    decode = vector.decoder_of(statement)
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


def _reinterpreted(statement: Statement) -> Action:
    lists = statement.lists

    def reinterpreted(core: Core, view: View, *_: int) -> View:
        (offset,), shape, strides = map(core.integers, lists)
        return view._replace(shape=shape, strides=strides, offset=offset)

    return reinterpreted


def _subview(statement: Statement) -> Action:
    lists, wanted, kept = statement.lists, statement.memref[0], list[int]()
    for axis, size in enumerate(lists[1]):  # The result may lack some extents of 1.
        if wanted[len(kept) :][:1] == ["?" if size[0] == "%" else size]:
            kept.append(axis)
    if len(kept) != len(wanted):
        raise statement.unknown()

    def subview(core: Core, view: View, *_: int) -> View:
        starts, sizes, steps = map(core.integers, lists)
        return view._replace(
            shape=tuple(sizes[axis] for axis in kept),
            strides=tuple(view.strides[axis] * steps[axis] for axis in kept),
            offset=view.offset + sum(at * step for at, step in zip(starts, view.strides)),
        )

    return subview


def _collapsed(statement: Statement) -> Action:
    groups = [list(map(int, group)) for group in statement.lists if group]

    def collapsed(_: Core, view: View) -> View:
        shape = tuple(math.prod(view.shape[axis] for axis in group) for group in groups)
        inner = [[group[-1], *(n for n in group if view.shape[n] > 1)][-1] for group in groups]
        return view._replace(shape=shape, strides=tuple(view.strides[axis] for axis in inner))

    return collapsed


def _expanded(statement: Statement) -> Action:
    *groups, sizes = statement.lists

    def expanded(core: Core, view: View, *_: int) -> View:
        shape, strides = core.integers(sizes), list[int]()
        for group, step in zip(groups, view.strides):
            strides += dense_strides(tuple(shape[int(axis)] for axis in group), step)
        return view._replace(shape=shape, strides=tuple(strides) or dense_strides(shape))

    return expanded


def _retyped(statement: Statement) -> Action:
    dtype = statement.memref[1]
    return lambda _, view: view._replace(dtype=dtype)


def _bytes_viewed(statement: Statement) -> Action:
    planned = _planned(statement)
    return lambda core, view, shift, *sizes: planned(core, view.address + shift, *sizes)


def _cell(view: View, position: Sequence[int]) -> View:
    offset = view.offset + sum(at * step for at, step in zip(position, view.strides))
    return view._replace(shape=(), strides=(), offset=offset)


def _load(core: Core, view: View, *position: int) -> Number:
    loaded = core.perform(Step(core.program, "scalar_load", (_cell(view, position),), None))
    return 0 if loaded is None else loaded


def _store(core: Core, value: Number, view: View, *position: int) -> None:
    core.perform(Step(core.program, "scalar_store", (value,), _cell(view, position)))


def _metadata(_: Core, view: View) -> list[vector.Value]:
    return [view._replace(shape=(), strides=(), offset=0), view.offset, *view.shape, *view.strides]


def _always(action: Action) -> Callable[[Statement], Action]:
    return lambda _: action


_BUILDERS: dict[str, Callable[[Statement], Action]] = {
    "scf.for": _loop,
    "scf.if": _branch,
    "scf.yield": _always(lambda _, *values: list(values)),
    "return": _always(lambda _: None),
    "hivm.hir.get_block_idx": _always(lambda core: core.program),
    "hivm.hir.pointer_cast": _planned,
    "hivm.hir.bitcast": _retyped,
    "memref.cast": _retyped,
    "memref.view": _bytes_viewed,
    "memref.reinterpret_cast": _reinterpreted,
    "memref.subview": _subview,
    "memref.collapse_shape": _collapsed,
    "memref.expand_shape": _expanded,
    "memref.extract_strided_metadata": _always(_metadata),
    "memref.dim": _always(lambda _, view, axis: view.shape[axis]),
    "memref.load": _always(_load),
    "memref.store": _always(_store),
}
