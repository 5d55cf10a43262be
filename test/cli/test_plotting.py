"""`machin plot`. Most runs here are two small files, so that the expected values are plain."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
import yaml

from machin import DQN, ConfigError, EnvRunner
from machin.cli.plotting import plot
from machin.engine import charts
from machin.engine.series import summarize
from machin.rl import runs
from test.supervised import helpers

app = typer.Typer()
app.command()(plot)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, values, frame="PPO", env="CartPole-v1", settings=None, **train):
    """`values` maps steps to returns, or to whole rows."""
    Path(path).mkdir(parents=True)
    config = {"frame": frame, "frame_config": settings or {}, "env": env, "train": train}
    if settings == "python":
        del config["frame_config"]
    Path(path, "config.yaml").write_text(yaml.dump(config))
    rows = [
        {"step": step} | (value if isinstance(value, dict) else {"return": value})
        for step, value in values.items()
    ]
    Path(path, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(*arguments):
    app(list(arguments), standalone_mode=False)


@pytest.fixture
def drawn(monkeypatch):
    """Runs the command without drawing. Gives each panel's title and its points by label."""

    def panels_of(*arguments):
        found = []
        monkeypatch.setattr(charts, "save_chart", lambda panels, *rest: found.extend(panels))
        run(*arguments, "-o", "plot.png")
        return [(panel.title, {c.label: c.points for c in panel.curves}) for panel in found]

    return panels_of


def texts_in(file):
    return [item.text for item in ElementTree.parse(file).iterfind(".//{*}text")]


def test_line_is_the_median_and_the_band_runs_from_lowest_to_highest(monkeypatch):
    for seed, values in enumerate([(1, 10, 5), (2, 40, 7), (9, 20)]):
        write(f"runs/{seed}", dict(zip((100, 200, 300), values, strict=False)), seed=seed)
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda f, *_, **__: figures.append(f))
    run("runs", "-o", "plot.png")
    (axes,) = figures[0].axes
    solid, dotted = axes.lines
    assert (solid.get_xydata().tolist(), solid.get_linestyle()) == ([[100, 2], [200, 20]], "-")
    assert (dotted.get_xydata().tolist(), dotted.get_linestyle()) == ([[200, 20], [300, 6]], ":")
    corners = set(map(tuple, axes.collections[0].get_paths()[0].vertices.tolist()))
    assert corners == {(100, 1), (100, 9), (200, 10), (200, 40), (300, 5), (300, 7)}
    assert "median" in figures[0].get_supxlabel()
    assert "lowest to highest" in figures[0].get_supxlabel()
    assert "Dotted" in figures[0].get_supxlabel()


def test_runs_that_log_at_other_steps_give_the_mean_since_the_point_before():
    often, seldom = [(10, 1.0), (20, 3.0), (30, 5.0), (40, 9.0)], [(20, 10.0), (40, 1.0)]
    assert summarize([often, seldom]) == [(20, 6, 2, 10, 2), (40, 4, 1, 7, 2)]


def test_run_counts_up_to_its_end_and_no_further(drawn):
    write("runs/long", {100: 1, 200: 2, 300: 3}, seed=0)
    write("runs/ended", {100: 5, 150: 100}, seed=1)
    write("runs/late", {100: 3, 200: 4, 250: 9, 300: {}}, seed=2)  # no episode ended after 250
    expected = [(100, 3, 1, 5, 3), (200, 3, 2, 4, 2), (300, 6, 3, 9, 2)]
    assert drawn("runs") == [("CartPole-v1", {"PPO": expected})]


def test_runs_that_differ_only_by_chance_form_one_group(drawn):
    write("a", {10: 1}, settings={"gradient_max": 10}, seed=0, steps=10, out="a", log_every=10)
    write("b", {10: 3}, env={"id": "CartPole-v1"}, settings={"gradient_max": 10.0}, keep=None)
    assert drawn("a", "b", "./a") == [("CartPole-v1", {"PPO": [(10, 2, 1, 3, 2)]})]


def test_labels_say_what_differs_and_each_environment_has_a_panel(drawn):
    write("runs/a", {1: 0}, settings={"learning_rate": 1e-3, "discount": 0.9})
    write("runs/b", {1: 0}, settings={"learning_rate": 3e-4, "discount": 0.9})
    write("runs/c", {1: 0}, frame="my.agents.Mine", settings={"depth": 2})
    write("runs/d/1", {1: 0}, env={"id": "Grid-v0", "kwargs": {"size": 4}})
    write("runs/d/2", {1: 0}, env={"id": "Grid-v0", "kwargs": {"size": 8}})
    assert [(title, list(curves)) for title, curves in drawn("runs")] == [
        ("CartPole-v1", ["PPO, learning_rate=0.001", "PPO, learning_rate=0.0003", "Mine"]),
        ("Grid-v0, size=4", ["PPO"]),
        ("Grid-v0, size=8", ["PPO"]),
    ]


def test_long_labels_are_cut_but_stay_distinct(drawn):
    for name, first, last in (("a", 0, 0), ("b", 1, 0), ("c", 1, 1)):
        write(name, {1: 0}, settings=dict.fromkeys("stuvw", first) | {"z": last})
    labels = list(drawn("a", "b", "c")[0][1])
    assert labels[1:] == ["PPO, s=1, t=1, z=0, ...", "PPO, s=1, t=1, z=1, ..."]


