from dataclasses import dataclass, field

import pytest

from machin import ConfigError, EnvRunner
from machin.engine import Callback, EventDispatcher, Events, State, on
from test.helpers import limited, make


def runner(**options):
    return EnvRunner(make("dqn", inputs=1), limited, progress=False, **options)


class Recorder(Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, state):
        self.steps.append(state.step)


def test_dependencies_run_first_and_ties_keep_their_order(capsys):
    calls = []

    @on(Events.TRAIN_BATCH_END, deps=["last", "Recorder.on_train_batch_end"], label="a")
    def first(state, label):
        calls.append((label, list(recorder.steps)))

    @on(Events.TRAIN_BATCH_END)
    def last(state):
        calls.append("b")

    recorder = Recorder()
    runner().fit(1)
    assert calls == ["b", ("a", [1])]
    order = EventDispatcher().summary()[Events.TRAIN_BATCH_END]
    assert order == [last.__qualname__, "Recorder.on_train_batch_end", first.__qualname__]
    assert ", ".join(order) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dependency", "message"),
    [
        ("second", "depend on each other: .*first -> .*second -> .*first"),
        ("Recorder.on_train_batch_edn", "not registered. Did you mean Recorder.on_train_batch_end"),
        ("Recorder.on_train_batch_end", "handles TRAIN_BATCH_END, not FIT_END"),
    ],
)
def test_bad_dependency_is_named_before_training(dependency, message, tmp_path):
    recorder = Recorder()

    @on(Events.FIT_END, deps=[dependency])
    def first(state): ...

    @on(Events.FIT_END, deps=["first"])
    def second(state): ...

    with pytest.raises(ConfigError, match=message):
        runner(out=tmp_path / "run").fit(1)
    assert not recorder.steps
    assert not list(tmp_path.iterdir())


def test_passed_callback_belongs_to_its_runner_and_a_constructed_one_to_all():
    own, shared = Recorder(), Recorder()
    first, second = runner(callbacks=[own]), runner()
    first.fit(1)
    second.fit(2)
    assert (own.steps, shared.steps) == ([1], [1, 1, 2])


def test_scope_isolates_a_block():
    outer = Recorder()
    with EventDispatcher.scoped():
        inner = Recorder()
        runner().fit(1)
    runner().fit(2)
    assert EventDispatcher() is EventDispatcher()
    assert (inner.steps, outer.steps) == ([1], [1, 2])


def test_mistakes_in_a_callback_are_named():
    with pytest.raises(ConfigError, match="Did you mean on_train_epoch_end"):
        type("Typo", (Callback,), {"on_train_epoch_ned": print})
    with pytest.raises(ConfigError, match="evry: unknown keyword"):
        Recorder(evry=1)
    with pytest.raises(ConfigError, match="cannot be called as"):
        on(Events.FIT_END, dependencies=[])(lambda state: None)
    assert not any(EventDispatcher().summary().values())


def test_state_is_a_mapping_with_attributes():
    state = State()
    state.mine = 1
    assert state["mine"] == 1
    assert state.keys() >= {"model", "optimizer", "epoch", "step", "loss", "inputs", "metrics"}
    with pytest.raises(AttributeError, match="Did you mean epoch"):
        _ = state.epochs


def test_runner_that_fails_to_build_leaves_no_callback_behind():
    lost = Recorder()
    with pytest.raises(ConfigError):
        runner(callbacks=[lost], num_envs=0)
    runner().fit(1)
    assert not lost.steps


def test_dataclass_is_a_callback():
    @dataclass
    class Until(Callback):
        limit: int
        seen: list = field(default_factory=list)

        def on_train_batch_end(self, state):
            self.seen.append(state.step)
            if state.step == self.limit:
                state.stop()

    until = Until(limit=2)
    runner().fit(9)
    assert until.seen == [1, 2]
