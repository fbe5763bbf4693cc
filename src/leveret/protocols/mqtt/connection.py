"""One MQTT connection: bytes to packets, the login, and the end."""

from typing import Final, final

from librt.strings import read_u16_be
from mypy_extensions import i64

from leveret.broker.access.logins import Login
from leveret.broker.access.users import User
from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError, ReplyCode, access_refused
from leveret.broker.session.client import Client
from leveret.message.table import encode_table
from leveret.protocols.common.connection import CLOSED, WORK_PER_REQUEST
from leveret.protocols.common.link import Link
from leveret.protocols.common.serial_connection import SerialConnection
from leveret.protocols.mqtt import codes
from leveret.protocols.mqtt.codes import (
    V5,
    V31,
    V311,
    MqttError,
    malformed,
    protocol_error,
    reason_for,
)
from leveret.protocols.mqtt.conversation import Conversation
from leveret.protocols.mqtt.fields import Reader, packet
from leveret.protocols.mqtt.handshake import Handshake
from leveret.protocols.mqtt.neighbours import Claim
from leveret.protocols.mqtt.properties import IN_ACK, read_properties
from leveret.protocols.mqtt.publishing import too_large
from leveret.protocols.mqtt.realm import Realms
from leveret.protocols.mqtt.topics import word_of
from leveret.runtime.future import Future

# Of any packet but PUBLISH, and of the part of a PUBLISH before its payload.
_WHOLE_BYTES_MAX: Final = 128 << 10
_PROTOCOLS: Final = {V31: "MQTT 3.1", V311: "MQTT 3.1.1", V5: "MQTT 5.0"}
_PINGRESP: Final = packet(codes.PINGRESP, b"")
_ACKS: Final = (codes.PUBACK, codes.PUBREC, codes.PUBREL, codes.PUBCOMP)
_TICKS_PER_KEEP_ALIVE: Final = 4
_QUIET_MS: Final = 100


