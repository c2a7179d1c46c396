"""Finds the split that recomputes least, and whose peak fits `activation_memory`.

torch's partitioner recomputes only cheap operators. A *plan* also has it recompute some *costly*
results, such as a matmul's, in order of their work for each byte:

    plan 0    the usual split, with the program's own checkpoints taken out
    plan 1    all that is cheap is recomputed
    plan n    and the n - 1 cheapest of the costly results

A higher plan mostly has a lower peak, so the plans are bisected. To know a peak one must fuse both
halves, which is slow, so the search goes by a guess from the unfused graphs. The plan that it finds
is then fused and measured, and the guess's error corrects the next round.
"""

import bisect
import functools
import math
import operator
import os
from collections import Counter
from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._common.notices import memory_text, warn_once
from ..._torch_private import real_tensors, tree_leaves
from ...kernels.ir import Size
from ..graph import Context, kind, modules, nodes
from ..graph.nodes import fake_value, is_tensor, shape_of
from ..graph.symbols import symbols_in
from ..lowering import rules
from ..npu import quirks
from ..simplify import missing_gradients
from .peak import Measure, StepGraphs

Halves = tuple[GraphModule, GraphModule]
Split = Callable[..., Halves]  # Takes a joint graph, and settings of AOTAutograd's.
Finish = Callable[[GraphModule, str], Graph]  # Gives a half as it will run, for a phase.

_SAVE = CheckpointPolicy.MUST_SAVE  # It only forbids computing the node again.
_RECOMPUTE = CheckpointPolicy.PREFER_RECOMPUTE
_GROWTH = 1.25  # Dynamic sizes are planned for this much larger, or each longer batch recompiles.
_SLACK = 0.97  # Of the budget. The rest is for operators' workspaces and the allocator.
_CLOSE_ENOUGH = 0.9  # Of the room. A plan that uses this much is not worth improving on.
_ROUNDS = 4
_FINEST_STEPS = 32  # The search tells apart about this many plans.


