"""The files of a model that is named as `from_pretrained` takes it: a folder, or an id on the Hub."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import is_offline_mode, list_repo_files
from transformers.utils import CONFIG_NAME, cached_file

from warpwave.quant.formats.folder import Folder

_OPTIONS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision")


def folder_of(model: str | os.PathLike[str], options: Mapping[str, Any]) -> Folder:
    """`options` are the download arguments of `from_pretrained`. A file is downloaded only when it is read."""
    model, subfolder = os.fspath(model), options.get("subfolder") or ""
    if os.path.isdir(model):
        return Folder.local(Path(model, subfolder))
    given = {key: options[key] for key in _OPTIONS if key in options}
    given["revision"] = options.get("commit_hash") or options.get("revision")  # So that all are of one commit.
    fetched: dict[str, Path] = {}

    def fetch(name: str) -> Path:
        if name not in fetched:
            fetched[name] = Path(str(cached_file(model, name, subfolder=subfolder, **given)))
        return fetched[name]

    names = _listing(model, subfolder, given)
    if names is None:
        return Folder.local(fetch(CONFIG_NAME).parent)
    return Folder(str(PurePosixPath(model, subfolder)), names, fetch)


def _listing(model: str, subfolder: str, options: Mapping[str, Any]) -> frozenset[str] | None:
    """None if the Hub cannot be asked. What was downloaded before must then do, as it does for any model."""
    if options.get("local_files_only") or is_offline_mode():
        return None
    try:
        paths = list_repo_files(model, revision=options["revision"], token=options.get("token"))
    except Exception:  # Which errors mean "no connection" depends on the HTTP library that this version uses.
        return None
    return frozenset(path.name for path in map(PurePosixPath, paths) if path.parent == PurePosixPath(subfolder))
