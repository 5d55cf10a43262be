"""The run's `config.yaml`."""

from typing import Any

from machin.config import save_config
from machin.config.files import writable
from machin.config.references import dotted_path
from machin.engine import Callback, State
from machin.frame import Algorithm

FILE = "config.yaml"


class ConfigCallback(Callback):
    """Records what is being trained. Only an agent built from a config has a `frame_config`."""

    def __init__(self, agent: Algorithm, env: Any, train: dict[str, Any]) -> None:
        built_from = agent._saving.config or {"frame": dotted_path(type(agent))}
        self.config = writable({**built_from, "env": env, "train": train}, describe=True)

    def on_fit_begin(self, state: State) -> None:
        assert state.out is not None
        train = {"steps": max(state.max_steps, state.step), **self.config["train"]}
        save_config(self.config | {"train": train}, state.out / FILE)
