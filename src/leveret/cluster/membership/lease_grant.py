"""Tracks one source of this node's routing lease: the metadata store, or a single peer."""

import math
from collections import deque
from typing import NamedTuple

from leveret.cluster.metadata.mirror import MetadataMirror

_PENDING_MAX = 64


class _Extension(NamedTuple):
    """One answer from the grantor."""

    revision: int  # The newest that the grantor had.
    asked_at: float  # When this node sent the renewal or heartbeat that was answered.


class LeaseGrant:
    """A grantor's promise that no change is confirmed before this node has applied it.

    Each answer to a renewal or a heartbeat extends the promise, but counts only once this node has
    applied the revision in the answer. The promise runs from when the request was sent, by this
    node's clock. So an answer gains nothing by lying in a buffer, or behind a frozen process.
    """

    def __init__(self, mirror: MetadataMirror) -> None:
        self._mirror = mirror
        self._pending: deque[_Extension] = deque()
        self._granted_at = -math.inf
        self._first_revision: int | None = None  # Of the answers since the last interruption.
        self._last_asked_at = -math.inf
        self._continuously_granted_at = -math.inf

    def extend(self, revision: int, asked_at: float) -> None:
        """Record the answer to a request that was sent at `asked_at`."""
        self._count_applied_extensions()
        if self._first_revision is None:
            self._first_revision = revision
            self._mirror.catch_up_to(revision)
        self._last_asked_at = asked_at
        if len(self._pending) >= _PENDING_MAX:
            self._pending.pop()  # The oldest are kept, since they are the first to count.
        self._pending.append(_Extension(revision, asked_at))

    def interrupt(self) -> None:
        """Record a break in the answers, in which changes may be confirmed without this node."""
        self.continuously_granted_at()
        self._first_revision = None

    def granted_at(self) -> float:
        """Return when the newest request was sent whose answer's revision has been applied."""
        self._count_applied_extensions()
        return self._granted_at

    def continuously_granted_at(self) -> float:
        """Return when the newest answered request was sent, even if its revision is still to come.

        Only the first revision of an unbroken run of answers must have been applied. Later changes
        wait for this node, unless it lags for as long as a lease.
        """
        if self._first_revision is not None and self._first_revision <= self._mirror.revision:
            self._continuously_granted_at = max(self._continuously_granted_at, self._last_asked_at)
        return self._continuously_granted_at

    def _count_applied_extensions(self) -> None:
        while self._pending and self._pending[0].revision <= self._mirror.revision:
            self._granted_at = max(self._granted_at, self._pending.popleft().asked_at)
