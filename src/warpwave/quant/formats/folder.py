"""A checkpoint's files, wherever they are kept, and the JSON ones as people save them."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_WORDS = {"true": True, "false": False, "null": None}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_TEXTS = re.compile(r"(.*_)?(version|name|path|hash)|id2label|label2id|weight_map|stop_strings")


class Folder(NamedTuple):
    place: str  # for messages: a path or a Hub id
    names: frozenset[str]
    fetch: Callable[[str], Path]  # one of `names`, on this machine

    @classmethod
    def local(cls, path: str | os.PathLike[str]) -> "Folder":
        root = Path(path).expanduser()
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder")
        # macOS leaves a hidden twin of each file on a foreign disk.
        names = frozenset(entry.name for entry in root.iterdir() if entry.is_file() and entry.name[0] != ".")
        return cls(str(root), names, root.joinpath)

    def path(self, name: str) -> str:
        return os.path.join(self.place, name)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = typed(json.loads(self.fetch(name).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.path(name)} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{self.path(name)} must hold a JSON object, not {json.dumps(content)[:40]}")
        return content


def typed(value: Any) -> Any:
    """A config in which booleans and numbers that were saved as strings are themselves again. Names stay text."""
    if isinstance(value, dict):
        return {key: item if _TEXTS.fullmatch(str(key)) else typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    return None if value == "None" else _WORDS.get(text, value)
