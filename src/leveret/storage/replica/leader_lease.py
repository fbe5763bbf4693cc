"""How long a leader may trust that it still leads, as with Raft's leader leases."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.runtime.scheduler import Scheduler, Timer

_LEASE_MS: Final = 200
_OLD_LEASE_WAIT_MS: Final = 250  # From the last entry that this replica took from the old leader.


@final
class LeaderLease:
    """The time during which a leader may deliver without asking its followers.

    The lease runs for a short time from the sending of the last entry that every in-sync replica
    has acked. A new leader acks no more of the old one's entries, and first waits out the lease
    that its last ack may have renewed. So two leaders never deliver at once.
    """

    def __init__(
        self, scheduler: Scheduler, last_followed_ms: i64, on_begun: Callable[[], None]
    ) -> None:
        self._scheduler = scheduler
        self._from_ms = last_followed_ms + _OLD_LEASE_WAIT_MS
        self._until_ms: i64 = 0
        self.commit_ms: i64 = 0  # How long the last commit took.
        self._timer = Timer(scheduler, on_begun, steady=True)
        if self._from_ms > scheduler.now_ms:
            self._timer.set(self._from_ms)

    def has_begun(self) -> bool:
        return self._scheduler.now_ms >= self._from_ms

    def has_expired(self) -> bool:
        return self._scheduler.now_ms >= self._until_ms

    def renew(self, sent_ms: i64, expected_ms: i64) -> None:
        """Extend the lease for an entry that has committed.

        Where commits are always slow the lease is longer, or it would expire before it is granted.
        One slow commit does not count, since the process may have been frozen with the ack unread.
        """
        self.commit_ms = self._scheduler.now_ms - sent_ms
        self._until_ms = sent_ms + _LEASE_MS + 2 * min(self.commit_ms, expected_ms)

    def stop(self) -> None:
        self._timer.close()
