"""Where an operator on the NPU is not what its schema, its tags or its fake kernel say."""

import operator
from dataclasses import dataclass

from torch.fx import Graph, Node

from ...kernels.notices import Cause
from ..graph import EAGER_REASON, leave_in_eager, nodes
from ..lowering.rules import VIEWS, is_listed, rule_for


@dataclass(frozen=True)
class Quirk:
    # These results have another shape, type or layout than tracing gives them.
    untraced_results: tuple[int, ...] = ()
    # Why no kernel may compute it.
    stays_eager: str | None = None
    # It draws random numbers unless the argument of this name has this value, whatever its tags.
    draws_unless: tuple[str, float] | None = None
    # When it draws, it passes its seed to its gradient through the host.
    seed_on_host: bool = False
    # It is meant to be given some tensors on the CPU, such as lengths.
    takes_host_tensors: bool = False
    # What it saves differs between devices, so its gradient must run where it does.
    inseparable: bool = False
    # These arguments are fp32 on the NPU, and in the weight's type on the CPU.
    fp32_statistics: tuple[str, ...] = ()


NONE = Quirk()
_KEEPS_ALL = ("keep_prob", 1.0)
_VERSIONS = ("", "_v2", "_v3")
_MASKING = Quirk(untraced_results=(1,), inseparable=True)
_INSEPARABLE = Quirk(inseparable=True)
_ATTENTION = Quirk((1, 2, 3, 4, 5), None, _KEEPS_ALL, seed_on_host=True, takes_host_tensors=True)
_ATTENTION_GRADIENT = Quirk(seed_on_host=True, takes_host_tensors=True)

# By name, since torch_npu's operators may not exist.
TABLE: dict[str, Quirk] = {
    **dict.fromkeys(("aten.native_dropout", "npu._npu_dropout"), _MASKING),
    **dict.fromkeys(("npu._dropout_with_byte_mask", "npu.npu_dropout_do_mask"), _MASKING),
    **dict.fromkeys(("aten.max_pool2d_with_indices", "aten.log_sigmoid_forward"), _MASKING),
    **dict.fromkeys(("aten.adaptive_max_pool2d", "aten.adaptive_max_pool3d"), _INSEPARABLE),
    **dict.fromkeys(("aten.max_pool3d_with_indices", "aten.native_layer_norm"), _INSEPARABLE),
    **dict.fromkeys(("aten._ctc_loss", "aten._embedding_bag"), _INSEPARABLE),
    "aten.native_dropout_backward": Quirk(stays_eager="torch_npu packs the dropout mask into bits"),
    "npu.npu_dropout_with_add_softmax": Quirk(untraced_results=(0,)),
    **{f"npu.npu_fusion_attention{version}": _ATTENTION for version in _VERSIONS},
    **{f"npu.npu_fusion_attention_grad{version}": _ATTENTION_GRADIENT for version in _VERSIONS},
    **dict.fromkeys(("ascend.fusion_attention", "ascend.fusion_attention_dropout"), _ATTENTION),
    "ascend.fusion_attention_grad": _ATTENTION_GRADIENT,
    "npu.npu_fused_attention_score": Quirk(draws_unless=_KEEPS_ALL),
    "npu.npu_fused_attention_score_fwd": Quirk(untraced_results=(2,), draws_unless=_KEEPS_ALL),
    "npu.npu_cross_entropy_loss": Quirk(untraced_results=(0, 1, 2, 3)),
    "aten.native_layer_norm_backward": Quirk(fp32_statistics=("mean", "rstd")),
    "aten.native_group_norm_backward": Quirk(fp32_statistics=("mean", "rstd")),
    "aten.native_batch_norm_backward": Quirk(fp32_statistics=("save_mean", "save_invstd")),
}


def of(node: Node) -> Quirk:
    return TABLE.get(nodes.op_name(node), NONE)


def draws(node: Node) -> bool:
    """Whether this call takes numbers from a generator. A tag cannot depend on the arguments."""
    if (unless := of(node).draws_unless) is None:
        return nodes.is_random(node)
    return _given(node, unless[0]) != unless[1]


def needs_seed_on_host(node: Node) -> bool:
    return of(node).seed_on_host and _given(node, _KEEPS_ALL[0]) != _KEEPS_ALL[1]


def _given(node: Node, name: str) -> object:
    formals = node.target._schema.arguments  # type: ignore[union-attr]
    at = [formal.name for formal in formals].index(name)
    return nodes.argument(node, at, name, formals[at].default_value)


def is_untraced(result: Node) -> bool:
    """Whether torch_npu does not make this result the way that it was traced."""
    maker = result.args[0] if result.target is operator.getitem else None
    return isinstance(maker, Node) and result.args[1] in of(maker).untraced_results


def keep_out_of_kernels(graph: Graph) -> None:
    """Mark the operators that a kernel would get wrong, since it trusts what was traced."""
    untraced: dict[Node, str] = {}  # Results and their views, each with its maker's name.
    for node in graph.nodes:
        makers = [untraced[arg] for arg in node.all_input_nodes if arg in untraced]
        if not makers and is_untraced(node) and nodes.is_on_npu(node):
            untraced[node] = nodes.op_name(node.args[0])
        elif makers and (node.target is operator.getitem or is_listed(node.target, VIEWS)):
            untraced[node] = makers[0]
        elif rule_for(node.target) and EAGER_REASON not in node.meta:
            if of(node).stays_eager and nodes.is_on_npu(node):
                leave_in_eager(node, str(of(node).stays_eager), Cause.UNSUPPORTED)
            elif makers:
                why = f"the real result of {makers[0]} is not laid out as it was traced"
                leave_in_eager(node, why, Cause.UNSUPPORTED)
