"""Writing a version's weights as one safetensors file."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from machin.checkpoint.version import Version
from machin.env.files import replacing, writing
from machin.errors import CheckpointError


def write_safetensors(version: Version, path: Path) -> None:
    """One model has its own keys. Those of several begin with their attributes."""
    tensors = {}
    with replacing(path) as file:
        for name, weights in version.models.items():
            for key, value in weights.items():
                is_dense = isinstance(value, Tensor) and value.layout == torch.strided
                if not is_dense or value.is_quantized:
                    raise CheckpointError(
                        f"{name}.{key} in {version} is no dense tensor, which safetensors needs."
                    )
                own = value.clone(memory_format=torch.contiguous_format)  # also if it is tied
                tensors[f"{name}.{key}" if len(version.models) > 1 else key] = own
        with writing(path):
            file.write(safetensors.torch.save(tensors, {"format": "pt"}))
