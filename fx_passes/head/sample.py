"""Checks the rewriting of a graph's heads on the device, against the operators that it replaces.

A kernel's own check cannot, since its reference is the graph after the rewriting. Nor can the
original run at full size, which is just what does not fit. So the heads and their losses, forward
and backward, are cut out of the graph with a few hundred classes. That sample runs on made-up
inputs as it was written, and again once it is rewritten and sliced.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Interpreter, Node

from ..._common.notices import log
from ..._torch_private import layers, real_tensors
from ...kernels.ir.sizes import Shapes
from ..graph import Context, modules, nodes
from ..graph.nodes import argument, aten, fake_value, is_tensor
from . import picks, rewriting, slicing
from .region import NLL, NLL_GRADIENTS, Region, is_product, regions_of, shape

_CLASSES = 600  # Enough to be rewritten, and to end in a slice that is narrower than the others.
_DISTINCT_VALUES = 65_521  # A larger input repeats. This is a prime, so its rows still differ.
_COMPARED = 1 << 20  # Of a larger result, about this many elements are, evenly spread.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_NOISE_ALLOWED = 4  # Times what the original's results move when its inputs are rounded otherwise.


class CannotSample(Exception):
    """The heads make no sense with fewer classes, as when their rows are counted in classes."""


def find_mismatch(graph: Graph, softmaxes: rewriting.Softmaxes, context: Context) -> str | None:
    """How the rewritten heads differ from the original ones, if by more than rounding can."""
    try:
        original = _Sampler(graph, softmaxes, context.shapes).sample()
        with real_tensors():
            inputs = _inputs_for(original)
            wanted = _results(original, inputs)
            nudged = _results(original, _nudged(inputs, _coarsest(original)))
    except (RuntimeError, ValueError, IndexError) as error:  # Lack of memory is one too.
        log.info("a head is not checked, since its sample cannot run", exc_info=True)
        raise CannotSample from error
    rewritten = modules.copy_of(original)
    if not (found := rewriting.find_softmaxes(rewritten, context)):
        raise CannotSample
    rewriting.rewrite(rewritten, found)
    for region in regions_of(rewritten, is_sample=True):
        slicing.slice_region(rewritten, region, context.shapes)
    with real_tensors():
        return disagreement(original, _results(rewritten, inputs), wanted, nudged)


def disagreement(
    original: Graph, got: list[Tensor], wanted: list[Tensor], nudged: list[Tensor]
) -> str | None:
    """`nudged` are the original's results on slightly other inputs, which show its own noise."""
    tolerance = _TOLERANCES[_coarsest(original)]
    results = argument(original.output_node(), 0)
    for node, ours, theirs, moved in zip(results, got, wanted, nudged):
        is_finite = theirs.isfinite() & moved.isfinite()
        size = _norm(theirs, is_finite)
        error = _norm(ours - theirs, is_finite)
        noise = _norm(moved - theirs, is_finite)
        if not error <= tolerance * size + _NOISE_ALLOWED * noise:
            result = f"the result of {nodes.op_name(node)}, whose norm is {size:.3g}"
            return f"on a sample, {result}, is off by {error:.3g}"
    return None


def _norm(x: Tensor, is_counted: Tensor) -> float:
    return float(x.where(is_counted, 0).norm())


class _Sampler:
    """Copies the heads into a graph of their own, with fixed sizes and few classes."""

    def __init__(self, graph: Graph, softmaxes: rewriting.Softmaxes, shapes: Shapes) -> None:
        self._original = graph
        self._shapes = shapes
        self._backward = nodes.backward_of(graph)
        self._included = _nodes_of_heads(rewriting.region_around(softmaxes))
        scores = [(node.all_input_nodes[0], axis) for node, axis in softmaxes.items()]
        counts = sorted({shapes.hint(shape(x)[axis]) for x, axis in scores})
        # Counts that differ stay different, so that no two axes are taken for one.
        self._fewer_classes = {count: min(count, _CLASSES + n) for n, count in enumerate(counts)}
        self._any_fake = fake_value(scores[0][0])
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}

    def sample(self) -> Graph:
        included = [node for node in self._original.nodes if node in self._included]
        for node in included:
            self._copies[node] = self._copy(node)
        results = [node for node in included if is_tensor(node) and self._is_read_outside(node)]
        self._graph.output(tuple(self._copies[node] for node in results))
        return self._graph

    def _is_read_outside(self, node: Node) -> bool:
        outside = (user for user in node.users if user not in self._included)
        return any(not isinstance(fake_value(user), torch.SymInt) for user in outside)

    def _copy(self, node: Node) -> Node:
        args = [self._argument(arg) for arg in node.args]
        kwargs = {name: self._argument(arg) for name, arg in node.kwargs.items()}
        if node.target in (aten.index.Tensor, aten.index_put.default):
            # The rows are counted off, and the labels are an input, even if they were one node.
            value = fake_value(args[1][0])
            rows = self._call(aten.arange.default, [len(value)], {"device": value.device})
            args[1] = [rows, args[1][1]]
        return self._call(node.target, args, kwargs)

    def _call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        node = self._graph.call_function(target, tuple(args), kwargs)
        fake_args, fake_kwargs = torch.fx.map_arg((node.args, node.kwargs), fake_value)
        with layers.calling_on_fakes(self._any_fake):
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def _argument(self, arg: object) -> Any:
        """What stands for it in the sample. A node from outside the heads becomes an input."""
        if isinstance(arg, list | tuple):  # Of tensors, of dimensions, or a shape.
            items = [self._argument(item) for item in arg]
            return [self._fewer_classes.get(x, x) if isinstance(x, int) else x for x in items]
        if not isinstance(arg, Node):
            return arg
        value = fake_value(arg)
        if isinstance(value, torch.SymInt | int):
            return self._size(value)
        if isinstance(value, torch.SymFloat | float):
            return 0.75  # Any will do, as a temperature or a scale.
        if arg not in self._copies:
            self._copies[arg] = self._input_for(arg)
        return self._copies[arg]

    def _size(self, size: int | torch.SymInt) -> int:
        fixed = self._shapes.hint(nodes.size_of(size))
        return self._fewer_classes.get(fixed, fixed)

    def _input_for(self, node: Node) -> Node:
        if not is_tensor(node):
            raise ValueError(f"{node} is not a plain tensor")
        value = fake_value(node)
        order = nodes.memory_order(node, self._shapes)
        sizes = [self._size(size) for size in value.shape]
        # By its name the rewriting knows a gradient.
        name = f"tangents_{node.name}" if node in self._backward else f"given_{node.name}"
        with self._graph.inserting_before(None):
            given = self._graph.placeholder(name)
        with layers.calling_on_fakes(self._any_fake):
            where = {"dtype": value.dtype, "device": value.device}
            given.meta["val"] = torch.empty_permuted(sizes, order, **where)
        return given


