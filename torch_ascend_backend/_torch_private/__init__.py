"""Every use of a private torch API that may differ between versions."""
# ruff: noqa: F401

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch._decomp
import torch._dynamo.compiled_autograd
import torch._functorch.config
import torch.utils._triton
from torch._dynamo import graph_break
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor, UnsupportedFakeTensorException
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from ..kernels.environment import variable_set
from ..kernels.ir.sizes import Shapes

CAN_CACHE_GRAPHS = torch.__version__ >= "2.13"
_UNKNOWN_SIZE = 256  # What to plan for when a size depends on data.

below_autograd, has_storage = torch._C._AutoDispatchBelowAutograd, torch._C._has_storage
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
decompositions = torch._decomp.decomposition_table
# A module that prints its Python code only when that is first needed.
lazy_graph_module: Callable[[dict[str, object], Graph], GraphModule] = _LazyGraphModule
set_versions = torch._C._autograd._unsafe_set_version_counter
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
python_text: Callable[[sympy.Expr], str] = functools.lru_cache(4096)(PythonPrinter().doprint)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave tracing, so that operators compute."""
    no_autocast = torch._C._DisableAutocast
    with unset_fake_temporarily(), _disable_current_modes(), torch.no_grad(), no_autocast():
        yield


def aot_settings(**settings: Any) -> contextlib.AbstractContextManager[Any]:
    """Apply those of AOTAutograd's settings that this torch has."""
    config = torch._functorch.config
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


@contextlib.contextmanager
def caching_graphs_in(folder: str) -> Iterator[None]:
    """Have AOTAutograd keep a graph's forward and backward, whole, in `folder` and nowhere else."""
    whole = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
    # The variable is the only way to choose. Dynamo's compile lock is held.
    local = aot_settings(**whole, enable_remote_autograd_cache=False)
    with variable_set("TORCHINDUCTOR_CACHE_DIR", folder), local:
        yield


def _analysis() -> Any:
    """What AOTAutograd has found out about the graph that is being compiled."""
    return getattr(TracingContext.try_get(), "fw_metadata", None)


def shapes_of(module: GraphModule) -> Shapes:
    values = [n.meta.get("val", n.meta.get("example_value")) for n in module.graph.nodes]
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
        return int(size.xreplace({s: known.get(s, default) for s in size.free_symbols}))

    return Shapes(proves, estimate)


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
    inputs = getattr(_analysis(), "input_info", [])
    mutated = [position for position, info in enumerate(inputs) if info.mutates_data]
    # AOTAutograd drops duplicates and merges views, after which its positions are not Dynamo's.
    return list(range(count)) if mutated and len(inputs) != count else mutated


def returned_count(outputs: int) -> int:
    """How many of the forward graph's `outputs` come before those saved for the backward."""
    return getattr(_analysis(), "num_forward", outputs)


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def _answer_dynamos_cuda_question() -> None:
    """With Triton installed, Dynamo compares the CUDA capability with (9, 0), and remembers that.

    Under `transfer_to_npu` it is None, and every compile would fail.
    """
    queries = vars(torch.utils._triton)
    ask = queries.get("_device_supports_tma") or queries.get("has_triton_tma")  # Before torch 2.8.
    if ask and "torch_npu" in sys.modules:
        with mock.patch.object(torch.cuda, "is_available", lambda: False):
            ask()


_answer_dynamos_cuda_question()


def leave_missing_gradients(outputs: Sequence[object], inputs: Sequence[object]) -> None:
    """Have the backward given None, and not zeros, for an output that gets no gradient."""
    if torch._dynamo.compiled_autograd.compiled_autograd_enabled:
        return  # It traces the backward as AOTAutograd made it.
    for output in outputs:
        node = getattr(output, "grad_fn", None)
        is_compiled = type(node).__name__ == "CompiledFunctionBackward"
        if node and is_compiled and not any(output is x for x in inputs):
            # A subclass's gradient is several tensors, which one None cannot stand for.
            node.set_materialize_grads(node._forward_cls.maybe_subclass_metadata is not None)
            return
