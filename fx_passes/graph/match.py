"""The pattern matcher that every rewrite uses, on Dynamo's graphs and on ATen's alike.

    rstd = Op("rsqrt", Op("add", Op("mean", Var("square")), Var("epsilon")))
    for found in matches(rstd, node, through=is_same_values):
        found["epsilon"]

Torch's `SubgraphMatcher` wants one exact spelling, and Inductor's matcher wants each operand order
and each cast listed. Here an operator is known by its `kind`, operands that commute match either
way round, a product is a bag of factors, and `through` says which nodes may stand between any two
of the pattern's. Matching changes nothing and does not care who else reads a node.
"""

from __future__ import annotations

import inspect
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from .nodes import argument, fake_value, is_tensor, packet_of, shape_of, size_of

Found = Mapping[str, Any]  # What each name is bound to: a node, or a literal argument.
Matches = Iterator[Found]
NodeTest = Callable[[Node], bool]

# Each kind, with the other names that it goes by in torch, ATen and `operator`.
_SYNONYMS = {
    "add": ["iadd"],
    "sub": ["subtract", "isub"],
    "mul": ["multiply", "imul"],
    "div": ["truediv", "itruediv", "true_divide", "divide"],
    "softmax": ["_softmax", "special_softmax", "_safe_softmax"],
    "log_softmax": ["_log_softmax", "special_log_softmax"],
    "cast": [
        "_to_copy",
        "to",
        "type",
        "type_as",
        "float",
        "half",
        "bfloat16",
        "_npu_dtype_cast",
        "npu_dtype_cast",
        "_npu_dtype_cast_backward",
        "npu_dtype_cast_backward",
    ],
    "copy": ["clone", "contiguous", "alias"],
    "reshape": [
        "view",
        "_unsafe_view",
        "view_as",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
    ],
    "expand": ["expand_as", "broadcast_to"],
}
_KINDS = {name: kind for kind, names in _SYNONYMS.items() for name in names}
# The functions of `operator` that change their first argument.
_AUGMENTED = re.compile(r"setitem|i(add|sub|(mat)?mul|(true|floor)div|mod|pow|and|x?or|[lr]shift)")
_TORCH_MODULES = ("torch", "_operator")
_NAMESPACES = ("aten", "prims", "npu", "ascend")  # Of `torch.ops`.
_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "eq", "ne", "logical_and", "logical_or")
# These change what the operator means, so a pattern must ask for them.
_MODIFIERS = ("alpha", "rounding_mode", "out")
_MOST_STEPS = 96  # Of expanding one product, which sharing could make exponential.


def kind(node: object) -> str | None:
    """One name for `a * b`, `a.mul(b)`, `torch.multiply` and `aten.mul`. None if not torch's.

    In-place methods keep their underscore. `a *= b` is a "mul": Dynamo's later nodes read its
    result, but a view of `a` sees the change too, which `is_in_place` lets a pass rule out.
    """
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return None
    target = packet_of(node) or node.target
    if node.op == "call_function" and not _is_torchs(target):
        return None
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if name == "copy":
        return "overwrite"  # ATen's takes the values of its second argument.
    return _KINDS.get(name, name)


def _is_torchs(function: object) -> bool:
    """Not a user's operator, which may do anything although it is called `gelu`."""
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return module.rpartition(".")[2] in _NAMESPACES
    return module.partition(".")[0] in _TORCH_MODULES


def is_in_place(node: Node) -> bool:
    """Whether a node of Dynamo's graph overwrites its first argument, or its `out`."""
    if not node.op.startswith("call"):
        return False
    name = getattr(packet_of(node) or node.target, "__name__", str(node.target))
    if node.target is getattr(operator, name, None):
        return bool(_AUGMENTED.fullmatch(name))
    if _sets_inplace(node) or node.kwargs.get("out") is not None:
        return True
    if name.endswith("__"):
        return name.startswith(("__i", "__set"))
    return name.endswith("_")


def _sets_inplace(node: Node) -> bool:
    """By name, or by position, as `nn.LeakyReLU` does in `F.leaky_relu(x, 0.1, True)`."""
    arguments = dict(node.kwargs)
    if inspect.isfunction(node.target) and node.target.__module__ == "torch.nn.functional":
        arguments.update(zip(inspect.signature(node.target).parameters, node.args))
    return bool(arguments.get("inplace"))


# What a pattern may see through. Each such node stands for its first argument.


