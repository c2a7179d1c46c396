"""Decides which nodes run on packed rows, and on which rows.

Forwards, the rows are followed from any hidden state through the operators that keep them apart.
Backwards, each node learns which of its rows are *needed*: a loss needs those with a label, and an
operator with no rule needs all. A node is packed unless all of its rows are needed.

Packed nodes form *stages*, each with its own rows. The *body* holds the attentions, and so also the
rows that needed rows attend to. The head and what follows it hold only the needed ones:

    tokens   p p p a a . .      a prompt, an answer, and padding
    body     x x x x . . .      the last token predicts nothing
    head     . . x x . . .      only the answer has labels

A *window* is a slice of the positions, such as `[:, :-1]`. Each stage but the body is named by one,
and has all the needed rows within it.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from ...graph import match, nodes
from ...graph.nodes import fake_value, is_tensor, shape_of
from ...graph.scopes import Scopes, is_plain, readers, storage_of
from ...head.rewriting import MANY_CLASSES
from . import attentions
from .attentions import Attention
from .axes import Axes, Grid, Window
from .conditions import AllRows, Condition, Need, condition_on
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
    scopes: Scopes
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
    # Losses that may be packed though all their rows are read. Every reader gets them unpacked.
    whole_losses: set[Node] = field(default_factory=set)

    @property
    def output(self) -> Node:
        """That of the whole graph, and not of a checkpoint's body."""
        return self.scopes.nodes[-1]

    @property
    def packs_body(self) -> bool:
        return BODY in self.stages.values()

    def has_padding_masks(self) -> bool:
        """Whether each attention has a mask that comes with the batch, and so shows its padding."""
        masks = {attention.visibility.source for attention in self.attentions.values()}
        if not masks:
            return False
        return all(isinstance(mask, Node) and self.known.depends_on_data(mask) for mask in masks)

    def readers_of_all_rows(self, node: Node) -> list[Node]:
        """The later nodes for whose sake every row of this one must be computed."""
        return [need.reader for need in self.needs[node] if isinstance(need, AllRows)]

    def needs_only_some_rows(self, node: Node) -> bool:
        return bool(self.needs[node]) and not self.readers_of_all_rows(node)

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
        if stage is None:  # The body has the rows of every later stage too.
            return self._conditions_on(self.stages)
        later_nodes = [node for node in self.stages if self.stages[node] is not BODY]
        conditions = self._conditions_on(later_nodes)
        return [x for x in conditions if x.axes.window[: len(stage)] == stage]

    def _conditions_on(self, packed: Iterable[Node]) -> list[Condition]:
        needs = {self.needs[node] for node in packed}  # Most nodes share theirs.
        return _conditions_in(frozenset().union(*needs))


def grid_in(scopes: Scopes) -> Grid | None:
    """The batch's shape, as the first attention has it, or else the head."""
    grid = _grid_of_first_attention(scopes) or _grid_of_head(scopes)
    if grid is None or grid.batch == 0 or grid.length in (0, 1):
        return None
    return grid


def _grid_of_first_attention(scopes: Scopes) -> Grid | None:
    for node in scopes.nodes:
        if grid := attentions.grid_of(node):
            return grid
    return None


def _grid_of_head(scopes: Scopes) -> Grid | None:
    heads = [node for node in scopes.nodes if _is_wide_product(node)]
    if not heads:
        return None
    rows = shape_of(heads[-1])[:-1]
    if len(rows) == 1:
        return Grid(batch=1, length=rows[0], is_flat=True)
    return Grid(*rows) if len(rows) == 2 else None


def analyse(scopes: Scopes, grid: Grid, results_may_be_zeros: bool) -> Analysis:
    """With `results_may_be_zeros`, the graph's outputs are not needed at padded positions."""
    attention_calls = [node for node in scopes.nodes if attentions.grid_of(node)]
    analysis = Analysis(scopes, grid, Known(scopes, grid), _ancestors(attention_calls, scopes))
    for node in scopes.nodes:
        _follow_rows(node, analysis)
    _mark_results_needed(analysis, results_may_be_zeros and analysis.has_padding_masks())
    for node in reversed(scopes.nodes):
        _mark_operands_needed(node, analysis)
    _choose_stages(analysis)
    return analysis


