"""Model files: plain state dicts, and the pickled modules that the original Machin wrote."""

import copy
import pickle
import re
import struct
import sys
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor, nn

from machin.checkpoint.checksum import Sink
from machin.checkpoint.manifest import Damaged
from machin.checkpoint.storage import is_stale
from machin.checkpoint.stored import Block, Piece, Stored
from machin.checkpoint.tree import Apart
from machin.checkpoint.whole import is_wrapper, refuse_older_sharded_model, require_values, span_of
from machin.checkpoint.wrappers import bare_state_dict
from machin.errors import CheckpointError

_REFUSED = re.compile(r"Unsupported global: GLOBAL (\S+)")


def weights_of(
    model: Any, name: str, hold: Callable[[Tensor], Tensor], apart: Apart
) -> tuple[Mapping[str, Any], list[Any]]:
    """A model's state dict, checked to hold only what `torch.load(weights_only=True)` reads.

    It comes without the tensors that `apart` takes. The list has an entry for each key of the whole
    state dict: the key and the node of such a tensor, or else None.
    """
    held: dict[object, Tensor] = {}  # by memory, so that tied weights are stored once
    dtypes: dict[int, torch.dtype] = {}  # by address, where torch.save allows only one

    def plain(value: Any, where: str) -> Any:
        if isinstance(value, Tensor):
            require_values(value, where)
            value = _readable(value, where)
            if value.layout != torch.strided or value.is_quantized or is_wrapper(value):
                return value.detach().to("cpu", copy=True)  # its address says nothing about it
            memory = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            key = memory, value.is_conj(), value.is_neg()
            if key not in held:
                own = _in_own_storage(hold(value.detach()))
                clashes = dtypes.setdefault(own.data_ptr(), own.dtype) != own.dtype
                held[key] = own.clone() if clashes else own
            return held[key]
        if type(value) in (list, tuple):
            return type(value)(plain(item, where) for item in value)
        if isinstance(value, dict) and type(value).__name__ in ("dict", "OrderedDict"):
            result = copy.copy(value)  # keeps a state dict's _metadata
            result.update({plain(k, where): plain(v, f"{where}.{k}") for k, v in value.items()})
            return result
        if value is None or type(value) in (bool, int, float, str, torch.dtype, torch.Size):
            return value
        raise CheckpointError(
            f"{where} is a {type(value).__name__}. A model file holds only tensors, Python "
            "scalars and containers; list other state in _is_stateful."
        )

    refuse_older_sharded_model(model, name)
    if not isinstance(model, nn.Module):
        return plain(model.state_dict(), name), []
    apart.meet(model)
    entries = take_apart(state := bare_state_dict(model), name, apart)
    return plain(state, name), entries


def take_apart(state: dict[str, Any], name: str, apart: Apart) -> list[Any]:
    """Remove from a state dict the tensors that `apart` takes, and list them as `weights_of`."""
    entries = []
    for key, value in list(state.items()):
        node = apart.node(value, f"{name}.{key}") if isinstance(value, Tensor) else None
        entries.append(node and [key, node])
        if node:
            del state[key]
    return entries


def _in_own_storage(tensor: Tensor) -> Tensor:
    """A tensor whose storage holds nothing else, because `torch.save` writes all of a storage."""
    storage, size = tensor.untyped_storage(), span_of(tensor) * tensor.element_size()
    if size > tensor.nbytes or not size or tensor.is_conj() or tensor.is_neg():
        return tensor.clone()  # it has gaps, or flags that a new view would lose
    if size == storage.nbytes():
        return tensor
    start = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.new_empty(0).set_(storage[start : start + size], 0, tensor.shape, tensor.stride())


def _readable(tensor: Tensor, where: str) -> Tensor:
    """A tensor of a class that `torch.load(weights_only=True)` accepts, with the same values."""
    kind = type(tensor)
    if kind in (Tensor, nn.Parameter) or kind in torch.serialization.get_safe_globals():
        return tensor
    if is_wrapper(tensor):
        raise CheckpointError(
            f"{where} is a {kind.__name__}, which could not be loaded again. Convert it to a plain "
            "tensor, or allow its class with torch.serialization.add_safe_globals."
        )
    return tensor.as_subclass(Tensor)


def write_weights(sink: Sink, weights: Mapping[str, Any]) -> None:
    torch.save(weights, sink)  # type: ignore[arg-type]


