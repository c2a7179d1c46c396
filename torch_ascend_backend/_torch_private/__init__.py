"""Every use of a private torch API that may differ between versions."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch._decomp
import torch._dynamo
import torch._functorch.config
import torch.utils._triton
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

from ..kernels.ir.sizes import Shapes
from .frames import ending_of

__all__ = [
    "OutputCode",
    "SerializableAOTDispatchCompiler",
    "StorageWeakRef",
    "TorchDispatchMode",
    "aot_autograd",
]

CAN_CACHE_GRAPHS = torch.__version__ >= "2.13"

_UNKNOWN_SIZE = 256  # What to plan for when a size depends on data.

empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
python_text: Callable[[sympy.Expr], str] = functools.lru_cache(4096)(PythonPrinter().doprint)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Leave tracing, so that operators compute."""
    no_autocast = torch._C._DisableAutocast
    with unset_fake_temporarily(), _disable_current_modes(), torch.no_grad(), no_autocast():
        yield


def decomposition_of(operator: Any) -> Any:
    return torch._decomp.decomposition_table.get(operator)


def aot_settings(**settings: Any) -> contextlib.AbstractContextManager[Any]:
    """Apply those of AOTAutograd's settings that this torch has."""
    config = torch._functorch.config
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


@contextlib.contextmanager
def caching_graphs_in(folder: str) -> Iterator[None]:
    """Have AOTAutograd keep a graph's forward and backward, whole, in `folder` and nowhere else."""
    variable = "TORCHINDUCTOR_CACHE_DIR"  # The only way to choose. Dynamo's compile lock is held.
    before, os.environ[variable] = os.environ.get(variable), folder
    try:
        with aot_settings(
            bundled_autograd_cache=True,
            force_non_lazy_backward_lowering=True,
            enable_remote_autograd_cache=False,
        ):
            yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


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


def lazy_graph_module(attributes: dict[str, object], graph: Graph) -> GraphModule:
    """A module that prints its Python code only when that is first needed."""
    return _LazyGraphModule(attributes, graph)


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
    context = TracingContext.try_get()
    if context and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def mutated_inputs(count: int) -> list[int]:
    """Which of Dynamo's `count` inputs the graph being compiled changes."""
    context = TracingContext.try_get()
    inputs = context.fw_metadata.input_info if context and context.fw_metadata else []
    mutated = [position for position, info in enumerate(inputs) if info.mutates_data]
    # AOTAutograd drops duplicates and merges views, after which its positions are not Dynamo's.
    return list(range(count)) if mutated and len(inputs) != count else mutated


def returned_count(outputs: int) -> int:
    """How many of the forward graph's `outputs` come before those saved for the backward."""
    context = TracingContext.try_get()
    return context.fw_metadata.num_forward if context and context.fw_metadata else outputs


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def graph_break_of(module: GraphModule) -> tuple[str, str | None] | None:
    """Why Dynamo ended this graph early, and where."""
    ending = getattr(module, "compile_subgraph_reason", None)
    return _described(ending) if ending and ending.graph_break else None


@contextlib.contextmanager
def watching_graph_breaks() -> Iterator[list[tuple[str, str | None]]]:
    """Collects the breaks that Dynamo meets, those that leave no graph included."""
    seen, found = torch._dynamo.utils.graph_break_reasons, []  # type: ignore[var-annotated]
    counted = torch._dynamo.utils.counters["graph_break"]
    start, before = len(seen), dict(counted)
    yield found
    found += [_described(ending) for ending in seen[start:] if ending.graph_break]
    located = {reason for reason, _ in found}
    fresh = [
        ending_of(reason, ()).reason for reason, n in counted.items() if n > before.get(reason, 0)
    ]
    found += [(reason, None) for reason in fresh if reason not in located]


def _described(ending: Any) -> tuple[str, str | None]:
    return ending_of(ending.reason, ending.user_stack)[:2]


def is_compiled(function: Any) -> bool:
    """Whether `function` came from `torch.compile`, or is a module compiled in place."""
    if isinstance(function, torch.nn.Module):
        wrapped = isinstance(function, torch._dynamo.OptimizedModule)
        return wrapped or function._compiled_call_impl is not None
    return hasattr(function, "_torchdynamo_orig_callable")


def set_versions(tensors: Sequence[torch.Tensor], versions: Sequence[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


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
