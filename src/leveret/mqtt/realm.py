"""What MQTT keeps for each virtual host, and how that comes back after a restart."""

from __future__ import annotations

from functools import partial
from typing import Final, final

from leveret.broker.access.users import User
from leveret.broker.broker import Broker
from leveret.broker.limits import Budget
from leveret.broker.queue import Queue
from leveret.broker.vhost import VirtualHost
from leveret.mqtt.neighbours import Neighbours
from leveret.mqtt.quota import Quota
from leveret.mqtt.records import FlightRecord, SessionRecord, Tables, WillRecord
from leveret.mqtt.retained import Retained
from leveret.mqtt.sessions import SESSION_BYTES, MqttSession, shared_queue_name
from leveret.mqtt.topics import Filter
from leveret.mqtt.wills import Will, weight_of_will
from leveret.runtime.scheduler import Procedure, Scheduler, Timer

# Clients that make up an id for each connection, and ask for a lasting session, leave these.
_IDLE_SESSIONS_MAX: Final = 10_000
_SMALL_WILL_BYTES: Final = 4096
_SWEEP_MS: Final = 1000


@final
class Realms:
    """One for each broker."""

    def __init__(self, retained_bytes: int, session_bytes: int, expiry_seconds_max: int) -> None:
        self.retained_budget = Budget(retained_bytes)
        self.session_budget = Budget(session_bytes)
        self.expiry_seconds_max = expiry_seconds_max
        self.neighbours: Neighbours | None = None  # In a cluster, set before `start`.
        self._realms: dict[VirtualHost, Realm] = {}

    def start(self, broker: Broker) -> None:
        for vhost in broker.vhosts.values():
            self.of(vhost).restore()
        self._forget_deleted(broker.scheduler)

    def of(self, vhost: VirtualHost) -> Realm:
        if vhost not in self._realms:
            self._realms[vhost] = Realm(self, vhost)
        return self._realms[vhost]

    def _forget_deleted(self, scheduler: Scheduler) -> None:
        for vhost in [vhost for vhost in self._realms if vhost.deletion is not None]:
            self._realms.pop(vhost).dissolve()
        again = Timer(scheduler, partial(self._forget_deleted, scheduler), steady=True)
        again.set(scheduler.now_ms + _SWEEP_MS)


