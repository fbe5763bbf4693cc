"""Keeps the database of this node's member of etcd well below its quota."""

import contextlib
import logging

from leveret.cluster.errors import MetadataError
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.replies import Reply

_UNUSED_BYTES_MAX = 64 << 20

_log = logging.getLogger("leveret.cluster")


def needs_space(status: Reply, quota_bytes: int) -> bool:
    """Return whether a member with this status is due for `reclaim_space`."""
    is_fragmented = status.size_bytes - status.used_bytes > min(_UNUSED_BYTES_MAX, quota_bytes // 4)
    return is_fragmented or _must_compact(status, quota_bytes)


async def reclaim_space(local: EtcdAdmin, status: Reply, quota_bytes: int) -> None:
    """Defragment this node's member. If need be, compact first and clear the space alarm after."""
    if _must_compact(status, quota_bytes):
        with contextlib.suppress(MetadataError):  # Another node may have done so just now.
            await local.compact(status.header.revision)
    await local.defragment()
    size_bytes = (await local.status()).size_bytes
    _log.info("Shrank etcd's database from %d to %d bytes.", status.size_bytes, size_bytes)
    if _has_alarm(status) and size_bytes < quota_bytes - quota_bytes // 10:
        await local.clear_space_alarms()
        _log.info("Cleared etcd's space alarm.")


def _must_compact(status: Reply, quota_bytes: int) -> bool:
    """Return whether changes come too fast for etcd's own compaction, which keeps an hour."""
    return _has_alarm(status) or status.used_bytes > quota_bytes // 2


def _has_alarm(status: Reply) -> bool:
    return any("NOSPACE" in error for error in status.errors)