# Forwards


def _follow_rows(node: Node, analysis: Analysis) -> None:
    """Note where the node's result has the rows, and by which rule it keeps them apart."""
    origin = _origin_of(node, analysis.scopes)
    if origin in analysis.axes:
        analysis.origins[node] = origin
        analysis.axes[node] = analysis.axes[origin]
        return
    if attentions.grid_of(node) == analysis.grid:
        rule = _rule_of_attention(node, analysis)
    else:
        rule = _rule_of(node, analysis)
    if rule and _may_work_on_copies(node, rule, analysis.scopes):
        analysis.rules[node] = rule
        if rule.axes:
            analysis.axes[node] = rule.axes
        return
    if analysis.attentions.pop(node, None):
        analysis.refusals[node] = "has an operand that is changed in place"
    # No rows lead here, but they may start here, as they do after an embedding.
    if axes := _axes_if_hidden_state(node, analysis):
        analysis.axes[node] = axes


def _origin_of(node: Node, scopes: Scopes) -> Node | None:
    """The node whose value this one only hands on, if there is one."""
    if node.op == "placeholder":
        return scopes.argument_for(node)
    if not is_one_of_several(node):
        return None
    call = node.all_input_nodes[0]
    return scopes.result_of(node) if scopes.is_checkpoint(call) else call


def _ancestors(start: Iterable[Node], scopes: Scopes) -> set[Node]:
    """`start`, and all that it is computed from, inside and outside checkpoints."""

    def operands(node: Node) -> list[Node]:
        origin = _origin_of(node, scopes)
        return [origin] if origin else node.all_input_nodes

    return nodes.reached(start, operands)


def _rule_of_attention(node: Node, analysis: Analysis) -> RowWise | None:
    """It is row-wise too, once each row's keys are among the live rows."""
    attention = attentions.attention_in(node, analysis.known)
    if isinstance(attention, str):
        analysis.refusals[node] = attention
        return None
    analysis.attentions[node] = attention
    operands = {x.node: attentions.axes_of(x, analysis.grid) for x in attention.operands}
    query = attention.operands[0]
    return RowWise(attentions.axes_of(query, analysis.grid), operands)


def _rule_of(node: Node, analysis: Analysis) -> RowWise | None:
    if not node.op.startswith("call"):
        return None
    source = next((x for x in value_operands(node) if x in analysis.axes), None)
    if source is None:
        return None
    rule = rule_for(node, source, analysis.axes[source], analysis.grid)
    # The body has no windows. Work inside one would be left to run on the zeros of dead rows.
    if rule and rule.axes and rule.axes.window and node in analysis.before_attention:
        return None
    return rule


def _may_work_on_copies(node: Node, rule: RowWise, scopes: Scopes) -> bool:
    """Packing makes copies, so a write must not be meant for anyone who reads the original."""
    operands = value_operands(node)
    if not all(map(is_plain, operands)) or _keeps_gradient_under_no_grad(node, scopes):
        return False
    if match.is_in_place(node) and not _is_unshared(node.all_input_nodes[0]):
        return False
    # A later write such as `squeeze_` has also changed the traced shape, which the rule has read.
    computed = [x for x in operands if scopes.outer(x).op != "placeholder"]
    watched = [*rule.operands, *computed]
    return all(scopes.is_settled(x, since=node) or _is_unshared(x) for x in watched)


def _keeps_gradient_under_no_grad(node: Node, scopes: Scopes) -> bool:
    """There `x += 1` and `x.float()` can give `x` itself, with its history. A copy has none."""
    if not scopes.is_in_no_grad_region(node):
        return False
    result = fake_value(node)
    return any(fake_value(x) is result and result.requires_grad for x in value_operands(node))


