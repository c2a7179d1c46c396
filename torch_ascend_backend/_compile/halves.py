"""What compiling gives for a forward and for a backward: data, which the graph cache can keep."""

from dataclasses import dataclass

from torch.fx import GraphModule

from .._codegen.program import Program


@dataclass
class Forward:
    program: Program
    mutated: list[int]  # The positions of the inputs that it changes.
    is_backward_pruned: bool  # Whether its backward takes None for an output with no gradient.


@dataclass
class Backward:
    """One that needs all of its gradients, or has only one."""

    program: Program
    gradients: tuple[int, ...]  # Their positions among its inputs.
    results: int


@dataclass
class PrunableBackward:
    """One with several gradients. It is compiled when a call shows which of them are missing."""

    graph: GraphModule | bytes  # Pickled, if it is to be cached.
    gradients: tuple[int, ...]
    results: int


Half = Forward | Backward | PrunableBackward
