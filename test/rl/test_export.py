"""An exported policy gives the agent's actions, or is refused with the cause."""

import builtins
import os
import random
import re
import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

from machin import DDPG, DQN, PPO, ConfigError, EnvRunner, rng
from machin.config.environments import factory
from machin.rl import export, runs
from test.envs import Pairs, env_for
from test.helpers import ROOT, Critic, make, mlp, python, scripted, warnings_in, weights

VECTOR = spaces.Box(-3, 3, (4,))


def loaded(path):
    """As a user would run the file: a dict for several inputs, and for several outputs."""
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()

        def run(given):
            several = isinstance(given, dict)
            # In another order than that of the space, which a user need not know.
            tensors = {k: torch.tensor(given[k]) for k in reversed(given)} if several else None
            output = module(tensors or torch.tensor(given))
            return (
                {k: v.numpy() for k, v in output.items()}
                if type(output) is dict
                else output.numpy()
            )

        return run
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    assert {value.shape[0] for value in (*session.get_inputs(), *session.get_outputs())} == {
        "batch"
    }

    def run(given):
        outputs = session.run(None, given if isinstance(given, dict) else {"observation": given})
        if len(names) == 1:
            return outputs[0]
        return {n.removeprefix("action/"): o for n, o in zip(names, outputs, strict=True)}

    return run


def stacked(rows):
    if isinstance(rows[0], dict):
        return {key: stacked([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


def assert_acts_alike(agent, path, observations, inputs=lambda batch: batch):
    run = loaded(path)
    for rows in (observations[:1], observations):
        found, expected = run(inputs(stacked(rows))), stacked([agent.predict(o) for o in rows])
        for name in expected if isinstance(expected, dict) else [...]:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5, strict=True)


def played(env, count=12):
    with factory(env)() as made:
        return [made.reset(seed=seed)[0] for seed in range(count)]


def varied(agent, env):
    """With statistics from the environment, and weights that make the action depend on them."""
    EnvRunner(agent, env, seed=0, updates=0, compile=False, progress=False).fit(20)
    with torch.no_grad():
        for parameter in (p for model in agent.top_models for p in model.parameters()):
            parameter += torch.randn_like(parameter) / parameter[0].numel() ** 0.5
    return agent


def built(name, env):
    config = {"env": env, "frame_config": {"normalize_state": True}}
    return varied(runs.shipped()[name].init_from_config(config), env)


@pytest.mark.parametrize("name", [name for name in runs.shipped() if name != "MADDPG"])
def test_every_algorithm_exports_its_actions(name, tmp_path):
    continuous = spaces.Box in runs.shipped()[name].action_spaces
    env = "Pendulum-v1" if continuous else "CartPole-v1"
    export(agent := built(name, env), path := tmp_path / "policy.pt2", env)
    assert_acts_alike(agent, path, played(env))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RAINBOW", {"actions": "multi", "masked": True}),
        ("PPO", {"observations": "dict", "masked": True}),
        ("SAC", {"observations": "image", "actions": "box"}),
        ("TD3", {"observations": "discrete", "actions": "multi"}),
    ],
)
def test_onnx_takes_each_kind_of_space(name, options, tmp_path, capfd):
    env = env_for(name, **options)
    export(agent := built(name, env), path := tmp_path / "policy.onnx", env)
    assert capfd.readouterr() == ("", "")
    assert os.listdir(tmp_path) == ["policy.onnx"]
    assert str(ROOT).encode() not in path.read_bytes()
    assert_acts_alike(agent, path, played(env))


@pytest.mark.parametrize(("ending", "kind"), [("onnx", "vector"), ("pt2", "dict")])
def test_team_takes_and_gives_an_entry_for_each_agent(ending, kind, tmp_path):
    def inputs(batch):
        if kind == "vector":
            return batch
        return {f"{name}/{key}": value for name in batch for key, value in batch[name].items()}

    env = env_for("MADDPG", observations=kind, actions="mixed")
    export(agent := built("MADDPG", env), path := tmp_path / f"team.{ending}", env)
    observations = [Pairs(kind, "mixed").reset(seed)[0] for seed in range(8)]
    assert_acts_alike(agent, path, observations, inputs)


