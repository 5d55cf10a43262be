"""A storage in memory that fails or crashes at the Nth operation, and can lose power."""

import errno
import io
from contextlib import nullcontext
from posixpath import dirname

from machin.checkpoint.storage import Storage


class Crash(BaseException):
    """The process is gone: nothing that it would do next happens."""


class FaultyStorage(Storage):
    """A change of names is durable only once its directory is synced.

    With `atomic_moves` off, a move is a copy and a removal, as in an object store.
    """

    def __init__(self, files=(), atomic_moves=True):
        self.name = f"faulty-{id(self)}"
        self.files = {path: [content] for path, (content,) in dict(files).items()}
        self.atomic_moves = atomic_moves
        self._start, self._changes = dict(self.files), []  # [directory, added, removed, durable]
        self.operations, self.fail_at, self.error = 0, None, None

    def arm(self, index, error):
        self.operations, self.fail_at, self.error = 0, index, error

    def _fails(self):
        self.operations += 1
        if self.fail_at is None:
            return None
        if self.error == "once":
            return OSError(errno.EIO, "I/O error") if self.operations - 1 == self.fail_at else None
        if self.operations <= self.fail_at:
            return None
        return Crash() if self.error == "crash" else OSError(errno.EIO, "I/O error")

    def _operate(self):
        if error := self._fails():
            raise error

    def _change(self, directory, added=None, removed=None):
        self.files.pop(removed, None)
        self.files.update(added or {})
        self._changes.append([directory, added or {}, removed, not self.atomic_moves])

    def after_power_loss(self, survives):
        """A new storage with the durable changes, and each other one if `survives()`."""
        files = dict(self._start)
        for _, added, removed, durable in self._changes:
            if durable or survives():
                files.pop(removed, None)
                files.update(added)
        return FaultyStorage(files, self.atomic_moves)

    def write(self, path, fill):
        error, content = self._fails(), io.BytesIO()
        if error and (self.operations - 1 > self.fail_at or not self.atomic_moves):
            raise error
        fill(content)
        if path not in self.files:
            self._change(dirname(path), {path: [b""]})
        data = content.getvalue()
        self.files[path][0] = data[: len(data) // 2] if error else data
        if error:
            raise error

    def open(self, path):
        self._operate()
        if path not in self.files:
            raise FileNotFoundError(path)
        return io.BytesIO(self.files[path][0])

    def size(self, path):
        self._operate()
        return len(self.files[path][0]) if path in self.files else None

    def list(self, directory):
        self._operate()
        prefix = f"{directory}/" if directory else ""
        inside = (path.removeprefix(prefix) for path in self.files if path.startswith(prefix))
        return sorted({path.partition("/")[0] for path in inside})

    def replace(self, source, target):
        self._operate()
        if self.atomic_moves:
            self._change(dirname(target), {target: self.files[source]}, source)
        else:
            self._change(dirname(target), {target: list(self.files[source])})
            self.remove(source)

    def remove(self, path):
        self._operate()
        self._change(dirname(path), removed=path)

    def make_directory(self, directory):
        self._operate()

    def sync(self, directory):
        self._operate()
        for change in self._changes:
            change[3] |= change[0] == directory

    def lock(self, path):
        self._operate()
        return nullcontext()
