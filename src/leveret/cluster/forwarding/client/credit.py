"""The limits on what this node has in flight to other nodes, and on what it holds for them."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.limits import Budget
from leveret.runtime.future import Future

QUEUE_CREDIT_BYTES: Final = 4 << 20  # Of unconfirmed publishes to one queue.
LINK_CREDIT_BYTES: Final = 32 << 20  # Of unconfirmed publishes to one node.
# Of publishes resent to one node after a failover, since many queues may hold the same messages.
RESEND_CREDIT_BYTES: Final = 8 << 20


@final
class Credit:
    """Bytes in flight against a limit. Whoever exceeds it waits until half of it is free."""

    def __init__(self, limit_bytes: i64) -> None:
        self._limit_bytes = limit_bytes
        self._spent_bytes: i64 = 0
        self.restored = Future(done=True)

    def spend(self, size: i64) -> None:
        self._spent_bytes += size
        if self._spent_bytes > self._limit_bytes and self.restored.done:
            self.restored = Future()

    def is_exceeded(self) -> bool:
        return self._spent_bytes > self._limit_bytes

    def give_back(self, size: i64) -> None:
        self._spent_bytes -= size
        if self._spent_bytes <= self._limit_bytes // 2 and not self.restored.done:
            self.restored.resolve()


@final
class ClientLimits:
    """The limits that all of a node's remote queues share."""

    def __init__(self) -> None:
        self.leader_timeout_ms: i64 = 30_000  # How long a publish waits for a leader.
        self.held_publishes = Budget(64 << 20)  # Bytes kept to be resent to a new leader.
        self.windows = Budget(128 << 20)  # Consumers' credit in bytes, beyond the minimum of each.
        self.inboxes = Budget(64 << 20)  # Bytes of deliveries that clients have not read.
