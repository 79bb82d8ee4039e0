"""Writing files so that a crash, a full disk or Ctrl-C never leaves half of one."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Make `path` hold `data` (text as UTF-8), or leave it as it was. Missing folders are made."""
    write_together({Path(path): data})


def write_together(files: Mapping[Path, bytes | str]) -> None:
    """Write several files, replacing none of them until all are safely on the disk.

    They are then renamed into place in the order given. A symbolic link is replaced, not followed.
    """
    drafts = {path: path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp") for path in files}
    try:
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafts[path].open("xb") as draft:
                draft.write(data.encode() if isinstance(data, str) else data)
                draft.flush()
                os.fsync(draft.fileno())
        try:
            _rename_remaining(drafts)
        except KeyboardInterrupt:
            _rename_remaining(drafts)  # Stopping here would leave a mix of old files and new.
            raise
    finally:
        for leftover in drafts.values():
            if leftover.exists():
                leftover.unlink()


def _rename_remaining(drafts: Mapping[Path, Path]) -> None:
    for path, draft in drafts.items():
        if draft.exists():
            os.replace(draft, path)
