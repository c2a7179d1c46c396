"""A small job on two gloo ranks: they match eager, and make the same choices."""

import os
import subprocess
import sys

import pytest
import ranks_job


@pytest.mark.parametrize("kind", ["quick", pytest.param("slow", marks=pytest.mark.slow)])
def test_two_ranks(tmp_path, kind):
    """One test, so that parallel test processes do not each start the job."""
    command = [sys.executable, ranks_job.__file__, tmp_path, kind]
    ranks = []
    for rank in range(2):
        settings = {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        settings["TORCH_ASCEND_CACHE_DIR"] = str(tmp_path / "cache")
        with (tmp_path / f"log {rank}").open("w") as log:
            ranks.append(subprocess.Popen(command, env=os.environ | settings, stderr=log))
    statuses = [process.wait() for process in ranks]
    logs = "\n".join(path.read_text()[-4000:] for path in tmp_path.glob("log *"))
    assert statuses == [0, 0], logs
    for case in ranks_job.CASES[kind]:
        assert len(list(tmp_path.glob(f"{case.__name__} *"))) == 2
