"""Packet ids for deliveries, and the client's answers to them.

At QoS 1 the id follows from the message's position in its queue, so it is the same after a
reconnect or a restart with nothing stored. At QoS 2 it is stored before the PUBLISH leaves, and
the message is settled in the same batch that says only PUBREL is left.
"""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.expiry_exemption import exempt_through
from leveret.broker.queue.queue import Queue
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import ACK, REJECT
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.protocols.mqtt.codes import FAILURE, PACKET_ID_NOT_FOUND, PUBREL, SUCCESS
from leveret.protocols.mqtt.fields import write_ack
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.sessions import RELEASED, MqttSession

_IN_FLIGHT_MAX: Final = 1024
_DERIVED_IDS: Final = 0x8000  # The higher ones are given out in turn.
_ID_MAX: Final = 0xFFFF


@final
class Flights:
    def __init__(
        self, kept: MqttSession, session: Session, output: OutputBuffer, handshake: Handshake
    ) -> None:
        self._kept = kept
        self._session = session
        self._output = output
        self._is_v5 = handshake.is_v5
        self._tags: dict[int, int] = {}  # By the id of each PUBLISH that awaits its answer.
        # The position and id of each QoS 2 message that is yet to be sent again, last first.
        self._to_repeat: list[tuple[int, int]] = []
        self._last_id: i64 = _ID_MAX
        session.set_shared_prefetch(min(handshake.receive_max, i64(_IN_FLIGHT_MAX)))

    def resume(self, queue: Queue | None) -> None:
        """Go on where the last connection stopped. `queue` is the one that it got QoS 2 from."""
        for packet_id, position in list(self._kept.sent.items()):
            if position == RELEASED or queue is None or not queue.ready():
                self.release(packet_id)
            else:
                self._to_repeat.append((position, packet_id))
        self._to_repeat.sort(reverse=True)

    def suspend(self, queue: Queue) -> None:
        """Put its messages back where they stood. A policy of retries would move them."""
        ledger = self._session.unacked
        for index in range(ledger.start, i64(len(ledger.entries))):
            owner = ledger.subscriptions[index]
            entry = ledger.remove(index) if owner.queue is queue else None
            if entry is not None:
                queue.put_back(entry)
                owner.return_credit(entry)

    def earlier_id(self, position: i64) -> i64:
        """The id under which the message was sent at QoS 2 before, or 0."""
        while self._to_repeat and self._to_repeat[-1][0] <= position:
            sent_position, packet_id = self._to_repeat.pop()
            if sent_position == position:
                return packet_id
            self.release(packet_id)  # It was purged or dropped, but the client may have it.
        return 0

    def id_for(self, position: i64) -> i64:
        packet_id = 1 + (position & (_DERIVED_IDS - 1))
        return self.free_id() if packet_id in self._tags else packet_id

    def free_id(self) -> i64:
        while True:
            self._last_id = max(self._last_id + 1 & _ID_MAX, i64(_DERIVED_IDS + 1))
            if self._last_id not in self._tags and self._last_id not in self._kept.sent:
                return self._last_id

    def begin_exactly_once(self, position: i64, is_kept: bool) -> i64:
        packet_id = self.free_id()
        self._kept.note_sent(packet_id, position, is_kept)
        return packet_id

    def stop_expiry(self, queue: Queue, position: i64, is_kept: bool) -> None:
        """Keep a message from expiring once it has been sent (MQTT-4.3.3-7, MQTT-4.4.0-1)."""
        if exempt_through(queue, position, is_kept):
            self._output.hold_until(self._kept.committed())

    def add(self, packet_id: i64, tag: i64, qos: i64) -> None:
        """Before its PUBLISH is written."""
        self._tags[packet_id] = tag
        if qos == 2:
            self._output.hold_until(self._kept.committed())

    def on_puback(self, packet_id: i64, reason: i64) -> None:
        if packet_id <= _DERIVED_IDS or packet_id not in self._kept.sent:
            self._settle(packet_id, reason)

    def on_pubrec(self, packet_id: i64, reason: i64) -> None:
        position = self._kept.sent.get(packet_id)
        if position is None:
            if reason < FAILURE:
                self._send_pubrel(packet_id, PACKET_ID_NOT_FOUND)
        elif position == RELEASED:
            self._send_pubrel(packet_id, SUCCESS)
        elif self._settle(packet_id, reason):
            if reason < FAILURE:
                self.release(packet_id)
            else:
                self._kept.forget_sent(packet_id)

    def on_pubcomp(self, packet_id: i64) -> None:
        if self._kept.sent.get(packet_id) == RELEASED:
            self._kept.forget_sent(packet_id)
            self._session.consumer_unacked -= 1
            self._session.resume_consumers()

    def _settle(self, packet_id: i64, reason: i64) -> bool:
        """False if nothing with that id was sent on this connection."""
        tag: i64 = self._tags.pop(packet_id, 0)
        if tag:
            self._session.settle(tag, False, i64(ACK) if reason < FAILURE else i64(REJECT))
        return tag != 0

    def release(self, packet_id: i64) -> None:
        self._kept.note_sent(packet_id, RELEASED, True)
        self._session.consumer_unacked += 1  # It counts against Receive Maximum until PUBCOMP.
        self._send_pubrel(packet_id, SUCCESS)

    def _send_pubrel(self, packet_id: i64, reason: i64) -> None:
        self._output.hold_until(self._kept.committed())
        write_ack(self._output.begin(), PUBREL, packet_id, reason if self._is_v5 else i64(SUCCESS))