def index_weights(
    file: IO[bytes], name: str, check: Callable[[], None]
) -> Mapping[str, Any] | None:
    """The state dict in a model file, with a `Stored` for each of its tensors.

    It is None for any other file than one of dense tensors as `torch.save` lays it out, such as a
    pickled module, which only `read_weights` can read or find fault with.

    Args:
        file: The open file.
        name: What messages call it.
        check: Is called before each tensor is read.
    """

    def checked(block: Block) -> Block:
        check()
        return block

    def stored(value: Any) -> Any:
        if isinstance(value, Tensor):
            is_dense = value.layout == torch.strided and not (value.is_conj() or value.is_neg())
            if type(value) not in (Tensor, nn.Parameter) or value.is_quantized or not is_dense:
                raise ValueError("not a dense tensor")
            start: Any = value.untyped_storage()._checkpoint_offset  # noqa: SLF001
            skipped = int(value.storage_offset()) * value.element_size()
            if records[start] < skipped + span_of(value) * value.element_size():
                raise ValueError("a tensor beyond its record")
            block = Block(file, name, start + skipped, value.stride())
            piece = Piece([0] * value.ndim, value.shape, partial(checked, block))
            return Stored(value.dtype, value.shape, [piece])
        if type(value) in (list, tuple):
            return type(value)(map(stored, value))
        if isinstance(value, dict):
            value.update({key: stored(item) for key, item in value.items()})
        return value

    try:
        records = _records(file)
        file.seek(0)
        with _noting_offsets():
            content = torch.load(file, map_location="meta", weights_only=True)
        return stored(content) if isinstance(content, dict) else None
    except Exception as error:  # both readers raise many types on what they do not know
        if isinstance(error, OSError):
            raise
        return None


def _noting_offsets() -> AbstractContextManager[object]:
    """Older versions of `torch.load` note where a tensor's bytes begin only during a trace."""
    if torch.__version__ >= "2.13":
        return nullcontext()
    from torch._guards import TracingContext, tracing
    from torch._subclasses.fake_tensor import FakeTensorMode

    return tracing(TracingContext(FakeTensorMode()))


def _records(file: IO[bytes]) -> dict[int, int]:
    """The size of each member of a zip file, by where it begins. torch only computes that."""
    records = {}
    for member in zipfile.ZipFile(file).infolist():
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        if member.compress_type == zipfile.ZIP_STORED:
            records[start] = member.file_size
        file.seek(start)
        if member.filename.endswith("/byteorder") and file.read(3) != sys.byteorder[:3].encode():
            raise ValueError("another byte order")
    return records


def read_weights(file: IO[bytes], name: str, model: Any, trust_pickle: bool) -> Mapping[str, Any]:
    """The state dict in a model file. A pickled module may use only `model`'s own classes."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    classes = {type(part) for part in parts}
    allowed: dict[str, type] = {}
    while True:
        file.seek(0)
        try:
            with torch.serialization.safe_globals([(cls, path) for path, cls in allowed.items()]):
                content = torch.load(file, map_location="cpu", weights_only=True)
            break
        except pickle.UnpicklingError as error:
            path = found[1] if (found := _REFUSED.search(str(error))) else None
            # By name alone, because the script that pickled a class has often moved since.
            known = [cls for cls in classes if cls.__name__ == str(path).rpartition(".")[2]]
            if path and known and path not in allowed:
                allowed[path] = known[0]
            elif trust_pickle:
                content = _unpickle(file, name)
                break
            else:
                needs = f"it needs {path}, which is no part of the model"
                needs = needs if path else "it is damaged, or a module pickled before torch 1.6"
                raise CheckpointError(
                    f"{name} is not a plain state dict ({needs}). If you trust the file as you "
                    "would a script, pass trust_pickle=True."
                ) from None
        except Exception as error:  # torch.load raises many types on a damaged file
            if is_stale(error):
                raise
            raise Damaged(f"{name} cannot be read: {_first_line(error)}") from error
    if isinstance(content, nn.Module):
        return bare_state_dict(content)
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{name} holds a {type(content).__name__}, not a state dict.")
    return content


def _unpickle(file: IO[bytes], name: str) -> Any:
    file.seek(0)
    try:
        return torch.load(file, map_location="cpu", weights_only=False)
    except Exception as error:
        raise CheckpointError(f"{name} cannot be unpickled ({_first_line(error)}).") from error


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200]
