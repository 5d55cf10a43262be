"""Every example runs and learns, and every snippet of the README and the docs runs."""

import re
import shlex

import pytest

from test.helpers import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def write_files(page, directory):
    """The first line of each is "# name.ext"."""
    modules = [block for block in blocks(page, "python") if re.match(r"# \w+\.py\n", block)]
    for block in modules:
        (directory / block.split()[1]).write_text(block)
    for language in ("yaml", "json", "toml"):
        for block in blocks(page, language):
            title, _, text = block.partition("\n")
            (directory / title.split()[1]).write_text(text if language == "json" else block)


SUPERVISED = ["fashion_mnist.py"]  # these have tests of their own, in test/supervised
AGENTS = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.name not in SUPERVISED]


@pytest.mark.parametrize("example", AGENTS, ids=lambda p: p.name)
def test_example_beats_a_random_policy(example, tmp_path):
    result = python(example, cwd=tmp_path)
    assert "warning" not in result.stderr.lower()
    # A random policy holds CartPole for about 22 steps.
    assert max(map(int, re.findall(r"version \d+: return (\d+)", result.stdout))) > 50


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_snippets_run_in_order(page, tmp_path):
    write_files(page, tmp_path)
    (tmp_path / "snippets.py").write_text("\n".join(blocks(page, "python")))
    assert "warning" not in python("snippets.py", cwd=tmp_path).stderr.lower()


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_commands_run_in_order(page, tmp_path):
    """Set-up and `make` are in `sh` blocks, which .ci/run covers. Training is cut short here."""
    write_files(page, tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    for command in commands:
        program, *arguments = shlex.split(command, comments=True)
        assert program == "machin"
        short = ["--steps", "300"] if arguments[0] == "train" else []
        assert python("-m", "machin", *arguments, *short, cwd=tmp_path).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
