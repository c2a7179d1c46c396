"""Decides which nodes run on packed rows, and on which rows.

Forwards, the rows are followed from any hidden state through the operators that keep them apart.
Backwards, each node learns which of its rows are *needed*: a loss needs those with a label, and an
operator with no rule needs all. A node is packed unless all of its rows are needed.

Packed nodes form *stages*, each with its own rows. The *body* holds the attentions, and so also the
rows that needed rows attend to. The head and what follows it hold only the needed ones:

    tokens   p p p a a . .      a prompt, an answer, and padding
    body     x x x x . . .      the last token predicts nothing
    head     . . x x . . .      only the answer has labels

After the head, a stage is named by a window, such as `[:, :-1]`, and has all needed rows within it.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from ...._torch_private import StorageWeakRef
from ...graph import match, nodes
from ...graph.nodes import fake_value, is_tensor, shape_of
from ...graph.scopes import Scopes, is_plain, readers
from ...head.rewriting import MANY_CLASSES
from . import attentions
from .attentions import Attention
from .axes import Axes, Grid, Window
from .conditions import Condition, Everything, Need, condition_on
from .known import Known
from .row_wise import (
    LOSSES,
    PRODUCTS,
    RowWise,
    is_one_of_several,
    kind_of,
    rule_for,
    value_operands,
)

Stage = Window | None
BODY: Stage = None


@dataclass
class Analysis:
    grid: Grid
    known: Known
    before_attention: set[Node]  # The attentions, and all that they are computed from.
    axes: dict[Node, Axes] = field(default_factory=dict)  # Wherever the rows could be followed.
    rules: dict[Node, RowWise] = field(default_factory=dict)
    # For a node that only hands on another's value, as across a checkpoint's edge: that other.
    origins: dict[Node, Node] = field(default_factory=dict)
    attentions: dict[Node, Attention] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)  # For the other attentions: why.
    needs: dict[Node, Need] = field(default_factory=lambda: defaultdict(frozenset))
    stages: dict[Node, Stage] = field(default_factory=dict)  # Of the nodes that are packed.

    def needing_everything(self, node: Node) -> list[Node]:
        return [need.by for need in self.needs[node] if isinstance(need, Everything)]

    def windows_of(self, node: Node) -> set[Window]:
        """Those of its result and of the operands whose rows it reads."""
        found = [self.axes[node]] if node in self.axes else []
        if node in self.rules:
            found += self.rules[node].operands.values()
        return {axes.window for axes in found}

    def windows(self) -> list[Window]:
        """All whose bounds it takes to find a batch's live rows, and to gather them."""
        found = {condition.axes.window for condition in self.conditions(BODY)}
        for node in self.stages:
            found |= self.windows_of(node)
        return list(found)

    def conditions(self, stage: Stage) -> list[Condition]:
        """The stage's rows are those that any of these needs."""
        # The body has the rows of every later stage too.
        packed = [node for node, at in self.stages.items() if stage is BODY or at is not BODY]
        needs = {self.needs[node] for node in packed}
        found = {x for need in needs for x in need if isinstance(x, Condition)}
        return [x for x in found if stage is None or x.axes.window[: len(stage)] == stage]


def grid_in(scopes: Scopes) -> Grid | None:
    """That of the first attention, or else of the head."""
    grid = next(filter(None, map(attentions.grid_of, scopes.nodes)), None)
    if grid is None and (heads := [node for node in scopes.nodes if _is_wide_product(node)]):
        leading = shape_of(heads[-1])[:-1]
        if len(leading) in (1, 2):
            grid = Grid(1, *leading, is_flat=True) if len(leading) == 1 else Grid(*leading)
    return grid if grid and grid.length not in (0, 1) and grid.batch != 0 else None


def analyse(scopes: Scopes, grid: Grid, results_may_be_zeros: bool) -> Analysis:
    """With `results_may_be_zeros`, the graph's outputs are not needed at padded positions."""
    before_attention = _ancestors(filter(attentions.grid_of, scopes.nodes), scopes)
    analysis = Analysis(grid, Known(scopes, grid), before_attention)
    for node in scopes.nodes:
        _follow_rows(node, analysis, scopes)
    results_may_be_zeros &= has_masks(analysis)
    for node in reversed(scopes.nodes):
        if node is scopes.nodes[-1]:
            _need_results(node, analysis, results_may_be_zeros)
        else:
            _need_operands(node, analysis, scopes)
    _choose_stages(analysis, scopes)
    return analysis


