"""The scheduler: from tensor expressions to the loop nests of one kernel.

`build.build_kernel` takes these steps:

| Module | Question |
|---|---|
| `indexing`, with `axes`, `affine`, `values` and `algebra` | What is stored at which index? |
| `partials` | Which reductions are shared between workers, and finished in a second stage? |
| `nests` | Which stores share a loop nest, and in which loop is each value computed? |
| `layout` | In what order do the loops go, and which can be merged? |
| `cost` | About how long does the kernel take? |

Any step may raise `Unfusable`, and the fuser then tries a smaller group.

Take `x - x.sum(-1, keepdim=True)`, for a contiguous `x` of shape [2, 3, 8]:

1. `indexing` gives the result the axes `i < 2`, `j < 3` and `k < 8`, and finds one store. With
   `v = x[24 * i + 8 * j + k]`, it stores `v - sum(v over k)` at the same index.
2. `partials` leaves the sum alone: the store needs it, so it cannot wait for a second stage.
3. `nests` makes a nest over the axes that the sum keeps, `i` and `j`. It has one loop over `k` for
   the sum, and then another for the store.
4. `layout` merges `i` and `j` into one axis of 6 rows, since every access walks them alike.
"""
