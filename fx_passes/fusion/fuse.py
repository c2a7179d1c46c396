"""Groups operators into kernels.

Nodes are taken in order. A group stays *open*, and can grow, until something outside it needs one
of its results; so an open group depends only on what has been scheduled, and no merge can make a
cycle. Two groups merge if one kernel can be built for both and the cost model finds it no slower.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Graph, Node

from ...kernels.notices import Cause, Reason
from ...kernels.schedule.build import Built
from ..graph import EAGER_REASON, Context, nodes
from ..lowering import rules
from ..lowering.graph import Unit
from ..npu import quirks
from . import gain
from .groups import MAX_UNITS, Dataflow, Group, written_by
from .outline import Reasons, outline

_LOOK_AHEAD = 160  # Nodes.
_FEW_PRODUCERS = 3
_HOARDING = 3  # An open group may keep inputs alive that are this many times its results.
_PATIENT_HOARDING = 6
_NEAR = 1  # Eager operators.
_MOST_TOGETHER = 4


def run(graph: Graph, context: Context) -> Graph:
    quirks.keep_out_of_kernels(graph)
    fuser = _Fuser(graph, Dataflow(graph, context))
    return outline(fuser.schedule(), fuser.flow.lowered, fuser.reasons)


class _Fuser:
    def __init__(self, graph: Graph, flow: Dataflow) -> None:
        self.flow = flow
        self.nodes = [node for node in graph.nodes if node not in flow.lowered.free]
        self.units = dict(flow.lowered.units)
        self.alone = {unit: Group([unit], flow) for unit in self.units.values()}
        self.open: dict[Unit, Group] = {}
        self.grown: list[Unit] = []  # Since the last eager operator.
        self.done: set[Node] = set()
        self.order: list[Node | Group] = []
        self.reasons: Reasons = defaultdict(list)
        self.cursor = 0
        for unit, group in self.alone.items():
            if reason := self._stays_eager(unit, group):
                unit.node.meta[EAGER_REASON] = reason
                for node in {unit.node, *unit.outputs}:
                    del self.units[node]

    def schedule(self) -> list[Node | Group]:
        for self.cursor, node in enumerate(self.nodes):  # noqa: B020
            if node in self.done:
                continue
            if (unit := self.units.get(node)) is None:
                self._run_in_eager(node)
            elif unit not in self.open:
                self._place(unit)
        return self.order

    def _stays_eager(self, unit: Unit, alone: Group) -> Reason | None:
        if unit.updates:
            last = [r for r in self.flow.storage_readers[unit.updates] if r.op != "output"][-1]
            if last is not unit.node:
                return Cause.DECLINED.because("the tensor that it updates is used again afterwards")
            if 0 in nodes.shape_of(unit.updates):
                return Cause.BOOKKEEPING.because("the tensor that it updates is empty")
        if isinstance(alone.kernel, str):
            # A target may accept it with its producer, as when that shows an int64 to be small.
            has_producer = any(read in self.units for read in unit.reads)
            return None if has_producer else Cause.DECLINED.because(alone.kernel)
        return gain.why_not_started(alone.kernel)

    def _must_follow(self, unit: Unit) -> list[Node]:
        readers = self.flow.storage_readers[unit.updates] if unit.updates else []
        return [*unit.reads, *(r for r in readers if r is not unit.node and r.op != "output")]

    def _open_groups(self, needed: Iterable[Node]) -> list[Group]:
        groups = (self.open.get(self.units[node]) for node in needed if node in self.units)
        return [group for group in dict.fromkeys(groups) if group]

    def _run_in_eager(self, node: Node) -> None:
        while groups := self._open_groups(self.flow.lowered.reads(node)):
            group, *others = groups  # Those that one operator waits for can as well be one launch.
            for other in others[: _MOST_TOGETHER * gain.counts_launches(group.units[0].target)]:
                group = self._try_to_add(group, other.units)
            self._close(group)
        while self.open and (node.op == "output" or written_by(node)):
            self._close(next(iter(self.open.values())))
        watched, self.grown = self.grown, []
        for group in dict.fromkeys(filter(None, map(self.open.get, watched))):
            if self.open.get(last := group.units[-1]) is not group:
                continue  # An earlier one took it along.
            held, made = map(self.flow.bytes_of, (group.inputs, group.results))
            # Waiting raises the peak only if this operator allocates much.
            is_slight = nodes.is_tensor(node) and self.flow.bytes_of([node]) <= made
            if held > (_PATIENT_HOARDING if is_slight else _HOARDING) * made:
                self.reasons[last].append("waiting for its next reader would hold too much memory")
                self._close(group)
            elif held > _HOARDING * made:
                self.grown.append(last)
        self.order.append(node)
        self.done.add(node)

    def _place(self, unit: Unit) -> None:
        group, producers = self.alone[unit], self._open_groups(self._must_follow(unit))
        if len(producers) == 1 and self._is_plain_epilogue(unit, producers[0]):
            group, producers = Group([*producers[0].units, unit], self.flow), []
        # At once, since taking a concat's pieces one by one would build it once for each.
        is_wide = len(producers) > _FEW_PRODUCERS
        if is_wide and isinstance(whole := self._merge(group, *producers), Group):
            group, producers = whole, []
        refused = []
        for producer in sorted(producers, key=lambda p: -self.flow.bytes_of(p.results)):
            if isinstance(merged := self._merge(group, producer, hope=self._hope(producer)), Group):
                group = merged
            else:
                refused.append(producer)
                reason = f"not fused with {nodes.op_name(unit.node)}, because {merged}"
                self.reasons[producer.units[-1]].append(reason)
        self.open.update(dict.fromkeys(group.units, group))
        for producer in refused:
            self._close(producer, look_ahead=False)
        self.grown.append(unit)
        if all(r.op == "output" for node in group.results for r in self.flow.readers[node]):
            self._close(group)

    def _is_plain_epilogue(self, unit: Unit, group: Group) -> bool:
        """A shortcut that keeps long chains quick: such a merge can always be built, and pays."""
        inside = [arg for arg in unit.node.all_input_nodes if arg in group.computed]
        return (
            len(group.units) < MAX_UNITS
            and all(isinstance(self.alone[own].kernel, Built) for own in (unit, group.units[-1]))
            and rules.is_listed(unit.node.target, rules.ELEMENTWISE)
            and inside == [group.units[-1].node] == unit.reads
            and len(inside[0].users) == 1
            and nodes.shape_of(inside[0]) == nodes.shape_of(unit.node)
            and nodes.strides_of(inside[0]) == nodes.strides_of(unit.node)
            and unit.device == group.units[0].device
        )

    def _hope(self, producer: Group) -> int:
        """The bytes that need not be stored if the producer's other readers join it too."""
        readers = self.flow.readers
        shared = (result for result in producer.results if len(readers[result]) > 1)
        return self.flow.bytes_of(x for x in shared if all(r in self.units for r in readers[x]))

    def _merge(self, *groups: Group, hope: int = 0) -> Group | str:
        merged = Group([unit for group in groups for unit in group.units], self.flow)
        return gain.why_not_merged(merged, groups, hope) or merged

    def _close(self, group: Group, look_ahead: bool = True) -> None:
        if look_ahead:
            group = self._take_ready_work(group)
        for unit in group.units:
            self.open.pop(unit, None)
            self.done.update([unit.node, *unit.outputs])
        self.order += self._buildable(group)

    def _buildable(self, group: Group) -> list[Group]:
        if isinstance(group.kernel, Built) or len(group.units) == 1:
            return [group]
        middle = len(group.units) // 2
        self.reasons[group.units[middle - 1]].append(group.kernel)
        halves = (group.units[:middle], group.units[middle:])
        return [part for half in halves for part in self._buildable(Group(half, self.flow))]

    def _take_ready_work(self, group: Group) -> Group:
        """Add later operators that could run now and that share a tensor or a launch with it."""
        ready = self._ready_units()
        readers = (self.flow.readers[x] for x in group.inputs if nodes.is_tensor(x))
        for sibling in self._open_groups(r for rs in readers if len(rs) < _LOOK_AHEAD for r in rs):
            if not set(sibling.units) & set(group.units) and self._is_finished(sibling.units, {}):
                group = self._try_to_add(group, sibling.units)
        for unit in ready:
            if unit in group.units or not self._is_finished([unit], ready):
                continue
            extra = self._unscheduled_cone(unit, set(group.units))
            shared = {*group.inputs, *group.computed}
            shares = any(nodes.is_tensor(r) and r in shared for own in extra for r in own.reads)
            is_near = ready[unit] <= _NEAR
            if shares or (is_near and gain.is_worth_an_early_start(unit, self.flow)):
                group = self._try_to_add(group, extra)
        return group

    def _try_to_add(self, group: Group, extra: Iterable[Unit]) -> Group:
        merged = self._merge(group, Group(extra, self.flow))
        return merged if isinstance(merged, Group) else group

    def _ready_units(self) -> dict[Unit, int]:
        """Each with the number of eager operators that are due before it."""
        ready, due = dict[Unit, int](), 0
        for node in self.nodes[self.cursor : self.cursor + _LOOK_AHEAD]:
            unit = self.units.get(node)
            if unit is None and self._is_barrier(node):
                break
            due += unit is None
            if unit and node not in self.done and unit not in self.open:
                needed = [self.units.get(n) for n in self._must_follow(unit) if n not in self.done]
                if all(other in ready or other in self.open for other in needed):
                    ready[unit] = due
        return ready

    def _is_barrier(self, node: Node) -> bool:
        """Whether later operators may rely on what this one writes, checks or measures."""
        is_check = node.op == "call_function" and nodes.traced(node) is None
        return is_check or node in self.flow.lowered.new_symbols or bool(nodes.written_by(node))

    def _is_finished(self, units: list[Unit], ready: dict[Unit, int]) -> bool:
        """Whether a result has to be stored anyway, so that computing it now loses no fusion."""
        last = units[-1]
        readers = [self.units.get(r) for node in last.outputs for r in self.flow.readers[node]]
        shrinks = self.flow.bytes_of(last.reads) > _HOARDING * self.flow.bytes_of(last.outputs)
        is_late = shrinks and not any(reader in ready for reader in readers)
        return bool(last.updates) or None in readers or is_late

    def _unscheduled_cone(self, unit: Unit, taken: set[Unit]) -> list[Unit]:
        cone, pending = {unit: None}, [unit]
        while pending and len(cone) <= MAX_UNITS:
            needed = [self.units[n] for n in self._must_follow(pending.pop()) if n not in self.done]
            together = [self.open[own].units if own in self.open else [own] for own in needed]
            for other in itertools.chain.from_iterable(together):
                if other not in cone and other not in taken:
                    cone[other] = None
                    pending.append(other)
        return list(cone)
