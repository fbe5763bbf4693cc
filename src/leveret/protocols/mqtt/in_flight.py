"""Deliveries in flight at QoS 1 and 2: their packet ids, and the client's acknowledgements.

A resent message must have its original id. At QoS 1 the id is derived from the message's position
in its queue, so it is the same after a reconnect or a restart, with nothing stored. At QoS 2 the id
is stored before the PUBLISH is sent, and the message is settled in the same journal batch that
records its PUBREC.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.expiry_exemption import exempt_through
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import ACK, REJECT, Subscription
from leveret.message.message import Message
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.protocols.mqtt.codec.codes import FAILURE, PACKET_ID_NOT_FOUND, PUBREL, SUCCESS
from leveret.protocols.mqtt.codec.fields import write_ack
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.state.session import RELEASED, MqttSession

_IN_FLIGHT_MAX: Final = 1024
_DERIVED_IDS: Final = 0x8000  # Higher ids are allocated in rotation.
_ID_MAX: Final = 0xFFFF


@final
class InFlightWindow:
    """The unacknowledged deliveries of one connection, bounded by its Receive Maximum."""

    def __init__(
        self,
        session: MqttSession,
        broker_session: Session,
        output: OutputBuffer,
        handshake: Handshake,
    ) -> None:
        self._session = session
        self._broker_session = broker_session
        self._output = output
        self._is_v5 = handshake.is_v5
        self._tags: dict[int, int] = {}  # Delivery tags, by the id of each unacknowledged PUBLISH.
        # The position and id of each QoS 2 message that has yet to be resent, in reverse order.
        self._to_resend: list[tuple[int, int]] = []
        self._last_id: i64 = _ID_MAX
        broker_session.set_shared_prefetch(min(handshake.receive_max, i64(_IN_FLIGHT_MAX)))

    def resume(self, queue: Queue | None) -> None:
        """Continue the last connection's QoS 2 exchanges, whose messages came from `queue`."""
        for packet_id, position in list(self._session.sent.items()):
            if position == RELEASED or queue is None or not queue.ready():
                self.release(packet_id)
            else:
                self._to_resend.append((position, packet_id))
        self._to_resend.sort(reverse=True)

    def suspend(self, queue: Queue) -> None:
        """Put a queue's unacked messages back in place. A retry policy would reorder them."""
        unacked = self._broker_session.unacked
        for index in range(unacked.start, i64(len(unacked.entries))):
            subscription = unacked.subscriptions[index]
            entry = unacked.remove(index) if subscription.queue is queue else None
            if entry is not None:
                queue.put_back(entry)
                subscription.return_credit(entry)

    def earlier_id(self, position: i64) -> i64:
        """Return the id with which the message at `position` was sent at QoS 2 before, or 0."""
        while self._to_resend and self._to_resend[-1][0] <= position:
            sent_position, packet_id = self._to_resend.pop()
            if sent_position == position:
                return packet_id
            # The message was purged or dropped, but the client may have it.
            self.release(packet_id)
        return 0

    def id_for(self, position: i64) -> i64:
        """Return the id for a QoS 1 delivery from the session's own queue."""
        packet_id = 1 + (position & (_DERIVED_IDS - 1))
        return self.free_id() if packet_id in self._tags else packet_id

    def free_id(self) -> i64:
        while True:
            self._last_id = max(self._last_id + 1 & _ID_MAX, i64(_DERIVED_IDS + 1))
            if self._last_id not in self._tags and self._last_id not in self._session.sent:
                return self._last_id

    def begin_exactly_once(self, consumer: Subscription, message: Message) -> i64:
        """Allocate and store the id for a consumer's current delivery, at QoS 2."""
        packet_id, is_stored = self.free_id(), consumer.queue.persists(message)
        self._session.add_sent(packet_id, consumer.position, is_stored=is_stored)
        return packet_id

    def stop_expiry(self, consumer: Subscription, message: Message) -> None:
        """Keep a message from expiring once it has been sent (MQTT-4.3.3-7, MQTT-4.4.0-1)."""
        if exempt_through(consumer.queue, consumer.position, consumer.queue.persists(message)):
            self._output.hold_until(self._session.committed())

    def add(self, packet_id: i64, tag: i64, qos: i64) -> None:
        """Record a delivery. Call this before its PUBLISH is written."""
        self._tags[packet_id] = tag
        if qos == 2:
            self._output.hold_until(self._session.committed())

    def on_puback(self, packet_id: i64, reason: i64) -> None:
        if packet_id <= _DERIVED_IDS or packet_id not in self._session.sent:
            self._settle(packet_id, reason)

    def on_pubrec(self, packet_id: i64, reason: i64) -> None:
        position = self._session.sent.get(packet_id)
        if position is None:
            if reason < FAILURE:
                self._send_pubrel(packet_id, PACKET_ID_NOT_FOUND)
        elif position == RELEASED:
            self._send_pubrel(packet_id, SUCCESS)
        elif self._settle(packet_id, reason):
            if reason < FAILURE:
                self.release(packet_id)
            else:
                self._session.remove_sent(packet_id)

    def on_pubcomp(self, packet_id: i64) -> None:
        if self._session.sent.get(packet_id) == RELEASED:
            self._session.remove_sent(packet_id)
            self._broker_session.consumer_unacked -= 1
            self._broker_session.resume_consumers()

    def _settle(self, packet_id: i64, reason: i64) -> bool:
        """Settle a delivery. Return False if none with that id was sent on this connection."""
        tag: i64 = self._tags.pop(packet_id, 0)
        if tag:
            self._broker_session.settle(tag, i64(ACK) if reason < FAILURE else i64(REJECT))
        return tag != 0

    def release(self, packet_id: i64) -> None:
        """Send PUBREL, and record that only PUBCOMP is outstanding."""
        self._session.add_sent(packet_id, RELEASED, is_stored=True)
        self._broker_session.consumer_unacked += 1  # Receive Maximum counts it until PUBCOMP.
        self._send_pubrel(packet_id, SUCCESS)

    def _send_pubrel(self, packet_id: i64, reason: i64) -> None:
        self._output.hold_until(self._session.committed())
        write_ack(self._output.begin(), PUBREL, packet_id, reason if self._is_v5 else i64(SUCCESS))
