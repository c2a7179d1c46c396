"""Runs a generated program in Triton's interpreter, on host tensors."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from ..kernels.ascend.driver import define
from ..kernels.ascend.emit.triton_emitter import TritonProgram

_defined = functools.cache(define)


def run(program: TritonProgram, arguments: Sequence[object]) -> None:
    _fix_interpreter()
    pointers = map(_as_pointer, arguments)
    # Lanes past the end hold anything, and the interpreter's loops use a deprecated conversion.
    with numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        kernel = _defined(program.source, program.name)
        kernel[(program.grid,)](*pointers, **program.constants)


def _as_pointer(argument: object) -> object:
    """The interpreter copies each tensor onto itself afterwards. It needs only the address."""
    if not isinstance(argument, torch.Tensor):
        return argument
    return argument.detach().as_strided((min(1, argument.numel()),), (1,))


@functools.cache
def _fix_interpreter() -> None:
    """Each fix can go when the interpreter of the oldest supported triton-ascend has it."""
    from triton.runtime import interpreter

    interpreter._convert_float = _convert_float
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    interpreter.ReduceOps.sum = lambda reduction, x: _reduce_by_halves(reduction, (x,))
    interpreter.InterpreterBuilder.create_splat = _splat
    # Its patches last, yet it applies them all again at each call of a function.
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)


def _splat(_builder: object, scalar: Any, shape: list[int]) -> Any:
    """The interpreter's own turns the result of a comparison back into the compared type."""
    return type(scalar)(numpy.full(shape, scalar.data.flat[0]), scalar.dtype.scalar)


def _convert_float(array: Any, source: Any, result: Any, _rounding: object) -> Any:
    """Round to nearest even, as the device does. The interpreter's own bfloat16 cast truncates."""
    types = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    bits = {32: torch.int32, 16: torch.int16}
    signed = array.copy().reshape(-1).view(f"int{source.primitive_bitwidth}")
    values = torch.from_numpy(signed).view(types[source.name])
    converted = values.to(types[result.name]).view(bits[result.primitive_bitwidth])
    return converted.numpy().reshape(array.shape)


def _reduce_by_halves(reduction: Any, operands: tuple[Any, ...]) -> Any:
    """The interpreter's own widens a sum of int32, and calls other functions element by element."""
    (operand,) = operands
    array = operand.handle.data
    while (length := array.shape[reduction.axis]) > 1:
        middle = length // 2
        *halves, odd = numpy.split(array, [middle, 2 * middle], reduction.axis)
        pair = [reduction.to_tensor(half, operand.dtype) for half in halves]
        combined = reduction.combine_fn.fn(*pair).handle.data
        array = numpy.concatenate([combined, odd], reduction.axis)
    return reduction.to_tensor(array.squeeze(reduction.axis)[()], operand.dtype)
