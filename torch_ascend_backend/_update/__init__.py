"""Clipping and the steps of Adam, AdamW and SGD, as a few launches for any number of weights.

Neither is traced. Each call reads the optimizer as eager does, sorts the weights into tables, and
launches one kernel for each table. So the order of the state, the settings and the set of weights
with a gradient may all change from step to step, and compiling takes no longer for more weights.

| `update.py`   | is the entry: stand-ins for `clip_grad_norm_` and `optimizer.step`     |
| `calls.py`    | runs a graph in which Dynamo has left calls of those                   |
| `clipping.py` | finds the gradients' norm, and scales them                             |
| `stepping.py` | reads an optimizer, and makes a *row* of tensors for each weight       |
| `formulas.py` | says what is computed for one row                                      |
| `tables.py`   | sorts like rows into a *table*, and makes its kernel                   |
| `memory.py`   | says which tensors a kernel can take. torch itself does the other rows |
"""
