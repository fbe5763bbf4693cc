"""A small key-value table that is stored, and replicated, with a queue's messages.

Invariant: a change joins the queue's log in the call that makes it. So it is atomic with that
turn's enqueues and removals, on every replica.

Each change is a record in `STATE_SUBQUEUE`: its own position (8 bytes), the key's length (2), the
key, and the value, which is empty for a deletion. Of one key's records, the latest holds.
"""

from typing import Final, final

from leveret.message.message import NO_ADDRESS, Message
from leveret.message.properties import NO_PROPERTIES
from leveret.runtime.future import Future, OperationError, failed
from leveret.runtime.scheduler import NEVER
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.scan import read_all_blocking
from leveret.storage.subqueue_keys import STATE_SUBQUEUE

_KEY_AT: Final = 10
_OUTDATED_RECORDS_ALLOWED: Final = 32
_OUTDATED_BYTES_ALLOWED: Final = 4096


def has_stored_state(backlog: Backlog) -> bool:
    subqueue = backlog.subqueues.get(STATE_SUBQUEUE)
    return subqueue is not None and subqueue.ready > 0


@final
class StoredState:
    """The table of one queue, for as long as this node serves that queue without a break."""

    def __init__(self, backlog: Backlog) -> None:
        """Read the table. This blocks, so its user must keep it small."""
        self._backlog = backlog
        self._subqueue = backlog.subqueue(STATE_SUBQUEUE)
        self.is_open = True
        self.has_client = False  # Whether a change of leader would close a client's connection.
        records: list[Message] = []
        read_all_blocking(self._subqueue, records.append)
        self.values: dict[bytes, bytes] = {}
        self._live_bytes = 0
        for body in sorted([record.body for record in records]):
            value_at = _KEY_AT + int.from_bytes(body[8:_KEY_AT], "big")
            self._apply(body[_KEY_AT:value_at], body[value_at:])

    def close(self) -> None:
        """Store no further change, since the backlog may now follow another leader."""
        self.is_open = False

    def put(self, key: bytes, value: bytes) -> None:
        """Set a value. An empty one deletes the key."""
        if value == self.values.get(key, b""):
            return
        self._apply(key, value)
        if not self.is_open:
            return
        if self._is_mostly_outdated():
            self._subqueue.purge()
            for live_key, live_value in self.values.items():
                self._append(live_key, live_value)
        else:
            self._append(key, value)

    def committed(self) -> Future:
        """Return the commit of all changes so far. It fails if the table is closed."""
        return self._backlog.committed() if self.is_open else _not_served()

    def barrier(self) -> Future:
        """Like `committed`, but the commit also proves that no other replica leads the queue."""
        replicator = self._backlog.replicator
        return replicator.barrier() if self.is_open and replicator is not None else self.committed()

    def _apply(self, key: bytes, value: bytes) -> None:
        if key in self.values:
            self._live_bytes -= _KEY_AT + len(key) + len(self.values.pop(key))
        if len(value):
            self.values[key] = value
            self._live_bytes += _KEY_AT + len(key) + len(value)

    def _is_mostly_outdated(self) -> bool:
        return (
            self._subqueue.ready > 2 * len(self.values) + _OUTDATED_RECORDS_ALLOWED
            or self._subqueue.ready_bytes > 2 * self._live_bytes + _OUTDATED_BYTES_ALLOWED
        )

    def _append(self, key: bytes, value: bytes) -> None:
        position = int(self._subqueue.next_position)
        body = position.to_bytes(8, "big") + len(key).to_bytes(2, "big") + key + value
        record = Message(NO_ADDRESS, NO_PROPERTIES, body)
        record.persistent = True
        self._subqueue.push(record, NEVER, durable=True, deliveries=0)


def _not_served() -> Future:
    return failed(OperationError("this node no longer serves the queue"))
