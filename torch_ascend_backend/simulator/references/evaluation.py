"""Runs one operator's reference on host views, and writes the results into its real outputs."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .. import graphs
from ..errors import SimulatorError
from ..memory import host_view, plain_cpu, tensors_in

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Reference:
    """`compute` takes the schema's arguments by name, and torch_npu's `outputs` if it asks.

    A call is refused if it sets an argument that is neither taken nor `ignored`.
    """

    compute: Callable[..., Any]
    parameters: frozenset[str]
    ignored: frozenset[str]
    is_random: bool


REFERENCES: dict[str, Reference] = {}


def reference(*operators: str, takes: str = "", ignored: str = "", is_random: bool = False) -> Any:
    """Register a function for operators such as `"aten::add.Tensor"`. `takes` fills its `**`."""

    def register(compute: Callable[..., object]) -> object:
        parameters = frozenset([*inspect.getfullargspec(compute).args, *takes.split()])
        entry = Reference(compute, parameters, frozenset(ignored.split()), is_random)
        REFERENCES.update(dict.fromkeys(operators, entry))
        return compute

    return register


def require(holds: bool, operator: str, limit: str) -> None:
    """Enforce a limit that CANN documents, and that torch_npu leaves to the device."""
    if not holds:
        raise RuntimeError(f"{operator}: CANN requires {limit}")


Seed = Callable[[], int] | None
Given = dict[str, Any]  # An operator's arguments, by name.
_HALVES = (torch.float16, torch.bfloat16)
# Most CPUs are very slow at these in half types. The NPU accumulates them in fp32 too.
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear")
_SIZED_BY_DATA = "nonzero masked_select _unique _unique2 unique_dim unique_consecutive bincount"

_cpu_generator_lock = threading.Lock()


class Evaluation:
    """What one operator's schema says about computing it."""

    def __init__(self, op: OpOverload) -> None:
        arguments = op._schema.arguments
        self.op = op
        self.reference = REFERENCES.get(op.name())
        self.names = [argument.name for argument in arguments]
        if op.namespace == "npu":  # the wheel spells it `input`, and its sources `self`
            self.names = ["self" if name == "input" else name for name in self.names]

        self.defaults: Given = {}
        self.written: list[str] = []
        self.outs: set[str] = set()
        self.tensors: list[int] = []  # The positions of the arguments that are one tensor.
        for position, (name, argument) in enumerate(zip(self.names, arguments)):
            if argument.has_default_value():
                self.defaults[name] = argument.default_value
            if argument.alias_info and argument.alias_info.is_write:
                self.written.append(name)
            if argument.is_out:
                self.outs.add(name)
            if str(argument.type) == "Tensor":
                self.tensors.append(position)

        self.is_sized_by_data = op._opname in _SIZED_BY_DATA.split()
        tagged_random = torch.Tag.nondeterministic_seeded in op.tags
        self.is_random = self.reference.is_random if self.reference else tagged_random

    def fill(self, given: Given, outputs: Any, seed: Seed) -> Any:
        """Give `outputs` their values, and return them."""
        self._refuse_what_is_not_modelled(given)
        bake_scalars = bool(graphs.capturing()) and self.op._opname != "copy_"
        with plain_cpu():
            operands = {name: _to_host(value, bake_scalars) for name, value in given.items()}
        if "pin_memory" in operands:
            operands["pin_memory"] = False
        if self.is_sized_by_data:
            self._resize_and_fill(operands, outputs)
            return outputs
        if isinstance(outputs, (bool, int, float)):  # such as `equal`, which waits for the device
            with plain_cpu():
                return self._compute(operands, outputs)
        targets = _to_host(outputs)

        def step() -> None:
            with _seeded(seed):
                results = self._compute(operands, targets)
            self._store(targets, results)

        graphs.submit(step)
        return outputs

    def _refuse_what_is_not_modelled(self, given: Given) -> None:
        if self.reference is None:
            if self.op.namespace != "aten":
                raise SimulatorError(f"the simulator has no reference for {self.op.name()}")
            return
        for name in given.keys() - self.reference.parameters - self.reference.ignored:
            value = given[name]
            unset = value is None or (isinstance(value, list) and not value)
            if not unset and (isinstance(value, Tensor) or value != self.defaults.get(name)):
                raise SimulatorError(f"the simulator's {self.op.name()} does not model `{name}`")

    def _resize_and_fill(self, operands: Given, outputs: Any) -> None:
        """Never captured: torch_npu waits for the stream to learn these sizes."""
        with plain_cpu():
            resizable = {out: operands[out].new_empty(0) for out in self.outs}
            results = self.op(**(operands | resizable))
            for output, result in zip(tensors_in(outputs), tensors_in(results)):
                host_view(output.resize_(result.shape)).copy_(result)

    def _compute(self, operands: Given, targets: Any) -> Any:
        if self.reference:
            offered = self.defaults | operands | {"outputs": targets}
            taken = {name: offered.get(name) for name in self.reference.parameters}
            return self.reference.compute(**taken)
        dtypes = {tensor.dtype for tensor in tensors_in(list(operands.values()))}
        if self.op._opname in _MATRIX_PRODUCTS and len(dtypes) == 1 and not self.written:
            return self._compute_in_fp32(operands)
        if self.op._opname.endswith("_backward") and not self.written:
            # The NPU saves statistics in fp32 and indices in int32, whatever the CPU would.
            indices = operands.get("indices")
            if isinstance(indices, Tensor) and indices.dtype == torch.int32:
                operands = operands | {"indices": indices.long()}
            if torch.float32 in dtypes and "norm" in self.op._opname:
                return self._compute_in_fp32(operands)
        try:
            return self.op(**operands)
        except NotImplementedError:
            if self.written or dtypes.isdisjoint(_HALVES):
                raise
            return self._compute_in_fp32(operands)

    def _compute_in_fp32(self, operands: Given) -> Any:
        return self.op(**{name: widened(value) for name, value in operands.items()})

    def _store(self, target: Any, result: Any) -> None:
        if isinstance(target, (list, tuple)):
            for pair in zip(target, result, strict=True):
                self._store(*pair)
        elif not isinstance(target, Tensor):
            if isinstance(result, (bool, int, float)) and result != target:
                raise SimulatorError(f"the simulator cannot give the result of {self.op.name()}")
        elif result is target or target.numel() == 0:
            return
        elif result is None or result.numel() == 0:
            # Scratch for the gradient, which the reference of the gradient does not read.
            target.zero_()
        elif result.numel() == target.numel():
            target.copy_(result.reshape(target.shape))
        else:
            why = f"torch_npu allocates {[*target.shape]} where the CPU gives {[*result.shape]}"
            raise SimulatorError(f"the simulator cannot give the result of {self.op.name()}: {why}")


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


def _to_host(value: Any, bake_scalars: bool = False) -> Any:
    if isinstance(value, (list, tuple)):
        return [_to_host(item, bake_scalars) for item in value]
    if isinstance(value, Tensor):
        # A CPU scalar is a launch argument, so a graph replays the value that it was captured with.
        is_baked = bake_scalars and value.is_cpu and value.dim() == 0
        return value.clone() if is_baked else host_view(value)
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


@contextmanager
def _seeded(seed: Seed) -> Iterator[None]:
    """Lend the CPU's generator to an operator, leaving the script's own CPU draws undisturbed."""
    if seed is None:
        yield
        return
    with _cpu_generator_lock, ExitStack() as undo:
        undo.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        torch.default_generator.manual_seed(seed())
        yield
