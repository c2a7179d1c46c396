"""Groups operators into kernels.

There is no list of patterns. Nodes are taken in order, and each unit tries to join the groups that
make its operands. Two groups merge if one kernel can be built for both and the cost model finds it
no slower. A group stays *open*, and can grow, until something outside it needs one of its results;
so an open group depends only on what has been scheduled, and no merge can make a cycle.

    a = x * 2          opens a group
    b = a.exp()        joins it
    c = b @ w          runs in eager, and needs `b`: the group closes
    d = a.sum(0)       is ready by then, and reads `a`, so the group takes it along as it closes
    e = c + 1          opens another

That last look ahead is how a bias's gradient joins the kernel that makes its operand.
"""

from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Graph, Node

from ..._common.notices import Cause, Reason
from ...kernels.schedule.build import BuiltKernel
from ..graph import EAGER_REASON, Context, nodes
from ..lowering import rules
from ..lowering.graph import Unit
from ..npu import quirks
from . import gain
from .groups import MAX_UNITS, Dataflow, Group, written_by
from .outline import Reasons, outline

_LOOK_AHEAD = 160  # How many later nodes a closing group looks at.
_FEW_PRODUCERS = 3  # A unit with more tries to join them all at once.
_MOST_HELD = 3  # An open group may keep inputs alive that are this many times its results.
_MOST_HELD_BRIEFLY = 6  # The same, across an eager operator that allocates little.
_NEAR = 1  # Work is near if at most this many eager operators are due before it.
_MOST_TOGETHER = 4  # The other groups that may share a launch because one operator waits for all.


def run(graph: Graph, context: Context) -> Graph:
    quirks.keep_out_of_kernels(graph)
    fuser = _Fuser(graph, Dataflow(graph, context))
    return outline(fuser.schedule(), fuser.flow.lowered, fuser.reasons)


