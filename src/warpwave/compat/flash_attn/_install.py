"""Answering to the name `flash_attn`, both as a module and as a distribution."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

VERSION = "2.8.3"
_NAME, _HOME = "flash_attn", "warpwave.compat.flash_attn"
_MODULES = (
    *("", ".flash_attn_interface", ".bert_padding"),
    *(".layers", ".layers.rotary", ".ops", ".ops.triton", ".ops.triton.rotary"),
)
_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: Served by {_HOME}\n",
    "top_level.txt": f"{_NAME}\n",
}


def install() -> None:
    """Make `import flash_attn` give this package, for the rest of this process. Nothing is written to disk.

    Call it before the imports of the program that it serves. A second call does nothing.

    Raises:
        RuntimeError: another `flash_attn` is imported already, or could be.
    """
    present = sys.modules.get(_NAME)
    if present is sys.modules[_HOME]:
        return
    if (other := present or importlib.util.find_spec(_NAME)) is not None:
        raise RuntimeError(
            f"install() will not hide the flash_attn that is present, {other!r}; uninstall it, or import from {_HOME}"
        )
    sys.modules.update({_NAME + name: importlib.import_module(_HOME + name) for name in _MODULES})
    sys.meta_path.append(_Finder())
    _tell_transformers()


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(metadata.DistributionFinder):
    """Finds the distribution. The modules need no finding, since they are in `sys.modules`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        context = context or self.Context()
        if list(context.path) == sys.path and re.sub(r"[-_.]+", "_", context.name or _NAME).lower() == _NAME:
            yield _Distribution()


def _tell_transformers() -> None:
    """Transformers remembers its list of the distributions, and what it has found missing."""
    checks = sys.modules.get("transformers.utils.import_utils")
    if checks is None:
        return
    getattr(checks, "PACKAGE_DISTRIBUTION_MAPPING", {})[_NAME] = [_NAME]  # Only some releases have this.
    for name, check in vars(checks).items():
        if name.startswith(("is_flash_attn", "_package_distribution")) and hasattr(check, "cache_clear"):
            check.cache_clear()
