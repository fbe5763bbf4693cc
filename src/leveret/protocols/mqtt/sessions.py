"""What MQTT calls a session: all that is kept for one client id, whether or not it is connected.

Its subscriptions are the bindings of its queues, and its messages are in those. This holds the
rest. Each change to a lasting session joins the journal batch of the enqueue or settle it is about.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.access.users import User
from leveret.broker.queue.features.expiry_exemption import forget_exemption
from leveret.broker.queue.queue import Queue
from leveret.protocols.mqtt.records import FlightRecord, SessionRecord
from leveret.protocols.mqtt.topics import Filter
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Timer

if TYPE_CHECKING:
    from leveret.protocols.mqtt.realm import Realm

FOR_EVER: Final = 0xFFFFFFFF  # As a session's expiry.
RELEASED: Final = -1  # In place of a position: only PUBREL and PUBCOMP are left.
SESSION_BYTES: Final = 2000

_PACKET_ID_BYTES: Final = 400
_PACKET_IDS_SHARE: Final = 32  # What a session may have when others have used up the quota.
_NAME_BYTES_MAX: Final = 255


def queue_name(client_id: str, qos: int) -> str:
    """A subscription of QoS 2 uses the queue of QoS 1."""
    return _fit(f"mqtt-subscription-{client_id}qos{min(qos, 1)}")


def shared_queue_name(shared: Filter) -> str:
    return _fit(f"mqtt-shared-{shared.group}/{shared.key}")


def _fit(name: str) -> str:
    """A name that was cut has the greatest length, which no other has."""
    encoded = name.encode()
    if len(encoded) < _NAME_BYTES_MAX:
        return name
    start = encoded[:190].decode(errors="ignore")
    return start + sha256(encoded).hexdigest().rjust(_NAME_BYTES_MAX - len(start.encode()), "~")


@final
class MqttSession:
    def __init__(self, realm: Realm, client_id: str, record: SessionRecord) -> None:
        self.realm = realm
        self.client_id = client_id
        self.record = record
        self.is_lasting: bool = record.expiry_seconds > 0
        # While it has a connection, this closes that, and tells when its messages are back.
        self.evict: Callable[[], Future] | None = None
        self.received: set[int] = set()  # The ids of the client's QoS 2 messages, until PUBREL.
        self.sent: dict[int, int] = {}  # The position of each QoS 2 message to it, by id, in order.
        self.being_received: dict[int, Future] = {}  # Those that other nodes have yet to store.
        self._changes = 0
        self._key = client_id.encode()
        self._id_bytes: i64 = _PACKET_ID_BYTES + len(self._key)
        self._expiry: Timer | None = None
        realm.quota.add(SESSION_BYTES + 3 * len(self._key))

    def save(self) -> None:
        if self.is_lasting:
            self.realm.tables.sessions.put(self._key, self.record)

    def queues(self) -> list[Queue]:
        """One that has failed over to another node has become a session there."""
        found = [self.realm.vhost.queues.get(queue_name(self.client_id, qos)) for qos in (0, 1)]
        here = [queue for queue in found if queue is not None and queue.is_local()]
        return [queue for queue in here if queue.id in self.record.queue_ids]

    def is_void(self) -> bool:
        """Whether its queues were deleted under it, so that its client must subscribe anew."""
        return len(self.record.queue_ids) > 0 and not self.queues() and not self.record.shares

    def is_empty(self) -> bool:
        return not (self.record.queue_ids or self.record.shares or self.received)

    def is_held_against(self, user: User) -> bool:
        """Whether it is another user's, who would lose something."""
        record = self.record
        if record.user == user.name:
            return False
        if self.evict is not None:
            return True
        is_orphan = record.is_local_user and record.user not in self.realm.broker.users.by_name
        return not (is_orphan or self.is_empty() or self.is_void())

    def occupy(self, evict: Callable[[], Future]) -> None:
        self.stop_expiry()
        self.evict = evict

    def attach(self, expiry_seconds: int) -> None:
        """The connection that occupies it is accepted."""
        self.record.expiry_seconds, self.record.ends_ms = expiry_seconds, 0
        self.record.attached_ms = self.realm.broker.scheduler.wall_ms()
        self.save()

    def detach(self) -> None:
        """Its connection has ended, or did when the broker stopped."""
        self.stop_expiry()
        self.evict = None
        record, scheduler = self.record, self.realm.broker.scheduler
        if not record.expiry_seconds:
            self.end()
            return
        if not record.ends_ms:
            record.ends_ms = scheduler.now_ms + 1000 * record.expiry_seconds
            self.save()
        if record.expiry_seconds != FOR_EVER:
            self._expiry = Timer(scheduler, self._expire)
            self._expiry.set(record.ends_ms)
        if self.is_empty():
            self.realm.note_idle(self)

    def end(self) -> None:
        realm = self.realm
        self.stop_expiry()
        del realm.sessions[self.client_id]
        for queue in self.queues():
            realm.delete_queue(queue)
        for text in self.record.shares:
            realm.leave_share(shared_queue_name(Filter(text)))
        for packet_id in list(self.received):
            self.forget_received(packet_id)
        for packet_id in list(self.sent):
            self.forget_sent(packet_id)
        forget_exemption(realm.vhost, queue_name(self.client_id, 1))
        realm.tables.sessions.delete(self._key)
        realm.quota.add(-SESSION_BYTES - 3 * len(self._key))

    # QoS 2

    def require_room_for_id(self) -> None:
        if len(self.received) >= _PACKET_IDS_SHARE:
            self.realm.quota.require(self._id_bytes)

    def note_received(self, packet_id: int) -> None:
        self.restore_received(packet_id)
        if self.is_lasting:
            self.realm.tables.received.put(self._key_of(packet_id), True)

    def restore_received(self, packet_id: int) -> None:
        self.received.add(packet_id)
        self.realm.quota.add(self._id_bytes)

    def forget_received(self, packet_id: int) -> None:
        self.received.remove(packet_id)
        self.being_received.pop(packet_id, None)
        self.realm.quota.add(-self._id_bytes)
        if self.is_lasting:
            self.realm.tables.received.delete(self._key_of(packet_id))

    def note_received_after(self, packet_id: int, commit: Future) -> Future:
        """For a message to other nodes: an id stored sooner could outlive it and bar a repeat."""
        self.restore_received(packet_id)
        stored = Future()
        self.being_received[packet_id] = stored
        commit.then(partial(self._store_received, packet_id, commit, stored))
        return stored

    def _store_received(self, packet_id: int, commit: Future, stored: Future) -> None:
        if self.being_received.get(packet_id) is not stored:
            stored.fail(commit.error)
        elif commit.error is not None:
            self.forget_received(packet_id)
            stored.fail(commit.error)
        else:
            del self.being_received[packet_id]
            if self.is_lasting and self.realm.is_running():
                self.realm.tables.received.put(self._key_of(packet_id), True)
            (self.committed() or commit).then(stored.resolve)

    def note_sent(self, packet_id: int, position: int, is_kept: bool) -> None:
        """After a restart, the position of a message that is not kept may be another's."""
        self.restore_sent(packet_id, self._changes, position)
        if self.is_lasting:
            record = FlightRecord(self._changes, position if is_kept else RELEASED)
            self.realm.tables.sent.put(self._key_of(packet_id), record)

    def restore_sent(self, packet_id: int, order: int, position: int) -> None:
        if self.sent.pop(packet_id, None) is None:
            self.realm.quota.add(self._id_bytes)
        self.sent[packet_id] = position
        self._changes = order + 1

    def forget_sent(self, packet_id: int) -> None:
        del self.sent[packet_id]
        self.realm.quota.add(-self._id_bytes)
        if self.is_lasting:
            self.realm.tables.sent.delete(self._key_of(packet_id))

    def committed(self) -> Future | None:
        """What a packet that tells the client of the last change must wait for."""
        return self.realm.broker.store.journal.committed() if self.is_lasting else None

    def _key_of(self, packet_id: int) -> bytes:
        return packet_id.to_bytes(2, "big") + self._key

    def stop_expiry(self) -> None:
        self.realm.idle.pop(self, None)
        if self._expiry is not None:
            self._expiry.close()
            self._expiry = None

    def _expire(self) -> None:
        if not self.realm.is_running():
            return
        if self.realm.broker.pause_reason is None:
            self.end()
        else:  # Its client is refused on every node meanwhile, so its time starts anew.
            self.record.ends_ms = 0
            self.detach()
