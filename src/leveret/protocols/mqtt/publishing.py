"""A client's publishes, and the answers to them.

An answer is held in the output until what it reports is on disk. At QoS 2 the packet id joins the
journal batch of the message, so after a crash both are there or neither is.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.discards import NODE_DOWN, REFUSED
from leveret.broker.errors import RefusalError
from leveret.broker.queue.due_times import take_due_time
from leveret.broker.queue.publishing import PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.message.message import HAS_DUE_TIME, Message
from leveret.protocols.common.body_assembler import PIECE_BYTES_MAX, BodyAssembler
from leveret.protocols.common.connection import WORK_PER_REQUEST
from leveret.protocols.common.serial_connection import SerialConnection
from leveret.protocols.mqtt import codes
from leveret.protocols.mqtt.codes import (
    DUP,
    RETAIN,
    MqttError,
    malformed,
    protocol_error,
    reason_for,
)
from leveret.protocols.mqtt.fields import Reader, write_ack
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.mapping import to_amqp
from leveret.protocols.mqtt.neighbours import commits_elsewhere
from leveret.protocols.mqtt.properties import IN_PUBLISH, TOPIC_ALIAS, Properties
from leveret.protocols.mqtt.sessions import MqttSession
from leveret.protocols.mqtt.subscriptions import Subscriptions
from leveret.protocols.mqtt.topics import address_of, key_of, topic_too_long
from leveret.runtime.future import Future

RECEIVE_MAX: Final = 16_384
ALIASES_MAX: Final = 256

_WORK_PER_STORED_ROW: Final = 8
_CATCH_UP_POLL_MS: Final = 50


@final
class Publishing:
    def __init__(
        self,
        connection: SerialConnection,
        kept: MqttSession,
        session: Session,
        subscriptions: Subscriptions,
        handshake: Handshake,
    ) -> None:
        self._connection = connection
        self._output = connection.output
        self._kept = kept
        self._session = session
        self._subscriptions = subscriptions
        self._handshake = handshake
        self._aliases: dict[int, bytes] = {}  # Addresses.
        self._reader = Reader(b"", 0, 0)
        # Of the last PUBLISH. What the next one repeats is not translated again.
        self._topic = b""
        self._topic_address = b""
        self._address = b""
        self._flags: i64 = -1
        self._mqtt_properties = b""
        self._alias: i64 = -1
        self._properties = b""
        self._packet_id: i64 = 0
        self.assembly: BodyAssembler | None = None

    def admit(self, flags: i64) -> Future | None:
        """Return None if a PUBLISH may go on, or else what to wait for before asking again."""
        blocked = self._connection.admit_publish()
        is_stored_retained = flags & RETAIN != 0 and flags & 6 != 0
        if blocked is None and is_stored_retained and not self._kept.realm.retained.is_caught_up():
            return self._connection.broker.scheduler.sleep(_CATCH_UP_POLL_MS)
        return blocked

    def on_publish(self, flags: i64, data: bytes, at: i64, end: i64, size: i64) -> i64:
        """`data[at:end]` starts the `size` bytes after its length. Returns where it stopped."""
        connection = self._connection
        reader = self._reader
        reader.data, reader.at, reader.end = data, at, end
        topic = reader.binary()
        self._packet_id = reader.packet_id() if flags & 6 else i64(0)
        properties = reader.take(reader.varint()) if self._handshake.is_v5 else b""
        reader.data = b""
        if flags != self._flags or properties != self._mqtt_properties:
            self._translate(flags, properties)
        self._find_address(topic)
        body_bytes = size - (reader.at - at)
        if body_bytes > connection.body_bytes_max:
            raise too_large(body_bytes, connection.body_bytes_max)
        if at + size > end or body_bytes > connection.inline_bytes_max:
            self.assembly = BodyAssembler(connection.broker, body_bytes)
            return reader.at
        self._take(self._message(data[reader.at : end]))
        return end

    def take_piece(self, assembly: BodyAssembler) -> bool:
        """Of a large body. False if too little of it has come."""
        source = self._connection.input
        if not source.ensure(min(assembly.remaining, i64(PIECE_BYTES_MAX // 8))):
            return False
        count = min(min(assembly.remaining, i64(PIECE_BYTES_MAX)), len(source.data) - source.offset)
        blocked = assembly.add(source.data, source.offset, source.offset + count)
        if blocked is not None:
            self._connection.wait_for(blocked)
            return True
        source.offset += count
        self._connection.work += WORK_PER_REQUEST
        if not assembly.remaining:
            message = self._message(b"")
            assembly.complete(message)
            self._take(message)
            self.drop_assembly()
        return True

    def drop_assembly(self) -> None:
        if self.assembly is not None:
            self.assembly.release()
            self.assembly = None

    def on_pubrel(self, packet_id: i64) -> None:
        reason: i64 = codes.SUCCESS
        if packet_id in self._kept.received:
            self._kept.forget_received(packet_id)
            self._connection.work += _WORK_PER_STORED_ROW
        elif self._handshake.is_v5:
            reason = codes.PACKET_ID_NOT_FOUND
        # The client may use the id again at once, and that must never be taken for a repeat.
        self._output.hold_until(self._kept.committed())
        write_ack(self._output.begin(), codes.PUBCOMP, packet_id, reason)

    def _translate(self, flags: i64, encoded: bytes) -> None:
        if flags & 6 == 6 or (flags & (6 | DUP) == DUP and self._handshake.version != codes.V31):
            raise malformed("a PUBLISH has QoS 3, or DUP with QoS 0")
        properties = Properties(encoded, IN_PUBLISH)
        self._alias = properties.numbers.get(TOPIC_ALIAS, -1)
        if not self._alias or self._alias > ALIASES_MAX:
            raise MqttError(codes.TOPIC_ALIAS_INVALID, f"a topic alias is from 1 to {ALIASES_MAX}")
        self._properties = to_amqp(flags, properties)
        self._flags, self._mqtt_properties = flags, encoded
        self._connection.work += 8 + (len(encoded) >> 3)

    def _find_address(self, topic: bytes) -> None:
        if not len(topic):
            if self._alias not in self._aliases:
                raise protocol_error("a PUBLISH has neither a topic name nor a known alias")
            self._address = self._aliases[self._alias]
            return
        if topic != self._topic:
            self._topic_address, self._topic = address_of(key_of(topic)), topic
        self._address = self._topic_address
        if self._alias > 0:
            self._aliases[self._alias] = self._address

    def _message(self, body: bytes) -> Message:
        message = Message(self._address, self._properties, body)
        message.scan()
        return message

    def _take(self, message: Message) -> None:
        qos, packet_id, kept = self._flags >> 1 & 3, self._packet_id, self._kept
        answer = i64(codes.PUBREC) if qos == 2 else i64(codes.PUBACK)
        reason: i64 = codes.SUCCESS
        self._connection.work += 1
        if qos == 2 and packet_id in kept.received:
            self._output.hold_until(kept.being_received.get(packet_id) or kept.committed())
        else:
            if qos == 2 and self._handshake.is_v5 and len(kept.received) >= RECEIVE_MAX:
                detail = f"{RECEIVE_MAX} messages may await their PUBREL"
                raise MqttError(codes.RECEIVE_MAXIMUM_EXCEEDED, detail)
            try:
                if not self._publish(message, qos) and self._handshake.is_v5:
                    reason = codes.NO_MATCHING_SUBSCRIBERS
            except RefusalError as refusal:
                if not qos or not self._handshake.is_v5:  # Nothing but closing can say no.
                    raise
                self._answer_refusal(answer, refusal)
                return
        if qos:
            write_ack(self._output.begin(), answer, packet_id, reason)

    def _publish(self, message: Message, qos: i64) -> bool:
        """False if no queue wanted it."""
        connection, kept, publisher = self._connection, self._kept, self._session.publisher
        if not len(message.address):
            raise topic_too_long()
        queues = publisher.route(message)
        if self._subscriptions.skips_own:
            queues = self._without_own(queues, message)
        connection.work += len(queues) + kept.realm.vhost.router.take_work()
        retain = self._flags & RETAIN != 0
        if retain and qos:
            kept.realm.retained.require_room(message)
        if qos == 2:
            kept.require_room_for_id()
            _require_room_in_all(queues, message)
        outcome = self._offer(message, queues, qos > 0)
        if not queues and not retain:
            publisher.handle_unroutable(message, False)
        if outcome.pause is not None:
            connection.wait_for(outcome.pause)
        if qos:
            self._session.counts.publish_confirm += 1
            if outcome.refused:
                raise _queue_full()
            self._session.counts.confirm += 1
        if qos == 2:
            if outcome.commit is not None and any([commits_elsewhere(each) for each in queues]):
                outcome.add_commit(kept.note_received_after(self._packet_id, outcome.commit))
            else:
                kept.note_received(self._packet_id)
            connection.work += _WORK_PER_STORED_ROW
        if retain:
            spread = kept.realm.retained.put(message, kept.client_id)
            if qos and spread is not None:
                outcome.add_commit(spread)
            connection.work += _WORK_PER_STORED_ROW + (len(message.body) >> 7)
        if (retain and qos) or (qos == 2 and kept.is_lasting):
            outcome.add_commit(connection.broker.store.journal.committed())
        if outcome.commit is not None:
            self._output.hold_until(outcome.commit)
            # Ending the turn sooner lets one batch be synced while the next is read.
            connection.work += len(message.body) >> 7
        return retain or len(queues) > 0

    def _offer(self, message: Message, queues: list[Queue], wants_commit: bool) -> PublishOutcome:
        options, outcome = self._session.publisher.options, self._session.publisher.outcome
        outcome.reset(len(queues))
        options.wants_commit, options.due = wants_commit, None
        if message.scan_flags & HAS_DUE_TIME:
            message, options.due = take_due_time(message, self._connection.broker.scheduler)
        self._session.publisher.count_publish(len(queues))
        for queue in queues:
            queue.publish(message, options, outcome)
        return outcome

    def _without_own(self, queues: list[Queue], message: Message) -> list[Queue]:
        for mailbox in self._subscriptions.own.values():
            if mailbox.queue in queues:
                mailbox.match(message)
                if not mailbox.takes_own:
                    queues = [queue for queue in queues if queue is not mailbox.queue]
        return queues

    def _answer_refusal(self, answer: int, refusal: RefusalError) -> None:
        self._connection.work += WORK_PER_REQUEST
        self._connection.broker.connection_log.warning(
            "Refused a message of MQTT client %r: %r", self._kept.client_id, refusal.detail
        )
        start = int(self._packet_id).to_bytes(2, "big") + bytes([reason_for(refusal)])
        self._output.send(self._handshake.explained(answer, start, refusal.detail))


def too_large(size: i64, limit: i64) -> MqttError:
    return MqttError(codes.PACKET_TOO_LARGE, f"{size} bytes are more than the limit of {limit}")


def _require_room_in_all(queues: list[Queue], message: Message) -> None:
    """Otherwise the client's next attempt would give the other queues a second copy."""
    for queue in queues:
        if not queue.backend.is_reachable():
            queue.discards().count(NODE_DOWN)
            raise _queue_full()
        if queue.backend.would_refuse(message.size()):
            queue.discards().count(REFUSED)
            raise _queue_full()


def _queue_full() -> MqttError:
    return MqttError(codes.QUOTA_EXCEEDED, "a queue for this topic is full, or its node is down")