class Sampling(nn.Module):
    def __init__(self, distribution, inputs):
        super().__init__()
        self.net, self.distribution = mlp(inputs, 2, nn.Dropout()), distribution

    def forward(self, state, action=None):
        distribution = self.distribution(self.net(state.reshape(len(state), -1)))
        action = distribution.sample() if action is None else action
        return action, distribution.log_prob(action), distribution.entropy()


@pytest.mark.parametrize(
    ("distribution", "env"),
    [
        (lambda x: distributions.Categorical(logits=x), "CartPole-v1"),
        (lambda x: distributions.Beta(*(x.exp() + 1).split(1, 1)), "Pendulum-v1"),
        (lambda x: distributions.MultivariateNormal(9 * x[:, :1], torch.eye(1)), "Pendulum-v1"),
    ],
    ids=["categorical", "beta", "multivariate"],
)
def test_actor_with_torch_distributions_exports_their_centre(distribution, env, tmp_path):
    observations = played(env)
    size = len(observations[0])
    agent = varied(PPO(Sampling(distribution, size), mlp(size, 1), normalize_state=True), env)
    export(agent, path := tmp_path / "policy.onnx", env)
    assert_acts_alike(agent, path, observations)


def test_file_holds_the_normalisation_and_the_bounds(tmp_path):
    agent = DDPG(nn.Linear(1, 1), critic=Critic(1), normalize_state=True)
    agent.actor.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    observations = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    agent.set_spaces(observations, spaces.Box(-1, 2, (1,), np.float64))
    agent.state_normalizer.observe({"state": torch.tensor([[6.0], [14.0]])})  # 10 ± 4
    export(agent, path := tmp_path / "policy.onnx", observations)
    actions = loaded(path)(np.array([[12.0], [0.0], [30.0]]))
    np.testing.assert_allclose(actions, np.array([[0.5], [-1], [2]]), strict=True)


def test_program_runs_where_machin_cannot_be_imported(tmp_path):
    agent = varied(make("sac", inputs=3, normalize_state=True), "Pendulum-v1")
    export(agent, tmp_path / "policy.pt2", "Pendulum-v1")
    program = (
        "import sys, torch; sys.modules['machin'] = sys.modules['test'] = None\n"
        "policy = torch.export.load('policy.pt2').module()\n"
        "print(policy(torch.tensor([[0.6, 0.8, -1.0]])).item(), len(list(policy.parameters())))"
    )
    action, tensors = python("-c", program, cwd=tmp_path).stdout.split()
    assert float(action) == pytest.approx(agent.predict([0.6, 0.8, -1.0])[0], abs=1e-6)
    assert tensors == "4"  # the actor's two layers, and no critic


class Changed(nn.Module):
    """A Q-network whose values pass through `change(self, values)`."""

    def __init__(self, change):
        super().__init__()
        self.net, self.change, self.calls = mlp(4, 2), change, 0

    def forward(self, state):
        return self.change(self, self.net(state))


def test_subclass_exports_its_own_policy_and_is_left_as_it_was(tmp_path):
    class Contrary(DQN):
        def policy(self, state, explore):
            self.latest = self.qnet(state["state"])
            return {"action": self.latest.argmin(1)}

    def remember(model, values):
        model.values = values
        return values

    agent = Contrary(Changed(remember))
    agent.lock, kept = threading.Lock(), agent.qnet(torch.zeros(1, 4))
    before = weights(agent), set(vars(agent)), repr(rng.get_state()), builtins.len
    numbers = torch.get_rng_state()
    export(agent, path := tmp_path / "policy.pt2", "CartPole-v1")
    assert torch.equal(weights(agent), before[0])
    assert torch.equal(torch.get_rng_state(), numbers)
    assert (set(vars(agent)), repr(rng.get_state()), len) == before[1:]
    assert agent.qnet.values is kept
    assert agent.action_space is None
    assert all(p.requires_grad for p in agent.qnet.parameters())
    assert agent.qnet.training
    states = 3 * torch.randn(20, 4)
    assert loaded(path)(states.numpy()).tolist() == agent.qnet(states).argmin(1).tolist()


@pytest.mark.parametrize("wrap", [scripted, lambda m: torch.compile(m, backend="eager")])
def test_compiled_model_exports(wrap, tmp_path):
    export(agent := DQN(wrap(mlp(4, 2))), path := tmp_path / "policy.pt2", "CartPole-v1")
    assert_acts_alike(agent, path, played("CartPole-v1"))


