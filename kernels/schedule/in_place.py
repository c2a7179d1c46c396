"""Finds the inputs whose memory a kernel's result could take.

That needs each element of the input to be read only by the iteration that writes the same element
of the result, and never afterwards. A softmax reads its row in three loops and stores it in the
last, so it may write over its input. A transpose may not.
"""

from .. import ir


def can_overwrite(kernel: ir.Kernel, source: ir.Buffer, result: ir.Buffer) -> bool:
    """Whether the kernel stays right if both pointers are to the same memory."""
    if source.dtype != result.dtype:
        return False
    nests = [nest for nest in kernel.nests() if _accesses_to(nest, source, result)]
    if len(nests) != 1:  # Nests run in any order.
        return False
    (nest,) = nests

    accesses = _accesses_to(nest, source, result)
    stores = [access for access in accesses if isinstance(access, ir.Store)]
    if len(stores) != 1 or stores[0].buffer is not result:
        return False
    (store,) = stores
    if any(access.at != store.at for access in accesses):
        return False
    is_loaded = any(load.buffer is source for load in nest.loads())
    return is_loaded and source not in _loaded_after(store, nest)


def _accesses_to(nest: ir.LoopNest, *buffers: ir.Buffer) -> list[ir.Access]:
    return [access for access in nest.accesses() if access.buffer in buffers]


def _loaded_after(store: ir.Store, nest: ir.LoopNest) -> set[ir.Buffer]:
    """The buffers that later loops than the store's load. Its own loop loads before it stores."""
    loaded: set[ir.Buffer] = set()
    is_stored = False
    for loop in nest.reduction_loops:
        if is_stored:
            loaded.update(value.buffer for value in loop.values if isinstance(value, ir.Load))
        is_stored = is_stored or store in loop.writes
    return loaded