def test_runs_from_python_that_share_a_seed_are_told_apart_by_directory(drawn):
    for width in (1, 16):
        for seed in (0, 1):
            write(f"runs/width{width}-{seed}", {1: width + seed}, settings="python", seed=seed)
    assert drawn("runs")[0][1] == {
        "PPO, width1-*": [(1, 1.5, 1, 2, 2)],
        "PPO, width16-*": [(1, 16.5, 16, 17, 2)],
    }


def test_run_in_progress_gives_its_whole_rows_and_an_empty_one_is_named(drawn, caplog):
    write("runs/going", {10: 1, 20: None, 30: 2})
    with open("runs/going/metrics.jsonl", "a") as file:
        file.write('{"step": 40, "retu')
    write("runs/starting", {})
    assert drawn("runs")[0][1] == {"PPO": [(10, 1, 1, 1, 1), (30, 2, 2, 2, 1)]}
    assert "runs/starting has logged nothing yet" in caplog.text


def test_real_runs_of_each_kind_are_drawn(drawn, monkeypatch):
    monkeypatch.setattr("machin.rl.curve.draw", lambda run, title: None)
    for seed in (0, 1):
        train = {"seed": seed, "out": f"runs/config-{seed}", "steps": 100 + 50 * seed}
        train |= {"warmup_steps": 1000, "log_every": 100, "progress": False, "compile": False}
        config = runs.complete({"frame": "DQN", "env": "CartPole-v1", "train": train})
        with runs.build_runner(config) as runner:
            runner.fit(config.train.steps)
        options = {"valid": helpers.loader(), "seed": seed, "out": f"runs/supervised-{seed}"}
        helpers.runner(**options).fit(2)
    agent = DQN(runs.build_agent(config).qnet)
    with EnvRunner(agent, "CartPole-v1", out="runs/python", warmup_steps=1000) as runner:
        runner.fit(100)
    (_, agents), (_, learners) = drawn("runs")
    assert {label: points[0].runs for label, points in agents.items()} == {
        "DQN": 2,
        "DQN, from Python": 1,
    }
    assert [(point.step, point.runs) for point in learners["Learner"]] == [(5, 2), (10, 2)]


def test_each_metric_gets_a_panel(drawn, caplog):
    write("a", {1: {"return": 1, "loss": 4}}, seed=0)
    write("b", {1: {"return": 3}}, seed=1)
    (_, first), (_, second) = drawn("a", "b", "--metric", "loss", "--metric", "return")
    assert (first["PPO"], second["PPO"]) == ([(1, 4, 4, 4, 1)], [(1, 2, 1, 3, 2)])
    assert "b has no value of loss" in caplog.text


def test_names_stay_text():
    metric, title = r"$\bad{ und größer$", "_cost of $1 and $2 <&> 学习"
    write("a", {1: {metric: 1}}, frame="_Mine", env=r"$x^2$\n-v0", settings={"note": "$a$\x1b"})
    write("b", {1: {metric: 2}}, frame="_Mine", env=r"$x^2$\n-v0", settings={"note": "b"})
    run("a", "b", "-o", "plot.svg", "--metric", metric, "--title", title)
    expected = {metric, title, r"$x^2$\n-v0", r"_Mine, note=$a$\x1b", "_Mine, note=b"}
    assert expected <= set(texts_in("plot.svg"))


def test_letter_that_no_font_has_gives_one_plain_warning(caplog, recwarn):
    write("a", {1: 1})
    run("a", "-o", "plot.png", "--title", "é\u0378")  # a code point that Unicode has not assigned
    assert ["no installed font has \u0378," in line for line in caplog.messages] == [True]
    assert not recwarn


@pytest.mark.parametrize(("name", "start"), [("new/a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_ending_chooses_the_format(name, start, capsys):
    for number in range(2):
        write(f"runs/{number}", {1: 1, 2: 2}, env=f"Env-v{number}")
    run("runs", "-o", name)
    assert Path(name).read_bytes().startswith(start)
    assert capsys.readouterr().out == f"{name}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runs/ppo-O -o a.png", "runs/ppo-O does not exist. Did you mean runs/ppo-0?"),
        ("empty -o a.png", "empty holds no run"),
        ("runs/ppo-0/metrics.jsonl -o a.png", "is a file"),
        ("runs -o a.png --metric retrun", "no run has logged retrun. Did you mean return?"),
        ("runs -o a.jpeg", "a.jpeg: a plot is written as .png, .svg or .pdf"),
        ("starting -o a.png", "nothing is logged yet in starting"),
        ("endless -o a.png", "nothing to draw yet.*value_loss"),
        ("damaged -o a.png", "damaged/metrics.jsonl is damaged"),
    ],
)
def test_mistakes_are_named(arguments, message):
    for name, values in {"runs/ppo-0": {1: 1}, "starting": {}, "damaged": {}}.items():
        write(name, values)
    write("endless", {1: {"value_loss": 1}})
    Path("damaged/metrics.jsonl").write_text("{\n")
    Path("empty").mkdir()
    with pytest.raises(ConfigError, match=message):
        run(*arguments.split())
    assert not list(Path().glob("a.*"))