def _is_unshared(node: Node) -> bool:
    """Whether its memory was made in this graph, and is reached only through its one reader."""
    is_new = is_plain(node) and node.op.startswith("call") and not is_one_of_several(node)
    if not is_new or len(readers(node)) != 1:
        return False
    viewed = [x for x in node.all_input_nodes if is_plain(x) and storage_of(x) == storage_of(node)]
    return all(map(_is_unshared, viewed))


def _axes_if_hidden_state(node: Node, analysis: Analysis) -> Axes | None:
    """For a float tensor of the batch's shape, if it is no mask. A wrong guess costs only speed."""
    if not (is_plain(node) and shape_of(node) and fake_value(node).is_floating_point()):
        return None
    if analysis.scopes.argument_for(node) or analysis.known.has(node, node.next):
        return None
    return analysis.grid.axes_of(shape_of(node))


# Backwards


def _mark_results_needed(analysis: Analysis, may_be_zeros: bool) -> None:
    output = analysis.output
    may_have_zeros = _with_rows_of_attentions(analysis) if may_be_zeros else set()
    for result in output.all_input_nodes:
        if result not in analysis.axes:
            continue
        # Unpacking gives a new tensor, so the result must have shared its memory with none.
        is_new = is_plain(result) and result.op != "placeholder"
        if result in may_have_zeros and is_new and not analysis.scopes.is_seen_twice(result):
            analysis.needs[result] |= {Condition(output, analysis.axes[result])}
        else:
            analysis.needs[result] |= {AllRows(output)}


def _with_rows_of_attentions(analysis: Analysis) -> set[Node]:
    """The nodes whose rows can be followed to or from an attention, so its mask applies to them.

    Any other may have the batch's shape by chance, as the patches of an image can.
    """
    links = list(analysis.origins.items())
    for node, rule in analysis.rules.items():
        links += [(node, x) for x, axes in rule.operands.items() if analysis.axes.get(x) == axes]
    neighbours = defaultdict(list)
    for node, operand in links:
        neighbours[node].append(operand)
        neighbours[operand].append(node)
    return nodes.reached(analysis.attentions, lambda node: neighbours[node])


def _mark_operands_needed(node: Node, analysis: Analysis) -> None:
    """Pass on what is needed of the node, which is complete by now, to its operands."""
    needs = analysis.needs
    if node in analysis.origins:
        if not _may_be_handed_on_packed(node, analysis.scopes):
            needs[node] |= {AllRows(node)}
        needs[analysis.origins[node]] |= needs[node]
        return
    if node.op == "output" or analysis.scopes.is_checkpoint(node):
        return
    rule = analysis.rules.get(node)
    if rule and rule.axes is None:  # A loss that is summed up.
        needs[node] = frozenset([AllRows(node)])
    is_needed_whole = rule is None or bool(analysis.readers_of_all_rows(node))

    for operand in _operands_with_rows(node, analysis):
        axes = analysis.axes.get(operand)
        condition = None
        if axes and is_needed_whole:
            condition = condition_on(operand, axes, node, rule, analysis.known)
        if condition and kind_of(node) not in LOSSES:
            needs[operand] |= {condition}
            continue
        if condition:
            # A loss gives 0 for a row with no label, as unpacking does, so it can be packed itself.
            needs[node] = frozenset([condition])
            analysis.whole_losses.add(node)
        if rule and axes and rule.operands.get(operand) == axes:
            needs[operand] |= _simplified(needs[node])
        else:
            needs[operand] |= {AllRows(node)}


def _may_be_handed_on_packed(node: Node, scopes: Scopes) -> bool:
    """A copy made at a checkpoint's edge misses the body's writes, and its `enable_grad`."""
    if not scopes.is_settled(node, since=node):
        return False
    return not (scopes.is_in_no_grad_region(node) and fake_value(node).requires_grad)


