"""The memory that Linux's control groups leave to this process. In a container it may be far less than is free."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROCESS = Path("/proc/self")


class _Names(NamedTuple):
    limit: str
    used: str
    cached: tuple[str, ...]  # Entries of memory.stat: files' pages count as used, but are given up on demand.


_VERSIONS = {
    "cgroup2": _Names("memory.max", "memory.current", ("active_file", "inactive_file")),
    "cgroup": _Names("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def rooms() -> list[int]:
    """In bytes, under each limit that this process can see: its own group's, and those of the groups above it."""
    return [room for folder, names in _groups() if (room := _room(folder, names)) is not None]


def _groups() -> Iterator[tuple[Path, _Names]]:
    own = {}
    for line in _read(PROCESS / "cgroup").splitlines():
        number, controllers, path = line.split(":", 2)
        if number == "0" or "memory" in controllers.split(","):
            own["cgroup2" if number == "0" else "cgroup"] = PurePosixPath(path)
    for line in _read(PROCESS / "mountinfo").splitlines():
        where, _, what = line.partition(" - ")
        (shown, mount), kind = where.split()[3:5], what.split()[0]
        # A container's mount may show only the container's part of the tree.
        if kind in own and own[kind].is_relative_to(shown) and ".." not in own[kind].parts:
            inside = own[kind].relative_to(shown)
            yield from ((Path(mount, group), _VERSIONS[kind]) for group in (inside, *inside.parents))


def _room(folder: Path, names: _Names) -> int | None:
    """None where there is no limit. Version 1 writes a huge one instead."""
    if not (limit := _read(folder / names.limit)).isdecimal():
        return None
    stats = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
    held = int(_read(folder / names.used) or 0) - sum(int(stats.get(name, 0)) for name in names.cached)
    return max(int(limit) - max(held, 0), 0)


def _read(path: Path) -> str:
    """Empty for a file that this system lacks, or hides."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
