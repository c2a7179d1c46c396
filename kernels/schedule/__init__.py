"""The scheduler: from tensor expressions to the loop nests of one kernel.

`build.build_kernel` takes these steps:

| Module | Question |
|---|---|
| `indexing`, with `axes`, `affine` and `algebra` | What is stored at each point of which axes? |
| `partials` | Which reductions are shared between workers, and finished in a second stage? |
| `nests` | Which stores share a loop nest, and in which loop is each value computed? |
| `layout` | In what order do the loops go, and which can be merged? |
| `cost` | About how long does the kernel take? |

Any step may raise `Unfusable`, and the fuser then tries a smaller group.
"""
