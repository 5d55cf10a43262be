"""A new user's jobs, done with the wheel in an environment that holds only what it requires."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from test.helpers import ROOT, python


def required(distribution, extras=("",), found=None):
    """Everything that pip would install for a distribution, from among what is installed here."""
    found = {} if found is None else found
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in extras):
            dependency = importlib.metadata.distribution(requirement.name)
            if found.setdefault(dependency.name, dependency) is dependency or requirement.extras:
                required(dependency, ("", *requirement.extras), found)
    return found


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    """The `bin` of such an environment. Its packages are links, so that nothing is downloaded."""
    root = tmp_path_factory.mktemp("core")
    source = root / "source"
    shutil.copytree(ROOT / "machin", source / "machin")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--quiet", "--no-deps", "--no-index", "--disable-pip-version-check"]
    python(
        "-m",
        "pip",
        "wheel",
        *offline,
        "--no-build-isolation",
        "-w",
        root,
        source,
        cwd=root,
        fresh=True,
    )
    venv.create(root / "env", symlinks=True)
    target = ["--python", root / "env/bin/python"]
    install = [sys.executable, "-m", "pip", *target, "install", *offline, *root.glob("*.whl")]
    subprocess.run(install, check=True, cwd=root)
    packages = Path(sysconfig.get_path("purelib", vars={"base": root / "env"}))
    wheel = importlib.metadata.Distribution.at(next(packages.glob("machin-*.dist-info")))
    # Several may share a folder, as those of PyTorch's CUDA build do.
    owners = {path.parts[0]: owner for owner in required(wheel).values() for path in owner.files}
    for name in owners.keys() - {"..", "__pycache__"}:
        (packages / name).symlink_to(owners[name].locate_file(name))
    return root / "env/bin"


@pytest.fixture
def run(core, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(line, status=0):
        program, *arguments = line.split()
        result = subprocess.run(
            [core / program, *arguments],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stderr
        assert "warning" not in result.stderr.lower()
        return result.stderr if status else result.stdout

    return run


def returns(output):
    return [int(number) for number in re.findall(r": return (-?\d+)", output)]


def test_own_environment_is_learned_and_then_fine_tuned(run):
    untrained, trained = returns(run("python own_env.py"))
    # Over 30 steps, -30 is one degree off on average.
    assert untrained < -40 < -20 < trained
    assert json.loads(run("machin eval runs/room --episodes 10 --json"))["mean"] > -20
    before, after = returns(run("python fine_tune.py"))
    assert after > before + 10


def test_algorithm_with_an_extra_network_learns_and_runs_by_import_path(run, tmp_path):
    # A random policy holds CartPole for about 22 steps.
    assert returns(run("python extra_network.py"))[0] > 50
    run("machin train --algo extra_network.ValueDQN --env CartPole-v1 --steps 1300 --out mine")
    assert (tmp_path / "mine/checkpoints/vnet_1300.pt").exists()
    assert run("machin eval mine --episodes 2").startswith("Version 1300")


# In one process, because each takes seconds to start.
EACH = """
import contextlib, io, sys
from machin.cli import main
for line in {}:
    sys.argv = line.split()
    try:
        with contextlib.redirect_stderr(io.StringIO()) as message:
            main()
    except SystemExit as exit:
        print(exit.code, *message.getvalue().split())
"""


def test_core_install_trains_plots_and_exports_and_names_a_missing_extra(run, tmp_path):
    train = "machin train --algo ppo --env CartPole-v1 --steps 256 --out ppo"
    run(train)
    run("machin plot ppo -o curve.png")
    run("machin export ppo -o policy.pt2")
    run("machin report ppo -o report.html")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert zipfile.is_zipfile(tmp_path / "policy.pt2")
    commands = {
        "tensorboard": f"{train} --tensorboard",
        "mlflow": f"{train} --track mlflow",
        "wandb": f"{train} --track wandb",
        "onnx": "machin export ppo -o policy.onnx",
        "video": "machin eval ppo --video play.mp4",
        "s3": "machin versions s3://bucket/run",
        "sweep": "machin sweep ppo/config.yaml",
    }
    (tmp_path / "each.py").write_text(EACH.format(list(commands.values())))
    for extra, line in zip(commands, run("python each.py").splitlines(), strict=True):
        assert line.startswith("2 ")
        assert f'pip install ".[{extra}]"' in line


def test_wheel_holds_every_file_of_the_package(core):
    installed = next(core.parent.glob("lib/*/site-packages/machin"))

    def files(root):
        found = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
        return {path for path in found if "__pycache__" not in path.parts}

    assert files(installed) == files(ROOT / "machin")
