"""What goes with a message into a queue, and what comes back.

A publisher reuses one `PublishOptions` and one `PublishOutcome`, so a publish allocates neither.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.due_times import DueTime
from leveret.runtime.future import Future

# The obstacles to a message's move. Users see these as `x-parked-reason`.
NO_ROUTE: Final = "no_route"  # Also if the target has been deleted.
TARGET_FULL: Final = "target_full"
TARGET_DOWN: Final = "target_down"  # Out of reach, or sealed for a deletion.
EXCHANGE_MISSING: Final = "exchange_missing"
EXCHANGE_REFUSED: Final = "exchange_refused"
CYCLE: Final = "cycle"


class PublishOptions:
    """What the sender asks of the queues that it publishes to. Queues only read these."""

    def __init__(
        self,
        *,
        wants_commit: bool = False,
        is_move: bool = False,
        sender_keeps_copy: bool = False,
        refuse_if_full: bool = False,
        ignore_limits: bool = False,
        was_stored: bool = False,
    ) -> None:
        # Whether the sender will wait for `PublishOutcome.commit`. If not, the sync is put off.
        self.wants_commit = wants_commit
        # The broker is moving the message from another queue, so it is never a duplicate.
        self.is_move = is_move
        # The sender keeps the message until it is committed, and accounts for it if it is refused.
        self.sender_keeps_copy = sender_keeps_copy
        # A full queue must refuse the message, rather than drop another to make room.
        self.refuse_if_full = refuse_if_full
        # The sender has checked for room already, and can no longer take a refusal.
        self.ignore_limits = ignore_limits
        # The virtual host has accepted the message before, so `max-stored-bytes` lets it pass.
        self.was_stored = was_stored
        # To keep the order, the queue must refuse this if it has refused the move before it.
        self.refuse_if_last_refused = False
        self.due: DueTime | None = None


@final
class PublishOutcome:
    """What became of a message in all of its queues.

    The queues can only add to it, so that none can undo the refusal or back-pressure of another.
    """

    def __init__(self) -> None:
        self._copies: i64 = 0
        self._refusals: i64 = 0
        self._commit: Future | None = None
        self._pause: Future | None = None

    @property
    def copies(self) -> i64:
        """How many queues the message was routed to."""
        return self._copies

    @property
    def refused(self) -> bool:
        """Whether at least one of the queues has refused the message."""
        return self._refusals > 0

    @property
    def refusals(self) -> i64:
        """How many times a queue has refused, for a sender that collects several messages."""
        return self._refusals

    @property
    def commit(self) -> Future | None:
        """What a confirm must wait for, if anything. If it fails, the publish is nacked."""
        return self._commit

    @property
    def pause(self) -> Future | None:
        """What the publisher's next message must wait for."""
        return self._pause

    def reset(self, copies: i64) -> None:
        """Begin the outcome of the next message. Only the sender may call this."""
        self._copies = copies
        self._refusals = 0
        if self._commit is not None or self._pause is not None:
            self._commit = self._pause = None

    def refuse(self) -> None:
        self._refusals += 1

    def add_pause(self, pause: Future) -> None:
        earlier = self._pause
        self._pause = pause if earlier is None or earlier.done else earlier.join(pause)

    def add_commit(self, commit: Future) -> None:
        earlier = self._commit
        if commit.done and commit.error is None:
            return
        self._commit = commit if earlier is None or earlier is commit else earlier.join(commit)