def test_keys_may_be_the_names_of_an_operator_and_of_the_output(tmp_path):
    class Named(nn.Linear):
        def forward(self, linear, action):
            return super().forward(linear) * (action - 0.5)

    space = spaces.Dict({"linear": VECTOR, "action": spaces.Discrete(2), "unused": VECTOR}, seed=0)
    (agent := DQN(Named(4, 2))).set_spaces(space, spaces.Discrete(2))
    export(agent, path := tmp_path / "policy.onnx", space)
    assert_acts_alike(agent, path, [space.sample() for _ in range(9)])


def count_calls(model, values):
    model.calls += 1
    return values.roll(model.calls // 50, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, r"branches on .*test_export.py, line \d+"),
        (lambda _, x: torch.from_numpy(-x.numpy()), "computes in NumPy"),
        (lambda _, x: torch.stack(list(x)), "some batch sizes only"),
        (lambda _, x: torch.rand_like(x), "differ from call to call"),
        (lambda _, x: x * random.choice([-1, 1]), "differ from call to call"),
        (count_calls, "differ from call to call"),
        (lambda _, x: x - 1.5 * x.mean(0), "differ from those of predict .* in a batch"),
        (lambda _, x: x.lgamma(), "ONNX has no operator for .*lgamma"),
    ],
)
def test_refusal_names_the_cause_and_keeps_the_older_file(change, cause, tmp_path, capfd):
    path = tmp_path / ("policy.onnx" if "ONNX" in cause else "policy.pt2")
    path.write_text("older")
    with pytest.raises(ConfigError, match=f"DQN's policy cannot be exported: .*{cause}"):
        export(DQN(Changed(change)), path, "CartPole-v1")
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "older")
    assert capfd.readouterr() == ("", "")


def test_diverged_agent_is_refused(tmp_path):
    agent = make("sac", inputs=3)
    agent.actor.net[0].bias.data.fill_(np.nan)
    with pytest.raises(ConfigError, match="not finite"):
        export(agent, tmp_path / "policy.pt2", "Pendulum-v1")


def test_bad_arguments_are_refused(tmp_path, monkeypatch):
    agent = make("dqn")
    (tmp_path / "folder.pt2").mkdir()
    with pytest.raises(ConfigError, match=r"ends in \.onnx .* or \.pt2"):
        export(agent, tmp_path / "policy.pt", "CartPole-v1")
    with pytest.raises(ConfigError, match="it is a directory"):
        export(agent, tmp_path / "folder.pt2", "CartPole-v1")
    with pytest.raises(ConfigError, match="does not know its action space"):
        export(agent, tmp_path / "policy.pt2", VECTOR)
    agent.set_spaces(VECTOR, spaces.Discrete(2))
    with pytest.raises(ConfigError, match=r"acts in Discrete\(2\), but env in Discrete\(3\)"):
        export(agent, tmp_path / "policy.pt2", "Acrobot-v1")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[onnx\]"'):
        export(agent, tmp_path / "policy.onnx", "CartPole-v1")
    assert os.listdir(tmp_path) == ["folder.pt2"]


def test_wrappers_that_the_file_lacks_are_named(tmp_path, caplog):
    env = gymnasium.make_vec("CartPole-v1", 2)
    export(make("dqn"), tmp_path / "a.pt2", gymnasium.wrappers.vector.NormalizeObservation(env))
    (warning,) = warnings_in(caplog)
    assert warning.endswith("must apply: NormalizeObservation.")


def test_example_plays_without_machin_and_torch(tmp_path):
    assert "warning" not in python(ROOT / "examples/deploy/train.py", cwd=tmp_path).stderr.lower()
    played = python("-X", "importtime", ROOT / "examples/deploy/play.py", cwd=tmp_path, fresh=True)
    imported = set(re.findall(r"\| +(\w+)[\w.]*$", played.stderr, re.MULTILINE))
    assert "onnxruntime" in imported
    assert not imported & {"machin", "torch"}
    returns = list(map(int, re.findall(r"return (\d+)", played.stdout)))
    assert len(returns) == 3
    assert min(returns) > 50  # a random policy holds CartPole for about 22 steps
