"""Everything that a compiled graph depends on. What cannot be put in the key is not cached."""

import functools
import os
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import _targets, _torch_private as private
from .._common import cache
from .._common.notices import log
from .._runtime import npu_device
from .._torch_private import (
    OpOverload,
    OpOverloadPacket,
    assumptions,
    checkpoints,
    has_storage,
    tree_leaves,
)
from ..fx_passes.graph import modules
from ..fx_passes.graph.context import Options
from ..fx_passes.graph.nodes import fake_value
from ..kernels.host.c_compiler import find_compiler

_PACKAGE = __name__.partition(".")[0]
# The gradient or the fake kernel of any other operator may change without our seeing it.
_KNOWN_OPERATORS = ("aten", "prims", "npu", "ascend", "_c10d_functional")
# Their code changes only with a version, or with source, that is in the key.
_KNOWN_PACKAGES = ("builtins", "math", "operator", "_operator", "torch", "torch_npu", _PACKAGE)
_LITERALS = (
    *(bool, int, float, complex, str, types.NoneType, types.EllipsisType, Node),
    *(torch.SymInt, torch.SymFloat, torch.SymBool),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter, private.FakeTensor)
_NPU_VARIABLES = ("TORCH_NPU_", "INF_NAN_MODE_")


@dataclass(frozen=True)
class Key:
    digest: str
    module: GraphModule
    inputs_share_memory: bool
    functions: frozenset[str]  # The Python functions that it calls, all of known packages.


class _Unknown(Exception):
    """The graph depends on something that could change unseen."""


def key_of(module: GraphModule, inputs: Sequence[object], options: Options) -> Key | None:
    """The key of the graph that autograd is about to trace, if it can have one."""
    contents = _Contents()
    try:
        contents.add_module(module)
    except _Unknown as unknown:
        log.info("a graph is not cached, because it depends on %s", unknown)
        return None
    sharing = _sharing(inputs)
    symbols = assumptions.about_symbols(module)
    settings = assumptions.settings(sorted({device.type for device in contents.devices}))
    software = _software(contents.devices, options)
    if options.activation_memory is not None:  # Its size matters only as the graph runs.
        options = replace(options, activation_memory="auto")
        settings.append(checkpoints.is_inside_any())
    digest = cache.key_of(contents.parts, sharing, symbols, settings, options, software)
    inputs_share_memory = len(set(sharing)) < len(sharing)
    return Key(digest, module, inputs_share_memory, frozenset(contents.functions))


