"""Drawing a pipeline's tasks and keys."""

import shutil
from pathlib import Path

from machin.checkpoint.storage import reporting
from machin.errors import ConfigError
from machin.log import printable
from machin.pipeline.plan import Step

_SOURCES, _PICTURES = ("dot", "gv"), ("pdf", "png", "svg")


def _label(*lines: str) -> str:
    """Graphviz would read backslashes, entities such as &lt; and a text in <> as its markup."""
    import graphviz

    escaped = (graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines)
    return graphviz.nohtml("\\n".join(escaped))


def draw(steps: list[Step], path: Path) -> None:
    import graphviz

    kind = path.suffix.lower().removeprefix(".")
    if kind not in _SOURCES + _PICTURES:
        raise ConfigError(f"{path}: a graph's file ends in {', '.join(_SOURCES + _PICTURES)}.")
    if kind in _PICTURES and not shutil.which("dot"):
        raise ConfigError(
            f"{path} needs the dot program (apt install graphviz, or brew install graphviz). "
            "A .dot file does not."
        )
    graph = graphviz.Digraph(
        node_attr={"fontname": "Helvetica"}, edge_attr={"fontname": "Helvetica"}
    )
    latest: dict[str, str] = {}  # the node of each key's current value
    for number, step in enumerate(steps, 1):
        task = f"task{number}"
        label = _label(f"{number}. {step.title}", type(step.task).__name__)
        graph.node(task, label, shape="box", style="filled", fillcolor="#e8f0fe")
        for key in step.require:
            graph.edge(latest[key], task)
        for key in filter(latest.__contains__, step.remove):
            graph.edge(latest[key], task, " removed by", style="dashed")
        for index, key in enumerate(step.provide):
            latest[key] = f"key{number}_{index}"
            graph.node(latest[key], _label(key))
            graph.edge(task, latest[key])
    with reporting(f"{path} cannot be written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(graph.pipe(format=kind) if kind in _PICTURES else graph.source.encode())
