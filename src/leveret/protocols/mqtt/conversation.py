"""One connection's hold on a session: from CONNACK to the will."""

from collections.abc import Callable
from typing import final

from leveret.broker.access.users import User
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.protocols.common.serial_connection import SerialConnection
from leveret.protocols.mqtt import codes
from leveret.protocols.mqtt.codes import V31, protocol_error
from leveret.protocols.mqtt.fields import VARINT_MAX, Reader, counted, packet
from leveret.protocols.mqtt.flights import Flights
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.outlet import MqttOutlet
from leveret.protocols.mqtt.properties import (
    ASSIGNED_CLIENT_ID,
    IN_DISCONNECT,
    MAXIMUM_PACKET_SIZE,
    RECEIVE_MAXIMUM,
    SESSION_EXPIRY,
    TOPIC_ALIAS_MAXIMUM,
    number,
    read_properties,
    string,
)
from leveret.protocols.mqtt.publishing import ALIASES_MAX, RECEIVE_MAX, Publishing
from leveret.protocols.mqtt.realm import Realm
from leveret.protocols.mqtt.sessions import MqttSession
from leveret.protocols.mqtt.subscribing import Subscribing
from leveret.protocols.mqtt.subscriptions import Subscriptions
from leveret.protocols.mqtt.wills import Will
from leveret.runtime.future import Future


@final
class Conversation:
    def __init__(
        self,
        connection: SerialConnection,
        client: Client,
        realm: Realm,
        handshake: Handshake,
        name: str,
    ) -> None:
        """No other connection has the session of that name. `begin` or `end` must follow."""
        self._client = client
        self._realm = realm
        self._handshake = handshake
        self._output = connection.output
        self._outlet = MqttOutlet(connection, handshake)
        self._will: Will | None = None
        self._journal_offset = realm.broker.store.journal.end_offset()
        self._expiry_seconds = min(handshake.expiry_seconds, realm.expiry_seconds_max)
        session = Session(client, self._outlet, 1)
        self._is_resumed = self._keep_or_end(realm.sessions.get(name), client.user)
        kept = realm.sessions.get(name) or realm.add_session(
            name, client.user, self._expiry_seconds
        )
        self._kept = kept
        self.flights = self._outlet.flights = Flights(kept, session, self._output, handshake)
        self._subscriptions = Subscriptions(kept, session, self._outlet)
        self.subscribing = Subscribing(kept, client, self._subscriptions, self._output, handshake)
        self.publishing = Publishing(connection, kept, session, self._subscriptions, handshake)
        self.has_begun = False

    async def begin(self, evict: Callable[[], Future]) -> None:
        kept, handshake, realm = self._kept, self._handshake, self._realm
        known_queues = kept.queues()
        kept.occupy(evict)
        await self._subscriptions.clear(kept.is_lasting and not handshake.clean_start)
        # Its queues are local, so nothing waits from here on, and no delivery precedes CONNACK.
        await self._subscriptions.open()
        if handshake.will is not None:
            realm.require_room_for(handshake.will)
        kept.attach(self._expiry_seconds)
        earlier_will = realm.delayed_wills.get(kept.client_id)
        if earlier_will is not None and self._is_resumed:
            earlier_will.discard()
        elif earlier_will is not None:
            earlier_will.is_late = False  # It precedes all that this connection sends.
            earlier_will.fall_due()
        will, handshake.will = handshake.will, None
        if will is not None:
            self._will = realm.add_will(will, kept.client_id, self._client.user)
        journal = realm.broker.store.journal
        if journal.end_offset() != self._journal_offset:
            self._output.hold_until(journal.committed())
        self._output.send(self._connack(self._is_resumed or len(self._subscriptions.own) > 0))
        self.has_begun = True
        mailbox = self._subscriptions.own.get(1)
        self.flights.resume(
            mailbox.queue if mailbox is not None and mailbox.queue in known_queues else None
        )
        await self._subscriptions.rejoin()

    def on_disconnect(self, reader: Reader) -> None:
        is_v5, record = self._handshake.is_v5, self._kept.record
        reason = int(reader.byte()) if is_v5 and reader.has_more() else codes.SUCCESS
        numbers = read_properties(reader, is_v5 and reader.has_more(), IN_DISCONNECT).numbers
        reader.require_end()
        if SESSION_EXPIRY in numbers:
            if numbers[SESSION_EXPIRY] and not record.expiry_seconds:
                raise protocol_error("a session that began with an expiry of 0 cannot be given one")
            record.expiry_seconds = min(numbers[SESSION_EXPIRY], self._realm.expiry_seconds_max)
        if self._will is not None and reason == codes.SUCCESS:
            self._will.discard()
            self._will = None
            # Or a crash soon after would publish it.
            self._output.hold_until(self._realm.broker.store.journal.committed())

    def end(self) -> None:
        self._outlet.retire()
        self.publishing.drop_assembly()
        if 1 in self._subscriptions.own:
            self.flights.suspend(self._subscriptions.own[1].queue)
        self._client.close()
        self._kept.detach()
        if self._will is not None:
            self._will.start_delay(self._kept.record.expiry_seconds)

    def _keep_or_end(self, kept: MqttSession | None, user: User) -> bool:
        if kept is None:
            return False
        if self._handshake.clean_start or kept.record.user != user.name or kept.is_void():
            kept.end()
            return False
        return True

    def _connack(self, is_present: bool) -> bytes:
        handshake = self._handshake
        start = bytes([is_present and handshake.version != V31, codes.SUCCESS])
        if not handshake.is_v5:
            return packet(codes.CONNACK, start)
        properties = (
            number(RECEIVE_MAXIMUM, RECEIVE_MAX)
            + number(TOPIC_ALIAS_MAXIMUM, ALIASES_MAX)
            + number(MAXIMUM_PACKET_SIZE, min(self._realm.broker.limits.body_bytes_max, VARINT_MAX))
        )
        if self._expiry_seconds != handshake.expiry_seconds:
            properties += number(SESSION_EXPIRY, self._expiry_seconds)
        if not handshake.client_id:
            properties += string(ASSIGNED_CLIENT_ID, self._kept.client_id.encode())
        return packet(codes.CONNACK, start + counted(properties))
