"""Unrolls each rewritten head over slices of its classes. `head/slicing.py` has the method."""

from torch.fx import Graph

from ..graph import Context
from ..head import slicing
from ..head.region import regions_of
from ..joint import head_and_loss


def run(graph: Graph, context: Context) -> Graph:
    if context.phase == "forward":  # With no gradient there was no joint graph.
        head_and_loss.run(graph, context)
    for region in regions_of(graph):
        if slices := slicing.slice_region(graph, region, context.shapes):
            classes = sum(part.width for part in slices)
            context.record(f"computed the scores of {classes} classes in {len(slices)} slices")
    return graph
