"""What pruning a backward needs to know of autograd, and a way to keep a graph for later."""

from collections.abc import Callable, Hashable, Sequence

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .features import GRAPH_CACHE, MISSING_GRADIENTS

_compiled_autograd = MISSING_GRADIENTS.needs("torch._dynamo.compiled_autograd:")
_next_node_number = MISSING_GRADIENTS.needs("torch.autograd:_get_sequence_nr")
_GraphPickler = GRAPH_CACHE.needs("torch.fx._graph_pickler:GraphPickler")
_PicklerOptions = GRAPH_CACHE.needs("torch.fx._graph_pickler:Options")
_FakeTensorMode = GRAPH_CACHE.needs("torch._subclasses.fake_tensor:FakeTensorMode")

# All of a node's `meta` that the passes read. Some of the rest cannot be pickled.
_NOTES = (
    "val",
    "stack_trace",
    "seq_nr",
    "is_gradient_acc",
    "unbacked_bindings",
    "recompute",
    "ascend_reusable",
)


def formula_of(node: Node) -> Hashable:
    """Equal for the nodes of a traced backward that one node of autograd's own graph gave."""
    trace = node.meta.get("stack_trace") or ""
    is_accumulation = node.meta.get("is_gradient_acc") or "Gradient addition node" in trace
    return node if is_accumulation else node.meta.get("seq_nr", node)


def passing_none(compiled: Callable[..., Sequence[object]]) -> Callable[..., Sequence[object]]:
    """`compiled`, whose backward is given None, and not zeros, for an output with no gradient.

    An AOTAutograd setting for `set_materialize_grads` would retire this.
    """

    def forward(*args: object) -> Sequence[object]:  # With `wraps`, an older Dynamo unwraps it.
        first = _next_node_number()
        outputs = compiled(*args)
        _stop_making_zeros([*outputs, *args], range(first, _next_node_number()))
        return outputs

    return forward if MISSING_GRADIENTS.is_available else compiled


@MISSING_GRADIENTS.or_else(lambda: None)
def _stop_making_zeros(tensors: Sequence[object], numbers: range) -> None:
    """Find the compiled node among those with these `numbers`, which the call has just made.

    It is most often an output's own, but lies behind a view, or behind an input that was changed.
    """
    if not numbers or _compiled_autograd.compiled_autograd_enabled:
        return  # Compiled autograd traces the backward as AOTAutograd made it.
    for tensor in tensors:
        pending = [getattr(tensor, "grad_fn", None)]
        for node in pending:
            if node is None or node._sequence_nr() not in numbers:
                continue
            if type(node).__name__ == "CompiledFunctionBackward":
                # A subclass's gradient is several tensors, which one None cannot stand for.
                has_subclasses = node._forward_cls.maybe_subclass_metadata is not None
                node.set_materialize_grads(has_subclasses)
                return
            pending += [earlier for earlier, _ in node.next_functions]


def pickled(module: GraphModule) -> bytes:
    """With its fake values and all that is known of its sizes."""
    options = _PicklerOptions(ops_filter=None, node_metadata_key_filter=_NOTES.__contains__)
    return _GraphPickler.dumps(module, options)


def unpickled(data: bytes) -> GraphModule:
    mode = _FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    return _GraphPickler.loads(data, mode)
