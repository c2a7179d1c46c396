"""From a kernel's IR to the Triton text of its launches, at the sizes of one call.

| Step | Modules |
|---|---|
| Choose each nest's form | `plan`, with the rewrites of `long_rows`, `picks` and `shared_rows` |
| Choose its tiles | `tiling`, which asks `footprint` what fits and `traffic` what is moved |
| Write it | `triton_emitter`, `nest`, `values` and `tile_text` |

Start with `tile`, which defines the words that the others use. A *program* is Triton's word for one
running copy of a function, and each has a vector core to itself.
"""
