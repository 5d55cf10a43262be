"""Pipeline files as people type them, their names in a graph, and what a resume is held to."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from machin import ConfigError
from machin.pipeline import Task, launch, value
from test.helpers import warnings_in
from test.pipeline.test_training import pipeline

SEEN = []


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SEEN.clear()


def part(width: int, name: str, rates: tuple[float, ...] = ()):
    pass


class Note(Task):
    def __init__(self, *keys):
        self.keys = list(keys)

    def provide(self):
        return self.keys

    @classmethod
    def define(cls):
        return [value("count", int), value("rate", float), value("name", str)]

    def invoke(self, profile, shared, logger):
        SEEN.append(profile.data)


FILES = {
    "p.yaml": """
        __meta__: [{reference: HERE.Note, profile: 2024}]
        2024:
          count: 1e3
          rate: "1e-3"
          name: 1.10
          mine: "5"
          part: {reference: HERE.part, kwargs: {width: "8", name: 1e3, rates: ["0.5"]}}
    """,
    "p.json": """{"__meta__": [{"reference": "HERE.Note", "profile": 2024}],
        "2024": {"count": "1_000", "rate": 1e-3, "name": 1.10, "mine": "5", "part":
        {"reference": "HERE.part", "kwargs": {"width": 8.0, "name": 1e3, "rates": [0.5]}}}}
    """,
    "p.toml": """
        [[__meta__]]
        reference = "HERE.Note"
        profile = 2024
        [2024]
        count = "1e3$I"
        rate = "0.001"
        name = 1.10
        mine = "5"
        part = "part.toml$P"
    """,
}


@pytest.mark.parametrize("name", FILES)
def test_profile_gets_the_types_that_its_task_and_its_references_declare(name):
    Path(name).write_text(FILES[name].replace("HERE", __name__))
    kwargs = "{ width = '8', name = 1e3, rates = ['0.5'] }"
    Path("part.toml").write_text(f"reference = '{__name__}.part'\nkwargs = {kwargs}")
    launch(name)
    made = {"reference": part, "kwargs": {"width": 8, "name": "1e3", "rates": [0.5]}}
    expected = {"count": 1000, "rate": 0.001, "name": "1.10", "mine": "5", "part": made}
    assert repr(SEEN) == repr([expected])


def test_environment_variables_are_set_as_typed(monkeypatch):
    texts = {"VERSION": "1.10", "CODE": "007", "SWITCH": "no"}
    for name in texts:
        monkeypatch.setenv(name, "")
    table = "".join(f"  {name}: {text}\n" for name, text in texts.items())
    meta = "__meta__: [{reference: machin.pipeline.SetEnvironmentTask, profile: env}]"
    Path("p.yaml").write_text(f"{meta}\nenv:\n{table}")
    launch("p.yaml")
    assert {name: os.environ[name] for name in texts} == texts


@pytest.mark.parametrize(
    ("entry", "table", "message"),
    [
        ("", "rate = '0,5'", r"rate: 0,5 has a decimal comma. Write 0.5. \(line 10\)"),
        ("", "count = '5$S'", r"count: expected int, but it is str. \(line 10\)"),
        ("execute = 'maybe'", "", r"execute: 'maybe' is not valid.* \(line 6\)"),
        ("include = true\npath = 'b.yaml'", "", r"count: expected int.* \(b.yaml, line 2\)"),
        ("", "x = '0.toml$P'", ".* more than 100 files, which is the limit"),
    ],
)
def test_check_names_the_line(entry, table, message):
    meta = f"[[__meta__]]\nreference = '{__name__}.Note'\n"
    Path("p.toml").write_text(
        f'{meta}{meta}profile = "work"\n{entry}\n[work]\na = """\n"""\n{table}'
    )
    Path("b.yaml").write_text("rate: 1\ncount: many")
    for n in range(20):
        Path(f"{n}.toml").write_text(f"a = ['{n + 1}.toml$P', '{n + 1}.toml$P']" * (n < 19))
    with pytest.raises(ConfigError, match=rf"^p.toml, task 2 \(work\), {message}"):
        launch("p.toml", check=True)


def test_check_finds_a_wrong_keyword_of_a_reference(tmp_path):
    with pytest.raises(ConfigError, match=r"optimizer.kwargs, beta: .* Did you mean betas"):
        launch(pipeline(tmp_path, "optimizer.kwargs.beta = 1"), check=True)
    with pytest.raises(ConfigError, match=r"optimizer.kwargs.eps: 'tiny' is not valid"):
        launch(pipeline(tmp_path, "optimizer.kwargs.eps = 'tiny'"), check=True)


def unannotated(width, year, depth=1, name="x"):
    pass


def test_check_warns_of_a_quoted_number_that_no_annotation_explains(tmp_path, caplog):
    kwargs = "{ width = '8', year = '2017$S', depth = '2', name = '3' }"
    table = f"metrics.x = {{ reference = '{__name__}.unannotated', kwargs = {kwargs} }}"
    launch(pipeline(tmp_path, table), check=True)
    (warning,) = warnings_in(caplog)
    assert 'metrics.x.kwargs.width: "8" is passed as text' in warning


NAMES = ['say "hi"', 'a\\"b', "C:\\new\\N", "<b>x</b>", "a:b:n", "&lt;3", "模型 é", "{a|b}"]


class Names(Note):
    def provide(self):
        return [*NAMES, "ends in \\"]


def test_names_stay_text_in_the_graph():
    title = '<i>"x"</i> \\l &amp; 訓練:1'
    meta = [{"reference": f"{__name__}.Names", "profile": title}]
    Path("p.json").write_text(json.dumps({"__meta__": meta, title: {}}))
    launch("p.json", check=True, graph="g.svg")
    texts = [node.text for node in ElementTree.parse("g.svg").iterfind(".//{*}text")]
    assert texts == [f"1. {title}", "Names", *NAMES, "ends in \\"]


def test_resume_refuses_a_change_through_a_variable_or_a_file(tmp_path, monkeypatch):
    file = pipeline(tmp_path, "optimizer.kwargs.eps = 'EPS$E$F'", data="notes = 'notes.toml$P'")
    file.write_text(file.read_text().replace("max_epochs = 4", "max_epochs = 'EPOCHS$E$I'"))
    Path("notes.toml").write_text("size = 1")
    monkeypatch.setenv("EPS", "0.0123")
    for epochs in "12":
        monkeypatch.setenv("EPOCHS", epochs)
        launch(file, out="out")
    file.write_text(file.read_text().replace("= 8", '= "8"').replace("0.05", '"5e-2"'))
    launch(file, out="out")
    assert "0.0123" not in Path("out/fit/pipeline.yaml").read_text()
    Path("notes.toml").write_text("size = 2")
    monkeypatch.setenv("EPS", "0.0456")
    message = "notes.toml.size: 1 -> 2\n  the environment variable EPS has another value"
    with pytest.raises(ConfigError, match=message):
        launch(file, out="out")
    Path("out/fit/pipeline.yaml").unlink()
    launch(file, out="out")
