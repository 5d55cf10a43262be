"""Real processes, really killed."""

import signal
import subprocess
import sys
import time

import torch

from machin.checkpoint import list_versions
from test.helpers import CHILD_ENV, metrics_of, python

ARGUMENTS = """-m machin train --algo ppo --env CartPole-v1 --steps 7000 --checkpoint-every 700
    --no-compile --set frame_config.normalize_state=true --set frame_config.epochs=4
    --set train.eval_episodes=1 --set train.log_every=100 --out""".split()


def rows(run):
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def test_run_survives_each_signal_bit_for_bit(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    python(*ARGUMENTS, whole)
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGINT, 130)):
        wanted, deadline = rows(parts) + 17, time.monotonic() + 120
        process = subprocess.Popen(
            [sys.executable, *ARGUMENTS, parts],
            env=CHILD_ENV,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        while rows(parts) < wanted and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait(60) == status
        if number != signal.SIGKILL:  # it finished its step and saved
            assert list_versions(parts / "checkpoints")[-1].version >= metrics_of(parts)[-1]["step"]
    assert "resumed" in python(*ARGUMENTS, parts).stderr
    assert metrics_of(parts) == metrics_of(whole)
    for name in ("actor", "critic", "state_normalizer"):
        states = [torch.load(run / f"checkpoints/{name}_7000.pt") for run in (whole, parts)]
        torch.testing.assert_close(*states, atol=0, rtol=0)


def test_second_process_is_refused(tmp_path):
    command = [sys.executable, *ARGUMENTS, tmp_path, "--steps", "1e6"]
    with subprocess.Popen(command, env=CHILD_ENV) as first:
        try:
            while not rows(tmp_path) and first.poll() is None:
                time.sleep(0.05)
            second = python(*command[1:], check=False)
        finally:
            first.kill()
    assert second.returncode == 2
    assert "another process is training" in second.stderr
