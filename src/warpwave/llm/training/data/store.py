"""Tokens, and the tables that index them, in files that have no name: not even a killed run leaves them behind."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_ON_DISK = "/var/tmp"  # /tmp is often kept in memory.


class Table:
    """Rows of integers. They are read and not mapped, since mapped pages count as the process's memory."""

    def __init__(self, folder: Path, dtype: type, width: int) -> None:
        self._folder, self._dtype, self._width = folder, np.dtype(dtype), width
        self._size, self._rows, self._at_end = self._dtype.itemsize * width, 0, True
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __len__(self) -> int:
        return self._rows

    def append(self, rows: Any) -> bytes:
        data = np.asarray(rows, self._dtype).tobytes()
        with self._explained():
            if not self._at_end:
                self._file.seek(0, os.SEEK_END)
            self._file.write(data)
        self._rows, self._at_end = self._rows + len(data) // self._size, True
        return data

    def read(self, start: int, count: int = 1) -> np.ndarray:
        if self._at_end:
            with self._explained():
                self._file.flush()
            self._at_end = False
        self._file.seek(start * self._size)
        return np.frombuffer(self._file.read(count * self._size), self._dtype).reshape(count, self._width)

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, closing tries the failed write again.
            self._file.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot keep the data's tokens in {self._folder}: {error.strerror or error}") from error


class Example(NamedTuple):
    """A run of stored tokens."""

    start: int
    length: int
    whole: bool = False  # It has a prompt, and so must stay in one row.
    group: int = 1  # In a record's first example, how many the record gave; in its others, 0.


class Store:
    def __init__(self, scratch: str | os.PathLike[str] | None) -> None:
        if scratch is None:
            usual = "TMPDIR" in os.environ or not os.access(_ON_DISK, os.W_OK)
            scratch = tempfile.gettempdir() if usual else _ON_DISK
        self._folder, self._open = Path(scratch).expanduser(), ExitStack()
        self._tokens, self._examples = self.table(np.int32, 1), self.table(np.int64, len(Example._fields))
        self._digest = hashlib.sha256()
        self.total, self.top_id, self.records = 0, 0, 0
        self.longest_text: int | None = None
        self._longest = 0

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return Example(*self._examples.read(index)[0].tolist())

    @property
    def fingerprint(self) -> str:
        return self._digest.hexdigest()

    def table(self, dtype: type, width: int) -> Table:
        """An empty one, which is closed with the store."""
        table = Table(self._folder, dtype, width)
        self._open.callback(table.close)
        return table

    def add(self, parts: Iterable[np.ndarray], whole: bool = False, group: int = 1) -> None:
        """One example, unless it is too short to have a token to predict."""
        start, top, digest = len(self._tokens), self.top_id, hashlib.sha256()
        for part in filter(len, parts):
            digest.update(self._tokens.append(part))
            top = max(top, int(part.max()), ~int(part.min()))
        if (length := len(self._tokens) - start) < 2:
            return
        if not whole and length > self._longest:
            self.longest_text, self._longest = len(self), length
        self._examples.append(Example(start, length, whole, group))
        self._digest.update(digest.digest() + bytes([whole, bool(group)]))
        self.total, self.top_id, self.records = self.total + length, top, self.records + bool(group)

    def tokens(self, start: int, length: int) -> np.ndarray:
        return self._tokens.read(start, length)[:, 0]

    def close(self) -> None:
        self._open.close()
