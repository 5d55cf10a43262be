"""The shell scripts of docs/distributed.md, as they stand there."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from test.helpers import CHILD_ENV, ROOT, metrics_of

PAGE = (ROOT / "docs" / "distributed.md").read_text()
# torchrun listens on every interface, so it gets a network that has none but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
STAND_INS = {
    "scontrol": '[ "$*" = "show hostnames node[1-2]" ] && printf "127.0.0.1\\nnode2\\n"',
    "srun": '"$@" & first=$!; "$@"; second=$?; wait $first && exit $second',
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def test_slurm_script_trains_one_run_on_two_nodes(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("needs unshare, iproute2, and the right to make a network namespace")
    (config,), (node, batch) = blocks("yaml"), blocks("sh")
    for name, text in {"run.yaml": config, "node.sh": node, "job.sh": batch}.items():
        (tmp_path / name).write_text(text)
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = CHILD_ENV | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NAME": "my-job",
        "SLURM_NNODES": "2",
        "SLURM_CPUS_PER_TASK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun's --local-addr, in place of the host's name
    }
    command = [*ISOLATED, "bash", "job.sh"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=variables, process_group=0, **pipes) as job:
        try:
            output = job.communicate(timeout=240)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)
    assert job.returncode == 0, output
    assert output.count("Trained for 2,048 steps") == 1
    run = tmp_path / "runs" / "my-job"
    assert metrics_of(run)[-1]["step"] == 2048
    (manifest,) = (run / "checkpoints" / "state").glob("2048.*.json")
    assert len(json.loads(manifest.read_text())["parts"]) == 2