@final
class MqttConnection(SerialConnection):
    def __init__(
        self, realms: Realms, broker: Broker, link: Link, claim: Claim | None = None
    ) -> None:
        super().__init__(broker, link)
        self._claim = claim  # In a cluster, until it has its session.
        self._realms = realms
        self._handshake = Handshake()
        self._vhost_name = broker.options.default_vhost
        self._conversation: Conversation | None = None
        self._lingers = False

    def handle_next(self) -> bool:
        conversation = self._conversation
        if conversation is not None and conversation.publishing.assembly is not None:
            return conversation.publishing.take_piece(conversation.publishing.assembly)
        source = self.input
        if not source.ensure(2):
            return False
        first_byte: i64 = source.data[source.offset]
        if conversation is None and first_byte != codes.CONNECT:
            raise protocol_error("the first packet is not an MQTT CONNECT")
        size: i64 = 0
        header_bytes: i64 = 1
        byte: i64 = 0x80
        while byte & 0x80:
            if header_bytes == 5:
                raise malformed("a packet's length has more than four bytes")
            if not source.ensure(header_bytes + 1):
                return False
            byte = source.data[source.offset + header_bytes]
            size |= (byte & 0x7F) << 7 * (header_bytes - 1)
            header_bytes += 1
        is_publish = first_byte & 0xF0 == codes.PUBLISH
        self._check_size(is_publish, header_bytes, size)
        needed = header_bytes + min(size, i64(_WHOLE_BYTES_MAX))
        if not source.ensure(needed):
            return False
        data, at, end = source.data, source.offset + header_bytes, source.offset + needed
        if conversation is None:
            self._on_connect(Reader(data, at, end))
        elif is_publish:
            blocked = conversation.publishing.admit(first_byte & 0x0F)
            if blocked is not None:
                self.wait_for(blocked)
                return True
            end = conversation.publishing.on_publish(first_byte & 0x0F, data, at, end, size)
        elif first_byte == codes.PUBACK and size == 2 and read_u16_be(data, at):
            self.work += 1
            conversation.flights.on_puback(i64(read_u16_be(data, at)), codes.SUCCESS)
        else:
            self._on_other(conversation, first_byte, Reader(data, at, end))
        source.offset = end
        return True

    def finish_login(self, login: Login) -> None:
        if login.user is None:
            raise MqttError(codes.BAD_CREDENTIALS, "the login was refused; see the broker's log")
        self.run_request(self._enter(login.user))

    def refuse(self, refusal: RefusalError) -> None:
        is_stop = refusal.code == ReplyCode.CONNECTION_FORCED and self.broker.stopping
        self._close(codes.SHUTTING_DOWN if is_stop else reason_for(refusal), refusal.detail)

    def on_heartbeat_timeout(self) -> None:
        self.fail(MqttError(codes.KEEP_ALIVE_TIMEOUT, "nothing came within 1.5 keep-alive periods"))

    def release(self) -> None:
        super().release()
        self._end_claim()
        conversation, self._conversation = self._conversation, None
        if conversation is not None:
            conversation.end()

    def abandon(self) -> None:
        """Its socket goes on without it, before it has said anything."""
        self.end(CLOSED)
        self.lost()

    def close_link(self) -> None:
        if self._lingers:
            self.start_close_timeout()
            self.broker.scheduler.spawn(self._close_when_quiet())
        else:
            super().close_link()

    def _check_size(self, is_publish: bool, header_bytes: i64, size: i64) -> None:
        limit: i64 = _WHOLE_BYTES_MAX
        if is_publish and self._handshake.is_v5:
            limit = self.body_bytes_max - header_bytes
        elif is_publish:
            limit += self.body_bytes_max
        if size > limit:
            raise too_large(size, limit)

    def _on_other(self, conversation: Conversation, first_byte: i64, reader: Reader) -> None:
        if self._handshake.version == V31 and first_byte & 2:
            first_byte &= ~codes.DUP  # There, any packet that awaits an answer may be repeated.
        if first_byte in _ACKS:
            self._on_ack(conversation, first_byte, reader)
            return
        self.work += WORK_PER_REQUEST + ((reader.end - reader.at) >> 4)
        self.dispatch()
        if first_byte == codes.SUBSCRIBE:
            self.run_request(conversation.subscribing.subscribe(reader))
            self.work += conversation.subscribing.take_work()
        elif first_byte == codes.UNSUBSCRIBE:
            self.run_request(conversation.subscribing.unsubscribe(reader))
            self.work += conversation.subscribing.take_work()
        elif first_byte == codes.PINGREQ:
            reader.require_end()
            self.output.send(_PINGRESP)
        elif first_byte == codes.DISCONNECT:
            conversation.on_disconnect(reader)
            self.close_with(b"", None)
        elif first_byte & 0x0F or not first_byte or first_byte >> 4 in (6, 8, 10):
            raise malformed(f"no packet starts with 0x{first_byte:02X}")
        else:
            raise protocol_error(f"a packet of type {first_byte >> 4} is out of turn")

    def _on_ack(self, conversation: Conversation, first_byte: i64, reader: Reader) -> None:
        self.work += 4 + ((reader.end - reader.at) >> 4)
        packet_id = reader.packet_id()
        reason: i64 = codes.SUCCESS
        if self._handshake.is_v5 and reader.has_more():
            reason = reader.byte()
            if reader.has_more():
                read_properties(reader, True, IN_ACK)
        reader.require_end()
        if first_byte == codes.PUBACK:
            conversation.flights.on_puback(packet_id, reason)
        elif first_byte == codes.PUBREC:
            conversation.flights.on_pubrec(packet_id, reason)
        elif first_byte == codes.PUBREL:
            conversation.publishing.on_pubrel(packet_id)
        else:
            conversation.flights.on_pubcomp(packet_id)

    # Opening

    def _on_connect(self, reader: Reader) -> None:
        handshake, endpoint, logins = self._handshake, self.link.endpoint, self.broker.logins
        self.work += WORK_PER_REQUEST + ((reader.end - reader.at) >> 4)
        handshake.read(reader)
        name, password, handshake.password = handshake.user_name, handshake.password, None
        if name is not None and ":" in name and name not in self.broker.users.by_name:
            self._vhost_name, _, name = name.rpartition(":")
        endpoint.protocol, endpoint.mechanism = _PROTOCOLS[handshake.version], "PLAIN"
        certified = endpoint.certificate_name
        if certified is not None and not password and (not name or name == certified):
            endpoint.mechanism = "EXTERNAL"
            self.await_login(logins.with_certificate(endpoint))
        elif not name and not password:
            self.await_login(logins.anonymous(b"", endpoint))
        else:
            self.await_login(logins.with_password(name or "", password or b"", endpoint))

    async def _enter(self, user: User) -> None:
        handshake, endpoint = self._handshake, self.link.endpoint
        name = handshake.client_id or self.broker.generate_name("leveret-")
        is_claimed = False
        while True:
            vhost = self.broker.vhosts.get(self._vhost_name)
            if vhost is None or not user.can_access_vhost(vhost.name):
                raise access_refused(
                    f"access to vhost '{self._vhost_name}' refused for user '{user.name}'"
                )
            client, realm = Client(vhost, user), self._realms.of(vhost)
            if self._claim is not None and handshake.client_id and not is_claimed:
                is_claimed = True
                await self._claim.make(realm, name)
                continue
            kept = realm.sessions.get(name)
            if kept is not None and kept.is_held_against(user):
                raise access_refused(f"the session of client id '{name}' is another user's")
            if kept is None or kept.evict is None:
                break
            await kept.evict()
        client.client_id = word_of(name)
        endpoint.heartbeat_seconds = handshake.keep_alive_seconds
        endpoint.client_properties = encode_table({"client_id": name, "product": "MQTT client"})
        self.open(client)
        self._conversation = Conversation(self, client, realm, handshake, name)
        # Only a publisher that an alarm blocks is sent it unasked: its PINGREQ is not read.
        self.output.heartbeat = _PINGRESP
        tick_ms = 1000 * handshake.keep_alive_seconds // _TICKS_PER_KEEP_ALIVE
        self.heartbeats.expect_input(tick_ms, _TICKS_PER_KEEP_ALIVE * 3 // 2)
        self._end_claim()
        await self._conversation.begin(self._give_way)

    def _end_claim(self) -> None:
        if self._claim is not None:
            self._claim.end()
            self._claim = None

    # Closing

    def _give_way(self) -> Future:
        assert self.client is not None
        self._close(codes.SESSION_TAKEN_OVER, "another connection has this client id")
        return self.client.close()

    def _close(self, reason: int, detail: str) -> None:
        last_words = b""
        if self._conversation is None or not self._conversation.has_begun:
            last_words = self._handshake.rejection(reason, detail)
        elif self._handshake.is_v5:
            reason = codes.FAILURE if reason == codes.SERVER_UNAVAILABLE else reason
            last_words = self._handshake.explained(codes.DISCONNECT, bytes([reason]), detail)
            self._lingers = reason != codes.SHUTTING_DOWN
        self.close_with(last_words, None)

    async def _close_when_quiet(self) -> None:
        """A client that is still sending would get a reset, and never read its DISCONNECT."""
        received_bytes = -1
        while received_bytes != self.link.endpoint.received_bytes and not self.link_lost:
            received_bytes = self.link.endpoint.received_bytes
            await self.broker.scheduler.sleep(_QUIET_MS)
        self.output.close()
