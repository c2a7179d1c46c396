"""Finds the values on which other values depend."""

from collections.abc import Callable, Iterable

from . import Load, Reduce, Value


def reachable(
    roots: Iterable[Value], descend: Callable[[Value], bool] = lambda _: True
) -> list[Value]:
    """`roots` and the values under them, operands first.

    A value that `descend` refuses is listed, but its operands are not looked at.
    """
    done: dict[Value, None] = {}
    # Not by recursion, since a chain of values may be long. Each is pushed before its operands
    # are done, and again to be listed after them.
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, operands_are_done = pending.pop()
        if operands_are_done:
            done[value] = None
        elif value not in done:
            pending.append((value, True))
            if descend(value):
                pending += [(operand, False) for operand in reversed(value.operands)]
    return list(done)


def reductions_under(roots: Iterable[Value]) -> list[Reduce]:
    return [value for value in reachable(roots) if isinstance(value, Reduce)]


def loads_under(roots: Iterable[Value]) -> list[Load]:
    return [value for value in reachable(roots) if isinstance(value, Load)]
