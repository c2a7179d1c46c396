"""Splits the joint graph into a forward and a backward, within `activation_memory` if it is set.

torch's partitioner saves the fewest bytes from which cheap operators can give the rest. A budget
decides which *costly* results, such as a matmul's, the backward computes again too.
"""

import bisect
import functools
import math
import operator
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch_private import aot_settings, operators, real_tensors, tree_leaves
from ...kernels.ir import Size
from ...kernels.notices import memory_text, warn_once
from ..graph import Context, kind, modules, nodes
from ..graph.nodes import is_tensor, shape_of, traced
from ..graph.symbols import symbols_in
from ..lowering import rules
from ..npu import quirks
from .missing_gradients import marked
from .peak import Step

Halves = tuple[GraphModule, GraphModule]
Split = Callable[..., Halves]
Finish = Callable[[GraphModule, str], Graph]  # Gives a half as it will run, for a phase.

_SAVE, _RECOMPUTE = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE
_GROWTH = 1.25  # Dynamic sizes are planned for this much larger, or each longer batch recompiles.
_SLACK = 0.97  # Of the budget. The rest is for operators' workspaces and the allocator.
_ROUNDS = 4


def partition(joint: GraphModule, context: Context, finish: Finish, *xs: Any, **kw: Any) -> Halves:
    """The arguments after `finish` are those that AOTAutograd gives torch's partitioner."""
    has_budget = context.options.activation_memory is not None

    def split(module: GraphModule, **config: object) -> Halves:
        # torch 2.7 compares the checkpoint numbers of all that is recomputed, and we give none.
        for node in (node for node in module.graph.nodes if "recompute" in node.meta):
            node.meta.setdefault("ac_graph_id", math.nan)
        # To meet a budget of its own the partitioner would draw a dropout mask again.
        if has_budget or any(map(quirks.draws, module.graph.nodes)):
            config["activation_memory_budget"] = 1.0
        with aot_settings(**config):
            return min_cut_rematerialization_partition(module, *xs, **kw)

    _pin_random_draws(joint.graph, context)
    if not has_budget:
        return split(joint)
    return _Planner(joint, kw["num_fwd_outputs"], context, split, finish).best()


def _pin_random_draws(joint: Graph, context: Context) -> None:
    """Keeps each random operator to the one draw that eager makes.

    The partitioner takes two like calls for one unless it has the operator on a list, and under a
    checkpoint it restores the generator only for an operator that is tagged.
    """
    for node in filter(quirks.draws, joint.nodes):
        operators.never_merge(node.target)
        can_restore = not nodes.is_on_npu(node) or operators.can_draw_again_on_npu()
        is_redone = node.meta.get("recompute") in (_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)
        if is_redone and not (nodes.is_random(node) and can_restore):
            for own in (node, *(user for user in node.users if user.target is operator.getitem)):
                own.meta["recompute"] = _SAVE
            context.record(f"kept the results of {nodes.op_name(node)}, since it is random")


