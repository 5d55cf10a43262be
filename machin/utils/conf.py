"""Configs and their files."""

from machin.config import Config, load_config_cmd, load_config_file, merge_config, save_config

__all__ = ["Config", "load_config_cmd", "load_config_file", "merge_config", "save_config"]
