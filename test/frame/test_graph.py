"""The files of `visualize_model`, as Graphviz reads them."""

import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from machin import CheckpointError, TorchFramework

NAMES = [
    "[bold]a[/x] :smile:",
    "<b>tag</b>",
    r"back\slash\n\N",
    'a"]; b -> c [label="',
    r"ends in \"",
    "&amp; &lt;",
    "größe",
]


class Holder(TorchFramework):
    _is_top = ["net"]

    def __init__(self, names):
        super().__init__()
        self.net = nn.ParameterDict({name: torch.ones(1) for name in names})


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_labels_and_file_names(tmp_path):
    holder, folder = Holder([*NAMES, "two\nlines"]), tmp_path / "[bold] ü"
    holder.visualize_model(sum(holder.net.values()), "-Tpng [x]", folder)
    assert (folder / "-Tpng [x].pdf").read_bytes().startswith(b"%PDF")
    svg = subprocess.run(["dot", "-Tsvg", folder / "-Tpng [x]"], capture_output=True, check=True)
    texts = {item.text for item in ElementTree.fromstring(svg.stdout).iterfind(".//{*}text")}
    assert {f"net.{name}" for name in [*NAMES, r"two\nlines"]} <= texts


def test_long_chain_of_operations_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # laying it out would take long
    holder = Holder(["weight"])
    value = holder.net["weight"]
    for _ in range(2000):
        value = value.tanh()
    holder.visualize_model(value, "chain", tmp_path)
    assert (tmp_path / "chain").read_text().count("TanhBackward") == 2000


def test_directory_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    holder = Holder(["weight"])
    with pytest.raises(CheckpointError, match="file/graph cannot be written"):
        holder.visualize_model(holder.net["weight"] * 2, "graph", tmp_path / "file")
