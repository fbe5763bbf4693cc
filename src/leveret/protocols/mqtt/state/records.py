"""The records that MQTT keeps in the broker's plugin state, as docs/mqtt-storage.md describes.

Each value is a MessagePack array. A later release may add fields at the end, with defaults.
"""

from collections.abc import Iterator
from functools import partial
from typing import Generic, TypeVar

from msgspec import Struct, msgpack

from leveret.broker.definitions.vhost import VirtualHost


class SessionRecord(Struct, array_like=True):
    """A persistent session."""

    user: str
    is_local_user: bool  # False for a user that a plugin provides.
    expiry_seconds: int
    ends_ms: int  # When the session expires, or 0 while its client is connected.
    queue_ids: list[int]
    shares: dict[bytes, int]  # The options of each shared subscription, by its filter.
    attached_ms: int = 0  # When its client last connected.


class InFlightRecord(Struct, array_like=True):
    """An unfinished QoS 2 delivery: its place among the session's others, and in its queue."""

    order: int
    position: int


class MessageRecord(Struct, array_like=True):
    """A retained message, or the message of a will."""

    key: bytes
    properties: bytes  # AMQP properties.
    body: bytes
    client_id: str
    deadline_ms: int = 0  # When a retained message expires, or a will is due. 0 for none.
    stamp: int = 0  # Of two changes to one topic in a cluster, the higher stamp wins.


class WillRecord(Struct, array_like=True):
    """A will message, and who may publish it."""

    message: MessageRecord
    retain: bool
    user: str
    delay_seconds: int
    # A plugin's user, who is unknown after a restart, had permission to publish it.
    was_authorized: bool = False
    pending_queue_ids: list[int] = []  # The queues that still lack it after a first attempt.


_R = TypeVar("_R")


class Table(Generic[_R]):
    """The records of one kind in one virtual host."""

    def __init__(self, vhost: VirtualHost, kind: str, record_type: type[_R]) -> None:
        self._state = vhost.context.plugin_state
        self._vhost_name = vhost.name
        self._namespace = f"mqtt.{kind}"
        self._decoder = msgpack.Decoder(record_type)
        self._stored = partial(self._state.records_of, vhost.name, self._namespace)

    def rows(self) -> Iterator[tuple[bytes, _R]]:
        for key in self.all_keys():
            yield key, self.get(key)

    def all_keys(self) -> list[bytes]:
        return list(self._stored())

    def find(self, key: bytes) -> _R | None:
        return self.get(key) if key in self._stored() else None

    def get(self, key: bytes) -> _R:
        return self._decoder.decode(self._stored()[key].value)

    def put(self, key: bytes, record: _R) -> None:
        self._state.put(self._vhost_name, self._namespace, key, msgpack.encode(record))

    def delete(self, key: bytes) -> None:
        self._state.delete(self._vhost_name, self._namespace, key)


class Tables:
    """All of MQTT's tables in one virtual host."""

    def __init__(self, vhost: VirtualHost) -> None:
        self.sessions = Table(vhost, "session", SessionRecord)  # By client id.
        self.received = Table(vhost, "received", bool)  # By packet id and client id.
        self.sent = Table(vhost, "sent", InFlightRecord)  # By packet id and client id.
        self.shares = Table(vhost, "share", bool)  # By the name of the queue.
        self.retained = Table(vhost, "retained", MessageRecord)  # By routing key.
        self.wills = Table(vhost, "will", WillRecord)  # By a random id.