class _Contents:
    """Describes a graph, and the graphs inside it."""

    def __init__(self) -> None:
        self.parts: list[object] = []
        self.devices: set[torch.device] = set()
        self.functions: set[str] = set()

    def add_module(self, module: GraphModule) -> None:
        if module.meta.get("_checkpoint_context_fn"):
            raise _Unknown("the policy of a selective checkpoint")
        self.parts.append(module.code)
        for node in module.graph.nodes:
            self._add_node(node)
        children = dict(module.named_children())  # Saved-tensor hooks are named by no node.
        for value in (modules.attributes_of(module) | children).values():
            if isinstance(value, GraphModule):
                self.add_module(value)
            elif type(value) is Tensor and value.layout == torch.strided:
                with private.real_tensors():
                    data = value.cpu().flatten().contiguous().view(torch.uint8).tolist()
                self.parts += [self._layout(value), value.is_neg(), data]
            else:
                raise _Unknown(f"a {type(value).__name__}")

    def _add_node(self, node: Node) -> None:
        if node.op == "call_function":
            self._add_callable(node.target)
        elif node.op == "call_method" and hasattr(Tensor, str(node.target)):
            self._add_callable(getattr(Tensor, str(node.target)))
        torch.fx.node.map_aggregate((node.args, node.kwargs), self._add_argument)  # type: ignore[arg-type]
        # Reports quote the user's lines, and annotations steer the partitioner.
        self.parts += [node.meta.get(name) for name in ("stack_trace", "custom", "recompute")]
        for value in tree_leaves(fake_value(node)):
            if isinstance(value, Tensor):
                kind = type(value)  # Even torch's own DTensor traces differently on each rank.
                if kind not in _PLAIN_TENSORS and not kind.__module__.startswith(_PACKAGE):
                    raise _Unknown(f"the tensor subclass {kind.__name__}")
                self.devices.add(value.device)  # With an index, where the code says just "npu".
                is_input = node.op == "placeholder"
                self.parts.append(self._layout(value) if is_input else (value.dtype, value.device))
            elif node.op == "placeholder":
                self.parts.append(str(self._add_argument(value)))

    def _add_argument(self, value: object) -> object:
        if not isinstance(value, _LITERALS):
            self._add_callable(value)
        return value

    def _add_callable(self, target: object) -> None:
        if isinstance(target, OpOverload | OpOverloadPacket):
            if str(target).partition(".")[0] not in _KNOWN_OPERATORS:
                raise _Unknown(f"the operator {target}")
            return
        _require_known(target)
        if isinstance(target, types.FunctionType):
            name = f"{target.__module__}.{target.__name__}"
            self.functions.add(name)
            self.parts.append((name, target.__code__.co_firstlineno))

    @staticmethod
    def _layout(x: Tensor) -> str:
        if x.layout != torch.strided or x.is_nested:
            raise _Unknown(f"a tensor of layout {x.layout}")
        place = x.shape, x.stride(), x.storage_offset(), x.device
        return str((type(x), x.dtype, *place, x.requires_grad, x.is_leaf, x._is_view()))


def _require_known(target: object) -> None:
    if isinstance(target, types.FunctionType):
        origin = target.__globals__.get("__name__")  # `functools.wraps` copies `__module__`.
        for cell in target.__closure__ or ():
            inner = cell.cell_contents
            if isinstance(inner, types.FunctionType) and inner is not target:
                _require_package(inner, inner.__globals__.get("__name__"))
    elif isinstance(target, type | types.BuiltinFunctionType):
        origin = target.__module__ or "torch"
    elif isinstance(target, types.MethodDescriptorType | types.WrapperDescriptorType):
        origin = target.__objclass__.__module__
    else:
        origin = "torch" if isinstance(target, private.HigherOrderOperator) else None
    _require_package(target, origin)


def _require_package(target: object, origin: str | None) -> None:
    if str(origin).partition(".")[0] not in _KNOWN_PACKAGES:
        raise _Unknown(getattr(target, "__qualname__", type(target).__name__))


def _sharing(inputs: Sequence[object]) -> list[int]:
    """For each tensor, the position of the first one with the same storage."""
    firsts: dict[int, int] = {}
    sharing = []
    for position, value in enumerate(inputs):
        if isinstance(value, Tensor) and has_storage(value):
            storage = value.untyped_storage()._cdata
            sharing.append(firsts.setdefault(storage, position))
    return sharing


def _software(devices: set[torch.device], options: Options) -> list[object]:
    compiler = find_compiler()
    versions = _source_hash(), sys.version, torch.__version__, torch.version.git_version
    in_order = sorted(devices, key=str)
    targets = [(device, _targets.target_for(device, options.strict)) for device in in_order]
    found: list[object] = [versions, compiler and compiler.fingerprint, targets]
    if any(device.type == "npu" for device in devices):
        variables = [item for item in os.environ.items() if item[0].startswith(_NPU_VARIABLES)]
        found += npu_device.installation(), npu_device.module().current_device(), sorted(variables)
    return found


@functools.cache
def _source_hash() -> str:
    package = Path(__file__).parents[1]
    folders = (package, package / "fx_passes", package / "kernels")  # A glob skips linked folders.
    files = (path for folder in folders for path in folder.rglob("*"))
    paths = {path for path in files if path.suffix in (".py", ".h")}
    return cache.key_of(*(path.read_bytes() for path in sorted(paths)))