class _Planner:
    """Plan 0 is the usual split with no checkpoint. Plan n recomputes n - 1 costly results."""

    def __init__(
        self, joint: GraphModule, returned: int, context: Context, split: Split, finish: Finish
    ) -> None:
        self._joint, self._returned, self._context = joint, returned, context
        self._split, self._finish = split, finish
        self._forward = _forward_of(joint.graph, returned)
        self._costly = _cheapest_first([x for x in self._forward if _is_costly(x)], context)
        self._halves, self._fused = functools.cache(self._make), functools.cache(self._fuse)
        inputs = map(traced, joint.graph.find_nodes(op="placeholder"))
        in_shapes = symbols_in(n for x in filter(is_tensor, self._forward) for n in shape_of(x))
        sizes = (x for x in inputs if isinstance(x, torch.SymInt) and x.node.has_hint())
        self._sizes = {nodes.size_of(x): x for x in sizes if nodes.size_of(x) in in_shapes}

    def best(self) -> Halves:
        budget = self._context.options.activation_memory
        if not isinstance(budget, int):
            budget = _free_memory(self._joint.graph, self._returned)
        room, error, tried = int(budget * _SLACK), 0, dict[int, int]()
        for _ in range(_ROUNDS):
            if (plan := self._first_within(room - error)) in tried:
                break
            tried[plan] = self._fused(plan).peak(self._measure(_GROWTH))
            if tried[plan] <= room and (plan == 0 or tried[plan] > 0.9 * room):
                break
            error = tried[plan] - self._guess(plan)
        fitting = [plan for plan, peak in tried.items() if peak <= room]
        plan = min(fitting) if fitting else min(tried, key=tried.__getitem__)
        if (peak := self._fused(plan).peak(self._measure(1))) > room:
            warn_once(
                f"activation_memory is {memory_text(budget)}, but this step needs at least "
                f"{memory_text(peak / _SLACK)}. It runs with as little as it can.",
                topic="activation memory",
            )
        else:
            self._bound_sizes(self._fused(plan), room)
        again = f"{max(plan - 1, 0)} of {len(self._costly)} costly results are computed again"
        spent = f"{memory_text(peak)} out of {memory_text(budget)}"
        self._context.record(f"{again}, for a peak of {spent}")
        return self._halves(plan)

    def _first_within(self, room: int) -> int:
        """Or else the plan that needs least. Past that one, long stretches are redone at once."""
        last, low, plan = len(self._costly) + 1, 0, 0
        while self._guess(plan) > room:
            following = last - (last - plan) // 2 if plan else 1
            if plan == last or (plan and self._guess(following) > 1.02 * self._guess(plan)):
                return plan
            low, plan = plan, following
        plans = [*range(low + 1, plan, max(1, last // 32)), plan]
        return plans[bisect.bisect_left(plans, True, key=lambda own: self._guess(own) <= room)]

    def _guess(self, plan: int) -> int:
        forward, backward = self._halves(plan)
        return Step(forward.graph, backward.graph, self._returned).peak(self._measure(_GROWTH))

    def _fuse(self, plan: int) -> Step:
        forward, backward = self._halves(plan)
        finished = self._finish(forward, "forward"), self._finish(marked(backward), "backward")
        return Step(*finished, self._returned, is_fused=True)

    def _make(self, plan: int) -> Halves:
        graph = modules.copy_of(self._joint.graph)
        again, forward = set(self._costly[: max(plan - 1, 0)]), set(self._forward)
        for node, copy in zip(self._joint.graph.nodes, graph.nodes):
            owner = node.args[0] if node.target is operator.getitem else node
            if node in forward and isinstance(owner, Node) and not _is_pinned(owner):
                copy.meta.pop("recompute", None)
                if owner in again:
                    copy.meta["recompute"] = _RECOMPUTE
                elif plan and (not _is_cheap(owner) or _ends_checkpoint(node, forward)):
                    copy.meta["recompute"] = _SAVE  # Which only forbids computing it again.
        module = modules.rebuilt(self._joint, graph, self._context.attributes)
        return self._split(module, aggressive_recomputation=plan > 0)

    def _measure(self, growth: float) -> Callable[[Size], int]:
        hint = self._context.shapes.hint
        grown = {symbol: int(hint(symbol) * growth) for symbol in self._sizes}
        return functools.cache(lambda n: n if isinstance(n, int) else hint(n.xreplace(grown)))

    def _bound_sizes(self, step: Step, room: int) -> None:
        """Guard the graph against sizes at which it would not fit, so that they get a new plan."""
        growths = [1.02**power for power in range(400)] if self._sizes else [1.0]
        count = bisect.bisect_left(growths, True, key=lambda g: step.peak(self._measure(g)) > room)
        for symbol, size in self._sizes.items():
            bool(size <= self._measure(growths[count - 1])(symbol))


def _forward_of(joint: Graph, returned: int) -> list[Node]:
    def needed_by(node: Node) -> list[Node]:
        return [*node.all_input_nodes, *(x for x in node.users if x.target is operator.getitem)]

    outputs = tree_leaves(joint.output_node().args)[:returned]
    needed = nodes.reached((x for x in outputs if isinstance(x, Node)), needed_by)
    return [node for node in joint.nodes if node in needed and node.op == "call_function"]


def _is_pinned(node: Node) -> bool:
    """Whether another pass or the user's own policy has decided, or it draws random numbers."""
    policy = node.meta.get("recompute")
    return policy not in (None, _RECOMPUTE) or (policy is not None and quirks.draws(node))


def _is_cheap(node: Node) -> bool:
    return not nodes.tensors_of(node) or nodes.is_alias(node) or bool(rules.rule_for(node.target))


def _is_costly(node: Node) -> bool:
    """And one that could be computed again."""
    if node.target is operator.getitem or _is_cheap(node) or _is_pinned(node) or quirks.draws(node):
        return False
    is_attention = "attention" in nodes.op_name(node)
    return nodes.is_pure(node) or is_attention or node.meta.get("recompute") is _RECOMPUTE


def _ends_checkpoint(node: Node, forward: set[Node]) -> bool:
    region = node.meta.get("ac_graph_id")
    readers = (user for user in node.users if user in forward and nodes.is_tensor(user))
    return region is not None and any(own.meta.get("ac_graph_id") != region for own in readers)


def _cheapest_first(costly: list[Node], context: Context) -> list[Node]:
    """By work for each byte. Equals take turns, so that those which are kept lie evenly apart."""
    seen = Counter[float]()

    def rank(node: Node) -> tuple[float, int]:
        operands = [nodes.shape_of(x) for x in node.all_input_nodes if nodes.is_tensor(x)]
        depth: Size = 1  # Multiplications for each element of the result.
        if kind(node) in ("mm", "addmm", "bmm", "baddbmm", "matmul", "linear"):
            depth = nodes.shape_of(node.args[kind(node) in ("addmm", "baddbmm")])[-1]
        elif kind(node) == "convolution":
            depth = math.prod(operands[1][1:])
        elif "attention" in nodes.op_name(node):
            depth = 2 * max(map(context.shapes.hint, operands[0]))
        seen[work := context.shapes.hint(depth) / nodes.tensors_of(node)[0].itemsize] += 1
        return work, -int(f"{seen[work]:016b}"[::-1], 2)

    return sorted(costly, key=rank)


def _free_memory(joint: Graph, returned: int) -> int:
    """Less a tenth, and less what an optimizer such as Adam may yet allocate."""
    outputs = [traced(x) for x in tree_leaves(joint.output_node().args)]
    grads = [x for x in outputs[returned:] if isinstance(x, torch.Tensor)]
    state = 2 * sum(n * x.itemsize for x in grads if isinstance(n := x.numel(), int))
    if device := next((x.device for x in grads if not x.is_cpu), None):
        module = torch.get_device_module(device)
        with real_tensors():
            unused = module.memory_reserved(device) - module.memory_allocated(device)
            free = module.mem_get_info(device)[0] + unused
    else:
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(0, int(0.9 * free) - state)
