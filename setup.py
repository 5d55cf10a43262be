"""Shim for tools that expect one. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
