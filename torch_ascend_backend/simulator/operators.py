"""Gives values to torch_npu's operators.

torch_npu's own C++ runs first, as a rehearsal: it checks its arguments, allocates its outputs and
names its launches, which compute nothing. If it launched anything itself, a CPU reference then
fills the outputs. If it only called other operators, their values are already right.
"""

import ctypes
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from . import dispatch, graphs, session
from .arithmetic import work_of
from .memory import host_view, is_on_device, plain_cpu, tensors_in
from .no_values import values
from .no_values.operators import fill_plausibly
from .references.evaluation import Evaluation, Given, Seed

# These launch nothing. Were one to, the stand-in runtime would refuse the launch.
_METADATA_ONLY = """
    empty empty_like empty_strided empty_with_format empty_with_swapped_memory new_empty
    new_empty_strided unsafe_empty_with_format resize_ resize_as_ set_ as_strided_ _unsafe_view
    _local_scalar_dense is_pinned _pin_memory is_set_to record_stream get_npu_format
    get_storage_size _has_compatible_shallow_copy_type _fused_sdp_choice
"""
# These write `self` without reading it.
_OVERWRITE_SELF = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("normal_", "uniform_", "random_", "bernoulli_"),
}
# These have no gradient, and launch straight from their autograd kernel.
_LAUNCH_EARLY = ("one_hot", "argsort")
_INDEXING = ("index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_")
_MASK_TYPES = (torch.bool, torch.uint8)
_SKIPPED_COPY = "-"


@dataclass
class _Call:
    """An operator whose rehearsal is under way."""

    updated_in_place: list[Tensor]
    # An enclosing call has launched already, so this one's inputs may be meaningless.
    discarded: bool
    is_unset: bool  # Whether one of its operands has no values, under `--no-values`.
    needs_reference: bool = False
    launches: int = 0
    # Operands that inner operators changed, each with its values from before.
    backups: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def collect_launches(self) -> None:
        log = _runtime.sim_take_launches().decode().split()
        self.needs_reference |= bool(log)
        if names := [name for name in log if name != _SKIPPED_COPY]:
            self.launches += len(names)
            graphs.note_launches(names)

    def back_up(self, about_to_change: list[Tensor]) -> None:
        """Keep what the reference will need, should this call turn out to need one."""
        changing = {_address(tensor) for tensor in about_to_change}
        waiting = self.updated_in_place
        self.updated_in_place = [tensor for tensor in waiting if _address(tensor) not in changing]
        for tensor in waiting:
            if _address(tensor) not in changing:
                continue
            view = host_view(tensor)
            with plain_cpu():
                saved = torch.empty_like(view)
            graphs.submit(partial(saved.copy_, view))
            self.backups.append((view, saved))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_thread = _Thread()
_runtime: ctypes.CDLL
_skips_values = session.mode() == "no-values"
_registrations: list[torch.library.Library] = []


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _any_unset(tensors: list[Tensor]) -> bool:
    return _skips_values and any(map(values.is_unset, tensors))


def _begin_call(read: list[Tensor], written: list[Tensor]) -> _Call:
    """Also tells the operators that enclose this one, if any do."""
    discarded = False
    if _thread.calls:
        caller = _thread.calls[-1]
        caller.collect_launches()
        discarded = caller.discarded or caller.needs_reference
    if written and not discarded:
        for enclosing in _thread.calls:
            enclosing.back_up(written)

    addresses_read = {_address(tensor) for tensor in read} if written else set()
    updated = [
        tensor
        for tensor in written
        if _address(tensor) in addresses_read and not _any_unset([tensor])
    ]
    return _Call(updated, discarded, _any_unset(read + written))


def _seed_for(given: Given) -> Seed:
    on_device = filter(is_on_device, tensors_in(list(given.values())))
    devices = (tensor.device for tensor in on_device)
    device = next(devices, given.get("device") or torch.device("npu"))
    return graphs.next_seed(given.get("generator"), device)


