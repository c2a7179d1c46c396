"""Reads an operation on memory as an `Instruction`, in either of the two forms that it may have.

Compiler 1.0.0 writes `hivm.hir.vadd ins(%a, %b) outs(%c)`. Later ones call a library function such
as `@vadd_1d_float`, and what that computes is taken from its name.
"""

import re
from collections.abc import Callable, Sequence

from .memory import View
from .syntax import NAME, Statement
from .vector import ELEMENTWISE, OTHERS, ROUNDINGS, Instruction, Value, as_view

Decoder = Callable[[int, Sequence[Value]], Instruction]  # Takes the program and the operands.

# How the names of library functions start. The groups are the operation and then any mode.
_LIBRARY = (
    r"(load)_gm_to_ubuf_",
    r"(store)_ubuf_to_gm_",
    r"(copy)_ubuf_to_ubuf_",
    r"(broadcast|arange|interleave)_",
    r"v(cast)_",
    r"(?:enablevc_)?(reduce)_(sum|prod|max|min)_[ar01]+_(?!with)",
    r"(deinterleave)_channel_([01])_from_",
    r"(transpose)_[23]d_",
    r"v(cmp)s?_(eq|ne|lt|le|gt|ge)_",
    rf"v({'|'.join(ELEMENTWISE)})s?_(?:[sv]{{2}}_)?\dd_",
)
# The number of operands, where numpy's function does not say it.
_ARITY = {"sel": 3, "cmp": 2, "interleave": 2}
# By the number that a library cast takes last.
_CAST_MODES = {**dict(enumerate(ROUNDINGS)), 6: "truncwithoverflow"}
# The ways in which a `hivm.hir` operation gives its mode, and the modes of those that give none.
_HIVM_MODE = re.compile(r"^<(\w+)>|(?<!pad)_mode = <(?:CHANNEL_)?(\w+)>|permutation = \[(.*?)]")
_DEFAULT_MODES = {"cmp": "eq", "cast": "rint"}


def decoder_for(statement: Statement) -> Decoder:
    if statement.op.endswith("call"):
        return _library_call(statement)
    return _hivm_operation(statement)


def _library_call(statement: Statement) -> Decoder:
    """Operands come first, then the result, then scratch space and options."""
    name = statement.text[1:].partition("(")[0]
    op, mode = _library_operation(name, statement)
    count = _ARITY.get(op) or getattr(ELEMENTWISE.get(op), "nin", 1)
    source_part, _, result_part = name.partition("_to_")
    from_unsigned = op == "cast" and "uint8_t" in source_part
    to_unsigned = op == "cast" and "uint8_t" in result_part

    def decode(program: int, values: Sequence[Value]) -> Instruction:
        if op == "arange":  # This one has its result first.
            return Instruction(program, op, tuple(values[1:]), as_view(values[0]))
        operands = tuple(values[:count])
        result = as_view(values[count])
        rest = values[count + 1 :]
        if op == "store" and rest[0] != 0:  # An atomic one.
            raise statement.unknown()
        if from_unsigned:
            operands = (_unsigned(operands[0]),)
        if to_unsigned:
            result = _unsigned(result)
        this_mode = _CAST_MODES.get(rest[-1], "unknown") if op == "cast" else mode  # type: ignore[arg-type]
        scratch = rest[0] if rest and isinstance(rest[0], View) else None
        return Instruction(program, op, operands, result, this_mode, scratch)

    return decode


def _library_operation(name: str, statement: Statement) -> tuple[str, str]:
    """The operation and the mode that a library function's name stands for."""
    found = re.match("|".join(_LIBRARY), name)
    if not found:
        raise statement.unknown()
    op, *modes = filter(None, found.groups())
    if op == "broadcast":
        return "brc", ""
    if op != "transpose":
        return op, modes[0] if modes else ""
    if "_2d_" in name:
        return op, "1, 0"
    return op, "0, 2, 1" if "with_last_axis" in name else "1, 0, 2"


def _hivm_operation(statement: Statement) -> Decoder:
    op = statement.op.removeprefix("hivm.hir.").removeprefix("v")
    text = statement.text
    inputs, _, outputs = text.partition("outs(")
    count = len(NAME.findall(inputs))
    has_one_result = len(NAME.findall(outputs.partition(" : ")[0])) == 1
    is_known = op in ELEMENTWISE or op in OTHERS
    if not is_known or not has_one_result or re.search(r"atomic|transpose = (\[|true)", text):
        raise statement.unknown()

    found = _HIVM_MODE.search(text)
    mode = next(filter(None, found.groups())) if found else _DEFAULT_MODES.get(op, "")
    has_scratch = "temp_buffer(" in text
    is_unsigned = "cast_unsigned" in text

    def decode(program: int, values: Sequence[Value]) -> Instruction:
        operands = tuple(values[:count])
        result = as_view(values[count])
        if is_unsigned:
            operands = (_unsigned(operands[0]),)
            result = _unsigned(result)
        scratch = as_view(values[count + 1]) if has_scratch else None
        return Instruction(program, op, operands, result, mode, scratch)

    return decode


def _unsigned(value: Value) -> View:
    view = as_view(value)
    return view._replace(dtype="u8") if view.dtype == "i8" else view
