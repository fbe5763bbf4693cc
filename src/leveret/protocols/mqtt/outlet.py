"""Deliveries, as PUBLISH packets."""

from __future__ import annotations

from typing import Final, final

from librt.strings import write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.broker.errors import RefusalError
from leveret.broker.session.session import DeliverySink
from leveret.broker.session.subscription import Subscription
from leveret.message.message import Message
from leveret.protocols.common.connection import BaseConnection
from leveret.protocols.mqtt.codes import ADMINISTRATIVE_ACTION, DUP, PUBLISH, RETAIN, MqttError
from leveret.protocols.mqtt.fields import varint_bytes, write_two_bytes, write_varint
from leveret.protocols.mqtt.flights import Flights
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.mailboxes import NO_MATCH, Mailbox
from leveret.protocols.mqtt.mapping import Description
from leveret.protocols.mqtt.properties import MESSAGE_EXPIRY, SUBSCRIPTION_ID, TOPIC_ALIAS, number
from leveret.protocols.mqtt.topics import topic_of
from leveret.runtime.scheduler import NEVER

TOO_LARGE: Final = "too_large_for_client"  # A cause of discards.

_ALIASES_MAX: Final = 256
_ALIAS_BYTES: Final = 3
_EXPIRY_BYTES: Final = 5


@final
class MqttOutlet(DeliverySink):
    def __init__(self, connection: BaseConnection, handshake: Handshake) -> None:
        self._connection: BaseConnection | None = connection
        self._output = connection.output
        self._scheduler = connection.broker.scheduler
        self._handshake = handshake
        self.mailboxes: dict[Subscription, Mailbox] = {}
        self.flights: Flights | None = None
        self._description = Description()
        self._aliases: dict[bytes, int] = {}  # For the first topics that it is sent.
        self._aliases_max = min(handshake.aliases_max, i64(_ALIASES_MAX))
        # Of the last delivery.
        self._address = b""
        self._topic = b""
        self._alias: i64 = 0

    def deliver(self, to: Subscription, tag: i64, message: Message, redelivered: bool) -> None:
        mailbox, flights, description = self.mailboxes[to], self.flights, self._description
        assert flights is not None
        mailbox.match(message)
        description.update(message, self._handshake.is_v5)
        self._turn_to(message.address)
        is_own = to.needs_ack and not mailbox.is_shared
        packet_id = flights.earlier_id(to.position) if is_own else i64(0)
        qos = i64(2) if packet_id else min(mailbox.qos, description.qos)
        to.needs_ack = False
        if qos == NO_MATCH:
            return
        identifiers = mailbox.identifiers
        first_byte = PUBLISH | qos << 1
        if description.replayed_for >= 0:
            first_byte |= RETAIN
            identifiers = _identifier(description.replayed_for)
        elif description.retain and mailbox.keeps_retain:
            first_byte |= RETAIN
        size = 2 + len(self._topic) + message.size()
        if qos:
            size += 2
        property_bytes: i64 = 0
        if self._handshake.is_v5:
            property_bytes = i64(len(description.forwarded)) + len(identifiers)
            if description.expires and to.deadline_ms != NEVER:
                property_bytes += _EXPIRY_BYTES
        room = self._handshake.packet_bytes_max - self._packet_bytes(size, property_bytes)
        if room < 0:
            to.queue.discards().count(TOO_LARGE)
            if packet_id:
                flights.release(packet_id)
            return
        if qos:
            if packet_id or (redelivered and is_own and qos == 1):
                first_byte |= DUP
            if qos == 1:
                packet_id = flights.id_for(to.position) if is_own else flights.free_id()
            elif not packet_id:
                packet_id = flights.begin_exactly_once(to.position, to.queue.persists(message))
            if is_own and to.deadline_ms != NEVER:
                flights.stop_expiry(to.queue, to.position, to.queue.persists(message))
            flights.add(packet_id, tag, qos)
            to.needs_ack = True
        if self._handshake.is_v5:
            self._begin_v5(first_byte, packet_id, size, property_bytes, room)
            self._write_properties(to.deadline_ms, identifiers)
        else:
            self._begin(first_byte, size, self._topic, packet_id)
        self._output.send_body(message, to.queue.backlog)
        if not self._output.wants_deliveries():
            to.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        return self._output.spare_bytes()

    def return_unroutable(self, message: Message) -> None:
        raise NotImplementedError  # No MQTT publish is mandatory.

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        detail = f"{subscription.queue.description()} was deleted or has stopped"
        self.fail(MqttError(ADMINISTRATIVE_ACTION, detail))

    def fail(self, refusal: RefusalError) -> None:
        if self._connection is not None:
            self._connection.fail(refusal)

    def retire(self) -> None:
        self._connection, self.flights, self.mailboxes = None, None, {}

    def _turn_to(self, address: bytes) -> None:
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
        if room >= _ALIAS_BYTES + 2:  # Two lengths may each grow by a byte.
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
        if self._description.expires and deadline_ms != NEVER:
            out.append(u8(MESSAGE_EXPIRY))
            remaining_ms = max(deadline_ms - self._scheduler.now_ms, i64(0))
            write_u32_be(out, u32((remaining_ms + 999) // 1000))
        out.write(identifiers)
        out.write(self._description.forwarded)


def _identifier(subscription_id: i64) -> bytes:
    return number(SUBSCRIPTION_ID, subscription_id) if subscription_id else b""
