"""The pass: it packs what the analysis allows, or says why the padding is computed."""

from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from ...._torch_private import layers, real_tensors
from ...graph import Context, nodes
from ...graph.scopes import Scopes
from . import live_rows
from .analysis import BODY, Analysis, analyse, grid_in, has_masks
from .attentions import Sight
from .live_rows import LiveRows
from .packing import Packer
from .row_inputs import RowInputs
from .row_wise import kind_of

REFUSAL = "not skipped, since"  # How `explain` begins to say why.

_MOST_MASKS = 8  # Each is made and read before every call.
# With no attention mask, packing adds a wait. So the first batch must have at most this share live.
_WORTH_A_WAIT = 15 / 16


def run(graph: Graph, context: Context) -> Graph:
    scopes = Scopes(graph, context.attributes)
    grid = grid_in(scopes)
    if grid is None:
        return graph
    analysis = analyse(scopes, grid, context.options.skip_padding and context.is_whole)
    sights, numbers = _distinct_sights(analysis)
    step = live_rows.current_step.get()
    obstacle = _obstacle(analysis, len(sights), scopes, context)
    packs_body = not obstacle and BODY in analysis.stages.values()
    refusal = None if packs_body else obstacle or _why_not_the_body(analysis, scopes, context)
    if step and packs_body and (mixer := _mixing_inputs(analysis, graph)):
        obstacle = refusal = _may_mix(mixer)
    if step:
        step.refusal = refusal
    if refusal and (context.options.skip_padding or has_masks(analysis)):
        context.record(f"{REFUSAL} {refusal}")
    if obstacle or not analysis.stages or (step and refusal):
        return graph

    reads_masks = packs_body or any(need.is_result for need in analysis.conditions(BODY))
    finder = LiveRows(analysis, sights if reads_masks else [])
    if not (packs_body and has_masks(analysis)) and not _has_rows_to_skip(finder, context):
        return graph
    like = nodes.tensors_of(next(iter(analysis.stages)))[0]
    inputs = RowInputs(graph, grid, context.shapes, like)
    packer = Packer(analysis, numbers, inputs, scopes, context)
    packer.add_twins()
    finder.supply(inputs.nodes, analysis.known)
    packer.retire_originals()
    context.live_rows = finder
    context.record(_description(analysis, packs_body))
    return graph


def _distinct_sights(analysis: Analysis) -> tuple[list[Sight], dict[Node, int]]:
    """And for each attention, the number of its own."""
    firsts: dict[Hashable, int] = {}
    sights: list[Sight] = []
    numbers = {}
    for node, found in analysis.attentions.items():
        band, *masks = found.sight
        form = band, *(analysis.known.form_of(x) if isinstance(x, Node) else None for x in masks)
        numbers[node] = firsts.setdefault(form, len(firsts))
        if numbers[node] == len(sights):
            sights.append(found.sight)
    return sights, numbers


def _has_rows_to_skip(finder: LiveRows, context: Context) -> bool:
    inputs = [x.node.hint if isinstance(x, torch.SymInt) else x for x in context.inputs]
    if not inputs or any(map(layers.is_fake, inputs)):
        return False
    with real_tensors():
        return finder.share_of(inputs) <= _WORTH_A_WAIT


def _description(analysis: Analysis, packs_body: bool) -> str:
    if not packs_body:
        return "the head runs on the rows that the loss needs"
    count = len(analysis.attentions)
    padded = sum(found.scale is None for found in analysis.attentions.values())
    but = f", but {padded} of those on the padded batch" if padded else ""
    return f"all row-wise work and {count} attention(s) run on the live rows alone{but}"


# Why not


def _obstacle(analysis: Analysis, masks: int, scopes: Scopes, context: Context) -> str | None:
    """What keeps even the head from being packed."""
    if context.options.replay:
        return "a replay needs fixed sizes"
    devices = {x.device.type for node in analysis.stages for x in nodes.tensors_of(node)}
    if not devices <= {"cpu", "npu"}:
        return "the batch is on neither the CPU nor an NPU"
    if masks > _MOST_MASKS:
        return f"the attentions have more than {_MOST_MASKS} different masks"
    symbols = analysis.known.symbols
    has_sizes = symbols.can_evaluate(analysis.grid.batch * analysis.grid.length)
    if not (has_sizes and analysis.known.has(analysis.windows(), scopes.nodes[-1])):
        return "the batch's shape is not known before the graph runs"
    return None


def _why_not_the_body(analysis: Analysis, scopes: Scopes, context: Context) -> str:
    for node, why in analysis.refusals.items():
        return f"the attention{_at(node)} {why}"
    if not analysis.attentions:
        return "the graph has no scaled_dot_product_attention or flash attention"
    needers = [by for node in analysis.attentions for by in analysis.needing_everything(node)]
    if not needers:
        return "nothing depends on an attention's result"
    if needers[-1] is not scopes.nodes[-1]:
        return _may_mix(needers[-1])
    if not context.options.skip_padding:
        return "the graph returns results at padded positions, which skip_padding lets be zeros"
    if not context.is_whole:
        return "the graph is only a part of the compiled function, and the rest may read padding"
    if not has_masks(analysis):
        return "no attention mask says which positions are padding"
    return "a result shares its memory with another, or with an input"


def _mixing_inputs(analysis: Analysis, graph: Graph) -> Node | None:
    """A block's input is zeros at its dead rows, so nothing may read those."""
    inputs = graph.find_nodes(op="placeholder")
    needs = (need for node in inputs for need in analysis.needs[node])
    return next((need.by for need in needs if not need.is_result), None)


def _may_mix(node: Node) -> str:
    if node.op == "output":
        return "an input is returned as it is"
    return f"{kind_of(node) or nodes.op_name(node)}{_at(node)} may read padded positions"


def _at(node: Node) -> str:
    line = nodes.source_line(node)
    return f" at {line.partition(': ')[0]}" if line else ""
