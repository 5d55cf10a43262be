"""What a person sees of a run: the progress display, the log, and names in both."""

import fcntl
import logging
import os
import re
import struct
import sys
import termios
from types import SimpleNamespace

import pytest
from rich.text import Text
from torch.utils.data import DataLoader

from machin import EnvRunner
from machin.engine import Events
from machin.engine.callbacks import progress
from machin.log import logger
from machin.rl import runs
from machin.supervised import Accuracy
from test.supervised.helpers import Stream, loader, runner

NAMES = ["balanced_top1_accuracy_[bold]", "macro_averaged_score_[/x]_:smile:", "two\nlines"]


@pytest.fixture
def screen(monkeypatch, capsys):
    """Stderr is a terminal of 80 columns. Gives the lines that were drawn on it."""
    for name, value in {"TTY_COMPATIBLE": "1", "COLUMNS": "80", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])

    def lines():
        drawn = re.split("[\r\n]", capsys.readouterr().err)
        return [text for line in drawn if (text := Text.from_ansi(line).plain.rstrip())]

    return lines


def agent_runner():
    env = {"id": "MountainCar-v0", "kwargs": {"max_episode_steps": 20}}  # -1 for each step
    config = runs.complete({"frame": "DQN", "env": env})
    return EnvRunner(runs.build_agent(config), config["env"], warmup_steps=10_000)


def test_long_metric_names_are_shown_whole_and_as_text(screen):
    runner(valid=loader(), metrics={name: Accuracy() for name in NAMES}, progress=True).fit(2)
    lines = screen()
    assert max(map(len, lines)) <= 80
    assert lines[1] == "epoch 1/2"
    bar = max(number for number, line in enumerate(lines) if "steps/s" in line)
    assert re.fullmatch(r"[━-]{40,} 100% +[\d,.]+ steps/s  took 00:\d\d", lines[bar])
    facts = [fact.rpartition(" ")[0] for line in lines[bar + 1 :] for fact in line.split("  ")]
    names = [f"valid_{name}" for name in ("loss", *NAMES[:2], r"two\nlines")]
    assert facts == ["epoch", "train_loss", *names]


def test_what_a_program_prints_beside_the_bar_stays_text(screen):
    run = runner(progress=True)

    @run.on(Events.EPOCH_END)
    def report(state):
        print("runs/[bold]a[/x]:smile:", file=sys.stderr)
        print("half a [/line] :smile:", end="", file=sys.stderr, flush=True)

    run.fit()
    assert {"runs/[bold]a[/x]:smile:", "half a [/line] :smile:"} <= set(screen())


@pytest.mark.parametrize(
    ("limits", "share", "position"),
    [
        ({"max_episodes": 2}, "50%", "episode 2/2  step 40  return -20"),
        ({"max_episodes": 9, "max_steps": 25}, "80%", "episode 1/9  step 25/25  return -20"),
    ],
)
def test_bar_follows_the_nearest_limit(limits, share, position, screen, monkeypatch):
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    with agent_runner() as run:
        run.fit(**limits)
    lines = screen()
    (halfway,) = (n for n, line in enumerate(lines) if re.search(r"step 20\b", line))
    assert f" {share} " in lines[halfway - 1]
    assert " 100% " in lines[-2]
    assert lines[-1] == position


@pytest.mark.parametrize("variables", [{"TTY_COMPATIBLE": "0"}, {"FORCE_COLOR": "1"}])
def test_log_has_plain_lines_where_nothing_can_be_redrawn(variables, monkeypatch, caplog, capsys):
    monkeypatch.delenv("TTY_COMPATIBLE", raising=False)
    for name, value in (variables | {"TERM": "dumb"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    runner(train=DataLoader(Stream(), 11), progress=True).fit(1)
    assert caplog.messages[0].startswith("epoch 1/1  step 1  train_loss ")
    assert re.fullmatch(
        r"epoch 1/1  step 2  train_loss \S+  \S+ steps/s  took \S+", caplog.messages[-1]
    )
    assert capsys.readouterr().err == ""


def test_first_line_of_the_log_has_the_time_left(monkeypatch, caplog):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    run = runner(progress=True)
    clock = SimpleNamespace(monotonic=lambda: 20.0 * run.state.step)
    monkeypatch.setattr(progress, "time", clock)
    run.fit(max_steps=4)
    assert caplog.messages[0].endswith("0.05 steps/s  01:00 left")


def test_long_log_line_breaks_between_words_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    message = "train_loss 1, valid_loss 2, runs/[bold]:smile:"
    logger.info(message)
    assert capsys.readouterr().err == f"machin: {message}\n"
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 30, 0, 0))
    with open(ours, "rb") as reader, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        logger.info(message)
        print("end", file=terminal, flush=True)
        lines = [line.decode().rstrip() for line in iter(reader.readline, b"end\r\n")]
    assert lines == ["machin: train_loss 1,", "  valid_loss 2,", "  runs/[bold]:smile:"]