def _operands_with_rows(node: Node, analysis: Analysis) -> list[Node]:
    """Those that the node reads, or will read once it is packed."""
    given = [x for x in value_operands(node) if x in analysis.axes]
    if node not in analysis.attentions:
        return given
    # A packed attention reads its key and its value from before their heads are repeated.
    packed = analysis.rules[node].operands
    unrepeated = [x for x in packed if x not in value_operands(node)]
    if not analysis.readers_of_all_rows(node):
        given = [x for x in given if x in packed]
    return given + unrepeated


def _conditions_in(need: Need) -> list[Condition]:
    return [x for x in need if isinstance(x, Condition)]


def _simplified(need: Need) -> Need:
    """One reason to need all the rows is enough, and it is kept for `explain`."""
    reasons = [x for x in need if isinstance(x, AllRows)]
    if not reasons:
        return need
    return frozenset([min(reasons, key=lambda reason: reason.reader.name)])


# The stages


def _choose_stages(analysis: Analysis) -> None:
    stages = analysis.stages
    packs_body = _can_pack_attentions(analysis)
    heads = _heads(analysis.scopes)
    for node in analysis.scopes.nodes:
        if node not in analysis.rules and node not in analysis.origins:
            continue
        origin = analysis.origins.get(node)
        if origin and node.op != "placeholder":  # One of several results is packed if they are.
            if origin in stages:
                stages[node] = stages[origin]
        elif analysis.needs_only_some_rows(node):
            if _is_after_the_body(node, heads, analysis):
                conditions = _conditions_in(analysis.needs[node])
                stages[node] = _common_prefix([x.axes.window for x in conditions])
            elif packs_body:
                stages[node] = BODY
    if not packs_body and heads.isdisjoint(stages):
        stages.clear()  # Without a matmul among it, the rest would not repay its gathers.


def _can_pack_attentions(analysis: Analysis) -> bool:
    if analysis.refusals or not analysis.attentions:
        return False
    return all(map(analysis.needs_only_some_rows, analysis.attentions))


def _is_after_the_body(node: Node, heads: set[Node], analysis: Analysis) -> bool:
    """Whether it can do with the needed rows, without those that they attend to."""
    if node in analysis.before_attention:
        return False
    # Returned logits have about the body's rows, so they need no stage of their own.
    is_returned = any(need.is_result for need in analysis.needs[node])
    if (node in heads and not is_returned) or any(analysis.windows_of(node)):
        return True
    origin = analysis.origins.get(node)
    operands = [origin] if origin else analysis.rules[node].operands
    return any(analysis.stages.get(x, BODY) is not BODY for x in operands)


def _common_prefix(windows: list[Window]) -> Window:
    """The slices with which all of them begin. That window holds each of them."""
    shared = []
    for slices in zip(*windows):
        if len(set(slices)) > 1:
            break
        shared.append(slices[0])
    return tuple(shared)


def _is_wide_product(node: Node) -> bool:
    """Whether it is a matmul that gives many more classes than it is given features."""
    if kind_of(node) not in PRODUCTS or not is_tensor(node) or len(shape_of(node)) < 2:
        return False
    position = 1 if kind_of(node) == "addmm" else 0  # That has its bias first.
    hidden = node.args[position] if node.args else None
    if not is_tensor(hidden):
        return False
    features = shape_of(hidden)[-1]
    classes = shape_of(node)[-1]
    if not (isinstance(features, int) and isinstance(classes, int)):
        return False
    return classes >= max(MANY_CLASSES, 2 * features)


def _heads(scopes: Scopes) -> set[Node]:
    """The wide products that no other product follows."""
    products = [node for node in scopes.nodes if kind_of(node) in PRODUCTS]
    operands = [x for node in products for x in node.all_input_nodes]
    return set(filter(_is_wide_product, products)) - _ancestors(operands, scopes)
