"""What MQTT keeps for each virtual host, and how that comes back after a restart."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final, final

from leveret.broker.access.permissions import WRITE
from leveret.broker.access.users import User
from leveret.broker.broker import Broker
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.limits import Budget
from leveret.broker.queue.queue import Queue
from leveret.protocols.mqtt.neighbours import Neighbours
from leveret.protocols.mqtt.quota import Quota
from leveret.protocols.mqtt.records import FlightRecord, SessionRecord, Tables, WillRecord
from leveret.protocols.mqtt.retained import Retained
from leveret.protocols.mqtt.sessions import SESSION_BYTES, MqttSession, shared_queue_name
from leveret.protocols.mqtt.topics import EXCHANGE, Filter
from leveret.protocols.mqtt.wills import Will, weight_of_will
from leveret.runtime.future import wait_all
from leveret.runtime.scheduler import Scheduler, Timer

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
        self._broker: Broker | None = None  # Set by `start`.

    def start(self, broker: Broker) -> None:
        self._broker = broker
        for vhost in broker.vhosts.values():
            self.of(vhost).restore()
        self._forget_deleted(broker.scheduler)

    def of(self, vhost: VirtualHost) -> Realm:
        if vhost not in self._realms:
            assert self._broker is not None
            self._realms[vhost] = Realm(self, self._broker, vhost)
        return self._realms[vhost]

    def _forget_deleted(self, scheduler: Scheduler) -> None:
        for vhost in [vhost for vhost in self._realms if vhost.deletion is not None]:
            self._realms.pop(vhost).dissolve()
        again = Timer(scheduler, partial(self._forget_deleted, scheduler), steady=True)
        again.set(scheduler.now_ms + _SWEEP_MS)


@final
class Realm:
    def __init__(self, realms: Realms, broker: Broker, vhost: VirtualHost) -> None:
        self.vhost = vhost
        self.broker = broker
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
        record = SessionRecord(user.name, self._is_local(user), expiry_seconds, 0, [], {})
        session = self.sessions[client_id] = MqttSession(self, client_id, record)
        return session

    def note_idle(self, session: MqttSession) -> None:
        self.idle[session] = None
        if len(self.idle) > _IDLE_SESSIONS_MAX:
            next(iter(self.idle)).end()

    def require_room_for(self, will: WillRecord) -> None:
        weight = weight_of_will(will)
        may_linger = will.delay_seconds > 0 or self.broker.flow_control.alarm is not None
        if may_linger or weight > _SMALL_WILL_BYTES:
            self.quota.require(weight)

    def add_will(self, record: WillRecord, client_id: str, user: User) -> Will:
        record.user, record.message.client_id = user.name, client_id
        if not self._is_local(user):
            record.is_vouched_for = user.has_permission(WRITE, self.vhost.name, EXCHANGE)
        key = self.broker.generate_name("").encode()
        self.tables.wills.put(key, record)
        return Will(self, key, record, user)

    def is_connected(self, client_id: str) -> bool:
        """To this node."""
        session = self.sessions.get(client_id)
        return session is not None and session.evict is not None

    def ask_if_connected(self, client_id: str, tell: Callable[[bool], None]) -> None:
        if self.neighbours is None:
            tell(self.is_connected(client_id))
        else:
            self.neighbours.ask_if_connected(self, client_id, tell)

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

    def _is_local(self, user: User) -> bool:
        return self.broker.users.by_name.get(user.name) is user

    def _restore_wills(self, expiries: dict[str, int]) -> None:
        users = self.broker.users
        for key, record in self.tables.wills.rows():
            user = users.local_operator if record.is_vouched_for else users.by_name.get(record.user)
            will = Will(self, key, record, user)
            will.is_late = True
            will.start_delay(expiries.get(will.client_id, 0))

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

    async def _delete_in_the_end(self, queue: Queue) -> None:
        self.ending_queues.add(queue)
        await wait_all([self.vhost.delete_queue(queue)])
        while not queue.deleted and self.is_running():
            await self.broker.scheduler.sleep(_SWEEP_MS)
            if not queue.deleted and self.is_running():
                await wait_all([self.vhost.delete_queue(queue)])
        self.ending_queues.discard(queue)


def _order_of(row: tuple[bytes, FlightRecord]) -> int:
    return row[1].order
