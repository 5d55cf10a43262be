"""Drawing an autograd graph."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from machin.checkpoint.storage import reporting
from machin.errors import ConfigError
from machin.log import logger, printable


def draw(
    tensor: Tensor, name: str, directory: str | os.PathLike[str], parameters: Mapping[str, Tensor]
) -> None:
    """Write the DOT source `name` and, where Graphviz is installed, `name.pdf`."""
    import graphviz
    import torchviz

    if name in ("", "..") or Path(name).name != name:
        raise ConfigError(f"a graph's name is a file name without a directory, not {name!r}.")
    # In a label, Graphviz reads both backslashes and HTML's entities.
    labels = {
        graphviz.escape(printable(label).replace("&", "&amp;")): value
        for label, value in parameters.items()
    }
    with _deep_recursion():
        graph = torchviz.make_dot(tensor, params=labels)
    source = Path(directory) / name
    with reporting(f"the graph {source} cannot be written"):
        graph.save(source)
        if shutil.which("dot"):
            # Through a pipe, because dot would take a name with a leading dash for an option.
            source.with_name(f"{name}.pdf").write_bytes(graph.pipe("pdf"))
        else:
            logger.warning(
                "wrote %s but no PDF, because the dot program is missing. Install Graphviz "
                "(apt install graphviz, or brew install graphviz).",
                source,
            )


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """torchviz calls itself for each operation in a chain, and a loop over time makes thousands."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 100_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
