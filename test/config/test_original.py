"""The `config.json` of the original Machin. The keys and defaults are those that it writes."""

import json
import math
from pathlib import Path

import pytest
import yaml
from torch import nn
from typer.testing import CliRunner

from machin import DQN, ConfigError
from machin.cli import app
from machin.utils.conf import load_config_file
from test.helpers import warnings_in


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def machin(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


class Network(nn.Linear):
    def __init__(self, state_dim, action_num):
        super().__init__(state_dim, action_num)


def models(*names):
    return {"models": names, "model_args": [[]] * len(names), "model_kwargs": [{}] * len(names)}


def groups(*names):
    return {f"{name}_{key}": "all" for name in names for key in ("group_name", "members")}


BASIC = {"optimizer": "Adam", "gradient_max": math.inf}
BASIC |= dict.fromkeys(("lr_scheduler", "lr_scheduler_args", "lr_scheduler_kwargs"))
LOSS = {"criterion": "MSELoss", "criterion_args": [], "criterion_kwargs": {}, "discount": 0.99}
USUAL = BASIC | LOSS | {"batch_size": 100, "visualize": False, "visualize_dir": ""}
USUAL |= {"replay_size": 500_000, "replay_device": "cpu", "replay_buffer": None}
Q = USUAL | models("QNet", "QNet") | {"learning_rate": 1e-3, "epsilon_decay": 0.9999}
Q |= {"update_rate": 0.005, "update_steps": None, "mode": "double"}
D = USUAL | models("Actor", "Actor", "Critic", "Critic") | {"update_rate": 1e-3}
D |= {"update_steps": None, "actor_learning_rate": 5e-4, "critic_learning_rate": 1e-3}
VALUE = models("Actor", "Critic") | {"entropy_weight": None, "value_weight": 0.5}
A = USUAL | VALUE | {"actor_update_times": 5, "critic_update_times": 10, "gae_lambda": 1.0}
A |= {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "normalize_advantage": True}
APEX = groups("model_server", "apex") | {"learner_process_number": 1}
TRPO = A | {"kl_max_delta": 0.01, "damping": 0.1, "hv_mode": "fim", "conjugate_eps": 1e-8}
IMPALA = BASIC | LOSS | VALUE | groups("model_server", "impala") | {"replay_size": 500}
IMPALA |= {"batch_size": 5, "learning_rate": 0.002, "isw_clip_c": 0.5, "isw_clip_rho": 2.0}
ARS = BASIC | models("Actor") | groups("ars") | {"noise_std_dev": 0.02, "noise_seed": 12345}
ARS |= {"rollout_num": 32, "used_rollout_num": 16, "normalize_state": True}
SETTINGS = {
    "DQN": Q,
    "DQNPer": Q,
    "DQNApex": Q | APEX,
    "RAINBOW": Q | {"value_min": -1.0, "value_max": 1.0, "reward_future_steps": 3},
    "DDPG": D,
    "DDPGPer": D,
    "DDPGApex": D | APEX,
    "HDDPG": D | {"q_increase_rate": 1.0, "q_decrease_rate": 1.0},
    "TD3": D | models("Actor", "Actor", *["Critic"] * 4),
    "SAC": D | models("Actor", *["Critic"] * 4) | {"target_entropy": None},
    "A2C": A,
    "A3C": A | groups("grad_server"),
    "PPO": A | {"surrogate_loss_clip": 0.2},
    "TRPO": TRPO,
    "IMPALA": IMPALA,
    "ARS": ARS,
}


def write(frame, settings=None, name="CartPole-v1", **others):
    env = {"env_name": name, "render_every_episode": 100, "act_kwargs": {}}
    config = {"frame": frame, "frame_config": settings or SETTINGS[frame], "gpus": [0]}
    config |= {"env": "openai_gym", "train_env_config": env, "test_env_config": env}
    config |= {"root_dir": "trial", "max_episodes": 1, "episode_per_epoch": 10}
    Path("config.json").write_text(json.dumps(config | others, indent=4, sort_keys=True))


def translated(*arguments):
    return yaml.safe_load(machin("config", "config.json", *arguments))


@pytest.mark.parametrize("frame", SETTINGS)
def test_generated_config_trains_with_one_warning(frame, caplog):
    write(
        frame, name="Pendulum-v1" if "DDPG" in frame or frame in ("TD3", "SAC") else "CartPole-v1"
    )
    assert "steps, in trial" in machin("train", "config.json", "--steps", "20")
    (warning,) = warnings_in(caplog)
    assert "episode_per_epoch, gpus, test_env_config.act_kwargs" in warning
    assert "default networks stand in" in warning


def test_own_models_train_for_max_episodes_and_the_same_command_resumes(caplog):
    own = {"models": [f"{__name__}.Network"] * 2, "model_args": [[4, 2]] * 2}
    write("DQN", Q | own | {"update_rate": None, "update_steps": 5}, max_episodes=3)
    first = machin("train", "config.json")
    assert "stand in" not in caplog.text
    stored = load_config_file("trial/config.yaml")
    assert (stored.env, stored.train.episodes) == ("CartPole-v1", 3)
    assert stored.frame_config.models == own["models"]
    assert machin("train", "config.json") == first
    machin("train", "config.json", "--set", "train.episodes=5")
    assert load_config_file("trial/config.yaml").train.episodes == 5
    assert "resum" in caplog.text
    assert isinstance(DQN.init_from_config(load_config_file("config.json")).qnet, Network)


def test_printed_translation_is_a_config_of_our_own(caplog):
    write("IMPALA", test_env_config={"env_name": "CartPole-v0"}, root_dir=2024)
    config = translated()
    expected = {"critic_learning_rate": 0.002, "trace_max": 0.5, "rho_max": 2, "batch_size": 100}
    assert config["frame_config"].items() >= expected.items()
    expected = {"out": "2024", "episodes": 1, "steps": None, "eval_env": "CartPole-v0"}
    assert config["train"].items() >= expected.items()
    assert "frame_config.batch_size" in warnings_in(caplog)[0]
    Path("ours.yaml").write_text(yaml.safe_dump(config))
    assert yaml.safe_load(machin("config", "ours.yaml")) == config
    assert len(warnings_in(caplog)) == 1


def test_renamed_and_nested_settings_keep_their_values():
    write("ARS")
    expected = {"noise_std": 0.02, "directions": 32, "top_directions": 16}
    assert translated()["frame_config"].items() >= expected.items()
    inner = {f"{n}_config": {"frame": n, "frame_config": SETTINGS[n]} for n in ("PPO", "TRPO")}
    inner["TRPO_config"]["frame_config"] = TRPO | {"damping": 0.25}
    write("GAIL", models("Discriminator") | inner | {"constrained_policy_optimization": "TRPO"})
    policy = translated()["frame_config"]["constrained_policy_optimization"]
    assert (policy["frame"], policy["frame_config"]["damping"]) == ("TRPO", 0.25)


def test_misspelt_key_is_named_with_the_nearest_one(caplog):
    write("DQN", {"learning_rte": 0.1})
    translated()
    assert "learning_rte (did you mean learning_rate?)" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": "magent"}, r'env: .* must be "openai_gym", not .magent.* \(line 2\)'),
        ({"train_env_config": {}}, "train_env_config.env_name: name an environment"),
        ({"max_episodes": 0}, r"train.episodes: 0 is not valid.* \(line \d+\)"),
        ({"settings": Q | {"model_args": [[4, 2]] * 2}}, r".*\(qnet\): unknown name QNet"),
    ],
)
def test_bad_original_config_names_the_cause(changes, message):
    write("DQN", **changes)
    with pytest.raises(ConfigError, match=f"^config.json, {message}"):
        translated()
