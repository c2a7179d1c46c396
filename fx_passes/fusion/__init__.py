"""The pass that groups operators into kernels, and the passes that prepare a graph for it.

`fuse` chooses the groups, asking `gain` what pays. `groups` builds a group's kernel, and `outline`
writes the result out as a graph.
"""
