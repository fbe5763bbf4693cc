"""Keeps the database of this node's member of etcd well below its quota."""

import contextlib
import logging

from leveret.cluster.errors import MetadataError
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.replies import Reply

_UNUSED_BYTES_MAX = 64 << 20

_log = logging.getLogger("leveret.cluster")


async def reclaim_space(local: EtcdAdmin, status: Reply, quota_bytes: int) -> bool:
    """Compact, defragment and clear the space alarm, as far as needed. Return whether any was.

    etcd itself discards history that is an hour old. This is for changes that come faster.
    """
    has_alarm = any("NOSPACE" in error for error in status.errors)
    must_compact = has_alarm or status.used_bytes > quota_bytes // 2
    unused_bytes = status.size_bytes - status.used_bytes
    if not must_compact and unused_bytes <= min(_UNUSED_BYTES_MAX, quota_bytes // 4):
        return False
    if must_compact:
        with contextlib.suppress(MetadataError):  # Another node may have done so just now.
            await local.compact(status.header.revision)
    await local.defragment()
    size_bytes = (await local.status()).size_bytes
    _log.info("Shrank etcd's database from %d to %d bytes.", status.size_bytes, size_bytes)
    if has_alarm and size_bytes < quota_bytes - quota_bytes // 10:
        await local.clear_space_alarms()
        _log.info("Cleared etcd's space alarm.")
    return True
