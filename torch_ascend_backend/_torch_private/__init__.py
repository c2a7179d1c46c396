"""The names that we take from torch's private modules. `features.py` says how to add one."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from .._common.environment import variable_set
from ..kernels.ir.sizes import Shapes
from .features import (
    COMPILING,
    DECOMPOSITIONS,
    EXPLAIN,
    GRAPH_CACHE,
    REPLAY,
    SHORTCUTS,
    TILES,
)

_UNKNOWN_SIZE = 256  # What to plan for when a size depends on data.


def _do_nothing(*_: object) -> None:
    pass


def _empty_strided(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cpu")


if TYPE_CHECKING:
    from torch._ops import OpOverload, OpOverloadPacket
    from torch._subclasses import FakeTensor
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    OpOverload = COMPILING.needs("torch._ops:OpOverload")
    OpOverloadPacket = COMPILING.needs("torch._ops:OpOverloadPacket")
    FakeTensor = COMPILING.needs("torch._subclasses.fake_tensor:FakeTensor")
    StorageWeakRef = COMPILING.needs("torch.multiprocessing.reductions:StorageWeakRef")
    TorchDispatchMode = COMPILING.needs("torch.utils._python_dispatch:TorchDispatchMode")

aot_autograd = COMPILING.needs("torch._dynamo.backends.common:aot_autograd")
TracingContext = COMPILING.needs("torch._guards:TracingContext")
ConstantSource = COMPILING.needs("torch._dynamo.source:ConstantSource")
tree_leaves = COMPILING.needs("torch.utils._pytree:tree_leaves")
tree_map = COMPILING.needs("torch.utils._pytree:tree_map")
tree_map_only = COMPILING.needs("torch.utils._pytree:tree_map_only")
has_storage = COMPILING.needs("torch._C:_has_storage")
without_autocast = COMPILING.needs("torch._C:_DisableAutocast", contextlib.nullcontext)
ignoring_subclasses = COMPILING.needs(
    "torch._C:DisableTorchFunctionSubclass", contextlib.nullcontext
)
_without_fakes = COMPILING.needs(
    "torch._subclasses.fake_tensor:unset_fake_temporarily", contextlib.nullcontext
)
_without_modes = COMPILING.needs(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)
_aot_config = COMPILING.needs("torch._functorch.config:")
_PythonPrinter = COMPILING.needs("torch.utils._sympy.printers:PythonPrinter")
COMPILING.needs("torch.fx.experimental.symbolic_shapes:ShapeEnv._maybe_evaluate_static")

HigherOrderOperator = GRAPH_CACHE.needs("torch._ops:HigherOrderOperator")
OutputCode = GRAPH_CACHE.needs("torch._inductor.output_code:OutputCode")
SerializableAOTDispatchCompiler = GRAPH_CACHE.needs(
    "torch._functorch.aot_autograd:SerializableAOTDispatchCompiler", _do_nothing
)
GRAPH_CACHE.needs("torch._functorch.config:bundled_autograd_cache")

graph_break = COMPILING.needs("torch._dynamo:graph_break")
skip_code = TILES.needs("torch._dynamo.eval_frame:skip_code", _do_nothing)
InstructionTranslator = TILES.needs("torch._dynamo.symbolic_convert:InstructionTranslator")
below_autograd = TILES.needs("torch._C:_AutoDispatchBelowAutograd")
UnsupportedFakeTensorException = TILES.needs(
    "torch._subclasses.fake_tensor:UnsupportedFakeTensorException", RuntimeError
)

# A module that prints its Python code only when that is first needed.
lazy_graph_module: Callable[[dict[str, object], Graph], GraphModule] = SHORTCUTS.needs(
    "torch.fx._lazy_graph_module:_LazyGraphModule", GraphModule
)
empty_on_cpu = SHORTCUTS.needs("torch._C:_dynamo.guards._empty_strided_cpu", _empty_strided)
dispatch_mode_count = SHORTCUTS.needs("torch._C:_len_torch_dispatch_stack", lambda: 1)

decompositions = DECOMPOSITIONS.needs("torch._decomp:decomposition_table", {})
set_versions = EXPLAIN.needs("torch._C:_autograd._unsafe_set_version_counter", _do_nothing)
if torch.__version__ >= "2.9":  # See `storage_use_count`.
    REPLAY.needs("torch._C:_storage_Use_Count")


@functools.lru_cache(4096)
def python_text(size: sympy.Expr) -> str:
    return _PythonPrinter().doprint(size)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave tracing, so that operators compute."""
    with _without_fakes(), _without_modes(), torch.no_grad(), without_autocast():
        yield


def has_aot_setting(name: str) -> bool:
    return hasattr(_aot_config, name)


def aot_settings(**settings: Any) -> contextlib.AbstractContextManager[Any]:
    """Apply those of AOTAutograd's settings that this torch has."""
    known = {name: value for name, value in settings.items() if has_aot_setting(name)}
    return _aot_config.patch(known)


