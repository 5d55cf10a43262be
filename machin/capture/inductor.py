"""Handing a graph to TorchInductor, as it comes with PyTorch."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from machin.capture import cache
from machin.locks import locked
from machin.log import logger

_OPTIONS = {
    "fallback_random": True,  # a draw that has stayed in the graph uses PyTorch's generator
    "size_asserts": False,  # the guard has checked them
    "cpp_cache_precompile_headers": False,  # which are kept where other users could replace them
    "compile_threads": 1,
}


def compile_with_inductor(
    graph: GraphModule, inputs: Sequence[Tensor]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """A function of a list like `inputs`."""
    logger.info("compiling a step with TorchInductor, which takes a while the first time.")
    with _own_cache(), torch.no_grad():
        from torch._inductor.compile_fx import compile_fx

        detached: list[Any] = [tensor.detach() for tensor in inputs]
        compiled: Any = compile_fx(graph, detached, config_patches=_OPTIONS)
    return lambda tensors: compiled(*tensors)


@contextmanager
def _own_cache() -> Iterator[None]:
    """Inductor's files go to the private folder, where only libraries known to be whole stay.

    It links a library in place, so a kill leaves a part of one, which it would then try to load.
    """
    (home := cache.folder() / "inductor").mkdir(0o700, parents=True, exist_ok=True)
    record, before = home / "whole.json", os.environ.get(cache.INDUCTORS)
    with locked(home / "lock"):
        for path, digest in _libraries(home).items() - _recorded(record).items():
            logger.debug("%s has the unknown checksum %s, so it is built again.", path, digest)
            (home / path).unlink()
        os.environ[cache.INDUCTORS] = str(home)
        try:
            yield
        finally:
            del os.environ[cache.INDUCTORS]
            os.environ.update({} if before is None else {cache.INDUCTORS: before})
        record.write_text(json.dumps(_libraries(home)))


def _libraries(home: Path) -> dict[str, str]:
    return {str(path.relative_to(home)): cache.digest(path) for path in home.rglob("*.so")}


def _recorded(record: Path) -> dict[str, str]:
    try:
        return dict(json.loads(record.read_bytes()))
    except (OSError, ValueError):  # so no library is known to be whole
        return {}
