"""Runs a program's Triton on host tensors: from the compiler's last IR, or in the interpreter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from torch import Tensor

from torch_ascend_backend.kernels.ascend.emit.triton_emitter import Program
from torch_ascend_backend.kernels.target import BuildError
from torch_ascend_backend.simulator import final_ir, interpreter, session
from torch_ascend_backend.simulator.compiler.huawei_compiler import Request, compile_kernels


def prepared(
    program: Program, arguments: tuple[Tensor | float, ...], reachable: Iterable[Tensor] = ()
) -> Callable[[], None]:
    """What runs it. `reachable` has the tensors whose addresses it may load from a table."""
    if not session.wants_final_ir():
        return functools.partial(interpreter.run, program, arguments)
    text = program.name, program.source, program.signature, program.constants
    [verdict] = compile_kernels([Request(*text, session.soc())])
    if not verdict.compiled:
        raise BuildError(f"Huawei's compiler could not compile it: {verdict.message}")
    given = [_pointer(own) if isinstance(own, Tensor) else own for own in arguments]
    others = list(map(_pointer, reachable))
    return functools.partial(final_ir.run, verdict.final_ir, program.grid, given, others)


def _pointer(tensor: Tensor) -> final_ir.Pointer:
    storage, at = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
    return final_ir.Pointer.into(storage.data_ptr(), storage.nbytes(), at)