@contextlib.contextmanager
def caching_graphs_in(folder: str) -> Iterator[None]:
    """Have AOTAutograd keep a graph's forward and backward, whole, in `folder` and nowhere else."""
    settings = aot_settings(
        bundled_autograd_cache=True,
        force_non_lazy_backward_lowering=True,
        enable_remote_autograd_cache=False,
    )
    # Its key would import all of Inductor's code generators, to ask for passes that we never run.
    without_inductor = mock.patch(
        "torch._inductor.codecache.init_backend_registration", _do_nothing, create=True
    )
    # The variable is the only way to choose. Dynamo's compile lock is held.
    with variable_set("TORCHINDUCTOR_CACHE_DIR", folder), settings, without_inductor:
        yield


def _analysis() -> Any:
    """What AOTAutograd has found out about the graph that is being compiled."""
    context = TracingContext.try_get()
    return _required(context, "fw_metadata") if context else None


def _required(owner: object, attribute: str) -> Any:
    """To go on without one of these would give wrong results."""
    if not hasattr(owner, attribute):
        COMPILING.lose(f"{type(owner).__name__}.{attribute}")
        COMPILING.refuse()
    return getattr(owner, attribute)


def shapes_of(module: GraphModule) -> Shapes:
    """What can be proved or estimated of the graph's symbolic sizes, without adding a guard."""
    metas = [node.meta for node in module.graph.nodes]
    values = [meta.get("val", meta.get("example_value")) for meta in metas]
    context = TracingContext.try_get()
    fakes = (x.fake_mode for x in values if isinstance(x, FakeTensor))
    mode = next(fakes, None) or (context and context.fake_mode)
    env: Any = mode and mode.shape_env

    @functools.cache
    def proves(claim: sympy.Basic) -> bool:
        return claim is sympy.true or env._maybe_evaluate_static(claim) is sympy.true

    @functools.cache
    def estimate(size: sympy.Expr) -> int:
        known = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
        default = sympy.Integer(_UNKNOWN_SIZE)
        hints = {symbol: known.get(symbol, default) for symbol in size.free_symbols}
        return int(size.xreplace(hints))

    return Shapes(proves, estimate)


def add_input(graph: Graph, name: str, example: object) -> Node:
    """Add to one of Dynamo's graphs an input that Dynamo does not know of."""
    node = graph.placeholder(name)
    node.target = node.name  # Which FX has made unique.
    node.meta["example_value"] = example
    # torch 2.7 wants a different source for each input, though it has no use for this one.
    node._dynamo_source = ConstantSource(node.name)  # type: ignore[attr-defined]
    return node


def copy_graph_marks(original: Graph, copy: Graph, nodes: dict[Node, Node]) -> None:
    """Carry over what `node_copy` does not: the calling convention, and each input's source."""
    copy.set_codegen(original._codegen)
    for node in original.find_nodes(op="placeholder"):
        if hasattr(node, "_dynamo_source"):
            nodes[node]._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]


def copy_module_marks(original: GraphModule, copy: GraphModule) -> None:
    """Carry over what Dynamo has noted on a module for AOTAutograd."""
    copy.meta.update(original.meta)
    for name in sorted(vars(original).keys() - vars(copy).keys()):
        setattr(copy, name, vars(original)[name])


def keep_saved_tensors() -> None:
    """Tell AOTAutograd that no backward overwrites what was saved, so `retain_graph` works."""
    if analysis := _analysis():
        analysis.bw_donated_idxs = []


def mutated_inputs(count: int) -> list[int]:
    """Which of Dynamo's `count` inputs the graph being compiled changes."""
    analysis = _analysis()
    inputs = _required(analysis, "input_info") if analysis else []
    mutated = [position for position, info in enumerate(inputs) if info.mutates_data]
    # AOTAutograd drops duplicates and merges views, after which its positions are not Dynamo's.
    return list(range(count)) if mutated and len(inputs) != count else mutated


def returned_count(outputs: int) -> int:
    """How many of the forward graph's `outputs` come before those saved for the backward."""
    analysis = _analysis()
    return _required(analysis, "num_forward") if analysis else outputs


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """In torch 2.7 only a CUDA build can count, so torch_npu brings the same function."""
    name = "_storage_Use_Count"
    count = getattr(torch._C, name, None) or getattr(sys.modules["torch_npu"]._C, name)
    return count(storage._cdata)


def _answer_dynamos_cuda_question() -> None:
    """With Triton installed, Dynamo compares the CUDA capability with (9, 0), and remembers that.

    Under `transfer_to_npu` it is None, and every compile would fail. A `transfer_to_npu` that
    gave a pair of numbers would retire this.
    """
    queries = getattr(sys.modules.get("torch.utils._triton"), "__dict__", {})
    ask = queries.get("_device_supports_tma") or queries.get("has_triton_tma")  # Before torch 2.8.
    if ask and "torch_npu" in sys.modules:
        with mock.patch.object(torch.cuda, "is_available", lambda: False):
            ask()


_answer_dynamos_cuda_question()