@final
class Realm:
    def __init__(self, realms: Realms, vhost: VirtualHost) -> None:
        self.vhost = vhost
        self.broker = vhost.broker
        self.expiry_seconds_max = realms.expiry_seconds_max
        self.neighbours = realms.neighbours
        self.ending_queues: set[Queue] = set()
        self.tables = Tables(vhost)
        self.quota = Quota(realms.session_budget, "MQTT sessions and wills", "session_bytes_max")
        self.sessions: dict[str, MqttSession] = {}
        self.idle: dict[MqttSession, None] = {}  # Absent and empty, oldest first.
        self.delayed_wills: dict[str, Will] = {}  # By client id.
        self._share_members: dict[str, int] = {}  # How many sessions, by the name of the queue.
        self.retained = Retained(
            self, Quota(realms.retained_budget, "retained messages", "retained_bytes_max")
        )

    def is_running(self) -> bool:
        """Otherwise a timer must change nothing."""
        return not self.broker.stopping and self.vhost.deletion is None

    def add_session(self, client_id: str, user: User, expiry_seconds: int) -> MqttSession:
        if expiry_seconds:  # Others are bounded by their connections, and are never shut out.
            self.quota.require(SESSION_BYTES)
        is_local = self.broker.users.by_name.get(user.name) is user
        record = SessionRecord(user.name, is_local, expiry_seconds, 0, [], {})
        session = self.sessions[client_id] = MqttSession(self, client_id, record)
        return session

    def note_idle(self, session: MqttSession) -> None:
        self.idle[session] = None
        if len(self.idle) > _IDLE_SESSIONS_MAX:
            next(iter(self.idle)).end()

    def require_room_for(self, will: WillRecord) -> None:
        weight = weight_of_will(will)
        may_linger = will.delay_seconds > 0 or self.broker.gate.alarm is not None
        if may_linger or weight > _SMALL_WILL_BYTES:
            self.quota.require(weight)

    def add_will(self, record: WillRecord, user: User) -> Will:
        key = self.broker.generate_name("").encode()
        self.tables.wills.put(key, record)
        return Will(self, key, record, user)

    def join_share(self, name: str) -> None:
        if name not in self._share_members:
            self.tables.shares.put(name.encode(), True)
        self._share_members[name] = self._share_members.get(name, 0) + 1

    def leave_share(self, name: str) -> None:
        self._share_members[name] -= 1
        if not self._share_members[name]:
            del self._share_members[name]
            self._release_share(name)

    def has_share(self, name: str) -> bool:
        return name in self._share_members

    def forget_share(self, name: str) -> None:
        if not self.has_share(name):
            self.tables.shares.delete(name.encode())

    def end_share(self, name: str) -> None:
        self.forget_share(name)
        queue = self.vhost.queues.get(name)
        if queue is not None:
            self.vhost.delete_queue(queue)

    def delete_queue(self, queue: Queue) -> None:
        """That of a session which has ended. In a cluster it may take several attempts."""
        if self.neighbours is None:
            self.vhost.delete_queue(queue)
        else:
            self.broker.scheduler.spawn(self._delete_in_the_end(queue))

    def dissolve(self) -> None:
        """Its virtual host is deleted, with all that was stored for it."""
        self.quota.release_all()
        for session in self.sessions.values():
            session.stop_expiry()
        for will in list(self.delayed_wills.values()):
            will.stop_delay()
        self.sessions = {}
        self.retained.dissolve()

    def restore(self) -> None:
        self.retained.restore()
        for key, record in self.tables.sessions.rows():
            self.sessions[key.decode()] = MqttSession(self, key.decode(), record)
            for text in record.shares:
                self.join_share(shared_queue_name(Filter(text)))
        self._restore_packet_ids()
        for key, _ in self.tables.shares.rows():
            if key.decode() not in self._share_members:
                self._release_share(key.decode())
        expiries = {name: kept.record.expiry_seconds for name, kept in self.sessions.items()}
        for session in list(self.sessions.values()):
            if session.is_void():
                session.end()
            else:
                session.detach()
        self._restore_wills(expiries)

    def _restore_wills(self, expiries: dict[str, int]) -> None:
        wills: list[tuple[Will, int]] = []
        for key, record in self.tables.wills.rows():
            will = Will(self, key, record, self.broker.users.by_name.get(record.user))
            wills.append((will, expiries.get(will.client_id, 0)))
        if self.neighbours is not None:
            self.neighbours.revive_wills(self, wills)
            return
        for will, expiry_seconds in wills:
            will.start_delay(expiry_seconds)

    def _restore_packet_ids(self) -> None:
        """A repair may have left a row without its session."""
        for key, _ in self.tables.received.rows():
            session = self.sessions.get(key[2:].decode())
            if session is None:
                self.tables.received.delete(key)
            else:
                session.restore_received(int.from_bytes(key[:2], "big"))
        for key, flight in sorted(self.tables.sent.rows(), key=_order_of):
            session = self.sessions.get(key[2:].decode())
            if session is None:
                self.tables.sent.delete(key)
            else:
                session.restore_sent(int.from_bytes(key[:2], "big"), flight.order, flight.position)

    def _release_share(self, name: str) -> None:
        if self.neighbours is None:
            self.end_share(name)
        else:
            self.neighbours.release_share(self, name)

    def _delete_in_the_end(self, queue: Queue) -> Procedure:
        self.ending_queues.add(queue)
        yield self.vhost.delete_queue(queue)
        while not queue.deleted and self.is_running():
            yield self.broker.scheduler.sleep(_SWEEP_MS)
            if not queue.deleted and self.is_running():
                yield self.vhost.delete_queue(queue)
        self.ending_queues.discard(queue)


def _order_of(row: tuple[bytes, FlightRecord]) -> int:
    return row[1].order
