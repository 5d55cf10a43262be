"""A video shows the first episode in real time, and changes no return."""

import os
import sys
import tracemalloc

import av
import gym
import gymnasium
import numpy as np
import pytest
from PIL import Image

from machin import MADDPG, PPO, ConfigError
from machin.rl import evaluate
from test.helpers import Counting, make


class Fading(Counting):
    """Its red grows by 20 with each step. Rewards and rendering both draw random numbers."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=5, render_mode=None, fps=10, sides=(31, 45)):
        super().__init__(length)
        self.render_mode, self.sides = render_mode, sides
        self.metadata = self.metadata | {"render_fps": fps}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.np_random.random() + np.random.random(), *rest

    def render(self):
        self.np_random.random(), np.random.random()
        return np.full((*self.sides, 3), (20 * self.time % 256, 100, 200), np.uint8)


def fading(**kwargs):
    return {"id": f"{__name__}.Fading", "kwargs": kwargs}


def frames(path):
    """Each frame, and the seconds in all. Pillow reads a GIF, since it did not write it."""
    if path.suffix == ".mp4":
        with av.open(path) as file:
            pictures = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
            return pictures, file.duration / av.time_base
    pictures, milliseconds = [], 0
    with Image.open(path) as file:
        for i in range(file.n_frames):
            file.seek(i)
            pictures.append(np.array(file.convert("RGB")))
            milliseconds += file.info["duration"]
    return pictures, milliseconds / 1000


@pytest.mark.parametrize(
    ("name", "shape", "error"), [("a.mp4", (32, 46, 3), 6), ("a.gif", (31, 45, 3), 0)]
)
def test_video_has_each_frame_of_the_first_episode_at_its_rate(name, shape, error, tmp_path):
    evaluate(make("dqn", inputs=1), fading(), 25, video=tmp_path / name)
    pictures, seconds = frames(tmp_path / name)
    assert (len(pictures), seconds, pictures[0].shape) == (6, 0.6, shape)
    for time, picture in enumerate(pictures):
        assert np.abs(picture - np.array([20 * time, 100, 200])).max() <= error
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(("fps", "count", "seconds"), [(30, 30, 1), (100, 15, 0.3), (2.5, 30, 12)])
def test_gif_keeps_real_time_within_what_viewers_show(fps, count, seconds, tmp_path):
    evaluate(make("dqn", inputs=1), fading(length=29, fps=fps), 1, video=tmp_path / "a.gif")
    pictures, found = frames(tmp_path / "a.gif")
    assert (len(pictures), found) == (count, pytest.approx(seconds, abs=0.011))


@pytest.mark.parametrize(
    "env", [fading(), Fading(render_mode="rgb_array"), lambda: Fading(render_mode="rgb_array")]
)
def test_returns_are_the_same_although_rendering_draws_numbers(env, tmp_path):
    agent = make("dqn", inputs=1)
    assert evaluate(agent, env, 23, video=tmp_path / "a.mp4") == evaluate(agent, env, 23)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_long_episode_is_not_held_in_memory(name, tmp_path):
    agent, env = make("dqn", inputs=1), fading(length=200, sides=(200, 200))
    evaluate(agent, fading(), 1, video=tmp_path / name)  # the imports
    tracemalloc.start()
    try:
        evaluate(agent, env, 1, video=tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 200 * 200 * 3 * 200 / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("cls", "env"),
    [(PPO, "LunarLander-v3"), (PPO, "gym:CartPole-v1"), (MADDPG, "mpe2.simple_spread_v4")],
)
def test_other_packages_environments_are_filmed_without_a_screen(cls, env, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    agent = cls.init_from_config({"env": env})
    returns, variables = evaluate(agent, env, 2), dict(os.environ)
    assert evaluate(agent, env, 2, video=tmp_path / "a.mp4") == returns
    assert frames(tmp_path / "a.mp4")[0][-1].std() > 5
    assert dict(os.environ) == variables


def test_old_environment_renders_by_its_mode_keyword(tmp_path):
    class Old(gym.Env):
        metadata = {"render.modes": ["human", "rgb_array"], "video.frames_per_second": 4}
        observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

        def reset(self):
            return np.zeros(1)

        def step(self, action):
            return np.zeros(1), 1.0, True, {}

        def render(self, mode="human"):
            assert mode == "rgb_array"
            return np.zeros((8, 8), np.uint8)

    evaluate(make("dqn", inputs=1), Old(), 1, video=tmp_path / "a.mp4")
    assert frames(tmp_path / "a.mp4")[1] == 0.5


class NeverStepped(Fading):
    def step(self, action):
        raise AssertionError("the mistake must show before any step")


class Textual(NeverStepped):
    def render(self):
        return "text"


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (NeverStepped(), {"video": "a.avi"}, r"ends in \.mp4 or \.gif"),
        ("test.helpers.Counting", {"video": "a.gif"}, "cannot render"),
        (NeverStepped(), {"video": "a.gif"}, 'render_mode="rgb_array"'),
        (Textual(1, "rgb_array"), {"video": "a.gif"}, "must render an array of uint8"),
        (NeverStepped(1, "rgb_array", fps=0), {"video": "a.gif"}, "render_fps"),
        (NeverStepped(1, "rgb_array"), {"video": "a.gif/b.mp4"}, "cannot be written"),
        (NeverStepped(), {"record": "a.gif/b.npz"}, "cannot be written"),
        (NeverStepped(), {"video": "a.gif", "record": "./a.gif"}, "are both"),
    ],
)
def test_mistake_shows_at_once_and_keeps_the_older_file(
    env, options, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.gif").write_text("older")
    with pytest.raises(ConfigError, match=message):
        evaluate(make("dqn", inputs=1), env, **options)
    assert (os.listdir(), (tmp_path / "a.gif").read_text()) == (["a.gif"], "older")


@pytest.mark.parametrize("package", ["av", "pygame"])
def test_missing_package_gives_the_install_command(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[video\]"'):
        evaluate(make("dqn"), "CartPole-v1", video=tmp_path / "a.mp4")
    assert os.listdir(tmp_path) == []


def test_error_of_the_environment_leaves_no_file(tmp_path):
    class Breaking(gymnasium.RewardWrapper):
        def reward(self, reward):
            raise OSError("the robot is gone")

    with pytest.raises(OSError, match="the robot is gone"):
        evaluate(make("dqn", inputs=1), Breaking(Fading(5, "rgb_array")), video=tmp_path / "a.mp4")
    assert os.listdir(tmp_path) == []
