"""Ranks for the tests. They are forked, which spares each the import of torch, and use loopback."""

import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import gymnasium
import torch
from torch import distributed as dist

from machin import distributed


class Failure:
    def __init__(self, error):
        self.error, self.trace = error, traceback.format_exc()


def _work(function, rank, count, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", count), **options)
    try:
        result = function()
        dist.barrier()
    except BaseException as error:
        result = Failure(error)
    Path(f"{folder}/{rank}").write_bytes(pickle.dumps(result))


def on_ranks(count, function, may_fail=False):
    """What `function` returns on each rank; with `may_fail`, or raises. None for a killed rank."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_work, args=(function, r, count, folder)) for r in range(count)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        files = [Path(f"{folder}/{rank}") for rank in range(count)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    traces = [result.trace for result in results if isinstance(result, Failure)]
    assert may_fail or not (traces or any(process.exitcode for process in ranks)), "\n".join(traces)
    return [result.error if isinstance(result, Failure) else result for result in results]


def logged():
    """The list that collects this process's warnings from now on."""
    handler, lines = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("machin").addHandler(handler)
    return lines


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Mortal(gymnasium.Wrapper):
    """At its 150th step on rank 1, it sends itself the signal that a file names, once."""

    steps = 0

    def step(self, action):
        self.steps += 1
        Path(f"pid.{os.getpid()}").touch()
        if self.steps == 150 and distributed.rank() == 1 and Path("signal").exists():
            name = Path("signal").read_text()
            Path("signal").unlink()
            if name == "node":  # the agent too
                os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), getattr(signal, name, signal.SIGKILL))
        return self.env.step(action)


def all_equal(tensors):
    return all(torch.equal(tensors[0], tensor) for tensor in tensors)
