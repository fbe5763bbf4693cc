"""What MQTT stores in the broker's state. docs/mqtt-storage.md describes the format.

Each value is a MessagePack array. A later release may add fields at the end, with defaults.
"""

from collections.abc import Iterator
from typing import Generic, TypeVar

from msgspec import Struct, msgpack

from leveret.broker.definitions.vhost import VirtualHost


class SessionRecord(Struct, array_like=True):
    user: str
    is_local_user: bool  # As opposed to one that a plugin vouched for.
    expiry_seconds: int
    ends_ms: int  # 0 while its client is connected.
    queue_ids: list[int]
    shares: dict[bytes, int]  # The options of each shared subscription, by its filter.
    attached_ms: int = 0  # When its client last connected.


class FlightRecord(Struct, array_like=True):
    order: int
    position: int


class MessageRecord(Struct, array_like=True):
    key: bytes
    properties: bytes  # AMQP's.
    body: bytes
    client_id: str
    deadline_ms: int = 0  # When a retained message expires, or a will is due. 0 for none.
    stamp: int = 0  # In a cluster, the higher of two for one topic wins.


class WillRecord(Struct, array_like=True):
    message: MessageRecord
    retain: bool
    user: str
    delay_seconds: int
    is_vouched_for: bool = False  # A plugin's user, unknown after a restart, may publish it.
    owed_to: list[int] = []  # After a first attempt, the ids of the queues that still lack it.


_R = TypeVar("_R")


class Table(Generic[_R]):
    """The rows of one kind in one virtual host."""

    def __init__(self, vhost: VirtualHost, kind: str, shape: type[_R]) -> None:
        self._state = vhost.context.plugin_state
        self._vhost = vhost
        self._owner = f"mqtt.{kind}"
        self._decoder = msgpack.Decoder(shape)

    def rows(self) -> Iterator[tuple[bytes, _R]]:
        for key in self.all_keys():
            yield key, self.get(key)

    def all_keys(self) -> list[bytes]:
        return list(self._state.records_of(self._vhost.name, self._owner))

    def find(self, key: bytes) -> _R | None:
        return (
            self.get(key) if key in self._state.records_of(self._vhost.name, self._owner) else None
        )

    def get(self, key: bytes) -> _R:
        return self._decoder.decode(
            self._state.records_of(self._vhost.name, self._owner)[key].value
        )

    def put(self, key: bytes, record: _R) -> None:
        self._state.put(self._vhost.name, self._owner, key, msgpack.encode(record))

    def delete(self, key: bytes) -> None:
        self._state.delete(self._vhost.name, self._owner, key)


class Tables:
    def __init__(self, vhost: VirtualHost) -> None:
        self.sessions = Table(vhost, "session", SessionRecord)  # By client id.
        self.received = Table(vhost, "received", bool)  # By packet id and client id.
        self.sent = Table(vhost, "sent", FlightRecord)  # Likewise.
        self.shares = Table(vhost, "share", bool)  # By the name of the queue.
        self.retained = Table(vhost, "retained", MessageRecord)  # By routing key.
        self.wills = Table(vhost, "will", WillRecord)  # By a random id.
