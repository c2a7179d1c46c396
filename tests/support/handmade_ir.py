"""Small kernels written straight in the IR, for tests of a target alone."""

import sympy

from torch_ascend_backend.kernels import ir

N = sympy.Symbol("n0")


def _load(buffer, *terms):
    at = ir.Affine(0, terms)
    return ir.Load(ir.value_type(buffer.dtype), at.axes, (), buffer, at)


def _kernel(name, buffers, stages, *sizes, scalars=()):
    return ir.Kernel(name, tuple(buffers), ("n0",) if N in sizes else (), scalars, stages)


def pointwise(op, operands, result, size, stride=1):
    """`out0[i] = op(...)`. An operand is a buffer's type, a `(type, number)` or an `ir.Scalar`."""
    axis = ir.Axis(0, size)
    buffers = []
    values = []
    for operand in operands:
        if isinstance(operand, str):
            buffers.append(ir.Buffer(f"in{len(buffers)}", operand))
            operand = _load(buffers[-1], (axis, stride))
        elif isinstance(operand, tuple):
            operand = ir.Constant(operand[0], frozenset(), (), operand[1])
        values.append(operand)
    value = ir.Apply(ir.value_type(result), frozenset([axis]), tuple(values), op)
    out = ir.Buffer("out0", result)
    store = ir.Store(out, ir.Affine(0, ((axis, 1),)), value)
    nest = ir.LoopNest((axis,), [*values, value], [store], axis)
    scalars = tuple(value for value in values if isinstance(value, ir.Scalar))
    return _kernel(f"apply_{op}", [*buffers, out], [[nest]], size, stride, scalars=scalars)


def row_reduction(op, dtype, rows, columns):
    """`out0[r] = op(in0[r, :])`."""
    row = ir.Axis(0, rows)
    column = ir.Axis(1, columns)
    source = ir.Buffer("in0", dtype)
    out = ir.Buffer("out0", dtype)
    x = _load(source, (row, columns), (column, 1))
    total = ir.Reduce(x.dtype, frozenset([row]), (x,), op, frozenset([column]))
    store = ir.Store(out, ir.Affine(0, ((row, 1),)), total)
    nest = ir.LoopNest((row,), [ir.ReductionLoop((column,), [x], [total], [])], [store], column)
    return _kernel(f"{op}_of_rows", [source, out], [[nest]], rows, columns)


def column_reduction(op, dtype, rows, columns, workers):
    """`out0[c] = op(in0[:, c])`, in two stages, through `partial0[workers, columns]`."""
    source, out, partial = (ir.Buffer(name, dtype) for name in ("in0", "out0", "partial0"))
    row = ir.Axis(0, rows)
    column = ir.Axis(1, columns)
    worker = ir.Axis(2, workers)
    at = ir.Affine(0, ((column, 1),))
    x = _load(source, (row, columns), (column, 1))
    sweep = ir.ReductionLoop((column,), [x], [], [ir.Accumulate(partial, at, x, op, columns)])
    first = ir.LoopNest((row,), [sweep], [], column, workers)
    part = _load(partial, (worker, columns), (column, 1))
    total = ir.Reduce(x.dtype, frozenset([column]), (part,), op, frozenset([worker]))
    gather = ir.ReductionLoop((worker,), [part], [total], [])
    second = ir.LoopNest((column,), [gather], [ir.Store(out, at, total)], column)
    return _kernel(f"{op}_of_columns", [source, out, partial], [[first], [second]], rows, columns)
