"""Finds the inputs whose memory a kernel's result could take.

That needs each element of the input to be read only by the iteration that writes the same element
of the result, and never afterwards. A softmax reads its row in three loops and stores it in the
last, so it may write over its input. A transpose may not.
"""

from .. import ir


def can_overwrite(kernel: ir.Kernel, source: ir.Buffer, result: ir.Buffer) -> bool:
    """Whether the kernel stays right if both pointers are to the same memory."""
    uses = [
        (nest, access)
        for nest in kernel.nests()
        for access in nest.accesses()
        if access.buffer in (source, result)
    ]
    stores = [access for _, access in uses if isinstance(access, ir.Store)]
    if source.dtype != result.dtype or [store.buffer for store in stores] != [result]:
        return False

    (store,) = stores
    nest, *other_nests = dict.fromkeys(nest for nest, _ in uses)
    if other_nests or any(access.at != store.at for _, access in uses):
        return False
    return source in {load.buffer for load in nest.loads()} - _loaded_after(store, nest)


def _loaded_after(store: ir.Store, nest: ir.LoopNest) -> set[ir.Buffer]:
    """By the loops that follow the store's own. That one loads before it stores."""
    loaded: set[ir.Buffer] = set()
    is_stored = False
    for loop in nest.reduction_loops:
        if is_stored:
            loaded.update(value.buffer for value in loop.values if isinstance(value, ir.Load))
        is_stored = is_stored or store in loop.writes
    return loaded
