"""Finding a model, a tokenizer or an adapter by its folder or its id on the Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from warpwave.compat.transformers._quantised.hub import folder_of
from warpwave.quant.formats.folder import Folder


def folder_at(name: str | os.PathLike[str], what: str, revision: str | None = None) -> Folder:
    """`what` is sought there, and is named in errors. A file on the Hub is downloaded only when it is read."""
    if (path := local_folder(name, what)) is not None:
        return Folder.local(path)
    text = os.fspath(name)
    with explained(f"{what} {text!r} not found as a folder or on the Hub"):
        try:
            return folder_of(text, {"revision": revision})
        except OSError:  # With no connection that looks for a config.json, which only a model is sure to have.
            if isinstance(file := try_to_load_from_cache(text, f"{what}_config.json", revision=revision), str):
                return Folder.local(Path(file).parent)
            raise


def local_folder(name: str | os.PathLike[str], what: str) -> Path | None:
    """None if `name` can only be an id on the Hub. Raises ValueError if it can be neither."""
    text = os.fspath(name)
    path = Path(text).expanduser()
    if text and path.is_dir():
        return path
    if path.is_file():
        raise ValueError(f"the {what} must be a folder or a Hub id, but {text} is a file")
    spelt_as_path = text.startswith((".", "~")) or path.is_absolute() or len(path.parts) > 2
    if not text or not isinstance(name, str) or spelt_as_path:
        raise ValueError(f"{what} not found: there is no folder {text!r}")
    return None


@contextmanager
def explained(problem: str, unreadable: str | None = None) -> Iterator[None]:
    """Turn the many exceptions, and paragraphs of advice, of the libraries that read a checkpoint into one line."""
    try:
        yield
    except (torch.OutOfMemoryError, NotImplementedError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code" in str(error):
            reason = "it needs code from the checkpoint to be run, which warpwave never does"
        raise ValueError(f"{unreadable if unreadable and isinstance(error, OSError) else problem}: {reason}") from error
