"""SUBSCRIBE and UNSUBSCRIBE. One with many filters, or many retained messages, takes many turns."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.access.permissions import READ
from leveret.broker.errors import RefusalError
from leveret.broker.queue.publishing import PublishOptions, PublishOutcome
from leveret.broker.queue.queue import Queue
from leveret.broker.session.client import Client
from leveret.message.message import Message
from leveret.protocols.common.connection import WORK_PER_REQUEST, WORK_PER_TURN
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.protocols.mqtt import codes
from leveret.protocols.mqtt.codes import V31, MqttError, malformed, protocol_error, reason_for
from leveret.protocols.mqtt.fields import Reader, packet
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.mailboxes import ID_SHIFT, NO_LOCAL, QOS_BITS, RETAIN_AS_PUBLISHED
from leveret.protocols.mqtt.mapping import as_replayed
from leveret.protocols.mqtt.properties import (
    IN_SUBSCRIBE,
    IN_UNSUBSCRIBE,
    SUBSCRIPTION_ID,
    read_properties,
)
from leveret.protocols.mqtt.records import MessageRecord
from leveret.protocols.mqtt.sessions import MqttSession
from leveret.protocols.mqtt.subscriptions import Subscriptions
from leveret.protocols.mqtt.topics import EXCHANGE, TOPIC_BYTES_MAX, Filter, address_of
from leveret.runtime.future import next_turn

_FILTERS_MAX: Final = 10_000  # In one packet.
_WORK_PER_RETAINED: Final = 12
# A client may be this many times the limit on retained messages behind with reading them.
_UNREAD_REPLAYS_MAX: Final = 4

# Retain Handling, in the options of SUBSCRIBE.
_HANDLING_BITS: Final = 0x30
_ALWAYS: Final = 0
_IF_NEW: Final = 0x10


@final
class Subscribing:
    def __init__(
        self,
        kept: MqttSession,
        client: Client,
        held: Subscriptions,
        output: OutputBuffer,
        handshake: Handshake,
    ) -> None:
        self._kept = kept
        self._client = client
        self._subscriptions = held
        self._output = output
        self._handshake = handshake
        self._broker = client.vhost.context
        self._work: i64 = 0
        self._replayed_bytes: i64 = 0  # Since its queues were last seen empty.

    async def subscribe(self, reader: Reader) -> None:
        packet_id = reader.packet_id()
        numbers = read_properties(reader, self._handshake.is_v5, IN_SUBSCRIBE).numbers
        identifier = numbers.get(SUBSCRIPTION_ID, 0) << ID_SHIFT
        reasons, detail = bytearray(), ""
        replays: list[tuple[str, int]] = []
        is_stored = self._kept.is_lasting
        for text, asked in self._read_filters(reader, True):
            options = asked & (QOS_BITS | NO_LOCAL | RETAIN_AS_PUBLISHED) | identifier
            try:
                wanted = Filter(text)
                if wanted.is_too_long:
                    too_long = f"a topic filter may have {TOPIC_BYTES_MAX} bytes"
                    raise MqttError(codes.IMPLEMENTATION_SPECIFIC, too_long)
                if wanted.group:
                    # QoS 2 would tie a message to one member for as long as it is absent.
                    options -= int(options & QOS_BITS == 2)
                    await self._subscriptions.join(text, wanted, options)
                    is_stored = True
                else:
                    is_new = not self._subscriptions.has(wanted)
                    await self._subscriptions.add(wanted, options)
                    handling = asked & _HANDLING_BITS
                    if handling == _ALWAYS or (handling == _IF_NEW and is_new):
                        replays.append((wanted.key, options))
                reasons.append(options & QOS_BITS)
            except RefusalError as refusal:
                reasons.append(self._failure(refusal))
                detail = refusal.detail
            if self._has_spent(WORK_PER_REQUEST + len(text)):
                await next_turn()
        neighbours = self._kept.realm.neighbours
        if replays and neighbours is not None:
            await neighbours.gather_retained().wait()  # Those routed before it was bound.
        self._answer(codes.SUBACK, packet_id, bytes(reasons), detail, is_stored)
        if not any([mailbox.queue.ready() for mailbox in self._subscriptions.own.values()]):
            self._replayed_bytes = 0
        for key, options in replays:
            await self._replay(key, options)

    async def unsubscribe(self, reader: Reader) -> None:
        packet_id = reader.packet_id()
        read_properties(reader, self._handshake.is_v5, IN_UNSUBSCRIBE)
        reasons = bytearray()
        for text, _ in self._read_filters(reader, False):
            try:
                unwanted = Filter(text)
                existed = self._subscriptions.holds(text, unwanted)
                if existed:
                    await self._subscriptions.remove(text, unwanted)
                reasons.append(codes.SUCCESS if existed else codes.NO_SUBSCRIPTION_EXISTED)
            except RefusalError as refusal:
                reasons.append(self._failure(refusal))
            if self._has_spent(WORK_PER_REQUEST + len(text)):
                await next_turn()
        told = bytes(reasons) if self._handshake.is_v5 else b""
        self._answer(codes.UNSUBACK, packet_id, told, "", self._kept.is_lasting)

    def take_work(self) -> i64:
        work, self._work = self._work, 0
        return work

    def _has_spent(self, work: i64) -> bool:
        """Count work. Return True, and start a new count, when it adds up to a turn's share."""
        self._work += work
        if self._work < WORK_PER_TURN:
            return False
        self._work = 0
        return True

    def _read_filters(self, reader: Reader, has_options: bool) -> list[tuple[bytes, int]]:
        filters: list[tuple[bytes, int]] = []
        while reader.has_more():
            text, options = reader.string(), int(reader.byte()) if has_options else 0
            if options > (0x3F if self._handshake.is_v5 else 2):
                raise malformed("a subscription has reserved options")
            if options & QOS_BITS == QOS_BITS or options & _HANDLING_BITS == _HANDLING_BITS:
                raise protocol_error("a subscription's QoS or Retain Handling is 3")
            if options & NO_LOCAL and text.startswith(b"$share/"):
                raise protocol_error("a shared subscription cannot have No Local")
            if len(filters) == _FILTERS_MAX:
                raise MqttError(codes.QUOTA_EXCEEDED, f"a packet may have {_FILTERS_MAX} filters")
            filters.append((text, options))
        if not filters:
            raise protocol_error("a packet has no topic filter")
        return filters

    def _failure(self, refusal: RefusalError) -> int:
        reason = reason_for(refusal)
        if reason == codes.SERVER_UNAVAILABLE:
            reason = codes.FAILURE
        is_violation = reason == codes.TOPIC_FILTER_INVALID and not self._handshake.is_v5
        if is_violation or self._handshake.version == V31:  # That has no code for a failure.
            raise refusal
        self._broker.connection_log.warning(
            "Refused a topic filter of MQTT client %r: %r", self._kept.client_id, refusal.detail
        )
        return reason if self._handshake.is_v5 else codes.FAILURE

    def _answer(self, kind: int, packet_id: int, reasons: bytes, detail: str, stored: bool) -> None:
        if stored:
            self._output.hold_until(self._broker.store.journal.committed())
        start = packet_id.to_bytes(2, "big")
        if self._handshake.is_v5:
            self._output.send(self._handshake.explained(kind, start, detail, reasons))
        else:
            self._output.send(packet(kind, start + reasons))

    async def _replay(self, key: str, options: int) -> None:
        """Retained messages go through the queue, which keeps their order, QoS and expiry."""
        retained, gate = self._kept.realm.retained, self._broker.flow_control
        queue = self._subscriptions.own[min(options & QOS_BITS, 1)].queue
        search = retained.search(key)
        while not search.is_over():
            found = search.step()
            if len(found) and self._may_read(found):
                self._offer(queue, retained.get(found), options)
                while gate.is_disk_behind():
                    await gate.next_change()
            if self._has_spent(search.take_work()):
                await next_turn()

    def _may_read(self, key: bytes) -> bool:
        permission = self._client.topic_permission(self._client.vhost.exchange(EXCHANGE))
        self._work += _WORK_PER_RETAINED
        return permission is None or permission.allows(READ, key.decode())

    def _offer(self, queue: Queue, record: MessageRecord, options: int) -> None:
        remaining_ms = record.deadline_ms - self._broker.scheduler.now_ms
        is_own = options & NO_LOCAL != 0 and record.client_id == self._kept.client_id
        if is_own or (record.deadline_ms and remaining_ms <= 0):
            return
        properties = as_replayed(record.properties, options & QOS_BITS, options >> ID_SHIFT)
        message = Message(address_of(record.key), properties, record.body)
        message.scan()
        if record.deadline_ms:
            message.ttl_ms = remaining_ms
        self._work += message.memory_bytes() >> 8
        self._replayed_bytes += message.memory_bytes()
        if (
            self._replayed_bytes
            > _UNREAD_REPLAYS_MAX * self._kept.realm.retained.quota.budget.limit
        ):
            raise MqttError(codes.QUOTA_EXCEEDED, "too many retained messages are still unread")
        queue.publish(message, PublishOptions(), PublishOutcome())
