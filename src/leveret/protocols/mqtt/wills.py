"""Wills. Each is stored from its client's CONNECT until all its queues have it.

Nobody is left to send one again, so a crash, a full queue or a node that is down only delays it.
But one that is late is dropped if its client has come back: it would say that it is gone.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final, final

from leveret.broker.access.users import User
from leveret.broker.discards import REFUSED
from leveret.broker.errors import RefusalError, access_refused
from leveret.broker.queue.due_times import take_due_time
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.broker.session.null_sink import NullSink
from leveret.broker.session.publisher import Publisher
from leveret.broker.session.session import Session
from leveret.message.message import HAS_DUE_TIME, Message
from leveret.protocols.mqtt.neighbours import commits_elsewhere
from leveret.protocols.mqtt.records import WillRecord
from leveret.protocols.mqtt.topics import address_of, word_of
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Timer

if TYPE_CHECKING:
    from leveret.protocols.mqtt.realm import Realm

_WILL_BYTES: Final = 1000  # What each takes beside its own bytes.
_RETRY_MS_MIN: Final = 250
_RETRY_MS_MAX: Final = 16_000


@final
class Will:
    def __init__(self, realm: Realm, key: bytes, record: WillRecord, user: User | None) -> None:
        self._realm = realm
        self._broker = realm.vhost.context
        self._key = key
        self._user = user
        self._retains: bool = record.retain
        self.client_id: str = record.message.client_id
        self.is_late = False
        self._retry_ms = _RETRY_MS_MIN
        self._weight = weight_of_will(record)
        self._timer = Timer(self._broker.scheduler, self._publish_when_allowed)
        realm.quota.add(self._weight)

    def start_delay(self, session_expiry_seconds: int) -> None:
        """Its connection has ended. It is due after its delay, or with the end of its session."""
        record = self._realm.tables.wills.get(self._key)
        self.is_late = self.is_late or self._broker.pause_reason is not None
        delay_ms = 1000 * min(record.delay_seconds, session_expiry_seconds)
        if not delay_ms or record.owed_to:
            self.fall_due()
            return
        if not record.message.deadline_ms:
            record.message.deadline_ms = self._broker.scheduler.now_ms + delay_ms
            self._realm.tables.wills.put(self._key, record)
        self._realm.delayed_wills[self.client_id] = self
        self._timer.set(record.message.deadline_ms)

    def fall_due(self) -> None:
        self.stop_delay()
        if self._is_allowed() and not self.is_late and self._realm.vhost.deletion is None:
            self._publish()
        else:
            self._publish_when_allowed()

    def discard(self) -> None:
        self.stop_delay()
        self._realm.tables.wills.delete(self._key)
        self._realm.quota.add(-self._weight)

    def stop_delay(self) -> None:
        self._timer.close()
        if self._realm.delayed_wills.get(self.client_id) is self:
            del self._realm.delayed_wills[self.client_id]

    def _publish_when_allowed(self) -> None:
        if not self._realm.is_running():
            return
        self.stop_delay()
        self.is_late = self.is_late or not self._is_allowed()
        if self._broker.flow_control.alarm is not None:
            self._broker.flow_control.next_change().then(partial(self._try_again, 0))
        elif not self._is_allowed():
            self._try_again(_RETRY_MS_MIN)
        elif self.is_late:
            self._realm.ask_if_connected(self.client_id, self._publish_unless_back)
        else:
            self._publish()

    def _publish_unless_back(self, is_back: bool) -> None:
        if is_back:
            self.discard()
        elif self._is_allowed():
            self._publish()
        else:
            self._publish_when_allowed()

    def _is_allowed(self) -> bool:
        gate = self._broker.flow_control
        may_publish = (
            gate.alarm is None and not gate.is_routing_paused and self._broker.pause_reason is None
        )
        return may_publish and (not self._retains or self._realm.retained.is_caught_up())

    def _try_again(self, delay_ms: int) -> None:
        """By a timer, so that many are spread over several turns."""
        self._timer = Timer(self._broker.scheduler, self._publish_when_allowed)
        self._timer.set(self._broker.scheduler.now_ms + delay_ms)

    def _publish(self) -> None:
        record = self._realm.tables.wills.get(self._key)
        try:
            if self._user is None:
                raise access_refused(f"there is no user '{record.user}'")
            client = Client(self._realm.vhost, self._user)
            client.client_id = word_of(self.client_id)
            try:
                self._publish_as(Session(client, NullSink(), 0).publisher, record)
            finally:
                client.close()
        except RefusalError as refusal:
            self._give_up(refusal.detail)

    def _publish_as(self, publisher: Publisher, record: WillRecord) -> None:
        stored = record.message
        message = Message(address_of(stored.key), stored.properties, stored.body)
        message.scan()
        queues = publisher.route(message)
        if record.owed_to:
            queues = [queue for queue in queues if queue.id in record.owed_to]
        commits = {queue: self._offer(queue, message) for queue in queues}
        if not record.owed_to:
            publisher.count_publish(len(queues))
            if record.retain:
                self._realm.retained.put(message, self.client_id)
            elif not queues:
                publisher.handle_unroutable(message, False)
        all_ended = Future(True)
        for commit in commits.values():
            all_ended = all_ended if commit is None else all_ended.join(commit)
        if not all_ended.done:
            self._note_owed(commits)
        all_ended.then(partial(self._conclude, commits))

    def _offer(self, queue: Queue, message: Message) -> Future | None:
        """None if it is refused. A queue on this node stores it in the batch that ends the will."""
        options, outcome = PublishOptions(), PublishOutcome()
        if message.scan_flags & HAS_DUE_TIME:
            message, options.due = take_due_time(message, self._broker.scheduler)
        if not message.persistent:  # QoS 0 is at most once.
            queue.publish(message, options, outcome)
            return Future(True)
        options.wants_commit = options.sender_keeps_copy = commits_elsewhere(queue)
        is_taken = queue.try_publish(message, options, outcome) is None
        return (outcome.commit or Future(True)) if is_taken else None

    def _note_owed(self, commits: dict[Queue, Future | None]) -> None:
        record = self._realm.tables.wills.get(self._key)
        owed_to = [int(queue.id) for queue in _still_owed(commits)]
        if owed_to != record.owed_to:
            record.owed_to = owed_to
            self._realm.tables.wills.put(self._key, record)

    def _conclude(self, commits: dict[Queue, Future | None]) -> None:
        owed, budget = _still_owed(commits), self._realm.quota.budget
        if self._realm.vhost.deletion is not None:
            return
        if not owed:
            self.discard()
        elif budget.has_room(budget.limit >> 1):  # The other half is kept for sessions.
            self._note_owed(commits)
            self.is_late = True
            self._try_again(self._retry_ms)
            self._retry_ms = min(2 * self._retry_ms, _RETRY_MS_MAX)
        else:
            for queue in owed:
                queue.discards().count(REFUSED)
            self._give_up("a queue is full or down, and half of session_bytes_max is used")

    def _give_up(self, reason: str) -> None:
        self.discard()
        self._broker.connection_log.warning(
            "The will of MQTT client %r was refused: %r", self.client_id, reason
        )


def _still_owed(commits: dict[Queue, Future | None]) -> list[Queue]:
    return [
        queue
        for queue, commit in commits.items()
        if commit is None or not commit.done or commit.error is not None
    ]


def weight_of_will(record: WillRecord) -> int:
    message = record.message
    return len(message.properties) + len(message.body) + 2 * len(message.client_id) + _WILL_BYTES
