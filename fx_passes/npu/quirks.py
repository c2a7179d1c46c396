"""Where an operator on the NPU is not what its schema, its tags or its fake kernel say.

A row can go when the oldest supported torch_npu describes that operator as it runs.
"""

import operator
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from ..._common.notices import Cause
from ..graph import EAGER_REASON, leave_in_eager, nodes
from ..lowering.rules import VIEWS, is_listed, rule_for


@dataclass(frozen=True)
class Quirk:
    # These results have another shape, type or layout than tracing gives them.
    untraced_results: tuple[int, ...] = ()
    # Why no kernel may compute it.
    stays_eager: str | None = None
    # It is random unless the argument of this name has this value, whatever its tags say.
    random_unless: tuple[str, float] | None = None
    # When it is random, it passes its seed to its gradient through the host.
    seed_on_host: bool = False
    # Unless it is given `sync=True`, it makes a second stream wait, and never rejoins that stream.
    forks_stream: bool = False
    # It is meant to be given some tensors on the CPU, such as lengths.
    takes_host_tensors: bool = False
    # What it saves differs between devices, so its gradient must run where it does.
    inseparable: bool = False
    # These arguments are fp32 on the NPU, and in the weight's type on the CPU.
    fp32_statistics: tuple[str, ...] = ()


NONE = Quirk()
_KEEPS_ALL = ("keep_prob", 1.0)
_INSEPARABLE = Quirk(inseparable=True)
# Its second result is a mask or indices, in a form of the device's own.
_SAVES_A_MASK = Quirk(untraced_results=(1,), inseparable=True)
_ATTENTION = Quirk(
    untraced_results=(1, 2, 3, 4, 5),
    random_unless=_KEEPS_ALL,
    seed_on_host=True,
    takes_host_tensors=True,
)
_ATTENTION_GRADIENT = Quirk(seed_on_host=True, takes_host_tensors=True)
_OLDER_ATTENTION = replace(_ATTENTION, forks_stream=True)
_OLDER_GRADIENT = replace(_ATTENTION_GRADIENT, forks_stream=True)

# By name, since torch_npu's operators may not exist.
TABLE: dict[str, Quirk] = {
    # Dropout
    "aten.native_dropout": _SAVES_A_MASK,
    "aten.native_dropout_backward": Quirk(stays_eager="torch_npu packs the dropout mask into bits"),
    "npu._npu_dropout": _SAVES_A_MASK,
    "npu._dropout_with_byte_mask": _SAVES_A_MASK,
    "npu.npu_dropout_do_mask": _SAVES_A_MASK,
    "npu.npu_dropout_with_add_softmax": Quirk(untraced_results=(0,)),
    # Pooling
    "aten.max_pool2d_with_indices": _SAVES_A_MASK,
    "aten.max_pool3d_with_indices": _INSEPARABLE,
    "aten.adaptive_max_pool2d": _INSEPARABLE,
    "aten.adaptive_max_pool3d": _INSEPARABLE,
    # Norms
    "aten.native_layer_norm": _INSEPARABLE,
    "aten.native_layer_norm_backward": Quirk(fp32_statistics=("mean", "rstd")),
    "aten.native_group_norm_backward": Quirk(fp32_statistics=("mean", "rstd")),
    "aten.native_batch_norm_backward": Quirk(fp32_statistics=("save_mean", "save_invstd")),
    # Attention
    "npu.npu_fusion_attention": _OLDER_ATTENTION,
    "npu.npu_fusion_attention_v2": _OLDER_ATTENTION,
    "npu.npu_fusion_attention_v3": _ATTENTION,
    "npu.npu_fusion_attention_grad": _OLDER_GRADIENT,
    "npu.npu_fusion_attention_grad_v2": _OLDER_GRADIENT,
    "npu.npu_fusion_attention_grad_v3": _ATTENTION_GRADIENT,
    "ascend.fusion_attention": _ATTENTION,
    "ascend.fusion_attention_dropout": _ATTENTION,
    "ascend.fusion_attention_grad": _ATTENTION_GRADIENT,
    "npu.npu_fused_attention_score": Quirk(random_unless=_KEEPS_ALL),
    "npu.npu_fused_attention_score_fwd": Quirk(untraced_results=(2,), random_unless=_KEEPS_ALL),
    # Others
    "aten.log_sigmoid_forward": _SAVES_A_MASK,
    "aten._ctc_loss": _INSEPARABLE,
    "aten._embedding_bag": _INSEPARABLE,
    "npu.npu_cross_entropy_loss": Quirk(untraced_results=(0, 1, 2, 3)),
}


def of(node: Node) -> Quirk:
    return TABLE.get(nodes.op_name(node), NONE)


def draws_random_numbers(node: Node) -> bool:
    """Whether this call takes numbers from a generator. A tag cannot depend on the arguments."""
    unless = of(node).random_unless
    if unless is None:
        return nodes.is_random(node)
    return not _is_given(node, *unless)


def needs_seed_on_host(node: Node) -> bool:
    return of(node).seed_on_host and not _is_given(node, *_KEEPS_ALL)


def leaves_a_stream_waiting(node: Node) -> bool:
    """CANN refuses to end a capture of such a call."""
    return of(node).forks_stream and not _is_given(node, "sync", True)


def _is_given(node: Node, name: str, value: object) -> bool:
    """Whether the argument of that name has that value, perhaps by default."""
    formals = node.target._schema.arguments  # type: ignore[union-attr]
    position = [formal.name for formal in formals].index(name)
    given = nodes.argument(node, position, name, default=formals[position].default_value)
    return bool(given == value)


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
