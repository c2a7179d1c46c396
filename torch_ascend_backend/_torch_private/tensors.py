"""How to tell, without reading a tensor, whether it still holds what it held."""

from collections.abc import Hashable

from torch import Tensor
from torch.fx import Node

from . import StorageWeakRef
from .features import COMPILING

_current_graph_task_id = COMPILING.needs("torch._C:_current_graph_task_id")


def contents_key(x: Tensor) -> Hashable:
    """Equal for tensors that view the same memory alike, unless autograd saw a write between."""
    layout = x.shape, x.stride(), x.storage_offset(), x.dtype
    return StorageWeakRef(x.untyped_storage()), layout, x._version


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def is_in_backward() -> bool:
    """Whether autograd's engine is running this code, as when a checkpoint repeats a forward."""
    return bool(_current_graph_task_id() != -1)


def is_module_state(graph_input: Node) -> bool:
    """Whether Dynamo found this input on a module, as it does parameters and buffers."""
    return bool(graph_input.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
