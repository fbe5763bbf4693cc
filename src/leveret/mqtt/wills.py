"""Wills. Each is stored from its client's CONNECT, so that a crash of the broker only delays it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.access.users import User
from leveret.broker.client import Client
from leveret.broker.errors import RefusalError, access_refused
from leveret.broker.session import Outlet, Session
from leveret.broker.subscription import Subscription
from leveret.message.message import Message
from leveret.mqtt.records import WillRecord
from leveret.mqtt.topics import address_of
from leveret.runtime.scheduler import Timer

if TYPE_CHECKING:
    from leveret.mqtt.realm import Realm

_WILL_BYTES: Final = 1000  # What each takes beside its own bytes.
_PAUSED_RETRY_MS: Final = 1000


@final
class Will:
    def __init__(self, realm: Realm, key: bytes, record: WillRecord, user: User | None) -> None:
        self._realm = realm
        self._broker = realm.vhost.broker
        self._key = key
        self._user = user
        self.client_id: str = record.message.client_id
        self._weight = weight_of_will(record)
        self._timer = Timer(self._broker.scheduler, self._publish_when_allowed)
        realm.quota.add(self._weight)

    def start_delay(self, session_expiry_seconds: int) -> None:
        """Its connection has ended. It is due after its delay, or with the end of its session."""
        record = self._realm.tables.wills.get(self._key)
        delay_ms = 1000 * min(record.delay_seconds, session_expiry_seconds)
        if not delay_ms:
            self.fall_due()
            return
        if not record.message.deadline_ms:
            record.message.deadline_ms = self._broker.scheduler.now_ms + delay_ms
            self._realm.tables.wills.put(self._key, record)
        self._realm.delayed_wills[self.client_id] = self
        self._timer.set(record.message.deadline_ms)

    def fall_due(self) -> None:
        self.stop_delay()
        if self._is_allowed() and self._realm.vhost.deletion is None:
            self._publish()
        else:
            self._publish_when_allowed()

    def discard(self) -> None:
        self.stop_delay()
        self._realm.tables.wills.delete(self._key)
        self._realm.quota.add(-self._weight)

    def stop_delay(self) -> None:
        self._timer.retire()
        if self._realm.delayed_wills.get(self.client_id) is self:
            del self._realm.delayed_wills[self.client_id]

    def _publish_when_allowed(self) -> None:
        if not self._realm.is_running():
            return
        self.stop_delay()
        if self._is_allowed():
            self._publish()
        elif self._broker.gate.alarm is None:
            self._try_again(_PAUSED_RETRY_MS)
        else:
            self._broker.gate.changed().then(partial(self._try_again, 0))

    def _is_allowed(self) -> bool:
        return self._broker.gate.alarm is None and self._broker.paused is None

    def _try_again(self, delay_ms: int) -> None:
        """By a timer, so that many are spread over several turns."""
        self._timer = Timer(self._broker.scheduler, self._publish_when_allowed)
        self._timer.set(self._broker.scheduler.now_ms + delay_ms)

    def _publish(self) -> None:
        record = self._realm.tables.wills.get(self._key)
        self.discard()
        try:
            if self._user is None:
                raise access_refused(f"there is no user '{record.user}'")
            client = Client(self._realm.vhost, self._user)
            try:
                self._publish_as(Session(client, _NoOutlet(), 0), record)
            finally:
                client.close()
        except RefusalError as refusal:
            self._broker.connection_log.warning(
                "The will of MQTT client %r was refused: %r", self.client_id, refusal.detail
            )

    def _publish_as(self, session: Session, record: WillRecord) -> None:
        stored = record.message
        message = Message(address_of(stored.key), stored.properties, stored.body)
        message.scan()
        session.publisher.publish(message, False)
        if record.retain:
            self._realm.retained.put(message, self.client_id)


@final
class _NoOutlet(Outlet):
    """For a session that only publishes."""

    def deliver(self, to: Subscription, tag: i64, message: Message, redelivered: bool) -> None:
        raise NotImplementedError

    def return_unroutable(self, message: Message) -> None:
        raise NotImplementedError

    def cancelled(self, subscription: Subscription) -> None:
        raise NotImplementedError

    def fail(self, refusal: RefusalError) -> None:
        raise NotImplementedError


def weight_of_will(record: WillRecord) -> int:
    message = record.message
    return len(message.properties) + len(message.body) + 2 * len(message.client_id) + _WILL_BYTES
