"""Moves to the CPU the operators that have no NPU kernel, and those named in `cpu_ops`.

torch_npu would copy each one's operands over and its results back. Here a result stays on the CPU
for the next such operator, through any views between them, and returns only if the NPU needs it.
"""

import functools

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..._common.notices import Cause, Reason
from ..._torch_private import OpOverload, tree_map_only
from ..._torch_private.operators import has_kernel
from ..graph import EAGER_REASON, Context, nodes
from ..graph.nodes import aten, fake_value, tensors_of
from . import quirks

NO_KERNEL = Cause.NO_NPU_KERNEL.because("it has no NPU kernel, so it runs on the CPU")
ASKED_FOR = Cause.CPU_OPS.because("it runs on the CPU because of cpu_ops")
_TRANSFER = Cause.TRANSFER.because("it moves a tensor to or from operators that run on the CPU")
_CPU = torch.device("cpu")
_ANY_DEVICE = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
_STRUCTURED = "CompositeExplicitAutogradNonFunctional"


def run(graph: Graph, context: Context) -> Graph:
    if not hasattr(torch, "npu"):
        return graph
    regions = _Regions(graph)
    names = []
    for node in list(graph.nodes):
        _restore_batch_norm(node)
        if reason := _why_on_cpu(node, context.options.cpu_ops):
            regions.move(node, reason)
            names.append(nodes.op_name(node))
    if names:
        listed = ", ".join(dict.fromkeys(names))
        context.record(f"moved {listed} to the CPU, with {regions.finish()} transfer(s)")
    return graph


def _restore_batch_norm(node: Node) -> None:
    """Tracing turns one with no running statistics into an overload that has no NPU kernel.

    Eager's own overload stays on the NPU. A kernel for the other in torch_npu would retire this.
    """
    if node.target is aten._native_batch_norm_legit.no_stats and nodes.is_on_npu(node):
        x, weight, bias, *settings = node.args
        node.target = aten.native_batch_norm.default
        node.args = (x, weight, bias, None, None, *settings)


def _why_on_cpu(node: Node, cpu_ops: tuple[str, ...]) -> Reason | None:
    if not isinstance(op := node.target, OpOverload):
        return None
    tensors = [x for value in (node, *node.all_input_nodes) for x in tensors_of(value)]
    if not any(x.device.type == "npu" for x in tensors) or not tensors_of(node):
        return None
    if not (_lacks_npu(op) or _is_listed(op, cpu_ops)):
        return None
    # A view has no work to move. torch_npu's own fallback knows how to write an argument back.
    if nodes.is_alias(node) or nodes.written_by(node) or node.kwargs.get("generator"):
        return None
    is_copy = op in (aten._to_copy.default, aten.copy.default)
    if is_copy and any(x.is_cpu for x in tensors):
        return None
    if any(x.layout != torch.strided or x.is_quantized for x in tensors):
        return None
    if _lacks_npu(op):
        return NO_KERNEL
    return ASKED_FOR if has_kernel(op, "CPU", _STRUCTURED, *_ANY_DEVICE) else None


def _lacks_npu(op: OpOverload) -> bool:
    if has_kernel(op, "PrivateUse1", "AutogradPrivateUse1", *_ANY_DEVICE):
        return False
    if not has_kernel(op, _STRUCTURED):
        return has_kernel(op, "CPU")
    # Such an operator allocates its result on any device, and then calls its `out` form.
    forms = [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]
    out_forms = list(filter(_takes_out, forms))
    on_npu = any(has_kernel(form, "PrivateUse1") for form in out_forms)
    on_cpu = any(has_kernel(form, "CPU") for form in out_forms)
    return on_cpu and not on_npu and torch.Tag.view_copy not in op.tags


def _takes_out(op: OpOverload) -> bool:
    return any(formal.is_out for formal in op._schema.arguments)


@functools.lru_cache(4096)
def _is_listed(op: OpOverload, cpu_ops: tuple[str, ...]) -> bool:
    """To name an operator names its gradient too. The reverse holds if the two are inseparable."""
    if str(op) in cpu_ops:
        return True
    family, is_gradient = _family(str(op.overloadpacket))
    is_inseparable = quirks.TABLE.get(str(op.overloadpacket), quirks.NONE).inseparable
    for name in cpu_ops:
        namespace, packet, *overload = name.split(".")
        listed_family, lists_gradient = _family(f"{namespace}.{packet}")
        if listed_family != family:
            continue
        covers_forward = not overload and (is_inseparable or not lists_gradient)
        if is_gradient or covers_forward:
            return True
    return False


