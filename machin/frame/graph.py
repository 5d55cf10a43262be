"""Drawing an autograd graph."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from machin.errors import ConfigError
from machin.log import logger


def draw(
    tensor: Tensor, name: str, directory: str | os.PathLike[str], parameters: Mapping[str, Tensor]
) -> None:
    """Write the DOT source `name` and, where Graphviz is installed, `name.pdf`."""
    import graphviz
    import torchviz

    if not name or Path(name).name != name:
        raise ConfigError(f"a graph's name is a file name without a directory, not {name!r}.")
    labels = {graphviz.escape(label): value for label, value in parameters.items()}
    graph = torchviz.make_dot(tensor, params=labels)
    source = graph.save(name, directory=Path(directory))
    if shutil.which("dot"):
        graphviz.render("dot", "pdf", source)
    else:
        logger.warning(
            "wrote %s but no PDF, because the dot program is missing. Install Graphviz "
            "(apt install graphviz, or brew install graphviz).",
            source,
        )
