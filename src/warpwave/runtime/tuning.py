"""The user's tuning cache: one JSON file of what was measured, by GPU, Triton release, operation and key.

What an entry means is its operation's business. docs/tuning.md describes the format.
"""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from warpwave.runtime.files import write_atomically
from warpwave.runtime.target import Target

FORMAT_VERSION = 1
LOCK_SECONDS = 30

Entry = dict[str, Any]
_Value = TypeVar("_Value")
_loaded: dict[tuple[Any, ...], dict[str, Any]] = {}
_warned: set[str] = set()


class Found(NamedTuple):
    entries: dict[str, Any]  # parsed, by key
    complaint: str | None = None  # why there are none, if the cache is corrupt or stale


def location() -> Path | None:
    """The file, which need not exist; None if WARPWAVE_CACHE turns the cache off."""
    folder = os.environ.get("WARPWAVE_CACHE", "")
    if folder.lower() in ("off", "0"):
        return None
    if not folder:
        usual = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
        folder = os.path.join(usual or "~/.cache", "warpwave")
    return Path(os.path.expanduser(folder), "tuning.json")


def gpu_key(target: Target) -> str:
    """Units count too: a partition of a card has the card's name, and many Radeons share one."""
    return f"{target.name} ({target.arch}, {'interpreted' if target.interpreted else f'{target.units} units'})"


def triton_key() -> str:
    import triton

    return str(triton.__version__)


class Section(Generic[_Value]):
    """One operation's entries. `parse(key, entry, target)` raises ValueError for an entry that cannot be used."""

    def __init__(self, operation: str, parse: Callable[[str, Entry, Target], _Value]) -> None:
        self._operation, self._parse = operation, parse

    def load(self, target: Target) -> Mapping[str, _Value]:
        """The entries for this GPU and Triton, read once a process. A corrupt or stale cache has none, and warns."""
        key = (location(), self._operation, target)
        if key not in _loaded:
            _loaded[key], complaint = self.read(target)
            if complaint and complaint not in _warned:
                _warned.add(complaint)
                advice = "Run `warpwave tune` to renew it, or delete it"
                warnings.warn(f"warpwave is using its shipped tiles: {key[0]} {complaint}. {advice}", stacklevel=1)
        return _loaded[key]

    def read(self, target: Target) -> Found:
        """What the file holds now."""
        path = location()
        if path is None:
            return Found({})
        try:
            releases = _decode(path.read_bytes())["gpus"].get(gpu_key(target), {})
            if self._operation in releases.get(triton_key(), {}):
                return Found(self._parsed(releases[triton_key()][self._operation], target))
        except (FileNotFoundError, NotADirectoryError):
            return Found({})
        except OSError as error:
            return Found({}, f"cannot be read ({error.strerror})")
        except ValueError as error:
            return Found({}, str(error))
        others = ", ".join(release for release, operations in releases.items() if operations.get(self._operation))
        return Found({}, f"was tuned for this GPU under Triton {others}, not {triton_key()}" if others else None)

    def store(self, target: Target, changes: Mapping[str, Entry | None]) -> Path | None:
        """Set these entries, remove those that are None, and leave all others.

        What cannot be understood is replaced, once the file has been copied. Returns the path of that copy, if any.
        """
        self._parsed({key: entry for key, entry in changes.items() if entry is not None}, target)
        with locked() as path:
            document: dict[str, Any] = {"format_version": FORMAT_VERSION, "gpus": {}}
            entries, kept = {}, None
            if path.exists():
                data = path.read_bytes()
                try:
                    document = _decode(data)
                    earlier = _operations(document, target).get(self._operation, {})
                    self._parsed(earlier, target)
                    entries = earlier
                except ValueError:
                    kept = path.with_name(f"{path.stem}.kept-{hashlib.sha256(data).hexdigest()[:8]}.json")
                    write_atomically(kept, data)
            merged = {key: entry for key, entry in (entries | dict(changes)).items() if entry is not None}
            _operations(document, target)[self._operation] = merged
            write_atomically(path, json.dumps(document, indent=1) + "\n")
        forget()
        return kept

    def _parsed(self, entries: Mapping[str, Any], target: Target) -> dict[str, _Value]:
        parsed = {}
        for key, entry in entries.items():
            try:
                parsed[key] = self._parse(key, _object(entry, "it"), target)
            except ValueError as error:
                raise ValueError(f"has an unusable entry for {self._operation}, {key!r}: {error}") from None
        return parsed


@contextlib.contextmanager
def locked() -> Iterator[Path]:
    """The file, for this process alone to change. Raises if the cache is off, or its folder cannot be written."""
    import filelock

    path = location()
    if path is None:
        raise ValueError("WARPWAVE_CACHE turns the tuning cache off; unset it, or have it name a folder")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock", timeout=LOCK_SECONDS):
        yield path


def forget() -> None:
    """Have the next call read the file again."""
    from warpwave.runtime import queues  # This needs torch, which JAX's calls do without.

    _loaded.clear()
    _warned.clear()
    queues.forget()


def _operations(document: dict[str, Any], target: Target) -> dict[str, Any]:
    return document["gpus"].setdefault(gpu_key(target), {}).setdefault(triton_key(), {})


def _decode(data: bytes) -> dict[str, Any]:
    """The document, sound down to its operations. A ValueError's message follows the file's name."""
    try:
        document = _object(json.loads(data), "the whole")
        version = document.get("format_version")
        if type(version) is not int:
            raise ValueError("it has no whole number for format_version")
        if version == FORMAT_VERSION:
            for gpu, releases in _object(document.get("gpus"), "gpus").items():
                for release, operations in _object(releases, gpu).items():
                    for operation, entries in _object(operations, release).items():
                        _object(entries, operation)
            return document
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is corrupt ({error})") from None
    raise ValueError(f"has format version {version}, and this warpwave reads version {FORMAT_VERSION}")


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object")
    return value