def _family(name: str) -> tuple[str, bool]:
    """The name that a user knows an operator by, and whether this one is its gradient."""
    namespace, _, rest = name.partition(".")
    stem, backward, _ = rest.lstrip("_").removeprefix("native_").partition("_backward")
    for suffix in ("_forward", "_with_indices", "_dense"):
        stem = stem.removesuffix(suffix)
    return f"{namespace}.{stem}", bool(backward)


def _on_cpu(value: Tensor) -> Tensor:
    return value.new_empty_strided(value.shape, value.stride(), device=_CPU)


class _Regions:
    """The operators that have been moved to the CPU, and the transfers around them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.twins: dict[Node, Node] = {}  # For a value on the NPU, the same value on the CPU.
        self.returns: set[Node] = set()  # The transfers back to the NPU.
        self.transfers: list[Node] = []

    def move(self, node: Node, reason: Reason) -> None:
        """Run `node` on the CPU. Each of its results gets a transfer back, which may go unused."""
        on_cpu = functools.partial(self._twin, user=node)
        node.args, node.kwargs = map_arg((node.args, node.kwargs), on_cpu)
        self._convert_statistics(node)
        if "device" in node.kwargs:
            node.update_kwarg("device", _CPU)
        results = [node] if nodes.is_tensor(node) else list(node.users)
        for result in results:
            if nodes.is_tensor(result) and not fake_value(result).is_cpu:
                self._send_back(result)
        if not nodes.is_tensor(node):
            node.meta["val"] = tree_map_only(Tensor, _on_cpu, fake_value(node))
        node.meta[EAGER_REASON] = reason

    def _convert_statistics(self, node: Node) -> None:
        """A norm's gradient on the CPU wants them in the weight's type, not in the NPU's fp32."""
        if not (statistics := quirks.of(node).fp32_statistics):
            return
        formals = node.target._schema.arguments  # type: ignore[union-attr]
        given = dict(zip((formal.name for formal in formals), node.args))
        dtype = fake_value(given.get("weight") or node.args[0]).dtype
        for position, (name, value) in enumerate(given.items()):
            if name in statistics and isinstance(value, Node) and fake_value(value).dtype != dtype:
                cast = nodes.add_like(node, aten._to_copy.default, value, dtype=dtype)
                cast.meta.update({"val": fake_value(value).to(dtype), EAGER_REASON: _TRANSFER})
                node.update_arg(position, cast)

    def _send_back(self, result: Node) -> None:
        value = fake_value(result)
        # The CPU's type may not be the traced one. The NPU chooses its own for float64.
        dtype = {} if value.dtype == torch.float64 else {"dtype": value.dtype}
        back = self._transfer(result, device=value.device, **dtype)
        result.append(back)
        result.replace_all_uses_with(back, delete_user_cb=lambda user: user is not back)
        result.meta["val"] = _on_cpu(value)
        self.twins[back] = result
        self.returns.add(back)

    def _twin(self, value: Node, user: Node) -> Node:
        """`value` on the CPU. A view of what is there already is taken again, with no transfer."""
        if value in self.twins:
            return self.twins[value]
        if all(x.is_cpu for x in tensors_of(value)):
            return value
        is_view = nodes.is_alias(value) and not nodes.written_by(value)
        if is_view and nodes.storage_root(value) in self.returns:
            with self.graph.inserting_before(user):
                twin = self.graph.node_copy(value, lambda arg: self._twin(arg, user))
            twin.meta[EAGER_REASON] = _TRANSFER
        else:
            twin = self._transfer(value, device=_CPU)
            user.prepend(twin)
        twin.meta["val"] = tree_map_only(Tensor, _on_cpu, fake_value(value))
        self.twins[value] = twin
        return twin

    def _transfer(self, value: Node, **where: object) -> Node:
        transfer = nodes.add_like(value, aten._to_copy.default, value, **where)
        transfer.meta[EAGER_REASON] = _TRANSFER
        self.transfers.append(transfer)
        return transfer

    def finish(self) -> int:
        """Remove the transfers that nothing needs, and count the rest."""
        nodes.remove_unused(self.graph, [*filter(nodes.is_alias, self.twins), *self.transfers])
        return sum(not transfer._erased for transfer in self.transfers)
