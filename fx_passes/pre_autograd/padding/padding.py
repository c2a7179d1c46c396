"""The pass: it packs what the analysis allows, or says why the padding is computed."""

from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from ...._torch_private import layers, real_tensors
from ...graph import Context, nodes
from ...graph.scopes import Scopes
from . import live_rows
from .analysis import BODY, Analysis, analyse, grid_in
from .attentions import Visibility
from .live_rows import LiveRows
from .packing import Packer
from .row_inputs import RowInputs
from .row_wise import kind_of

REFUSAL = "not skipped, since"  # How `explain` begins to say why.

_MOST_MASKS = 8  # Each is made and read before every call.
# With no attention mask to read anyway, packing makes the host wait for the device. That is done
# only if at most this share of the first batch's rows is live.
_WORTH_A_WAIT = 15 / 16


def run(graph: Graph, context: Context) -> Graph:
    scopes = Scopes(graph, context.attributes)
    grid = grid_in(scopes)
    if grid is None:
        return graph
    results_may_be_zeros = context.options.skip_padding and context.is_whole
    analysis = analyse(scopes, grid, results_may_be_zeros)
    visibilities, visibility_numbers = _distinct_visibilities(analysis)

    obstacle = _obstacle(analysis, len(visibilities), context)
    refusal = obstacle or _why_not_the_body(analysis, context)
    if step := live_rows.current_step.get():  # The graph is a block: all of it is packed, or none.
        refusal = refusal or _why_not_as_a_block(analysis, graph)
        step.refusal = refusal
        obstacle = refusal
    if refusal and (context.options.skip_padding or analysis.has_padding_masks()):
        context.record(f"{REFUSAL} {refusal}")
    if obstacle or not analysis.stages:
        return graph

    has_padded_results = any(need.is_result for need in analysis.conditions(BODY))
    reads_masks = analysis.packs_body or has_padded_results
    finder = LiveRows(analysis, visibilities if reads_masks else [])
    waits_anyway = analysis.packs_body and analysis.has_padding_masks()
    if waits_anyway or _has_rows_to_skip(finder, context):
        _pack(graph, analysis, visibility_numbers, finder, context)
    return graph


def _pack(
    graph: Graph,
    analysis: Analysis,
    visibility_numbers: dict[Node, int],
    finder: LiveRows,
    context: Context,
) -> None:
    any_fake = nodes.tensors_of(next(iter(analysis.stages)))[0]
    inputs = RowInputs(graph, analysis.grid, context.shapes, any_fake)
    packer = Packer(analysis, visibility_numbers, inputs, context)
    packer.add_twins()
    finder.supply(inputs.nodes, analysis.known)
    packer.retire_originals()
    context.live_rows = finder
    context.record(_description(analysis))


def _distinct_visibilities(analysis: Analysis) -> tuple[list[Visibility], dict[Node, int]]:
    """The different masks of the attentions, and for each attention the position of its own."""

    def number_of(mask: object) -> int | None:
        return analysis.known.value_number(mask) if isinstance(mask, Node) else None

    distinct: list[Visibility] = []
    position_by_key: dict[Hashable, int] = {}
    positions = {}
    for node, attention in analysis.attentions.items():
        band, mask, padding_mask = attention.visibility
        key = band, number_of(mask), number_of(padding_mask)
        if key not in position_by_key:
            position_by_key[key] = len(distinct)
            distinct.append(attention.visibility)
        positions[node] = position_by_key[key]
    return distinct, positions


def _has_rows_to_skip(finder: LiveRows, context: Context) -> bool:
    """Whether the batch that is being compiled has enough dead rows to repay a wait."""
    inputs = [x.node.hint if isinstance(x, torch.SymInt) else x for x in context.inputs]
    if not inputs or any(map(layers.is_fake, inputs)):
        return False
    with real_tensors():
        return finder.share_of(inputs) <= _WORTH_A_WAIT


def _description(analysis: Analysis) -> str:
    if not analysis.packs_body:
        return "the head runs on the rows that the loss needs"
    count = len(analysis.attentions)
    description = f"all row-wise work and {count} attention(s) run on the live rows alone"
    if padded := [x for x in analysis.attentions.values() if not x.can_be_packed]:
        description += f", but {len(padded)} of those on the padded batch"
    return description


# Why not


def _obstacle(analysis: Analysis, mask_count: int, context: Context) -> str | None:
    """What keeps even the head from being packed."""
    if context.options.replay:
        return "a replay needs fixed sizes"
    devices = {x.device.type for node in analysis.stages for x in nodes.tensors_of(node)}
    if not devices <= {"cpu", "npu"}:
        return "the batch is on neither the CPU nor an NPU"
    if mask_count > _MOST_MASKS:
        return f"the attentions have more than {_MOST_MASKS} different masks"
    known = analysis.known
    has_sizes = known.symbols.can_evaluate(analysis.grid.batch * analysis.grid.length)
    if not (has_sizes and known.has(analysis.windows(), analysis.output)):
        return "the batch's shape is not known before the graph runs"
    return None


def _why_not_the_body(analysis: Analysis, context: Context) -> str | None:
    if analysis.packs_body:
        return None
    if analysis.refusals:
        node, why = next(iter(analysis.refusals.items()))
        return f"the attention{_at(node)} {why}"
    if not analysis.attentions:
        return "the graph has no scaled_dot_product_attention or flash attention"
    readers = [x for node in analysis.attentions for x in analysis.readers_of_all_rows(node)]
    if not readers:
        return "nothing depends on an attention's result"
    if readers[-1] is not analysis.output:
        return _may_mix(readers[-1])
    if not context.options.skip_padding:
        return "the graph returns results at padded positions, which skip_padding lets be zeros"
    if not context.is_whole:
        return "the graph is only a part of the compiled function, and the rest may read padding"
    if not analysis.has_padding_masks():
        return "no attention mask says which positions are padding"
    return "a result shares its memory with another, or with an input"


def _why_not_as_a_block(analysis: Analysis, graph: Graph) -> str | None:
    """The block before leaves zeros at the dead rows of this one's input. Nothing may read them."""
    for node in graph.find_nodes(op="placeholder"):
        for need in analysis.needs[node]:
            if not need.is_result:
                return _may_mix(need.reader)
    return None


def _may_mix(node: Node) -> str:
    if node.op == "output":
        return "an input is returned as it is"
    return f"{kind_of(node) or nodes.op_name(node)}{_at(node)} may read padded positions"


def _at(node: Node) -> str:
    """The words " at file:line", if the node's source is known."""
    line = nodes.source_line(node)
    return f" at {line.partition(': ')[0]}" if line else ""