class Planner:
    def __init__(
        self, joint: GraphModule, returned: int, context: Context, split: Split, finish: Finish
    ) -> None:
        """The first `returned` outputs of `joint` are the forward's."""
        self._joint = joint
        self._returned = returned
        self._context = context
        self._split = split
        self._finish = finish
        self._forward = _forward_of(joint.graph, returned)
        self._costly = _cheapest_first([x for x in self._forward if _is_costly(x)], context)
        self._sizes = _dynamic_sizes(joint.graph, self._forward)
        self._halves = functools.cache(self._split_by)
        self._fused = functools.cache(self._fuse)

    def best(self) -> Halves:
        budget = self._context.options.activation_memory
        if not isinstance(budget, int):
            budget = _free_memory(self._joint.graph, self._returned)
        room = int(budget * _SLACK)
        plan = self._search(room)
        peak = self._fused(plan).peak(self._measure(1))
        if peak > room:
            warn_once(
                f"activation_memory is {memory_text(budget)}, but this step needs at least "
                f"{memory_text(peak / _SLACK)}. It runs with as little as it can.",
                topic="activation memory",
            )
        else:
            self._guard_sizes(self._fused(plan), room)
        again = f"{max(plan - 1, 0)} of {len(self._costly)} costly results are computed again"
        spent = f"{memory_text(peak)} out of {memory_text(budget)}"
        self._context.record(f"{again}, for a peak of {spent}")
        return self._halves(plan)

    def _search(self, room: int) -> int:
        """The lowest plan that was measured to fit, or else the one that needs least."""
        peaks: dict[int, int] = {}
        error_of_guess = 0
        for _ in range(_ROUNDS):
            plan = self._first_guessed_within(room - error_of_guess)
            if plan in peaks:
                break
            peak = peaks[plan] = self._fused(plan).peak(self._measure(_GROWTH))
            if peak <= room and (plan == 0 or peak > _CLOSE_ENOUGH * room):
                break
            error_of_guess = peak - self._guess(plan)
        fitting = [plan for plan, peak in peaks.items() if peak <= room]
        return min(fitting) if fitting else min(peaks, key=peaks.__getitem__)

    def _first_guessed_within(self, room: int) -> int:
        """Or else the plan that needs least. Past that one, long stretches are redone at once."""
        last = len(self._costly) + 1
        too_large = plan = 0
        while self._guess(plan) > room:
            if plan == last:
                return plan
            following = last - (last - plan) // 2 if plan else 1
            if plan and self._guess(following) > 1.02 * self._guess(plan):
                return plan
            too_large = plan
            plan = following
        plans = [*range(too_large + 1, plan, max(1, last // _FINEST_STEPS)), plan]
        first = bisect.bisect_left(plans, True, key=lambda plan: self._guess(plan) <= room)
        return plans[first]

    def _guess(self, plan: int) -> int:
        forward, backward = self._halves(plan)
        step = StepGraphs(forward.graph, backward.graph, self._returned)
        return step.peak(self._measure(_GROWTH))

    def _fuse(self, plan: int) -> StepGraphs:
        forward, backward = self._halves(plan)
        fused_forward = self._finish(forward, "forward")
        fused_backward = self._finish(_as_likely_run(backward), "backward")
        return StepGraphs(fused_forward, fused_backward, self._returned, is_fused=True)

    def _split_by(self, plan: int) -> Halves:
        graph = modules.copy_of(self._joint.graph)
        recomputed = set(self._costly[: max(plan - 1, 0)])
        forward = set(self._forward)
        for node, copy in zip(self._joint.graph.nodes, graph.nodes):
            maker = node.all_input_nodes[0] if node.target is operator.getitem else node
            if node not in forward or _is_pinned(maker):
                continue
            copy.meta.pop("recompute", None)
            if maker in recomputed:
                copy.meta["recompute"] = _RECOMPUTE
            elif plan and (not _is_cheap(maker) or _ends_checkpoint(node, forward)):
                copy.meta["recompute"] = _SAVE
        module = modules.rebuilt(self._joint, graph, self._context.attributes)
        return self._split(module, aggressive_recomputation=plan > 0)

    def _measure(self, growth: float) -> Measure:
        """For when each dynamic size is `growth` times what it is now."""
        hint = self._context.shapes.hint
        grown = {symbol: int(hint(symbol) * growth) for symbol in self._sizes}

        @functools.cache
        def measure(size: Size) -> int:
            return size if isinstance(size, int) else hint(size.xreplace(grown))

        return measure

    def _guard_sizes(self, step: StepGraphs, room: int) -> None:
        """Guard the graph against sizes at which it would not fit, so that they get a new plan."""
        if not self._sizes:
            return
        growths = [1.02**power for power in range(400)]

        def is_too_large(growth: float) -> bool:
            return step.peak(self._measure(growth)) > room

        largest = self._measure(growths[bisect.bisect_left(growths, True, key=is_too_large) - 1])
        for symbol, size in self._sizes.items():
            bool(size <= largest(symbol))  # To ask is to add the guard.


def _dynamic_sizes(joint: Graph, forward: list[Node]) -> dict[Size, torch.SymInt]:
    """The inputs that are sizes of the forward's tensors, by their symbols."""
    in_shapes = symbols_in(size for node in forward if is_tensor(node) for size in shape_of(node))
    inputs = map(fake_value, joint.find_nodes(op="placeholder"))
    sizes = (x for x in inputs if isinstance(x, torch.SymInt) and x.node.has_hint())
    return {nodes.size_of(size): size for size in sizes if nodes.size_of(size) in in_shapes}


def _as_likely_run(backward: GraphModule) -> GraphModule:
    """Beside a scalar loss, larger outputs such as logits seldom get a gradient."""
    if not missing_gradients.can_prune(backward.graph):
        return backward
    gradients = missing_gradients.gradient_inputs(backward.graph)
    larger = [position for position, node in gradients.items() if shape_of(node)]
    has_loss = len(larger) < len(gradients)
    return missing_gradients.without_gradients(backward, larger if has_loss else [])


def _forward_of(joint: Graph, returned: int) -> list[Node]:
    def needed_by(node: Node) -> list[Node]:
        items = [user for user in node.users if user.target is operator.getitem]
        return [*node.all_input_nodes, *items]

    outputs = tree_leaves(joint.output_node().args)[:returned]
    needed = nodes.reached((x for x in outputs if isinstance(x, Node)), needed_by)
    return [node for node in joint.nodes if node in needed and node.op == "call_function"]


def _is_pinned(node: Node) -> bool:
    """Whether another pass or the user's own policy has decided, or it draws random numbers."""
    policy = node.meta.get("recompute")
    if policy is None:
        return False
    return policy is not _RECOMPUTE or quirks.draws_random_numbers(node)


def _is_cheap(node: Node) -> bool:
    return not nodes.tensors_of(node) or nodes.is_alias(node) or bool(rules.rule_for(node.target))


def _is_costly(node: Node) -> bool:
    """And one that could be computed again."""
    if node.target is operator.getitem or _is_cheap(node):
        return False
    if _is_pinned(node) or quirks.draws_random_numbers(node):
        return False
    is_attention = "attention" in nodes.op_name(node)
    return nodes.is_pure(node) or is_attention or node.meta.get("recompute") is _RECOMPUTE


def _ends_checkpoint(node: Node, forward: set[Node]) -> bool:
    checkpoint = node.meta.get("ac_graph_id")
    if checkpoint is None:
        return False
    readers = (user for user in node.users if user in forward and is_tensor(user))
    return any(reader.meta.get("ac_graph_id") != checkpoint for reader in readers)


def _cheapest_first(costly: list[Node], context: Context) -> list[Node]:
    """By work for each byte. Equals take turns, so that those which are kept lie evenly apart."""
    seen = Counter[float]()

    def rank(node: Node) -> tuple[float, int]:
        work = _multiplications(node, context) / nodes.tensors_of(node)[0].itemsize
        seen[work] += 1
        # With their bits reversed, 1 to 7 come in the order 7, 3, 5, 1, 6, 2, 4.
        reversed_bits = int(f"{seen[work]:016b}"[::-1], 2)
        return work, -reversed_bits

    return sorted(costly, key=rank)


def _multiplications(node: Node, context: Context) -> int:
    """For each element of the result."""
    hint = context.shapes.hint
    operands = [shape_of(x) for x in node.all_input_nodes if is_tensor(x)]
    if kind(node) in ("mm", "bmm", "matmul", "linear"):
        return hint(shape_of(node.args[0])[-1])
    if kind(node) in ("addmm", "baddbmm"):
        return hint(shape_of(node.args[1])[-1])
    if kind(node) == "convolution":
        return hint(math.prod(operands[1][1:]))
    if "attention" in nodes.op_name(node):
        return 2 * max(map(hint, operands[0]))
    return 1


def _free_memory(joint: Graph, returned: int) -> int:
    """Less a tenth, and less what an optimizer such as Adam may yet allocate."""
    outputs = [fake_value(x) for x in tree_leaves(joint.output_node().args)]
    gradients = [x for x in outputs[returned:] if isinstance(x, torch.Tensor)]
    of_weights = [x for x in gradients if isinstance(x.numel(), int)]
    optimizer_state = 2 * sum(x.numel() * x.itemsize for x in of_weights)
    if device := next((x.device for x in gradients if not x.is_cpu), None):
        module = torch.get_device_module(device)
        with real_tensors():
            cached = module.memory_reserved(device) - module.memory_allocated(device)
            free = module.mem_get_info(device)[0] + cached
    else:
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(0, int(0.9 * free) - optimizer_state)
