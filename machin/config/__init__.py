"""The `Config` mapping, its files, and references to classes."""

from machin.config.assignments import load_config_cmd
from machin.config.files import load_config_file, save_config
from machin.config.mapping import Config, merge_config

__all__ = ["Config", "load_config_cmd", "load_config_file", "merge_config", "save_config"]
