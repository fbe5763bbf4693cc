"""A published message, and what clients know of each queue's copy of it."""

from dataclasses import dataclass
from functools import cached_property
from random import Random

from pika import spec

from tests.storage.simulation.history import LONG_AGO


@dataclass
class Message:
    number: int
    publisher: int
    persistent: bool
    size: int
    priority: int | None
    ttl_ms: int | None
    sent_ms: int
    group: str | None = None
    key: str | None = None
    delay_header: str | None = None
    due_ms: int = 0  # At the earliest, since a delay counts from when the broker reads it.

    @cached_property
    def body(self):
        return Random(self.number).randbytes(self.size)

    def properties(self):
        headers = {"x-group-id": self.group, "x-deduplication-header": self.key}
        if self.delay_header:
            is_a_time = self.delay_header == "x-deliver-at"
            headers[self.delay_header] = self.due_ms - (0 if is_a_time else self.sent_ms)
        return spec.BasicProperties(
            headers={name: value for name, value in headers.items() if value is not None} or None,
            message_id=str(self.number),
            delivery_mode=2 if self.persistent else 1,
            priority=self.priority,
            expiration=None if self.ttl_ms is None else str(self.ttl_ms),
        )


def key_of(delivery):
    """Return the message's number and the queue that it was first routed to."""
    origin = (delivery.properties.headers or {}).get("x-first-death-queue", delivery.queue)
    return int(delivery.properties.message_id), origin


class Copy:
    """A message as routed to one queue, its origin. It may move once, as a dead letter."""

    def __init__(self, message, origin, published):
        self.message = message
        self.origin = origin
        self.may_survive = origin.durable and (message.persistent or origin.quorum)
        # A transient message is stored by a quorum queue, but not by the queue it dies into.
        self.must_survive = self.may_survive and (message.persistent or not origin.target)
        may_be_removed = origin.removes_messages or message.ttl_ms is not None
        self.may_be_dropped = may_be_removed and not origin.target
        self._moves_unasked = (may_be_removed and bool(origin.target)) or bool(
            origin.delivery_limit
        )
        self.may_be_refused = origin.overflow == "reject-publish"
        self.was_refused = self.is_duplicate = False
        self.may_be_out_of_order = origin.is_policy_driven
        self.group = (origin.name, message.group) if origin.has_groups and message.group else None
        self.sent = published  # Unlike `published`, a recovery leaves it.
        self.retry_at_ms = 0
        self.began_waiting = None  # A moment by which the journal had that wait.
        self.first_seen = {}  # By queue.
        self.deliveries = []  # From its origin.
        self._begin(published)

    def __repr__(self):
        return f"{self.message} of {self.origin.name}"

    def reset_after_recovery(self):
        self._begin(LONG_AGO)

    def may_have_moved(self):
        in_origin = self.place == self.origin.name
        return in_origin and not self.held and (self._moves_unasked or self.moving)

    def must_exist(self):
        """Return whether the broker must still have this copy."""
        return not (self.settled or self.may_be_gone or self.may_be_dropped or self.may_be_refused)

    def is_surely_in_origin(self):
        return self.must_exist() and self.place == self.origin.name and not self.may_have_moved()

    def _begin(self, published):
        self.published = published
        self.settled = None  # The moment at which it ended.
        self.left = None  # A moment by which the journal had it out of its origin.
        self.place = self.origin.name  # The queue that it was last known to be in.
        self.held = False  # A consumer has it.
        self.moving = False  # A client has asked to move it, which the broker may do later.
        self.must_leave_origin = False  # Its origin may not deliver it, unless there is a crash.
        self.may_be_gone = False  # A purge or the like may have taken it.