def _nodes_of_heads(region: Region) -> set[Node]:
    """The nodes that make or read a tensor of the region, and any others that lie between them."""
    makers = [x for x in region.axes if x in region.members or is_product(x)]
    makers += [x for x, axis in region.axes.items() if picks.is_one_hot(x, axis)]
    readers = [user for x in region.axes for user in x.users if user.op == "call_function"]
    # A pick's gradient is recognised by the zeros that it is scattered into.
    zeros = [x for node in makers for x in node.all_input_nodes[:1] if "zeros" in nodes.op_name(x)]
    core = {*makers, *readers, *zeros}
    between = nodes.descendants(core) & nodes.reached(core, lambda node: node.all_input_nodes)
    included = {
        node
        for node in between
        if node.target is not operator.getitem and _can_run_on_made_up_inputs(node, region)
    }
    items = [item for node in included for item in nodes.items_of(node)]
    return included | {item for item in items if is_tensor(item)}


def _can_run_on_made_up_inputs(node: Node, region: Region) -> bool:
    """An index out of range would stop the device, so every integer is an input, and a label."""
    results = nodes.tensors_of(node)
    if node.op != "call_function" or not nodes.is_pure(node) or not results:
        return False
    if not all(result.is_floating_point() for result in results):
        return False
    operands = [value for x in node.all_input_nodes for value in nodes.tensors_of(x)]
    if all(x.is_floating_point() or x.dtype == torch.bool for x in operands):
        return "index" not in nodes.op_name(node)  # A mask may be one, for a size of its own.
    if node in region.axes:
        return node in region.members or picks.is_one_hot(node, region.axes[node])
    scores = node.all_input_nodes[0]
    return scores in region.axes and picks.is_pick(node, region.axes[scores])


def _inputs_for(sample: Graph) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [_made_up(node, generator) for node in sample.find_nodes(op="placeholder")]


def _made_up(node: Node, generator: torch.Generator) -> Tensor:
    value = fake_value(node)
    count = max(1, min(value.numel(), _DISTINCT_VALUES))
    uniform = torch.rand(count, generator=generator, dtype=torch.float32, device="cpu")
    products = [user for user in node.users if is_product(user)]
    if value.dtype == torch.bool:
        values = uniform < 0.25
    elif not value.is_floating_point():
        values = _labels(node, uniform)
    elif products:  # So that the scores spread by about 2.
        features = fake_value(products[0].args[-1]).shape[0]
        values = (uniform - 0.5) * 5 * max(features, 1) ** -0.25
    else:  # Any of the rest may be divided by, or have its logarithm taken.
        values = uniform + 0.5
    values = values.to(value.dtype).to(value.device)
    flat = values.repeat(math.ceil(value.numel() / count)) if value.numel() > count else values
    return flat.as_strided(value.shape, value.stride())


def _labels(node: Node, uniform: Tensor) -> Tensor:
    """Among the classes of every tensor that they meet. Some are ignored, if all readers allow."""
    labels = (uniform * rewriting.MANY_CLASSES).long()
    ignored = {_ignore_index_of(user) for user in node.users}
    if len(ignored) == 1 and isinstance(label := ignored.pop(), int):
        labels[1::4] = label
    return labels


def _ignore_index_of(node: Node) -> object:
    if node.target in NLL:
        return node.args[4]
    return node.args[5] if node.target in NLL_GRADIENTS else None


def _nudged(inputs: list[Tensor], coarsest: torch.dtype) -> list[Tensor]:
    """The inputs, with each float tensor larger or smaller by one unit in the last place."""
    step = torch.finfo(coarsest).eps
    factors = itertools.cycle((1 + step, 1 - step))
    return [x * next(factors) if x.is_floating_point() else x for x in inputs]


def _coarsest(sample: Graph) -> torch.dtype:
    dtypes = {value.dtype for node in sample.nodes for value in nodes.tensors_of(node)}
    return next((x for x in (torch.bfloat16, torch.float16) if x in dtypes), torch.float32)


def _results(graph: Graph, inputs: list[Tensor]) -> list[Tensor]:
    results = Interpreter(torch.nn.Module(), graph=graph).run(*inputs)
    return [_thinned(result.cpu().flatten()).double() for result in results]


def _thinned(x: Tensor) -> Tensor:
    step = len(x) // _COMPARED
    if step % 2 == 0:  # An even step could miss the same columns in every row.
        step += 1
    return x[::step]
