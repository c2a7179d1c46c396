"""The invariants of the kernel IR, on which both emitters rely. Every test checks its kernels."""

from collections.abc import Iterable, Iterator

from .. import ir
from .ops import CONDITIONS, OPS, REDUCTIONS

_Axes = tuple[ir.Axis, ...]
_VALUE_TYPES = ("bool", "int32", "int64", "float32")


def violations(kernel: ir.Kernel) -> list[str]:
    """Each broken invariant, once."""
    found = []
    names = [buffer.name for buffer in kernel.buffers]
    names += [scalar.name for scalar in kernel.scalars]
    names += kernel.sizes
    if len(set(names)) < len(names):
        found.append("two arguments have one name")
    if any(buffer.dtype not in ir.ITEM_BYTES for buffer in kernel.buffers):
        found.append("a buffer has an unknown type")
    if not all(kernel.stages):  # With no stage at all, its results are empty.
        found.append("a stage has no nest")
    for stage in kernel.stages:
        for nest in stage:
            found += _NestCheck(kernel, nest).violations()
        partials = {write.buffer for nest in stage for write in nest.accumulates()}
        loaded = {load.buffer for nest in stage for load in nest.loads()}
        if partials & loaded:
            found.append("partial results are read in the stage that accumulates them")
    return list(dict.fromkeys(found))


class _NestCheck:
    """Walks a nest in order. `known` holds the values that are defined at that point."""

    def __init__(self, kernel: ir.Kernel, nest: ir.LoopNest) -> None:
        self.kernel = kernel
        self.nest = nest

    def violations(self) -> Iterator[str]:
        nest = self.nest
        known: set[ir.Value] = set()
        if bool(nest.accumulates()) != bool(nest.workers):
            yield "a nest must have workers exactly if it accumulates"
        yield from self._sizes(axis.size for axis in nest.axes)
        for step in nest.body:
            if isinstance(step, ir.ReductionLoop):
                yield from self._reduction_loop(step, known)
                known.update(step.reductions)
            else:
                yield from self._value(step, known, nest.axes)
        for write in nest.writes:
            yield from self._write(write, known, ())

    def _reduction_loop(self, loop: ir.ReductionLoop, outside: set[ir.Value]) -> Iterator[str]:
        known = set(outside)
        yield from self._sizes(axis.size for axis in loop.axes)
        if set(loop.axes) & set(self.nest.axes):
            yield "a reduction loop runs over an axis of its nest"
        for value in loop.values:
            yield from self._value(value, known, (*self.nest.axes, *loop.axes))
        for total in loop.reductions:
            if total.op not in REDUCTIONS or total.dtype == "bool":
                yield f"there is no reduction {total.op} of {total.dtype}"
            if total.over != set(loop.axes) or not known.issuperset(total.operands):
                yield "a reduction is not over its own loop and its values"
        for write in loop.writes:
            yield from self._write(write, known, loop.axes)

    def _value(self, value: ir.Value, known: set[ir.Value], scope: _Axes) -> Iterator[str]:
        if not known.issuperset(value.operands):
            yield "a value is used before it is defined"
        known.add(value)
        if value.dtype not in _VALUE_TYPES:
            yield f"a value has the type {value.dtype}"
        if isinstance(value, ir.Load | ir.Index):
            inherited = value.at.axes
            yield from self._address(value.at)
        else:
            inherited = ir.axes_of(value.operands)
        if not inherited <= value.axes <= set(scope):
            yield "a value varies along an axis that it does not list, or outside its loops"
        if isinstance(value, ir.Reduce):
            yield "a reduction stands outside a loop's reductions"
        elif isinstance(value, ir.Scalar) and value not in self.kernel.scalars:
            yield "a scalar is not an argument"
        elif isinstance(value, ir.Load):
            yield from self._access(value, value)
        elif isinstance(value, ir.Apply):
            yield from _operator(value)

    def _write(self, write: ir.Write, known: set[ir.Value], loop_axes: _Axes) -> Iterator[str]:
        if write.value not in known:
            yield "a value is stored that is not defined there"
        expected = set(loop_axes)
        if isinstance(write, ir.Store):
            expected.update(self.nest.axes)
        if write.at.axes != expected:
            yield "a write does not have exactly the axes of its loops"
        yield from self._address(write.at)
        yield from self._access(write, write.value)

    def _access(self, access: ir.Access, value: ir.Value) -> Iterator[str]:
        if access.buffer not in self.kernel.buffers:
            yield "a buffer is not an argument"
        if value.dtype != ir.value_type(access.buffer.dtype):
            yield f"a {access.buffer.dtype} buffer is accessed as {value.dtype}"

    def _address(self, at: ir.Affine) -> Iterator[str]:
        if len(at.axes) < len(at.terms) or any(stride == 0 for _, stride in at.terms):
            yield "an address repeats an axis, or has a stride of 0"
        yield from self._sizes([at.offset, *(stride for _, stride in at.terms)])

    def _sizes(self, sizes: Iterable[ir.Size]) -> Iterator[str]:
        for size in sizes:
            if not isinstance(size, int) and str(size) not in self.kernel.sizes:
                yield f"the size {size} is neither a number nor an argument"


def _operator(value: ir.Apply) -> Iterator[str]:
    if value.op not in OPS:
        yield f"there is no operator {value.op}"
        return
    types = [operand.dtype for operand in value.operands]
    if value.op in CONDITIONS and types.pop(CONDITIONS[value.op]) != "bool":
        yield f"the condition of {value.op} is not a bool"
    if value.op != "cast":
        result = "bool" if OPS[value.op].gives_bool else types[0]
        if len(set(types)) > 1 or value.dtype != result:
            yield f"{value.op} gives {value.dtype} from {', '.join(types)}"
