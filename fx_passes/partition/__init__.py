"""Splits the joint graph into a forward and a backward: what is saved, and what is recomputed.

| `split.py`        | calls torch's partitioner                                          |
| `saved_copies.py` | saves a copy of what the caller may change before the backward     |
| `reusable.py`     | names the results that `activation_memory` may keep                |
| `stretches.py`    | adds checkpoints for `activation_memory`, to a graph that has none |
"""
