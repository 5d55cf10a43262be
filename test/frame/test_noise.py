import math

import pytest
import torch

from machin import ConfigError
from machin.frame.noise.action_space_noise import (
    add_clipped_normal_noise_to_action,
    add_normal_noise_to_action,
    add_uniform_noise_to_action,
)
from machin.frame.noise.modes import ActionNoise

ONES = torch.ones(50_000, 2)


def share(condition):
    return pytest.approx(condition.float().mean().item(), abs=0.005)


def test_uniform_noise_fills_each_entrys_own_range():
    noise = (add_uniform_noise_to_action(ONES, [(-1, 0), (2, 6)], ratio=0.5) - 1) * 2
    quantiles = noise.quantile(torch.tensor([0, 0.25, 1]), 0)
    torch.testing.assert_close(
        quantiles, torch.tensor([[-1, 2], [-0.75, 3], [0, 6]]), atol=0.03, rtol=0
    )
    assert (ONES == 1).all()


def test_normal_noise_is_normal():
    deviations = ((add_normal_noise_to_action(ONES, (3, 2), ratio=0.5) - 1) * 2 - 3) / 2
    for limit in (0.5, 1, 2):
        assert share(deviations.abs() < limit) == math.erf(limit / math.sqrt(2))


def test_clipped_noise_is_clipped():
    noise = add_clipped_normal_noise_to_action(ONES, (0, 1, -1, 2), ratio=2) - 1
    assert (noise.min(), noise.max()) == (-2, 4)
    assert (share(noise == -2), share(noise == 4)) == (0.1587, 0.0228)


def test_ornstein_uhlenbeck_has_its_stationary_moments_and_goes_on_after_loading():
    noise, parameters = ActionNoise(), {"mu": 3, "sigma": 0.5, "theta": 2, "dt": 0.1}
    for _ in range(60):
        before = noise.add(ONES[:10_000], parameters, 1, "ou", 0).flatten()
    loaded = ActionNoise()
    loaded.load_state_dict(noise.state_dict())
    after = loaded.add(ONES[:10_000], parameters, 1, "ou", 0).flatten()
    keep = 1 - 2 * 0.1  # an autoregression with this coefficient
    assert after.mean().item() == pytest.approx(1 + 3, abs=0.01)
    assert after.var().item() == pytest.approx(0.5**2 * 0.1 / (1 - keep**2), rel=0.04)
    assert torch.stack([before, after]).corrcoef()[0, 1].item() == pytest.approx(keep, abs=0.01)
    noise.reset()
    assert noise.add(ONES[:10_000], parameters | {"sigma": 0}, 1, "ou", 0).unique() == 1 + 0.6


@pytest.mark.parametrize(
    ("mode", "parameters", "message"),
    [
        ("nomral", (0, 1), "Did you mean normal"),
        ("clipped_normal", (0, 1), r"is \(mean, std, min, max\)"),
        ("uniform", [(0, 1)] * 3, "one for each"),
        ("uniform", (1, 0), "min is above max"),
        ("normal", (0, -1), "std is negative"),
        ("ou", (0, 1), "takes a dict"),
        ("ou", {"sigm": 1}, "Did you mean sigma"),
    ],
)
def test_bad_noise_is_named(mode, parameters, message):
    with pytest.raises(ConfigError, match=message):
        ActionNoise().add(ONES[:1], parameters, 1, mode, 0)
