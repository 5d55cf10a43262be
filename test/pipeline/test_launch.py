import os

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from machin import CheckpointError, ConfigError, TrainingError
from machin.cli import app
from machin.pipeline import Return, Task, launch, value
from test.helpers import python, warnings_in

CALLS = []


class Run(Task):
    """Calls `do(shared, profile)`. Its arguments list the keys that it declares."""

    def __init__(self, requires="", provides="", removes=""):
        self.keys = [text.split() for text in (requires, provides, removes)]

    def require(self):
        return self.keys[0]

    def provide(self):
        return self.keys[1]

    def remove(self):
        return self.keys[2]

    @classmethod
    def define(cls):
        inner = [value("rate", float, default=0.5), value("on", bool)]
        return [value("count", int), value("inner", list, inner), value("open", list)]

    def invoke(self, profile, shared, logger):
        CALLS.append(profile)
        logger.info("got %s", profile)
        return profile.do(shared, profile) if "do" in profile else None


def task(keys="", do=None, name="work", table="", entry=""):
    action = "" if do is None else f"do = '''lambda shared, profile: {do}$L'''"
    meta = f'[[__meta__]]\nreference = "{__name__}.Run:{keys}"\nprofile = "{name}"\n{entry}\n'
    return meta + ("" if table is None else f"[{name}]\n{action}\n{table}\n")


@pytest.fixture
def run(tmp_path, monkeypatch):
    CALLS.clear()
    monkeypatch.chdir(tmp_path)

    def run(*parts, **options):
        (tmp_path / "p.toml").write_text("".join(parts))
        return launch("p.toml", **({"allow_eval": True} | options))

    return run


def test_tasks_run_in_order_and_share_what_they_declare(run):
    shared = run(
        '__author__ = "a label"\n',
        task(":a", "shared.update(a=profile.count + profile.inner.rate)", "one", "count = '2$I'"),
        task(name="off", entry="execute = false", table="count = 'x$I'"),
        task("a:b:a", "shared.update(b=2 * shared.pop('a')) or 1", "two"),
        task(name="after_exit"),
    )
    assert (dict(shared), len(CALLS)) == ({"b": 5.0}, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (task(table=None), r"task 2 \(work\), profile: p.toml has no table \[work\]"),
        (
            '[[__meta__]]\nprofile = "first"',
            r"task 2 \(first\), reference: the entry names no task",
        ),
        (
            '[[__meta__]]\nreference = "no.such.Task"',
            r"task 2 \(Task\), reference: .*cannot import",
        ),
        ('[[__meta__]]\nreference = "torch.nn.ReLU"', "task 2 .* does not name a subclass"),
        (task("a:b:c:d"), r"task 2 \(work\), reference: Run: too many"),
        (task(entry="exectue = false"), r"task 2 \(work\), exectue: .* Did you mean execute"),
        (task(table="count = 1.5"), r"task 2 \(work\), count: expected int, but it is float"),
        (task(table="count = true"), "task 2 .* count: expected int, but it is bool"),
        (task(table="count = '1$F'"), "task 2 .* count: expected int, but it is float"),
        (task(table="inner.on = 'no'"), "task 2 .* inner.on: expected bool, but it is str"),
        (task(table="open = 3"), "task 2 .* open: expected a table, but it is int"),
        (task(table="open.x = ['no.such$R']"), r"task 2 .* open.x\[0\]: .*cannot import no.such"),
        (task("modle"), r"task 2 \(work\), shared\['modle'\]: .* Did you mean model"),
        (task("::model", name="drop") + task("model"), r"task 3 .*\['model'\]: .* drop removes it"),
        (task(entry="include = true"), "task 2 .* path: include = true needs"),
        (task(entry="include = true\npath = 'gone.toml'"), "task 2 .* path: gone.toml: cannot be"),
        (task(entry="include = true\npath = 'p.toml'"), "task 2 .* path: .*p.toml -> p.toml"),
        (task(table="open = 'a.toml$P'"), "task 2 .* open: .*p.toml -> a.toml -> b.toml -> a.toml"),
        (task(table=None, entry="include = true\npath = 'c.toml'"), "task 2 .* Did you mean wrok"),
        ("[__setting__.log]\nlevel = 'loud'", "__setting__.log.level: unknown level"),
        ("[__setting__.storge]", "__setting__.storge: unknown key. Did you mean storage"),
    ],
)
def test_mistake_is_found_before_anything_runs_with_file_task_and_key(run, text, message, tmp_path):
    (tmp_path / "a.toml").write_text("next = 'b.toml$P'")
    (tmp_path / "c.toml").write_text("[wrok]")
    (tmp_path / "b.toml").write_text("next = 'a.toml$P'")
    with pytest.raises(ConfigError, match=f"^p.toml, {message}"):
        run(task(":model", "shared.update(model=1)", "first"), text)
    assert CALLS == []


