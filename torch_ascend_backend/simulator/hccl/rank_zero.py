"""Lets rank 0 stand for all the ranks of a job that runs without values.

`torchrun`, and whatever is built on it, starts rank 0 alone, with the whole job's world size.
Under any other launcher the other ranks start, and leave when they come to join. Nobody is waited
for and no socket is opened, so the addresses in a cluster's command do no harm.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.launcher import api as launcher

from ..._common import children

_MOST_VISIBLE_DEVICES = 16  # As in `stand_in.c`. Further ranks are taken to be on other machines.


def install() -> None:
    """Replaces three functions of `torch.distributed`, which has no hooks for this."""
    launcher.launch_agent = _launch_rank_zero  # type: ignore[assignment]
    distributed_c10d.rendezvous = _rendezvous_alone  # type: ignore[assignment]
    _replace_gloo()


def _launch_rank_zero(
    config: launcher.LaunchConfig,
    entrypoint: Callable[..., Any] | str,
    args: Sequence[Any],
    **_: Any,
) -> dict[int, Any]:
    """In place of torchrun's agent: runs the worker once, in rank 0's environment."""
    local_ranks = config.nproc_per_node
    devices = torch.get_device_module("npu").device_count()
    if devices < min(local_ranks, _MOST_VISIBLE_DEVICES):
        problem = f"the command starts {local_ranks} ranks, on a machine of {devices} visible NPUs"
        sys.exit(f"ascend-backend: {problem}: give --devices {local_ranks}")

    ranks = str(local_ranks * config.max_nodes)
    environment = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
        "WORLD_SIZE": ranks,
        "ROLE_WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": str(local_ranks),
        "GROUP_WORLD_SIZE": str(config.max_nodes),
        "ROLE_NAME": config.role,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }
    print(f"--no-values: rank 0 stands for all {ranks} ranks.", file=sys.stderr, flush=True)
    if callable(entrypoint):
        os.environ.update(environment)
        return {0: entrypoint(*args)}
    arguments = [str(argument).replace("${local_rank}", "0") for argument in args]
    status = children.run([entrypoint, *arguments], os.environ | environment)
    if status:
        sys.exit(status)
    return {0: None}


def _rendezvous_alone(
    url: str, rank: int = -1, world_size: int = -1, **_: object
) -> Iterator[tuple[dist.Store, int, int]]:
    """Gives rank 0 a store of its own, and ends any other rank."""
    query = dict(parse_qsl(urlparse(url).query))

    def setting(name: str, given: int) -> int:
        found = given if given >= 0 else query.get(name, os.environ.get(name.upper()))
        if found is None:
            raise ValueError(f"init_process_group needs `{name}`, or {name.upper()} to be set")
        return int(found)

    rank = setting("rank", rank)
    if rank != 0:
        print(f"--no-values: rank {rank} leaves its work to rank 0.", file=sys.stderr, flush=True)
        os._exit(0)  # The script's own clean-up would expect a process group.
    yield dist.HashStore(), 0, setting("world_size", world_size)


def _replace_gloo() -> None:
    """Gloo would wait for the other ranks. PyTorch's fake backend answers for them."""
    make_group = distributed_c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    def without_gloo(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if "gloo" in call.arguments["backend"] and call.arguments["group_size"] > 1:
            import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers it)

            call.arguments["backend"] = call.arguments["backend"].replace("gloo", "fake")
        return make_group(*call.args, **call.kwargs)

    distributed_c10d._new_process_group_helper = without_gloo