def _keeps_type(node: Node) -> bool:
    if not (node.args and is_tensor(node) and is_tensor(node.args[0])):
        return False
    return fake_value(node).dtype == fake_value(node.args[0]).dtype


def is_cast(node: object) -> bool:
    """From one floating type to another, or the same, on one device.

    Not to or from float8, which is quantisation and no mere rounding.
    """
    if not (isinstance(node, Node) and kind(node) == "cast" and is_tensor(node)):
        return False
    result = fake_value(node)
    operand = fake_value(node.args[0])
    are_floats = all(x.is_floating_point() and x.itemsize > 1 for x in (result, operand))
    return are_floats and result.device == operand.device


def is_reshape(node: Node) -> bool:
    return kind(node) == "reshape" and _keeps_type(node)


def is_same_values(node: Node) -> bool:
    """A copy, a view that keeps the shape, or a cast that loses nothing.

    Not `detach`, which a pattern that has a gradient must notice.
    """
    if is_cast(node):
        new_type = fake_value(node).dtype
        old_type = fake_value(node.args[0]).dtype
        return torch.promote_types(old_type, new_type) == new_type
    if kind(node) not in ("copy", "reshape", "expand"):
        return False
    return _keeps_type(node) and shape_of(node) == shape_of(node.args[0])


def _never(node: Node) -> bool:
    return False


def sources(value: object, through: NodeTest) -> Iterator[Any]:
    """`value`, and then each node that it stands for."""
    yield value
    while isinstance(value, Node) and through(value):
        value = value.args[0]
        yield value


def source(value: object, through: NodeTest) -> Any:
    """The innermost node that `value` stands for."""
    *_, innermost = sources(value, through)
    return innermost


def downstream(start: Node, through: NodeTest, reach: int = 16) -> Iterator[Node]:
    """The nodes that pass the test and are reached from `start` by such, nearest first."""
    level = [start]
    seen = {start}
    for _ in range(reach):
        users = dict.fromkeys(user for node in level for user in node.users)
        level = [user for user in users if user not in seen and through(user)]
        seen.update(level)
        yield from level


def number(value: object) -> Any:
    """A literal or a symbolic size as something to do arithmetic with, and else None."""
    size = fake_value(value)
    if isinstance(size, torch.SymInt):
        return size_of(size)
    return value if isinstance(value, int | float) else None


# Patterns


@dataclass(frozen=True)
class Var:
    """Anything that passes `where`. Used twice, a name must stand for the same values."""

    name: str
    where: Callable[[Any], object] = lambda _: True


class Op:
    """A node of one of these kinds. A plain value in place of a pattern must equal the argument.

    Operands are the leading positional arguments. Others are given as `name=(position, pattern)`,
    and are None when absent. A list of patterns matches if any of them does. The node must pass
    `where`, and is bound to `name` if there is one.
    """

    def __init__(
        self,
        kinds: str | Collection[str],
        *operands: object,
        name: str = "",
        where: NodeTest = bool,
        **arguments: tuple[int, object],
    ) -> None:
        self.kinds = (kinds,) if isinstance(kinds, str) else kinds
        self.operands = operands
        self.name = name
        self.where = where
        self.arguments = arguments


def matches(pattern: object, value: object, through: NodeTest = _never, /, **found: Any) -> Matches:
    """Every way in which `value` matches, each extending the names already `found`."""
    if isinstance(pattern, list):
        for choice in pattern:
            yield from matches(choice, value, through, **found)
    elif isinstance(pattern, Op):
        for node in sources(value, through):
            yield from _operator_matches(pattern, node, through, found)
    elif isinstance(pattern, Var):
        yield from _variable_matches(pattern, value, through, found)
    elif not isinstance(value, Node) and value == pattern:
        yield found


def match(pattern: object, value: object, through: NodeTest = _never, **found: Any) -> Found | None:
    """The first way in which `value` matches, or None."""
    return next(matches(pattern, value, through, **found), None)


def _variable_matches(pattern: Var, value: object, through: NodeTest, found: Found) -> Matches:
    if pattern.name in found:
        if source(found[pattern.name], through) == source(value, through):
            yield found
        return
    # The innermost first, as that is what a rewrite wants to read.
    for candidate in reversed(list(sources(value, through))):
        if pattern.where(candidate):
            yield {**found, pattern.name: candidate}


