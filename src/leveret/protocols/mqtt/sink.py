"""Writes deliveries as PUBLISH packets."""

from __future__ import annotations

from typing import Final, final

from librt.strings import write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.broker.errors import RefusalError
from leveret.broker.session.subscription import DeliverySink, Subscription
from leveret.message.message import Message
from leveret.protocols.common.connection import BaseConnection
from leveret.protocols.mqtt.codec.codes import (
    ADMINISTRATIVE_ACTION,
    DUP,
    PUBLISH,
    RETAIN,
    MqttError,
)
from leveret.protocols.mqtt.codec.fields import varint_bytes, write_two_bytes, write_varint
from leveret.protocols.mqtt.codec.mapping import PublishMetadata
from leveret.protocols.mqtt.codec.properties import (
    MESSAGE_EXPIRY,
    SUBSCRIPTION_ID,
    TOPIC_ALIAS,
    number_property,
)
from leveret.protocols.mqtt.codec.topics import topic_of
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.in_flight import InFlightWindow
from leveret.protocols.mqtt.subscription_queue import NO_MATCH, SubscriptionQueue
from leveret.runtime.scheduler import NEVER

TOO_LARGE: Final = "too_large_for_client"  # A reason in a queue's count of discarded messages.

_ALIASES_MAX: Final = 256
_ALIAS_BYTES: Final = 3
_EXPIRY_BYTES: Final = 5


@final
class MqttSink(DeliverySink):
    """The delivery sink of an MQTT connection."""

    def __init__(self, connection: BaseConnection, handshake: Handshake) -> None:
        self._connection: BaseConnection | None = connection
        self._output = connection.output
        self._scheduler = connection.broker.scheduler
        self._handshake = handshake
        self.sources: dict[Subscription, SubscriptionQueue] = {}
        self.in_flight: InFlightWindow | None = None
        self._metadata = PublishMetadata()
        self._aliases: dict[bytes, int] = {}  # Topic Aliases go to the first topics that are sent.
        self._aliases_max = min(handshake.aliases_max, i64(_ALIASES_MAX))
        # These are cached from the last delivery.
        self._address = b""
        self._topic = b""
        self._alias: i64 = 0

    def deliver(
        self, consumer: Subscription, tag: i64, message: Message, redelivered: bool
    ) -> None:
        source, in_flight, metadata = self.sources[consumer], self.in_flight, self._metadata
        assert in_flight is not None
        source.match(message)
        metadata.update(message, is_v5=self._handshake.is_v5)
        self._select_topic(message.address)
        # Only a QoS 1 or 2 message from the session's own queue is ever resent with the same id.
        is_own = consumer.needs_ack and not source.is_shared
        packet_id = in_flight.earlier_id(consumer.position) if is_own else i64(0)
        qos = i64(2) if packet_id else min(source.qos, metadata.qos)
        consumer.needs_ack = False
        if qos == NO_MATCH:
            return
        identifiers = source.identifiers
        first_byte = PUBLISH | qos << 1
        if metadata.replayed_for >= 0:
            first_byte |= RETAIN
            identifiers = _encode_subscription_id(metadata.replayed_for)
        elif metadata.retain and source.retain_as_published:
            first_byte |= RETAIN
        size = 2 + len(self._topic) + message.size()
        if qos:
            size += 2
        property_bytes: i64 = 0
        if self._handshake.is_v5:
            property_bytes = i64(len(metadata.forwarded)) + len(identifiers)
            if metadata.expires and consumer.deadline_ms != NEVER:
                property_bytes += _EXPIRY_BYTES
        room = self._handshake.packet_bytes_max - self._packet_bytes(size, property_bytes)
        if room < 0:
            consumer.queue.discards().count(TOO_LARGE)
            if packet_id:
                in_flight.release(packet_id)
            return
        if qos:
            if packet_id or (redelivered and is_own and qos == 1):
                first_byte |= DUP
            if qos == 1:
                packet_id = in_flight.id_for(consumer.position) if is_own else in_flight.free_id()
            elif not packet_id:
                packet_id = in_flight.begin_exactly_once(consumer, message)
            if is_own and consumer.deadline_ms != NEVER:
                in_flight.stop_expiry(consumer, message)
            in_flight.add(packet_id, tag, qos)
            consumer.needs_ack = True
        if self._handshake.is_v5:
            self._begin_v5(first_byte, packet_id, size, property_bytes, room)
            self._write_properties(consumer.deadline_ms, identifiers)
        else:
            self._begin(first_byte, size, self._topic, packet_id)
        self._output.send_body(message, consumer.queue.backlog)
        if not self._output.wants_deliveries():
            consumer.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        return self._output.spare_bytes()

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        detail = f"{subscription.queue.description()} was deleted or has stopped"
        self.fail(MqttError(ADMINISTRATIVE_ACTION, detail))

    def fail(self, refusal: RefusalError) -> None:
        if self._connection is not None:
            self._connection.fail(refusal)

    def close(self) -> None:
        """Drop the references that would form a cycle with the ended connection."""
        self._connection, self.in_flight, self.sources = None, None, {}

    def _select_topic(self, address: bytes) -> None:
        if address != self._address:
            self._address, self._topic = address, topic_of(address[2 + address[0] :])
            if self._aliases:
                self._alias = self._aliases.get(self._topic, 0)

    def _packet_bytes(self, size: i64, property_bytes: i64) -> i64:
        if self._handshake.is_v5:
            size += varint_bytes(property_bytes) + property_bytes
        return 1 + varint_bytes(size) + size

    def _begin(self, first_byte: i64, size: i64, topic: bytes, packet_id: i64) -> None:
        out = self._output.begin()
        out.append(u8(first_byte))
        write_varint(out, size)
        write_two_bytes(out, len(topic))
        out.write(topic)
        if packet_id:
            write_two_bytes(out, packet_id)

    def _begin_v5(
        self, first_byte: i64, packet_id: i64, size: i64, property_bytes: i64, room: i64
    ) -> None:
        topic = self._topic
        alias: i64 = 0
        if room >= _ALIAS_BYTES + 2:  # The two length fields may each grow by a byte.
            if self._alias:
                size -= len(topic)
                topic = b""
            elif len(self._aliases) < self._aliases_max:
                self._alias = len(self._aliases) + 1
                self._aliases[topic] = self._alias
            alias = self._alias
        if alias:
            property_bytes += _ALIAS_BYTES
        size += varint_bytes(property_bytes) + property_bytes
        self._begin(first_byte, size, topic, packet_id)
        out = self._output.begin()
        write_varint(out, property_bytes)
        if alias:
            out.append(u8(TOPIC_ALIAS))
            write_two_bytes(out, alias)

    def _write_properties(self, deadline_ms: i64, identifiers: bytes) -> None:
        out = self._output.begin()
        if self._metadata.expires and deadline_ms != NEVER:
            out.append(u8(MESSAGE_EXPIRY))
            remaining_ms = max(deadline_ms - self._scheduler.now_ms, i64(0))
            write_u32_be(out, u32((remaining_ms + 999) // 1000))
        out.write(identifiers)
        out.write(self._metadata.forwarded)


def _encode_subscription_id(subscription_id: i64) -> bytes:
    return number_property(SUBSCRIPTION_ID, subscription_id) if subscription_id else b""
