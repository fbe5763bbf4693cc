from typing import final

from mypy_extensions import i64

from leveret.runtime.future import Future


@final
class Receipt:
    """What became of one publish. A publisher reuses one, so a publish allocates nothing."""

    def __init__(self, is_move: bool = False) -> None:
        self.is_move = is_move  # The broker's own, which is never taken for a duplicate.
        self.sender_keeps_copy = (
            False  # The sender keeps it until it has landed, and accounts for a refusal.
        )
        self.refuse_if_full = (
            False  # Its home must refuse it rather than drop another to make room.
        )
        self.refuse_after_refusal = (
            False  # Its home must refuse it if it has refused the one before.
        )
        self.due_ms: i64 = 0  # When the publisher wants it delivered: see `take_due_time`.
        self.wants_commit = False  # Asking for a commit hastens the sync.
        self.copies: i64 = 0  # How many queues it was routed to.
        self.refused = False  # By at least one of them.
        self.commit: Future | None = None  # A confirm must wait for this. It may fail.
        self.pause: Future | None = None  # The publisher's next message must wait for this.

    def reset(self, copies: i64) -> None:
        self.copies = copies
        self.due_ms = 0
        self.refused = False
        self.commit = self.pause = None

    def add_pause(self, pause: Future) -> None:
        earlier = self.pause
        self.pause = pause if earlier is None or earlier.done else earlier.join(pause)

    def add_commit(self, commit: Future) -> None:
        earlier = self.commit
        if commit.done and commit.error is None:
            return
        self.commit = commit if earlier is None or earlier is commit else earlier.join(commit)