def _operator_matches(pattern: Op, node: Node, through: NodeTest, found: Found) -> Matches:
    if kind(node) not in pattern.kinds or len(node.args) < len(pattern.operands):
        return
    if _is_modified(node, pattern.arguments) or not pattern.where(node):
        return
    if pattern.name:
        if found.get(pattern.name, node) is not node:
            return
        found = {**found, pattern.name: node}

    named_pairs = []
    for name, (position, wanted) in pattern.arguments.items():
        named_pairs.append((wanted, argument(node, position, name)))
    orders = [node.args]
    if kind(node) in _COMMUTATIVE and node.args[0] is not node.args[-1]:
        orders.append(node.args[:2][::-1])
    for operands in orders:
        pairs = [*zip(pattern.operands, operands), *named_pairs]
        yield from _all_match(pairs, through, found)


def _is_modified(node: Node, asked: Collection[str] = ()) -> bool:
    """Whether the node has one of `_MODIFIERS` that the pattern has not `asked` about."""
    given = {name: node.kwargs.get(name) for name in _MODIFIERS}
    if kind(node) in ("add", "sub"):
        given["alpha"] = argument(node, 2, "alpha")
    return any(value not in (None, 1) for name, value in given.items() if name not in asked)


def _all_match(pairs: Sequence[tuple[object, object]], through: NodeTest, found: Found) -> Matches:
    """Every way in which each pair's pattern matches its value, with one binding of the names."""
    if not pairs:
        yield found
        return
    pattern, value = pairs[0]
    for more in matches(pattern, value, through, **found):
        yield from _all_match(pairs[1:], through, more)


# Products and sums, in any order and grouping


@dataclass
class Product:
    """Nodes and numbers with their powers: `2 * x * x / y` is `{2: 1, x: 2}` over `{y: 1}`."""

    factors: Counter[Any] = field(default_factory=Counter)
    divisors: Counter[Any] = field(default_factory=Counter)

    def without(self, wanted: Sequence[object]) -> Product | None:
        """The rest, if each of `wanted` is a factor."""
        needed = Counter(wanted)
        if needed <= self.factors:
            return Product(self.factors - needed, self.divisors)
        return None

    def coefficient(self) -> Any:
        """All its numbers and symbolic sizes, multiplied out. Only divisors of 0 are left out."""
        result = 1
        for item, power in self.factors.items():
            value = number(item)
            if value is not None:
                result *= value**power
        for item, power in self.divisors.items():
            value = number(item)
            if value is not None and value != 0:
                result *= value**-power
        return result

    def tensors(self) -> Counter[Node] | None:
        """The factors that `coefficient` leaves out. None if it leaves out a divisor too."""
        if not all(map(number, self.divisors)):
            return None
        powers = {item: power for item, power in self.factors.items() if number(item) is None}
        return Counter(powers)


def is_scaling(node: object) -> bool:
    """Whether it is a plain product or quotient."""
    return isinstance(node, Node) and kind(node) in ("mul", "div") and not _is_modified(node)


def product_of(root: object, is_whole: NodeTest = _never, through: NodeTest = _never) -> Product:
    """`root` as factors and divisors. Divisors, and nodes that are `is_whole`, are not opened."""
    product = Product()
    pending = [(root, 1)]  # Each with its power.
    for _ in range(_MOST_STEPS):
        if not pending:
            return product
        node, power = pending.pop()
        if not (isinstance(node, Node) and is_tensor(node)) or is_whole(node):
            product.factors[node] += power
        elif is_scaling(node):
            if kind(node) == "mul":
                pending.append((node.args[1], power))
            else:
                product.divisors[node.args[1]] += power
            pending.append((node.args[0], power))
        elif kind(node) == "pow" and node.args[1:] in ((1,), (2,), (3,)):
            pending.append((node.args[0], power * int(node.args[1])))  # type: ignore[arg-type]
        elif through(node):
            pending.append((node.args[0], power))
        else:
            product.factors[node] += power
    return Product(Counter([root]))  # Too large to open.


def terms_of(term: Any, is_root: bool = True) -> list[Any]:
    """`term` as a sum, last term first. A partial sum that something else reads stays one term."""
    is_sum = kind(term) == "add" and not _is_modified(term)
    if not is_sum or not (is_root or len(term.users) == 1):
        return [term]
    terms = []
    for operand in reversed(term.args[:2]):
        terms += terms_of(operand, is_root=False)
    return terms
