"""The names of the files in the data directory. No name comes from a client's text."""

import re
from random import Random
from typing import Final

FORMAT_VERSION: Final = 3  # Each version only adds to the last, so older data opens as it is.

LOCK: Final = "lock"
CONTROL_SOCKET: Final = "control.sock"
CATALOG: Final = "catalog.sqlite"
CATALOG_JOURNAL: Final = "catalog.sqlite-journal"  # SQLite's own. Truncating it is the commit.
CATALOG_PROBE: Final = "catalog.sqlite-probe"  # Removed as soon as it is open.
RESERVE: Final = "reserve"
AUDIT: Final = "audit"  # The folder of the audit log, which the store itself never touches.
# Marks the backup of a cluster's node, until a node starts on it.
RESTORED_MARK: Final = "restored"
ETCD: Final = "etcd"  # A folder for the built-in etcd of a cluster.
ETCD_SNAPSHOT: Final = "etcd-snapshot.json"  # Keys for a rebuild of etcd, until a node has joined.
JOURNAL: Final = "journal"
SEGMENTS: Final = "segments"
BODIES: Final = "bodies"
STREAMS: Final = "streams"
INDEXES: Final = "indexes"
STREAM_FOLDERS: Final = (STREAMS, INDEXES)  # A directory of an earlier format lacks these.
FOLDERS: Final = (JOURNAL, SEGMENTS, BODIES, STREAMS, INDEXES)
BACKUP_END_MARK: Final = "complete"  # The last member of a backup archive that was not cut short.

_NUMBERED: Final = re.compile(r"[a-z]+/([0-9a-f]{16})")


def random_id(random: Random) -> int:
    """Return an id for a file or a definition."""
    return random.getrandbits(62)


def history_id(backlog_id: int) -> int:
    """Return the id of the log with a backlog's history. No random id has its highest bit."""
    return backlog_id + (1 << 62)


def is_history_id(log_id: int) -> bool:
    return log_id >= history_id(0)


def file_name(folder: str, number: int) -> str:
    return f"{folder}/{number:016x}"


def numbered(sizes: dict[str, int]) -> dict[int, int]:
    """Key file sizes by file number. Files that Leveret did not name are left out."""
    found: dict[int, int] = {}
    for name, size in sizes.items():
        match = _NUMBERED.fullmatch(name)
        if match is not None:
            found[int(match[1], 16)] = size
    return found
