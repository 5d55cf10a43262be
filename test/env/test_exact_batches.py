"""Several environments resume as one: in a list, in subprocesses and as a vector environment."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector

from machin import ConfigError
from machin.checkpoint.decoding import snapshot
from machin.config.environments import factory
from machin.env import batch
from machin.env.batch import EnvList, Vectorized
from machin.env.recorder import fingerprint
from machin.env.subprocesses import Subprocesses
from test.env.test_exact_state import Curriculum, Global, Large, Opaque, Walk
from test.env.test_resumable import Drifting
from test.helpers import ROOT, warnings_in


def play(envs, first, last):
    trail = []
    for step in range(first, last):
        actions = np.random.default_rng(step).integers(2, size=envs.count)
        before = envs.state["state"].tolist()
        done = envs.step(actions if envs.is_vector else actions.tolist())
        rows = [None if rows is None else rows.tolist() for rows in (done.ended, done.real)]
        trail.append((before, done.next_state["state"].tolist(), done.reward.tolist(), rows))
    return trail


@contextlib.contextmanager
def opened(make):
    envs = make()
    try:
        yield envs
    finally:
        if not isinstance(envs, EnvList):
            (envs.env if envs.is_vector else envs).close()


def assert_resumes(make, cuts=(7, 30), steps=45):
    """Each part runs in new environments. Returns the snapshots."""
    with opened(make) as envs:
        envs.reset(list(range(envs.count)))
        unbroken = play(envs, 0, steps)
    parts, saved = [], []
    for first, last in zip((0, *cuts), (*cuts, steps), strict=True):
        with opened(make) as envs:
            if saved:
                assert envs.load_state_dict(saved[-1]) == []
            else:
                envs.reset(list(range(envs.count)))
            parts += play(envs, first, last)
            saved.append(snapshot(envs, "envs").state)
    assert parts == unbroken
    return saved


def member():
    return wrappers.NormalizeObservation(wrappers.DelayObservation(Curriculum(), 1))


class Shifted(gymnasium.vector.VectorRewardWrapper):
    count = 0

    def rewards(self, rewards):
        self.count += 1
        return rewards + self.count


def wrapped(env):
    return Shifted(vector.NormalizeReward(vector.RecordEpisodeStatistics(env)))


VECTORS = {
    **{
        f"{kind.__name__} {mode.name}": lambda kind=kind, mode=mode: wrapped(
            kind([member] * 3, autoreset_mode=mode)
        )
        for kind in (SyncVectorEnv, AsyncVectorEnv)
        for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)
    },
    "disabled": lambda: SyncVectorEnv([member] * 3, autoreset_mode=AutoresetMode.DISABLED),
    "unshared": lambda: AsyncVectorEnv([member] * 2, shared_memory=False),
    "arrays": lambda: gymnasium.make_vec("CartPole-v1", 5),
    "wrapped arrays": lambda: wrapped(
        vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 5))
    ),
}


@pytest.mark.parametrize("name", VECTORS)
def test_vector_environment_resumes_exactly_without_its_history(name, monkeypatch, caplog):
    monkeypatch.setattr(batch, "_MAX_LOG_BYTES", 50)
    cuts = (3, 30) if "Async" in name or name == "unshared" else range(1, 40, 3)
    assert not any(
        "log" in saved for saved in assert_resumes(lambda: Vectorized(VECTORS[name]()), cuts)
    )
    assert not warnings_in(caplog)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_worker_that_was_about_to_reset_does_so_after_a_resume(shared_memory):
    def make():
        members = [lambda: wrappers.TimeLimit(Walk(), 1)] * 2
        return Vectorized(AsyncVectorEnv(members, shared_memory=shared_memory))

    assert [saved["resetting"].all() for saved in assert_resumes(make, (1, 2), 4)[:2]] == [1, 0]


def test_resume_replays_only_the_members_current_episodes():
    envs, other = (
        Vectorized(SyncVectorEnv([lambda: gymnasium.make("CartPole-v1", 5)] * 4)) for _ in range(2)
    )
    envs.reset([0])
    play(envs, 0, 200)
    with mock.patch.object(
        CartPoleEnv, "step", autospec=True, side_effect=CartPoleEnv.step
    ) as step:
        other.load_state_dict(envs.state_dict())
    assert step.call_count == 4 * (200 % 6)  # each episode has five steps and one that resets
    assert type(other.env.envs[0]) is wrappers.TimeLimit


class OwnArrays(CartPoleVectorEnv):
    """A class of a user's, of which nothing is known."""


@pytest.mark.parametrize(
    "make", [lambda: OwnArrays(3), *(lambda c=c: SyncVectorEnv([c] * 2) for c in (Opaque, Large))]
)
def test_what_cannot_be_restored_directly_is_replayed_from_the_start(make, caplog):
    assert all(saved["log"] for saved in assert_resumes(lambda: Vectorized(make())))
    assert not warnings_in(caplog)


def test_history_that_is_too_long_is_warned_of_and_new_episodes_start(monkeypatch, caplog):
    monkeypatch.setattr(batch, "_MAX_LOG_BYTES", 50)
    envs, other = (Vectorized(vector.NormalizeObservation(OwnArrays(3))) for _ in range(2))
    envs.reset([0])
    play(envs, 0, 30)
    assert other.load_state_dict(envs.state_dict()) == [0, 1, 2]
    during, after = warnings_in(caplog)
    assert "too long to replay" in during
    assert "not exact" in after
    assert int(other.env.obs_rms.count) == 3 * (1 + 30 + 1)


