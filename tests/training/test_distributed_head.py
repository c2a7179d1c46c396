"""The sliced head, with logits that get no gradient, under DDP and FSDP2 on two gloo ranks."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from head_cases import slicing_everything
from support import reporting
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CLASSES = 2000  # The head fills one of DDP's buckets, so Dynamo splits the graph there.


class Model(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(classes, 256), nn.Linear(256, 256)
        self.head = nn.Linear(256, classes, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.layer(self.embedding(tokens)).tanh())
        scores = logits[:, :-1].flatten(0, 1).float()
        return nn.functional.cross_entropy(scores, tokens[:, 1:].flatten()), logits


def trained(wrap, is_compiled):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = wrap(Model(CLASSES))
    if is_compiled:
        model.compile(backend="ascend", options={"strict": True})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    with slicing_everything(), reporting() as report:
        for length in (5, 7):
            optimizer.zero_grad()
            model(torch.randint(CLASSES, (3, length)))[0].backward()
            optimizer.step()
    if is_compiled:
        assert {"head_slices", "missing_gradients"} <= {
            rewrite.pass_name for rewrite in report().rewrites
        }
    return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]


def each_rank():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    for wrap in (
        lambda model: nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1),
        lambda model: fully_shard(model, mesh=mesh),
    ):
        torch.testing.assert_close(trained(wrap, True), trained(wrap, False), rtol=1e-5, atol=1e-6)
    dist.destroy_process_group()


@pytest.mark.slow
def test_weights_are_eagers():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    job = subprocess.run(
        [*torchrun, *loopback, __file__], env=os.environ | settings, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr[-6000:]


if __name__ == "__main__":
    each_rank()