class _Fuser:
    """Walks the graph once, and puts each node that is not free into `order`, alone or grouped."""

    def __init__(self, graph: Graph, flow: Dataflow) -> None:
        self.flow = flow
        self.nodes = [node for node in graph.nodes if node not in flow.lowered.free]
        self.units = dict(flow.lowered.units)  # Those that may be in a kernel, by node.
        self.alone = {unit: Group([unit], flow) for unit in self.units.values()}
        self.open: dict[Unit, Group] = {}  # The open group of each unit that is in one.
        self.watched: list[Unit] = []  # Their groups' memory is checked at the next eager operator.
        self.done: set[Node] = set()  # The nodes that are in `order`.
        self.order: list[Node | Group] = []
        self.reasons: Reasons = defaultdict(list)
        self.cursor = 0  # In `nodes`.

        for unit, group in self.alone.items():
            reason = self._why_eager(unit, group)
            if reason:
                unit.node.meta[EAGER_REASON] = reason
                for node in {unit.node, *unit.outputs}:
                    del self.units[node]

    def schedule(self) -> list[Node | Group]:
        """The eager nodes and the groups, in the order in which they are to run."""
        for position, node in enumerate(self.nodes):
            self.cursor = position
            if node in self.done:
                continue
            unit = self.units.get(node)
            if unit is None:
                self._run_in_eager(node)
            elif unit not in self.open:
                self._place(unit)
        return self.order

    def _why_eager(self, unit: Unit, alone: Group) -> Reason | None:
        """Why a unit can be in no kernel at all, if so."""
        if unit.updates:
            if self._users_of_storage(unit.updates)[-1] is not unit.node:
                return Cause.DECLINED.because("the tensor that it updates is used again afterwards")
            if 0 in nodes.shape_of(unit.updates):
                return Cause.BOOKKEEPING.because("the tensor that it updates is empty")
        if isinstance(alone.kernel, BuiltKernel):
            return gain.why_not_started(alone.kernel)
        # A target may accept it with its producer, as when that shows an int64 to be small.
        has_producer = any(read in self.units for read in unit.reads)
        return None if has_producer else Cause.DECLINED.because(alone.kernel)

    def _users_of_storage(self, tensor: Node) -> list[Node]:
        return [reader for reader in self.flow.storage_readers[tensor] if reader.op != "output"]

    def _must_follow(self, unit: Unit) -> list[Node]:
        """The nodes that must run before the unit: its operands, and an update's other readers."""
        if not unit.updates:
            return unit.reads
        readers = [node for node in self._users_of_storage(unit.updates) if node is not unit.node]
        return unit.reads + readers

    def _open_groups(self, members: Iterable[Node]) -> list[Group]:
        """The open groups that have any of these nodes, each once."""
        units = (self.units[node] for node in members if node in self.units)
        return list(dict.fromkeys(self.open[unit] for unit in units if unit in self.open))

    # Meeting a unit

    def _place(self, unit: Unit) -> None:
        """Put the unit in an open group, with as many of its producers as can join it."""
        producers = self._open_groups(self._must_follow(unit))
        group = self._joined_at_once(unit, producers)
        refused: list[Group] = []
        if group is None:
            group, refused = self._joined_one_by_one(unit, producers)

        for member in group.units:
            self.open[member] = group
        for producer in refused:
            self._close(producer, look_ahead=False)
        self.watched.append(unit)
        readers = (reader for result in group.results for reader in self.flow.readers[result])
        if all(reader.op == "output" for reader in readers):  # Nothing more can join it.
            self._close(group)

    def _joined_one_by_one(self, unit: Unit, producers: list[Group]) -> tuple[Group, list[Group]]:
        """The unit with the producers that can join it, and then those that cannot."""
        group = self.alone[unit]
        refused = []
        # Those that would otherwise store the most come first.
        for producer in sorted(producers, key=lambda each: -self.flow.bytes_of(each.results)):
            merged = self._merge(group, producer, allowance=self._later_savings(producer))
            if isinstance(merged, Group):
                group = merged
            else:
                refused.append(producer)
                reason = f"not fused with {nodes.op_name(unit.node)}, because {merged}"
                self.reasons[producer.units[-1]].append(reason)
        return group, refused

    def _joined_at_once(self, unit: Unit, producers: list[Group]) -> Group | None:
        """The unit with all its producers, in two cases that would otherwise be slow to compile."""
        if len(producers) == 1 and self._is_plain_epilogue(unit, producers[0]):
            return Group([*producers[0].units, unit], self.flow)
        if len(producers) > _FEW_PRODUCERS:  # Piece by piece, a concat would be built for each.
            merged = self._merge(self.alone[unit], *producers)
            if isinstance(merged, Group):
                return merged
        return None

    def _is_plain_epilogue(self, unit: Unit, group: Group) -> bool:
        """Whether the unit only maps the group's last result, as the `exp` of `(a + b).exp()` does.

        That always pays, so no kernel is built to find out.
        """
        last = group.units[-1]
        if len(group.units) >= MAX_UNITS or unit.device != group.units[0].device:
            return False
        if not all(isinstance(self.alone[each].kernel, BuiltKernel) for each in (unit, last)):
            return False
        if not rules.is_listed(unit.node.target, rules.ELEMENTWISE):
            return False
        from_group = [arg for arg in unit.node.all_input_nodes if arg in group.computed]
        reads_only_last = from_group == [last.node] and unit.reads == [last.node]
        if not reads_only_last or len(last.node.users) != 1:
            return False
        has_same_shape = nodes.shape_of(last.node) == nodes.shape_of(unit.node)
        return has_same_shape and nodes.strides_of(last.node) == nodes.strides_of(unit.node)

    def _later_savings(self, producer: Group) -> int:
        """The bytes that need not be stored if the producer's other readers join it too."""
        saved = []
        for result in producer.results:
            readers = self.flow.readers[result]
            if len(readers) > 1 and all(reader in self.units for reader in readers):
                saved.append(result)
        return self.flow.bytes_of(saved)

    def _merge(self, *groups: Group, allowance: int = 0) -> Group | str:
        """One group for them all, or why not."""
        merged = Group([unit for group in groups for unit in group.units], self.flow)
        return gain.why_not_merged(merged, groups, allowance) or merged

    def _try_to_add(self, group: Group, extra: Iterable[Unit]) -> Group:
        """The group with these units if that pays, and else the group as it is."""
        merged = self._merge(group, Group(extra, self.flow))
        return merged if isinstance(merged, Group) else group

    # Meeting an eager operator

    def _run_in_eager(self, node: Node) -> None:
        self._close_producers_of(node)
        if node.op == "output" or written_by(node):  # An open group may read what it changes.
            while self.open:
                self._close(next(iter(self.open.values())))
        self._close_what_holds_too_much(node)
        self.order.append(node)
        self.done.add(node)

    def _close_producers_of(self, node: Node) -> None:
        reads = self.flow.lowered.reads(node)
        while groups := self._open_groups(reads):
            group, *others = groups
            if gain.counts_launches(group.units[0].target):
                for other in others[:_MOST_TOGETHER]:  # They can as well be one launch.
                    group = self._try_to_add(group, other.units)
            self._close(group)

    def _close_what_holds_too_much(self, node: Node) -> None:
        """While a group waits, its inputs stay alive, on top of whatever `node` allocates."""
        groups = dict.fromkeys(self.open[unit] for unit in self.watched if unit in self.open)
        self.watched = []
        for group in groups:
            last = group.units[-1]
            if self.open.get(last) is not group:
                continue  # An earlier one took it along.
            held = self.flow.bytes_of(group.inputs)
            made = self.flow.bytes_of(group.results)
            allocates_little = nodes.is_tensor(node) and self.flow.bytes_of([node]) <= made
            most_held = _MOST_HELD_BRIEFLY if allocates_little else _MOST_HELD
            if held > made * most_held:
                self.reasons[last].append("waiting for its next reader would hold too much memory")
                self._close(group)
            elif held > made * _MOST_HELD:
                self.watched.append(last)

    # Closing a group

    def _close(self, group: Group, look_ahead: bool = True) -> None:
        if look_ahead:
            group = self._with_ready_work(group)
        for unit in group.units:
            self.open.pop(unit, None)
            self.done.update([unit.node, *unit.outputs])
        self.order += self._buildable(group)

    def _buildable(self, group: Group) -> list[Group]:
        """The group, or its halves if it has no kernel. It may not: epilogues joined untested."""
        if isinstance(group.kernel, BuiltKernel) or len(group.units) == 1:
            return [group]
        middle = len(group.units) // 2
        self.reasons[group.units[middle - 1]].append(group.kernel)
        first = Group(group.units[:middle], self.flow)
        second = Group(group.units[middle:], self.flow)
        return self._buildable(first) + self._buildable(second)

    def _with_ready_work(self, group: Group) -> Group:
        """Add later operators that could run now and that share a tensor or a launch with it."""
        ready = self._ready_units()
        for sibling in self._open_siblings(group):
            is_taken = not set(sibling.units).isdisjoint(group.units)
            if not is_taken and self._is_finished(sibling.units[-1], {}):
                group = self._try_to_add(group, sibling.units)

        for unit, eager_before in ready.items():
            if unit in group.units or not self._is_finished(unit, ready):
                continue
            extra = self._with_prerequisites(unit, set(group.units))
            saves_launch = eager_before <= _NEAR and gain.is_worth_an_early_start(unit, self.flow)
            if saves_launch or _share_a_tensor(group, extra):
                group = self._try_to_add(group, extra)
        return group

    def _open_siblings(self, group: Group) -> list[Group]:
        """The open groups that read any of the same tensors."""
        readers = []
        for tensor in filter(nodes.is_tensor, group.inputs):
            if len(self.flow.readers[tensor]) < _LOOK_AHEAD:
                readers += self.flow.readers[tensor]
        return self._open_groups(readers)

    def _ready_units(self) -> dict[Unit, int]:
        """The later units that wait for no eager operator, each with how many are due before it."""
        ready: dict[Unit, int] = {}
        eager_before = 0
        for node in self.nodes[self.cursor : self.cursor + _LOOK_AHEAD]:
            unit = self.units.get(node)
            if unit is None:
                if self._is_barrier(node):
                    break
                eager_before += 1
            elif node not in self.done and unit not in self.open:
                awaited = [self.units.get(need) for need in self._still_to_run_before(unit)]
                if all(other in ready or other in self.open for other in awaited):
                    ready[unit] = eager_before
        return ready

    def _still_to_run_before(self, unit: Unit) -> list[Node]:
        return [node for node in self._must_follow(unit) if node not in self.done]

    def _is_barrier(self, node: Node) -> bool:
        """Whether later operators may rely on what this one writes, checks or measures."""
        is_check = node.op == "call_function" and nodes.fake_value(node) is None
        return is_check or node in self.flow.lowered.new_symbols or bool(nodes.written_by(node))

    def _is_finished(self, unit: Unit, ready: dict[Unit, int]) -> bool:
        """Whether its result has to be stored anyway, so that computing it now loses no fusion."""
        if unit.updates:
            return True
        readers = [reader for result in unit.outputs for reader in self.flow.readers[result]]
        if any(reader not in self.units for reader in readers):
            return True
        # It would be closed for holding too much before any of its readers could run.
        shrinks = self.flow.bytes_of(unit.reads) > _MOST_HELD * self.flow.bytes_of(unit.outputs)
        return shrinks and not any(self.units[reader] in ready for reader in readers)

    def _with_prerequisites(self, unit: Unit, taken: set[Unit]) -> list[Unit]:
        """A ready unit, with all that must run before it and is neither done nor `taken`."""
        found = {unit: None}  # An ordered set.
        pending = [unit]
        while pending and len(found) <= MAX_UNITS:
            for node in self._still_to_run_before(pending.pop()):
                needed = self.units[node]
                # An open group comes whole or not at all.
                together = self.open[needed].units if needed in self.open else [needed]
                for other in together:
                    if other not in found and other not in taken:
                        found[other] = None
                        pending.append(other)
        return list(found)


def _share_a_tensor(group: Group, units: list[Unit]) -> bool:
    """Whether any of `units` reads a tensor that the group reads or makes."""
    in_group = {*group.inputs, *group.computed}
    return any(nodes.is_tensor(read) and read in in_group for unit in units for read in unit.reads)
