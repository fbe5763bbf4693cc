"""Finds the memory limit that Linux's control groups put on this process."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# The files with limits, by type of file system.
# Above `memory.high` the kernel throttles the process almost to a halt.
_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}
# In version 1 this covers the ancestors too, which a container's mount hides.
_INHERITED_LIMIT = re.compile(r"^hierarchical_memory_limit (\d+)$", re.MULTILINE)
_ESCAPE = re.compile(r"\\([0-7]{3})")


def memory_limit(process: Path = Path("/proc/self")) -> int | None:
    """Return the lowest limit of the process's cgroup and its ancestors, in version 1 or 2."""
    limits: list[int] = []
    for kind, folder in _folders(process):
        values = [_read(folder / name).strip() for name in _LIMIT_FILES[kind]]
        if kind == "cgroup":
            values += _INHERITED_LIMIT.findall(_read(folder / "memory.stat"))
        limits += [int(value) for value in values if value.isdigit()]
    return min(limits, default=None)


def _folders(process: Path) -> Iterator[tuple[str, Path]]:
    """Yield the folders of the process's cgroup and its mounted ancestors, with their types."""
    groups: dict[str, PurePosixPath] = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(process / "mountinfo").split("\n"):
        mount, _, source = line.partition(" - ")
        kind, options = source.partition(" ")[0], source.rpartition(" ")[2].split(",")
        if kind not in groups or (kind == "cgroup" and "memory" not in options):
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        if groups[kind].is_relative_to(root):
            own = groups[kind].relative_to(root)
            yield from [(kind, mount_point / Path(group)) for group in (own, *own.parents)]


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    """Return a file's text, or an empty string if it is missing or unreadable."""
    with suppress(FileNotFoundError, PermissionError):
        return os.fsdecode(path.read_bytes())
    return ""