def has_masks(analysis: Analysis) -> bool:
    """Whether each attention has a mask that comes with the batch, and so tells what is padding."""
    masks = {found.sight.source for found in analysis.attentions.values()}
    depends_on_data = analysis.known.depends_on_data
    return bool(masks) and all(isinstance(x, Node) and depends_on_data(x) for x in masks)


# Forwards


def _follow_rows(node: Node, analysis: Analysis, scopes: Scopes) -> None:
    origin = _origin_of(node, scopes)
    if origin in analysis.axes:
        analysis.origins[node] = origin
        analysis.axes[node] = analysis.axes[origin]
        return
    rule = _rule_of(node, analysis, scopes)
    if rule and _is_undisturbed(node, rule, scopes):
        analysis.rules[node] = rule
        if rule.axes:
            analysis.axes[node] = rule.axes
        return
    if analysis.attentions.pop(node, None):
        analysis.refusals[node] = "has an operand that is changed in place"
    may_be_hidden = _may_be_a_hidden_state(node, analysis, scopes)
    if may_be_hidden and (axes := analysis.grid.axes_of(shape_of(node))):
        analysis.axes[node] = axes


def _origin_of(node: Node, scopes: Scopes) -> Node | None:
    if node.op == "placeholder":
        return scopes.argument_for(node)
    if not is_one_of_several(node):
        return None
    several = node.all_input_nodes[0]
    return scopes.result_of(node) if scopes.is_checkpoint(several) else several


def _ancestors(start: Iterable[Node], scopes: Scopes) -> set[Node]:
    """`start`, and all that it is computed from, inside and outside checkpoints."""

    def operands(node: Node) -> list[Node]:
        origin = _origin_of(node, scopes)
        return [origin] if origin else node.all_input_nodes

    return nodes.reached(start, operands)


def _rule_of(node: Node, analysis: Analysis, scopes: Scopes) -> RowWise | None:
    grid = analysis.grid
    if attentions.grid_of(node) == grid:
        found = attentions.attention_in(node, grid, scopes, analysis.known)
        if isinstance(found, str):
            analysis.refusals[node] = found
            return None
        analysis.attentions[node] = found
        operands = {x.node: attentions.axes_of(x, grid) for x in found.operands}
        return RowWise(attentions.axes_of(found.operands[0], grid), operands)
    if not node.op.startswith("call"):
        return None
    source = next((x for x in value_operands(node) if x in analysis.axes), None)
    if source is None:
        return None
    rule = rule_for(node, source, analysis.axes[source], grid)
    # The body has no windows. Work inside one would be left to run on the zeros of dead rows.
    if rule and rule.axes and rule.axes.window and node in analysis.before_attention:
        return None
    return rule


def _is_undisturbed(node: Node, rule: RowWise, scopes: Scopes) -> bool:
    """Packing makes copies, so a write must not be meant for anyone who reads the original."""
    if not all(map(is_plain, value_operands(node))):
        return False
    if match.is_in_place(node) and not _is_unshared(node.all_input_nodes[0]):
        return False
    return all(scopes.is_settled(x, since=node) or _is_unshared(x) for x in rule.operands)


def _is_unshared(node: Node) -> bool:
    """Whether its memory was made in this graph, and is reached only through its one reader."""
    is_new = is_plain(node) and node.op.startswith("call") and not is_one_of_several(node)
    if not is_new or len(readers(node)) != 1:
        return False
    viewed = [x for x in node.all_input_nodes if is_plain(x) and _storage(x) == _storage(node)]
    return all(map(_is_unshared, viewed))


def _storage(value: object) -> object:
    return StorageWeakRef(fake_value(value).untyped_storage()) if is_plain(value) else None


def _may_be_a_hidden_state(node: Node, analysis: Analysis, scopes: Scopes) -> bool:
    if not (is_plain(node) and shape_of(node) and fake_value(node).is_floating_point()):
        return False
    return scopes.argument_for(node) is None and not analysis.known.has(node, node.next)


# Backwards


def _need_results(output: Node, analysis: Analysis, may_be_zeros: bool) -> None:
    inputs = output.graph.find_nodes(op="placeholder")
    holders = Counter(map(_storage, {*output.all_input_nodes, *inputs}))
    for result in output.all_input_nodes:
        if result in analysis.axes:
            # Unpacking gives a new tensor, so it must have shared its memory with none.
            is_alone = holders[_storage(result)] == 1 and result not in inputs
            is_spared = may_be_zeros and is_alone
            need = Condition(output, analysis.axes[result]) if is_spared else Everything(output)
            analysis.needs[result] |= {need}


