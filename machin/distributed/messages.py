"""Tensors from one rank to another."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor
from torch import distributed as dist

from machin.distributed.collectives import on_cpu
from machin.distributed.group import talking


class Transfer(NamedTuple):
    """A send or a receive that is under way."""

    works: list[Any]
    data: Tensor

    def wait(self) -> Tensor:
        with talking():
            for work in self.works:
                work.wait()
        return self.data


def as_bytes(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in tensors])


def fill(tensors: Sequence[Tensor], data: Tensor) -> None:
    """The reverse of `as_bytes`, in place."""
    for tensor, part in zip(tensors, data.split([t.nbytes for t in tensors]), strict=True):
        tensor.detach().copy_(part.clone().view(tensor.dtype).view(tensor.shape))


def send(data: Tensor, to: int) -> Transfer:
    with talking():
        return Transfer([dist.isend(data, to, on_cpu())], data)


def receive(size: int, source: int, dtype: torch.dtype = torch.uint8) -> Transfer:
    data = torch.empty(size, dtype=dtype)
    with talking():
        return Transfer([dist.irecv(data, source, on_cpu())], data)


def send_named(tensors: Mapping[str, Tensor], to: int) -> Transfer:
    """For tensors whose names and shapes the receiver does not know."""
    raw = safetensors.torch.save({name: t.cpu().contiguous() for name, t in tensors.items()})
    data = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
    return Transfer(send(torch.tensor([len(raw)]), to).works + send(data, to).works, data)


def receive_named(source: int) -> dict[str, Tensor]:
    size = int(receive(1, source, torch.int64).wait())
    return safetensors.torch.load(receive(size, source).wait().numpy().tobytes())
