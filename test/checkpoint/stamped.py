"""A framework whose every part holds one number, so that a mixture of two saves shows.

As a program, it saves for ever in a child that it kills at random moments, and checks what is left.
"""

import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch import nn

from machin import TorchFramework
from machin.checkpoint import Table, prune, verify

VALUES = torch.arange(200_000.0)  # four chunks, of which a stamp changes the last


class Rows:
    def __init__(self):
        self.values = VALUES.clone()

    def state_dict(self):
        return Table(values=self.values)

    def load_state_dict(self, state):
        self.values = state["values"]


class Stamped(TorchFramework):
    _is_top = _is_restorable = ["first", "second"]
    _is_stateful = ["count", "rows"]

    def __init__(self, stamp=-1):
        super().__init__()
        self.first, self.second, self.rows = nn.Linear(8, 8), nn.Linear(8, 8), Rows()
        self.count = stamp
        self.rows.values[-1] = stamp
        for model in self.top_models:
            nn.init.constant_(model.weight, stamp)

    @classmethod
    def store(cls, where, version, stamp):
        cls(stamp).save(where, version=version, extra=stamp, metrics={"stamp": stamp})

    @classmethod
    def read(cls, where, version=-1):
        """The stamp of a version, after checking that all its parts agree."""
        self = cls()
        if (record := self.resume(where, version=version)) is None:
            return None
        parts = [self.count, record.extra, record.metrics["stamp"], self.rows.values[-1].item()]
        parts += torch.cat([self.first.weight, self.second.weight]).unique().tolist()
        assert len(set(parts)) == 1, parts
        assert np.array_equal(self.rows.values[:-1], VALUES[:-1])
        return self.count


class Frozen(Stamped):
    """With two large frozen tensors, of which one follows the stamp, and a tag that moves."""

    def __init__(self, stamp=-1):
        super().__init__(stamp)
        for model, value in ((self.first, 7.0), (self.second, stamp)):
            model.base = nn.Parameter(torch.full((1 << 14,), float(value)), requires_grad=False)

    def save(self, *args, **kwargs):
        super().save(*args, share_frozen=True, tag="newest", **kwargs)

    def resume(self, *args, **kwargs):
        self.first.base.zero_()
        if record := super().resume(*args, **kwargs):
            assert (self.first.base == 7).all()
            assert (self.second.base == self.count).all()
        return record


def keep_saving(directory, stamp, committed):
    """New versions, overwrites and retention sweeps, in turn."""
    while True:
        stamp += 1
        Stamped.store(directory, stamp // 2, stamp)
        committed(stamp)
        prune(directory, last=2)


def kill_during_saves(directory, kills):
    Stamped.store(directory, 0, stamp := 0)
    delays, unfinished = random.Random(0), 0
    for _ in range(kills):
        pipe, report = os.pipe()
        if not (child := os.fork()):
            try:
                keep_saving(directory, stamp, lambda done: os.write(report, b"%d " % done))  # noqa: B023
            finally:
                os._exit(1)
        os.close(report)
        reported = os.read(pipe, 64)
        time.sleep(delays.uniform(0, 0.05))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        acknowledged = int((reported + os.read(pipe, 1 << 16)).split()[-1])
        os.close(pipe)
        unfinished += bool(os.listdir(f"{directory}/state/staging"))
        stamp = Stamped.read(directory)
        assert stamp in (acknowledged, acknowledged + 1)
        assert not any(verify(directory).values())
    print(f"{kills} kills, {unfinished} inside a commit or a deletion, nothing lost")


if __name__ == "__main__":
    torch.set_num_threads(1)
    kill_during_saves(sys.argv[1], int(sys.argv[2]))
