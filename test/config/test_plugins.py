"""A user's algorithm, by its import path or through an installed package's entry point."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from machin import ConfigError
from machin.cli import app
from machin.utils.conf import load_config_file
from test.helpers import warnings_in

MODULE = """
from machin import DQN

print("imported")


class Warm(DQN):
    def __init__(self, *args, temperature: float = 0.5, **options):
        super().__init__(*args, **options)
"""
POINTS = """
[machin.algorithms]
warm-dqn = plugin_warm:Warm
broken = plugin_broken:Any
quitting = plugin_quitting:Any
function = os:getcwd
ppo = plugin_warm:Warm
"""


def install(name, points):
    (info := Path(f"site/{name}-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(points)


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install("plugin", POINTS)
    Path("site/plugin_warm.py").write_text(MODULE)
    Path("site/plugin_broken.py").write_text("1 / 0")
    Path("site/plugin_quitting.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    sys.modules.pop("plugin_warm", None)


def machin(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.mark.parametrize("name", ["Warm-DQN", "plugin_warm.Warm", "plugin_warm:Warm"])
def test_users_algorithm_trains_resumes_and_plays(name):
    train = "train --env CartPole-v1 --set frame_config.temperature=2 --out run"
    machin(f"{train} --algo {name} --steps 20")
    stored = load_config_file("run/config.yaml")
    assert (stored.frame, stored.frame_config.temperature) == ("plugin_warm.Warm", 2)
    assert "30 steps" in machin(f"{train} --set frame=warm-dqn --steps 30")
    assert json.loads(machin("eval run --episodes 1 --json"))["version"] == 30


def test_list_shows_what_works_and_warns_of_the_rest(caplog):
    rows = [line.split() for line in machin("list").splitlines()]
    assert rows[0][0] == "Algorithm"
    assert [row for row in rows if "plugin_warm)" in row] == [
        ["warm-dqn", "Discrete,", "MultiDiscrete", "(from", "plugin_warm)"]
    ]
    causes = ["ZeroDivisionError", "not a subclass", "shipped algorithm's name", "SystemExit"]
    for warning, cause in zip(warnings_in(caplog), causes, strict=True):
        assert "of the package plugin" in warning
        assert cause in warning


def test_broken_plugin_is_not_noticed_by_other_commands(caplog):
    install("damaged", "[machin.algorithms]\nno equals sign")
    assert machin("config --algo ppo").startswith("frame: PPO")
    assert ("plugin_warm" in sys.modules, warnings_in(caplog)) == (False, [])
    assert "PPO" in machin("list")
    assert "entry points cannot be read" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("broken", r"broken = plugin_broken:Any of the package plugin .*\(ZeroDivisionError"),
        ("warm-dq", "unknown name warm-dq. Did you mean warm-dqn"),
        ("function", "function is .* and .*. Use an import path"),
    ],
)
def test_plugin_that_cannot_serve_is_named(name, message):
    install("other", "[machin.algorithms]\nfunction = os:getpid")
    with pytest.raises(ConfigError, match=message):
        machin(f"config --algo {name}")
