import pytest

import machin
from machin import ConfigError, EnvRunner
from test.helpers import limited, make, metrics_of, same_weights


def runner(out=None, **options):
    machin.seed(0)
    return EnvRunner(make("dqn", 1, **options), limited, out=out, seed=0, progress=False)


@pytest.mark.parametrize(("max_steps", "expected"), [(None, 21), (100, 21), (8, 8)])
def test_run_ends_at_the_first_limit_reached(max_steps, expected):
    state = runner().fit(max_steps, max_episodes=7)  # of three steps each
    assert (state.step, state.episode) == (expected, expected // 3)


def test_episodes_are_a_total_across_resumes(tmp_path):
    whole = runner()
    whole.fit(max_episodes=12)
    runner(tmp_path).fit(max_episodes=8)
    assert runner(tmp_path).fit(max_episodes=8).step == 24
    resumed = runner(tmp_path)
    assert resumed.fit(max_episodes=12).step == 36
    assert same_weights(whole.agent, resumed.agent)
    assert metrics_of(tmp_path)[-1]["episodes"] == 12


def test_schedules_need_a_horizon_in_steps():
    with pytest.raises(ConfigError, match="epsilon.*needs schedule_steps"):
        runner(schedules={"epsilon": {"end": 0.1}}).fit(max_episodes=2)


def test_fit_needs_a_limit():
    with pytest.raises(ConfigError, match="max_steps or max_episodes"):
        runner().fit()
