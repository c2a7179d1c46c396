"""Reduces a softmax over many classes to statistics of each row, and has only those saved.

`head/` has the method. `simplify/head_slices.py` later cuts each half's walk into slices.
"""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._common.notices import VerificationError, warn_once
from ..graph import Context, nodes
from ..head import rewriting, sample
from ..head.region import Region, is_product, likely_bytes, reduced_dims, regions_of

# Returned logits are saved as a copy, which is quicker than to compute them again, up to this size.
_MOST_COPIED = 2**31  # Bytes.


def run(graph: Graph, context: Context) -> Graph:
    softmaxes = rewriting.find_softmaxes(graph, context)
    if not softmaxes:
        return graph
    description = f"reduced {len(softmaxes)} softmax(es) to statistics of each row"
    if _is_to_be_checked(softmaxes, context):
        try:
            if mismatch := sample.find_mismatch(graph, softmaxes, context):
                _refuse(mismatch, context)
                return graph
            description += ", checked on a sample"
        except sample.CannotSample:
            description += ", unchecked since no sample of it can run"
    rewriting.rewrite(graph, softmaxes)
    context.record(description)
    if context.phase == "joint":
        for region in regions_of(graph):
            _choose_what_is_saved(graph, region, context)
    return graph


def _is_to_be_checked(softmaxes: rewriting.Softmaxes, context: Context) -> bool:
    if context.options.verify is None:
        return any(map(nodes.is_on_npu, softmaxes))
    return context.options.verify != "off"


def _refuse(mismatch: str, context: Context) -> None:
    what = "the rewritten head and loss differ from eager"
    if context.options.strict:
        raise VerificationError(f"ascend backend: {what}: {mismatch}")
    warn_once(
        f"{what}, so they run as they were written, with more memory: {mismatch}. "
        "Please report this, with the code of your loss.",
        topic="head",
    )


def _choose_what_is_saved(joint: Graph, region: Region, context: Context) -> None:
    """The scores if they exist anyway, or are small. Otherwise nothing with an axis of classes."""
    backward = nodes.backward_of(joint)
    read_whole = []  # By the forward.
    for user, member in region.readers():
        if user not in backward and member not in backward and not reduced_dims(user):
            read_whole.append(member)
    in_memory = nodes.ancestors_within(read_whole, region.members)
    returned = nodes.returned_from(joint)
    if any(node in returned and _is_too_large_to_copy(node, context) for node in in_memory):
        in_memory = set()
    for node in region.members:
        if node in backward or node in in_memory:
            continue
        if not is_product(node) or region.is_large(node, context.shapes):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _is_too_large_to_copy(node: Node, context: Context) -> bool:
    return is_product(node) and likely_bytes(node, 1, context.shapes) > _MOST_COPIED