@pytest.mark.parametrize(
    ("do", "error", "message"),
    [
        ("shared.get('other')", ConfigError, r"shared\['other'\]: the task may not read"),
        ("shared.update(other=1)", ConfigError, r"shared\['other'\]: the task may not write"),
        ("shared.update(a=1) or shared.pop('a')", ConfigError, r"shared\['a'\]: .* not delete"),
        ("profile.inner.rte", ConfigError, "inner.rte: .* no such key. Did you mean rate"),
        ("profile['inner'].update(rate=1)", ConfigError, "inner.rate: a profile is read-only"),
        ("True", ConfigError, "must return a Return or None"),
        ("8", TrainingError, "returned ERROR"),
        ("1 / 0", TrainingError, "failed with ZeroDivisionError"),
        ("None", TrainingError, r"shared\['a'\]: it is listed in provide"),
        ("4", CheckpointError, "storage"),
    ],
)
def test_task_that_fails_stops_the_pipeline_with_its_name(run, do, error, message):
    with pytest.raises(error, match=rf"^p.toml, task 1 \(work\).*{message}"):
        run(task(":a", do), task(name="later"))
    assert len(CALLS) == 1


def test_retries_are_bounded(run):
    with pytest.raises(TrainingError, match="RETRY after 3 retries"):
        run(task(do=Return.RETRY.value))
    assert len(CALLS) == 4


def test_storage_is_written_and_read_in_a_later_launch_without_pickles(run, caplog):
    make = "shared.update(net=torch.nn.Linear(2, 2), data=iter(()))"
    first = run(
        task(
            ":net data n",
            f"{make} or shared.update(n=[7]) or shared['net'].bias.data.fill_(9).numel()",
        )
    )
    assert "saved without data" in warnings_in(caplog)[0]  # 2 is Return.WRITE
    second = run(task(":net data", make), task(":n", Return.READ.value, "read"))
    assert second["n"] == [7]
    assert isinstance(second["net"], nn.Linear)
    assert torch.equal(second["net"].bias, first["net"].bias)
    assert second["net"].bias.tolist() == [9, 9]


def test_profiles_come_from_other_files_relative_to_the_one_that_names_them(run, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/tables.toml").write_text("[work]\ncount = 1\ninner = 'whole.toml$P'")
    (tmp_path / "sub/whole.toml").write_text("on = 'yes$B'")
    run(
        *(
            task(table=None, entry=f"include = true\npath = 'sub/{n}.toml'")
            for n in ("tables", "whole")
        )
    )
    assert CALLS[0].data == {"count": 1, "inner": {"on": True, "rate": 0.5}}
    assert CALLS[1].on is True


@pytest.mark.parametrize(
    "use",
    ["count = 'TOKEN$E$I'", "count = 'TOKEN$E'", "x = 'TOKEN$M$builtins.int$E'", "x = 'TOKEN$E'"],
)
def test_environment_reaches_later_tasks_but_no_log(run, use, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "")
    setting = '[[__meta__]]\nreference = "tasker.tasks.SetEnvironmentTask"\nprofile = "env"\n'
    with pytest.raises((ConfigError, TrainingError)) as caught:
        run(setting, "[env]\nTOKEN = 'hunter2'\n", task(do="int(profile.x)", table=use), out="out")
    assert "hunter2" not in f"{caught.value} {caplog.text}"
    assert os.environ["TOKEN"] == ("" if use == "count = 'TOKEN$E'" else "hunter2")


def test_log_settings(run, tmp_path, capsys):
    run("[__setting__.log]\nlevel = 'debug'\nstdout = true\nfile = 'logs/run.log'\n", task())
    assert "running work" in capsys.readouterr().out
    assert "running work" in (tmp_path / "logs/run.log").read_text()


def test_check_and_graph_run_nothing(run, tmp_path):
    (tmp_path / "p.toml").write_text(task(":<b>x</b>", name="one") + task("<b>x</b>", name="two"))
    for name in ("g.dot", "g.svg"):
        result = CliRunner().invoke(app, ["launch", "-f", "p.toml", "--check", "--graph", name])
        assert (result.stdout, CALLS) == ("p.toml is valid.\n", [])
    assert "task1 -> key1_0" in (tmp_path / "g.dot").read_text()
    assert "key1_0 -> task2" in (tmp_path / "g.dot").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in (tmp_path / "g.svg").read_text()


def test_command_exits_with_1_and_the_tasks_name(tmp_path):
    (tmp_path / "p.toml").write_text(task(do=Return.ERROR.value))
    result = python("-m", "machin", "launch", "p.toml", "--allow-eval", cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert result.stderr.endswith("TrainingError: p.toml, task 1 (work), it returned ERROR.\n")
