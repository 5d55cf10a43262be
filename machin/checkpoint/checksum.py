"""Checksums (xxh3-128), taken while a file is written and checked when it is read."""

from collections.abc import Callable
from typing import IO, Any

import xxhash

from machin.checkpoint.storage import Storage

_PIECE = 1 << 20  # small enough to stay in the processor's cache between hashing and writing


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def measure(file: IO[bytes]) -> tuple[int, str]:
    """The size and checksum of an open file, which is left at its start."""
    sink = Sink(None)
    while piece := file.read(_PIECE):
        sink.write(piece)
    file.seek(0)
    return sink.result()


class Sink:
    """A write-only file that measures what passes through it to `file`."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()
        self._size = 0
        self._error: BaseException | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._size += len(view)
        # An exception inside torch.save's C++ writer comes out as an unrelated one, so the
        # first is held back until `result`.
        try:
            for start in range(0, 0 if self._error else len(view), _PIECE):
                piece = view[start : start + _PIECE]
                self._hash.update(piece)
                if self._file is not None:
                    self._file.write(piece)
        except BaseException as error:
            self._error = error
        return len(view)

    def flush(self) -> None:
        """The storage flushes when the file is complete."""

    def result(self) -> tuple[int, str]:
        if self._error is not None:
            raise self._error
        return self._size, self._hash.hexdigest()


def write_measured(storage: Storage, path: str, fill: Callable[[Sink], object]) -> tuple[int, str]:
    """Write a file, and return its size and checksum."""
    results = []

    def measured(file: IO[bytes]) -> None:
        sink = Sink(file)
        fill(sink)
        results.append(sink.result())

    storage.write(path, measured)
    return results[0]
