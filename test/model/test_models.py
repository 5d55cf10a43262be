import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as dist

from machin import ConfigError
from machin.frame import call
from machin.model import QNetwork, SquashedActor, StochasticActor
from machin.model.greedy import Greedy
from machin.model.normalization import Moments, StateNormalizer


@pytest.mark.parametrize("actions", [3, spaces.Box(-1, 1, (2,))])
def test_stochastic_actor_agrees_with_torch_distributions(actions):
    actor, state = (
        StochasticActor(4, actions, log_std=0 if actions == 3 else -0.5),
        torch.randn(5, 4),
    )
    action, log_prob, entropy = actor(state)
    output = actor.layers(state)
    if actions == 3:
        reference, action = dist.Categorical(logits=output), action.flatten()
    else:
        reference = dist.Independent(dist.Normal(output, actor.log_std.exp()), 1)
    torch.testing.assert_close(log_prob.flatten(), reference.log_prob(action))
    torch.testing.assert_close(entropy.flatten(), reference.entropy())


def test_squashed_actor_agrees_with_a_transformed_normal_within_uneven_bounds():
    actor, state = SquashedActor(4, spaces.Box(2, 6, (2,))), torch.randn(50, 4)
    action, log_prob = actor(state)
    mean, log_std = actor.layers(state).chunk(2, 1)
    reference = dist.TransformedDistribution(dist.Normal(mean, log_std.exp()), dist.TanhTransform())
    expected = reference.log_prob((action - 4) / 2).sum(1, keepdim=True)
    torch.testing.assert_close(log_prob, expected, atol=1e-3, rtol=1e-3)
    assert 2 < action.min() < 3 < 5 < action.max() < 6


def test_dict_and_discrete_observations_become_one_row():
    space = spaces.Dict(cell=spaces.Discrete(3, start=1), pixel=spaces.Box(0, 255, (1,), np.uint8))
    state = {"pixel": torch.tensor([[51]], dtype=torch.uint8), "cell": torch.tensor([[2]])}
    network = QNetwork(space, 4, hidden=[])
    expected = network.layers(torch.tensor([[0, 1, 0, 0.2]]))
    torch.testing.assert_close(call(network, state), expected)


def test_unbounded_actions_are_refused():
    with pytest.raises(ConfigError, match="bounded Box"):
        SquashedActor(4, spaces.Box(-np.inf, np.inf, (1,)))


def test_greedy_gives_the_centre_of_each_kind_of_draw():
    mean = torch.tensor([0.25, 0.75])
    with Greedy():
        assert dist.Categorical(mean).sample() == 1
        assert dist.Bernoulli(mean).sample().tolist() == [0, 1]
        assert dist.Beta(1.0, 3.0).rsample() == 0.25
        normal = dist.Normal(mean, 5.0)
        for draw in (normal.sample(), normal.rsample(), mean + torch.randn_like(mean)):
            assert torch.equal(draw, mean)


def test_greedy_draws_nothing_whatever_the_arguments():
    mean, generator = torch.tensor([0.25, 0.75]), torch.Generator()
    before = generator.get_state(), torch.get_rng_state()
    with Greedy():
        assert dist.Categorical(mean).sample((3,)).tolist() == [1, 1, 1]
        assert mean.multinomial(2, generator=generator).tolist() == [1, 0]
        assert torch.bernoulli(mean, 0.9).tolist() == [1, 1]
        assert torch.normal(2.0, mean).tolist() == [2, 2]
        assert torch.normal(2.0, 1.0, size=(1, 2)).tolist() == [[2, 2]]
        torch.randn(2, generator=generator, out=mean)
    assert mean.tolist() == [0, 0]
    assert all(map(torch.equal, before, (generator.get_state(), torch.get_rng_state())))


def test_moments_match_numpy_over_uneven_batches():
    rows, moments = torch.randn(20, 3) * 5 + 100, Moments((3,))
    for batch in rows.split([1, 12, 7]):
        moments.observe(batch)
    np.testing.assert_allclose(moments.mean, rows.double().numpy().mean(0))
    np.testing.assert_allclose(moments.variance, rows.double().numpy().var(0))


def test_normaliser_leaves_integers_alone_and_refuses_an_unknown_key():
    normalizer, cell = StateNormalizer(), torch.tensor([[3], [4]])
    state = {"a.b": torch.tensor([[1.0], [3.0]]), "cell": cell}
    normalizer.observe(state)
    assert normalizer(state)["a.b"].flatten().tolist() == [-1, 1]
    assert normalizer(state)["cell"] is cell
    with pytest.raises(ConfigError, match="no statistics for other"):
        normalizer({"other": torch.ones(1, 1)})


def test_gaussian_actor_works_in_units_of_its_bounds_where_it_has_any():
    low, high = np.float32([0, -np.inf, -3e38]), np.float32([2_000, np.inf, 3e38])
    actor, state = StochasticActor(4, spaces.Box(low, high)), torch.zeros(4_000, 4)
    action, log_prob, _ = actor(state)
    scale, center = torch.tensor([1_000.0, 1, 1]), torch.tensor([1_000.0, 0, 0])
    unscaled = (action - center) / scale
    torch.testing.assert_close(unscaled.mean(0), torch.zeros(3), atol=0.1, rtol=0)
    torch.testing.assert_close(unscaled.std(0), torch.ones(3), atol=0.1, rtol=0)
    torch.testing.assert_close(log_prob[:, 0], dist.Normal(0, 1).log_prob(unscaled).sum(1))


def test_weights_do_not_depend_on_the_order_of_a_dicts_keys():
    parts = [("b", spaces.Box(-1, 1, (2,))), ("a", spaces.Box(-1, 1, (2,)))]
    first, second = (QNetwork(spaces.Dict(order), 2) for order in (parts, parts[::-1]))
    second.load_state_dict(first.state_dict())
    state = {"a": torch.randn(3, 2), "b": torch.randn(3, 2)}
    assert torch.equal(first(**state), second(**state))