def test_vector_of_walkers_that_the_first_release_saved_goes_on_as_it_did(caplog):
    def make():
        return SyncVectorEnv([lambda: gymnasium.make("BipedalWalker-v3", max_episode_steps=70)])

    actions = np.random.default_rng(0).uniform(-1, 1, (330, 1, 4)).astype(np.float32)
    plain, digest = make(), 0
    plain.reset(seed=3)
    for action in actions[:250]:
        digest = fingerprint(digest, *plain.step(action)[:2])
    saved = {"seed": 3, "digest": digest, "actions": actions[:250].tobytes()}
    for part in actions[250:290], actions[290:]:
        envs = Vectorized(make())
        assert envs.load_state_dict(saved) == []
        for action in part:
            assert (envs.step(action).next_state["state"] == plain.step(action)[0]).all()
        saved = snapshot(envs, "envs").state
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    "make",
    [
        lambda: EnvList([kind() for kind in (Drifting, type("Other", (Drifting,), {})) * 32]),
        lambda: Subprocesses(Drifting, 3),
        lambda: Vectorized(SyncVectorEnv([Drifting] * 64)),
        lambda: Vectorized(AsyncVectorEnv([Drifting] * 2)),
    ],
)
def test_many_inexact_environments_give_one_warning(make, caplog):
    with opened(make) as envs, opened(make) as other:
        envs.reset(list(range(envs.count)))
        play(envs, 0, 3)
        assert other.load_state_dict(envs.state_dict()) == list(range(envs.count))
        assert not other.state["state"].any()
    (warning,) = warnings_in(caplog)
    assert warning.count("Drifting did not replay") == 1


def test_subprocess_has_the_global_generators_to_itself_and_resumes_them(caplog):
    assert_resumes(lambda: Subprocesses(Global, 2))
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    "make", [lambda: Subprocesses(Walk, 2), lambda: Vectorized(AsyncVectorEnv([Walk] * 2))]
)
def test_workers_outlast_the_jobs_signals_and_end_when_they_are_closed(make):
    others = set(multiprocessing.active_children())
    with opened(make) as envs:
        workers = set(multiprocessing.active_children()) - others
        envs.reset([0, 1])
        saved = envs.state_dict()
        expected = play(envs, 0, 5)
        for worker in workers:
            os.kill(worker.pid, signal.SIGTERM)
            os.kill(worker.pid, signal.SIGINT)
        envs.load_state_dict(saved)
        assert play(envs, 0, 5) == expected
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_vector_environment_can_still_be_closed_by_force():
    first, second = (Vectorized(AsyncVectorEnv([Walk])).env for _ in range(2))
    first.close(terminate=True)  # the second's worker holds a copy of its pipe
    second.close()
    assert not first.processes[0].is_alive()


ABANDONS = """
import multiprocessing, os, sys, time, gymnasium
from machin.env import workers
from machin.env.subprocesses import Subprocesses

class Stuck(gymnasium.Wrapper):
    def reset(self, **options):
        os.kill(multiprocessing.parent_process().pid, 9)
        time.sleep(600)

workers._GRACE_SECONDS = 0.1
if not os.fork():
    envs = Subprocesses(lambda: gymnasium.make("CartPole-v1"), 2)
    sys.exit()
print(os.wait()[1], flush=True)
idle = Subprocesses(lambda: gymnasium.make("CartPole-v1"), 2)
Subprocesses(lambda: Stuck(gymnasium.make("CartPole-v1")), 1).reset([0])
"""


def test_no_worker_outlives_a_program_that_exits_or_is_killed():
    # The workers hold the output's pipe, so this returns only when they have all ended.
    done = subprocess.run(
        [sys.executable, "-c", ABANDONS], capture_output=True, text=True, timeout=100, cwd=ROOT
    )
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "0\n")


@pytest.fixture
def start_method(request):
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"], indirect=True)
def test_worker_that_is_not_forked_knows_the_ids_that_the_program_registered(
    start_method, monkeypatch
):
    class Local(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 9), gymnasium.spaces.Discrete(2)

        def __init__(self, value):
            self.value = np.float32([value])

        def reset(self, **options):
            return self.value.copy(), {}

        def step(self, action):
            return self.value.copy(), 0.0, False, False, {}

    lock = threading.Lock()
    for spec in (
        gymnasium.envs.registration.EnvSpec(
            "Local-v0", Local, max_episode_steps=2, kwargs={"value": 7}
        ),
        gymnasium.envs.registration.EnvSpec("Locked-v0", lambda: Local(lock.locked())),
    ):
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with opened(lambda: Subprocesses(factory("Local-v0"), 1)) as envs:
        envs.reset([0])
        assert envs.state["state"].tolist() == [[7]]
        assert [envs.step([0]).truncated.item() for _ in range(2)] == [False, True]
    with pytest.raises(ConfigError, match="Locked-v0 cannot be sent to a subprocess"):
        Subprocesses(factory("Locked-v0"), 1)