def _need_operands(node: Node, analysis: Analysis, scopes: Scopes) -> None:
    if node in analysis.origins:
        analysis.needs[analysis.origins[node]] |= analysis.needs[node]
        return
    if node.op == "output" or scopes.is_checkpoint(node):
        return
    rule = analysis.rules.get(node)
    if rule and rule.axes is None:
        analysis.needs[node] = frozenset([Everything(node)])
    need = analysis.needs[node]
    needs_all = rule is None or bool(analysis.needing_everything(node))
    for operand in value_operands(node):
        axes = analysis.axes.get(operand)
        if axes is None or _is_repeated_head(operand, node, analysis):
            continue
        condition = None
        if needs_all:
            condition = condition_on(operand, axes, node, rule, analysis.known)
        if condition and kind_of(node) in LOSSES:
            # It gives 0 for a row with no label, as unpacking does, so it can be packed itself.
            need = frozenset([condition, *(x for x in need if isinstance(x, Condition))])
            analysis.needs[node] = need
        if condition and kind_of(node) not in LOSSES:
            analysis.needs[operand] |= {condition}
        elif rule and rule.operands.get(operand) == axes:
            analysis.needs[operand] |= _in_brief(need)
        else:
            analysis.needs[operand] |= {Everything(node)}
    if found := analysis.attentions.get(node):
        for operand in set(analysis.rules[node].operands) - set(value_operands(node)):
            is_followed = analysis.axes.get(operand) == analysis.rules[node].operands[operand]
            analysis.needs[operand] |= _in_brief(need) if is_followed else {Everything(found.node)}


def _is_repeated_head(operand: Node, node: Node, analysis: Analysis) -> bool:
    """Whether a packed attention will read its key or value from before they are repeated."""
    if node not in analysis.attentions or analysis.needing_everything(node):
        return False
    return operand not in analysis.rules[node].operands


def _in_brief(need: Need) -> Need:
    """One reason to need all the rows is enough, and it is kept for `explain`."""
    reasons = [x for x in need if isinstance(x, Everything)]
    return frozenset([min(reasons, key=lambda x: x.by.name)]) if reasons else need


# The stages


def _choose_stages(analysis: Analysis, scopes: Scopes) -> None:
    def can_be_packed(node: Node) -> bool:
        return bool(analysis.needs[node]) and not analysis.needing_everything(node)

    packs_body = bool(analysis.attentions) and not analysis.refusals
    packs_body &= all(map(can_be_packed, analysis.attentions))
    heads = _heads(scopes)
    for node in filter(lambda x: x in analysis.rules or x in analysis.origins, scopes.nodes):
        origin = analysis.origins.get(node)
        if origin and node.op != "placeholder":
            if origin in analysis.stages:
                analysis.stages[node] = analysis.stages[origin]
            continue
        if not can_be_packed(node):
            continue
        conditions = [x for x in analysis.needs[node] if isinstance(x, Condition)]
        operands = [origin] if origin else analysis.rules[node].operands
        follows_head = any(analysis.stages.get(x, BODY) is not BODY for x in operands)
        # Returned logits have about the body's rows, so they need no stage of their own.
        is_head = node in heads and all(x.test for x in conditions)
        has_window = any(analysis.windows_of(node))
        if node not in analysis.before_attention and (is_head or follows_head or has_window):
            analysis.stages[node] = _window_around([x.axes.window for x in conditions])
        elif packs_body:
            analysis.stages[node] = BODY
    if not packs_body and heads.isdisjoint(analysis.stages):
        analysis.stages.clear()


def _window_around(windows: list[Window]) -> Window:
    """The slices with which all of them begin."""
    shared = itertools.takewhile(lambda slices: len(set(slices)) == 1, zip(*windows))
    return tuple(slices[0] for slices in shared)


def _is_wide_product(node: Node) -> bool:
    """Whether it gives many more classes than it is given features."""
    if kind_of(node) not in PRODUCTS or not is_tensor(node) or len(shape_of(node)) < 2:
        return False
    position = 1 if kind_of(node) == "addmm" else 0  # That has its bias first.
    features = node.args[position] if node.args else None
    if not is_tensor(features):
        return False
    sizes = shape_of(features)[-1], shape_of(node)[-1]
    are_fixed = all(isinstance(size, int) for size in sizes)
    return are_fixed and sizes[1] >= max(MANY_CLASSES, 2 * sizes[0])


def _heads(scopes: Scopes) -> set[Node]:
    """The wide products that no other product follows."""
    products = [node for node in scopes.nodes if kind_of(node) in PRODUCTS]
    operands = (x for node in products for x in node.all_input_nodes)
    return set(filter(_is_wide_product, products)) - _ancestors(operands, scopes)
