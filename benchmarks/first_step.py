"""The time of Llama's first step in a new process, with empty caches and then with warm ones."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

_WARM_RUNS = 3


def measure(backend: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder is.
        variables = ("TORCH_ASCEND_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        environment = {**os.environ, **dict.fromkeys(variables, folder)}
        cold, *warm = (
            float(subprocess.check_output([sys.executable, __file__, backend], env=environment))
            for _ in range(1 + _WARM_RUNS)
        )
    return {"cold_s": cold, "warm_s": statistics.median(warm)}


if __name__ == "__main__":
    import torch
    import workloads

    llama = workloads.llama()
    start = time.perf_counter()
    llama.step(torch.compile(llama.function, backend=sys.argv[1]))
    print(time.perf_counter() - start)
