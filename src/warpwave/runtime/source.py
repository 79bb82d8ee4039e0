"""Functions that are written as text, for Triton to compile."""

import linecache
from collections.abc import Mapping
from typing import Any


def define(name: str, source: str, file: str, names: Mapping[str, Any]) -> Any:
    """The function `name` of `source`, with `names` for globals. Triton reads its source back from `file`, a label."""
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = dict(names)
    exec(compile(source, file, "exec"), scope)
    return scope[name]
