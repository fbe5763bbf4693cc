"""Keeps the database of this node's member of etcd well below its quota."""

import contextlib
import logging
import math
from collections.abc import Callable

from leveret.cluster.errors import MetadataError
from leveret.cluster.metadata.etcd.admin import EtcdAdmin
from leveret.cluster.metadata.etcd.replies import Reply

_UNUSED_BYTES_MAX = 64 << 20
_TURN_SECONDS = 5
_AGAIN_SECONDS = 10
_AGAIN_IF_FUTILE_SECONDS = 600

_log = logging.getLogger("leveret.cluster")


class SpaceKeeper:
    """Compacts and defragments the member that `local` talks to, and clears the space alarm."""

    def __init__(self, local: EtcdAdmin, quota_bytes: int, now: Callable[[], float]) -> None:
        self._local = local
        self._quota_bytes = quota_bytes
        self._now = now
        self._due_since = math.inf
        self._reclaimed_at = -math.inf
        self._was_futile = False  # The last attempt left over half of the quota in use.

    async def reclaim_if_due(self, status: Reply, rank: int) -> None:
        """Reclaim space if this status calls for it. `rank` is the member's place among all.

        A member serves nobody while it is defragmented. All become due together, so they take
        turns, unless the alarm has stopped writes anyway.
        """
        now, has_alarm = self._now(), _has_alarm(status)
        self._due_since = min(self._due_since, now) if self._needs_space(status) else math.inf
        pause = _AGAIN_IF_FUTILE_SECONDS if self._was_futile and not has_alarm else _AGAIN_SECONDS
        turn = 0 if has_alarm else rank * _TURN_SECONDS
        if now >= max(self._due_since, self._reclaimed_at + pause) + turn:
            self._reclaimed_at, self._due_since = now, math.inf
            await self._reclaim(status)

    async def _reclaim(self, status: Reply) -> None:
        if self._must_compact(status):
            with contextlib.suppress(MetadataError):  # Another node may have done so just now.
                await self._local.compact(status.header.revision)
        await self._local.defragment()
        size_bytes = (await self._local.status()).size_bytes
        self._was_futile = size_bytes > self._quota_bytes // 2
        _log.info("Shrank etcd's database from %d to %d bytes.", status.size_bytes, size_bytes)
        if _has_alarm(status) and size_bytes < self._quota_bytes - self._quota_bytes // 10:
            await self._local.clear_space_alarms()
            _log.info("Cleared etcd's space alarm.")

    def _needs_space(self, status: Reply) -> bool:
        unused_bytes_max = min(_UNUSED_BYTES_MAX, self._quota_bytes // 4)
        is_fragmented = status.size_bytes - status.used_bytes > unused_bytes_max
        return is_fragmented or self._must_compact(status)

    def _must_compact(self, status: Reply) -> bool:
        """Return whether changes come too fast for etcd's own compaction, which keeps an hour."""
        return _has_alarm(status) or status.used_bytes > self._quota_bytes // 2


def _has_alarm(status: Reply) -> bool:
    return any("NOSPACE" in error for error in status.errors)