class _Operator:
    def __init__(self, op: OpOverload, key: str) -> None:
        self.op = op
        self.real = dispatch.kernel_of(op, key)

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.op)

    def run(self, keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        evaluation = self.evaluation
        given = dict(zip(evaluation.names, args)) | kwargs
        read, written = self._operands(given)
        call = _begin_call(read, written)
        seed = _seed_for(given) if evaluation.is_random and not call.discarded else None

        with self._steered_by_data(given):
            outputs = self._rehearse(call, keys, _as_tensors(args, evaluation.tensors), kwargs)
        if call.needs_reference and not call.discarded:
            for view, saved in reversed(call.backups):
                graphs.submit(partial(view.copy_, saved))
            is_unset = call.is_unset or _any_unset(tensors_in(outputs))
            fill = fill_plausibly if is_unset else Evaluation.fill
            outputs = fill(evaluation, given, outputs, seed)
            _runtime.sim_take_launches()  # Resizing an output may have asked for a copy.

        if call.launches:
            work = work_of(self.op._opname, given, outputs)
            graphs.charge(work, call.launches, read, written + tensors_in(outputs))
        return outputs

    def _operands(self, given: Given) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that it reads, and those that it writes."""
        unread = self.evaluation.outs
        if self.op._opname in _OVERWRITE_SELF:
            unread = unread | {"self"}
        read = tensors_in([value for name, value in given.items() if name not in unread])
        written = tensors_in([given.get(name) for name in self.evaluation.written])
        return read, written

    @contextmanager
    def _steered_by_data(self, given: Given) -> Iterator[None]:
        """Prepare answers for the operators that ask what their own launches found."""
        indices = given.get("indices") if self.op._opname in _INDEXING else None
        masks = [index for index in tensors_in(indices) if index.dtype in _MASK_TYPES]
        if not (masks or self.evaluation.is_sized_by_data):
            yield
            return
        extents = []
        with plain_cpu():
            for mask in masks:
                extents += [mask.dim(), int(host_view(mask).count_nonzero())]
        shapes = (ctypes.c_int64 * len(extents))(*extents)
        _runtime.sim_expect_masks(shapes, ctypes.c_size_t(len(masks)))
        _runtime.sim_read_zeros(not masks)
        try:
            yield
        finally:
            _runtime.sim_expect_masks(None, ctypes.c_size_t(0))
            _runtime.sim_read_zeros(False)

    def _rehearse(self, call: _Call, keys: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        _thread.calls.append(call)
        _runtime.sim_rehearse(True)
        _runtime.sim_skip_copies(call.is_unset)
        try:
            return self.real(keys, *args, **kwargs)
        finally:
            _thread.calls.pop()
            _runtime.sim_rehearse(bool(_thread.calls))
            _runtime.sim_skip_copies(bool(_thread.calls) and _thread.calls[-1].is_unset)
            call.collect_launches()


def _as_tensors(args: tuple[object, ...], positions: list[int]) -> list[object]:
    """The 2 of `x * 2` is a tensor in C++, but reaches a Python kernel as a number."""
    operands = list(args)
    for position in positions:
        if position < len(args) and isinstance(number := args[position], (int, float, complex)):
            with plain_cpu():
                partner = next(iter(tensors_in(args)), number)
                exact = torch.float64 if isinstance(number, float) else None
                wrapped = torch.tensor(number, dtype=exact, device="cpu")
                operands[position] = wrapped.to(torch.result_type(partner, number))
    return operands


def install(runtime: ctypes.CDLL) -> None:
    """Put a Python kernel in front of each of torch_npu's."""
    global _runtime
    _runtime = runtime
    runtime.sim_take_launches.restype = ctypes.c_char_p
    torch.get_device_module("npu").Event.is_modelled = True  # So that times are shown as such.
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "npu")}
    _registrations.extend(libraries.values())
    # Kernels are called from compiled regions too, where Dynamo must not trace into them.
    run = torch._disable_dynamo(_Operator.run)
    wrapped = [(op, "PrivateUse1") for op in _registered("PrivateUse1")]
    autograd = "AutogradPrivateUse1"
    wrapped += [(op, autograd) for op in _registered(autograd) if op._opname in _LAUNCH_EARLY]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that kernels are being replaced
        for op, key in wrapped:
            kernel = run.__get__(_Operator(op, key))
            dispatch.replace(libraries[op.namespace], op, key, kernel)


def _registered(key: str) -> Iterator[OpOverload]:
    """The operators that torch_npu has a kernel for, and that may launch."""
    skipped = set(_METADATA_ONLY.split())
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace in ("aten", "npu") and name not in skipped:
            packet = getattr(getattr(torch.ops, namespace), name, None)
            op = getattr(packet, overload or "default", None)
            if op is not None and not op.is_view and torch.Tag.inplace_view not in op.tags:
                yield op
