"""What happens around an algorithm's `policy`: normalisation, no gradients, and capture."""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from machin.errors import ConfigError
from machin.frame.calling import not_a_state
from machin.model.greedy import evaluating

# The algorithm whose policy or train_step is running. In there, states are already normalised.
inside: ContextVar[object] = ContextVar("inside", default=None)


def _run(agent: Any, state: dict[str, Tensor], body: Callable[..., Any], *options: Any) -> Any:
    token = inside.set(agent)
    try:
        with torch.no_grad():
            normalizer = agent.state_normalizer
            return body(agent, state if normalizer is None else normalizer(state), *options)
    finally:
        inside.reset(token)


def _checked(state: Any) -> dict[str, Tensor]:
    if not isinstance(state, (dict, Mapping)) or not state:
        raise not_a_state(state)
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.ndim == 0:
            raise ConfigError(
                f"state[{key!r}] must be a tensor whose first dimension is the batch."
            )
    return dict(state)


def act(
    agent: Any, state: Any, body: Callable[..., Any], *options: Any, greedy: bool = False
) -> Any:
    """Run `body(agent, state, *options)` on raw states, as acting.

    Greedy acting is evaluation: every layer is in evaluation mode, and nothing is compiled.
    """
    if inside.get() is agent:
        return body(agent, state, *options)
    state = _checked(state)
    run = agent._acting if agent.compile and not greedy else _run
    layers = agent._batch_norms
    if greedy:
        layers = [layer for model in agent.top_models for layer in model.modules()]
    if not layers:
        return run(agent, state, body, *options)
    with evaluating(layers):
        return run(agent, state, body, *options)


def wrap_policy(cls: Any) -> None:
    """Make a class's `policy` take raw states from outside, whoever wrote it."""
    body = cls.policy
    if getattr(body, "_takes_raw_states", False):
        return

    @functools.wraps(body)
    def policy(self: Any, state: Mapping[str, Tensor], explore: bool) -> dict[str, Tensor]:
        output = act(self, state, body, explore, greedy=not explore)
        if not isinstance(output, dict) or not isinstance(output.get("action"), Tensor):
            raise ConfigError(f'{cls.__name__}.policy must return a dict with a tensor "action".')
        return output

    policy._takes_raw_states = True  # type: ignore[attr-defined]
    cls.policy = policy
