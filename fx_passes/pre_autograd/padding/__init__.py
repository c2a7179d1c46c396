"""Runs a graph on the rows of its batch that something depends on, and on no others.

A *row* is one position of one sequence. Most of a transformer treats each row alone, so it can as
well run on the *live* rows laid end to end:

    a a a . .                                            attention: a a a | b b b b
    b b b b .     gather ->   a a a b b b b   -> ...     linear, norm, loss: row by row

A row is live if a result needs it, as a label's row is needed by the loss, or if a live row attends
to it. Which those are depends only on masks and labels. So they are found before the graph runs,
and it is given their indices: one graph serves every batch.

| `axes.py`       | says where a tensor has its batch and its positions                        |
| `row_wise.py`   | follows those axes through each operator that keeps the rows apart         |
| `attentions.py` | reads a call of attention, which is the one operator that may mix rows     |
| `known.py`      | finds what can be computed before the graph: masks and labels              |
| `conditions.py` | recognises the operators that need only some rows, and says which          |
| `analysis.py`   | decides from all that which nodes are packed                               |
| `padding.py`    | is the pass: it packs those, or says why none can be                       |
| `packing.py`    | rewrites the graph                                                         |
| `row_inputs.py` | adds the graph's new inputs, such as the indices of the live rows          |
| `live_rows.py`  | finds a batch's live rows and makes those inputs, before each call         |
| `sequences.py`  | reads a batch's attention mask for that                                    |
"""
