"""The driver against triton-ascend's own compile and launcher, and torch_npu's own task queue.

`launcher_checks.py` has the checks. They need a process in which the simulator is not active,
since it turns the queue off and takes the driver's place.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ascend_backend.simulator import installation, session

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
LAST_STAGE = """
[ "$1" = --version ] && exit
ir=$1
while [ $# -gt 0 ]; do [ "$1" = -o ] && cp "$ir" "$2.o"; shift; done; true
"""
TOOLS = {"bisheng": "echo hiipu64", "hivmc": LAST_STAGE, "hivmc-a5": LAST_STAGE}


def build_toolkit(root):
    """What triton-ascend needs of CANN."""
    header = root / "include/experiment/runtime/runtime/rt.h"
    for folder in (
        header.parent,
        *(root / name for name in ("lib64", "bin", "runtime", "compiler")),
    ):
        folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(HERE / "rt.c", header)
    # libascendcl is only linked against. At run time the simulator's has that name.
    for name, source in (("libruntime.so", HERE / "rt.c"), ("libascendcl.so", os.devnull)):
        command = ["cc", "-w", "-shared", "-fPIC", "-xc", source, f"-Wl,-soname,{name}"]
        subprocess.run([*command, "-o", root / "lib64" / name], check=True)
    for name, script in TOOLS.items():
        (root / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / "bin" / name).chmod(0o755)


def run_checks(root, soc, *selection):
    environment = session.environment(soc)
    packages = environment["PYTHONPATH"].split(os.pathsep)
    packages = [name for name in packages if Path(name).name != "startup"]
    tools = [root / "bin", installation.compiler_site() / "ascendnpuir/bin", os.environ["PATH"]]
    environment.pop("TRITON_INTERPRET", None)
    environment |= {
        "ASCEND_HOME_PATH": str(root),
        "TRITON_CACHE_DIR": str(root / "cache"),
        "TASK_QUEUE_ENABLE": "1",
        "PYTHONPATH": os.pathsep.join([*packages, str(installation.support_site())]),
        "PATH": os.pathsep.join(map(str, tools)),
        # First, because the simulator's libascendcl defines some of these functions too.
        "LD_PRELOAD": str(root / "lib64/libruntime.so"),
    }
    command = [sys.executable, "-m", "pytest", "-q", HERE / "launcher_checks.py", *selection]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_real_launcher(tmp_path):
    if not list(installation.torch_npu_site().glob("torch_npu/include/**/profiling/prof_api.h")):
        pytest.skip("this torch_npu lacks the profiler's header, which the launcher needs")
    try:
        build_toolkit(tmp_path)
        run_checks(tmp_path, "Ascend910B2", "-k", "not 950")
        if installation.stack().cann != "8.5":
            run_checks(tmp_path, "Ascend950PR_9589", "-k", "950")
    finally:
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # A header of 400 MB.
